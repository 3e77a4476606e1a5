/* What a model embeds or scores: from texts to a sequence's rows, and from its result to the
 * numbers that are handed out. */
#ifndef TN_RUNTIME_PASSAGE_H
#define TN_RUNTIME_PASSAGE_H

#include "backend/step.h"
#include "models/task.h"
#include "runtime/prompt.h"

/* Immutable once open, so any number of threads may use it. Start from {0}. */
typedef struct tn_passage_reader {
    const tn_task *task;
    const tn_tokenizer *tokens;
    const tn_chat *chat; /* NULL unless texts go through a template */
    bool chat_takes_parts;
    tn_chat *usual_chat;
} tn_passage_reader;

/* The task and the tokenizer must outlast it. Close it after a failure too. */
tine_status tn_passage_reader_open(tn_passage_reader *reader, const tn_task *task,
                                   const tine_tokenizer *tokenizer, tine_error *error);
void tn_passage_reader_close(tn_passage_reader *reader);

/* The prompt of that name, or for NULL the default one. The error lists the names. */
tine_status tn_passage_prompt(tn_str *out, const tn_task *task, const char *name,
                              tine_error *error);

/* A control token typed in a text acts as one, as it does in sentence-transformers, except in a
 * template: there it stays text, and so cannot end a turn. */
typedef struct tn_passage_input {
    tn_str prompt;   /* before the text; in a template, the system's message or instruction */
    tn_str text;     /* to embed, or the query */
    tn_str document; /* for scoring only */
    int32_t limit;   /* on the tokens; at most the task's `max_tokens` */
    bool truncate;
} tn_passage_input;

/* Start from {0}. It may be encoded into again, and is freed after a failure too. */
typedef struct tn_passage {
    tn_tokens tokens;
    tn_tokens segments; /* for each token, or none if all are in segment 0 */
    size_t full_count;  /* of tokens, for the message when there are too many */
    /* The sequence's one output. Its `span` of rows, which end at `position`, must all be computed
     * in the step that has the output; any rows after it matter only to an encoder. */
    int32_t position;
    int32_t span;
} tn_passage;

/* Gives from 1 to `limit` tokens. More, without `truncate`, is TINE_CONTEXT_EXCEEDED, with both
 * counts in the message. */
tine_status tn_passage_encode(tn_passage *out, const tn_passage_reader *reader,
                              const tn_passage_input *input, tine_error *error);

/* The same for ids that have their frame already. It needs no tokenizer, and cuts nothing. */
tine_status tn_passage_of_ids(tn_passage *out, const tn_task *task, const int32_t *ids,
                              size_t count, int32_t limit, tine_error *error);
void tn_passage_free(tn_passage *passage);

static inline bool tn_passage_has_lookups(const tn_task *task) {
    return task->lookups.positions + task->lookups.segments > 0;
}

/* Writes a step's `lookups` for each of its tokens, if the task has any. */
void tn_passage_fill_lookups(tn_row_lookups *out, const tn_task *task, const tn_passage *passage);

/* Makes the task's `width` numbers of a row of the program's result: a vector, or a score. With
 * `dimensions` from 1 to `width`, it makes only that many, and gives them a length of 1. */
void tn_passage_finish(float *out, const tn_task *task, const float *result, int32_t dimensions);

#endif
