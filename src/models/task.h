/* What a checkpoint is for, as its files decide, and what surrounds its program for that. */
#ifndef TN_MODELS_TASK_H
#define TN_MODELS_TASK_H

#include "base/json.h"
#include "program/program.h"

typedef enum tn_task_kind {
    TN_TASK_GENERATION,
    TN_TASK_EMBEDDING,
    TN_TASK_SCORING
} tn_task_kind;

/* Which of a sequence's rows its one output stands for. */
typedef enum tn_pooled_rows {
    TN_POOL_FIRST,
    TN_POOL_MEAN,
    TN_POOL_LAST
} tn_pooled_rows;

/* An encoder's lookup table: its learnt positions, then its segments. It may lack either. */
typedef struct tn_lookup_layout {
    int32_t positions;
    int32_t segments;
    /* Or TN_NONE. As in RoBERTa, positions count on from this token's id, and pass over it. */
    int32_t padding_token;
} tn_lookup_layout;

/* For generation, all but `kind` is 0. Otherwise the program has no sample op, a sequence has one
 * output, and that output's row of the program's `result` has `result_width` float32 numbers.
 * runtime/passage.h applies the other fields. What they point to lasts as the checkpoint does. */
typedef struct tn_task {
    tn_task_kind kind;
    bool two_way; /* an encoder, with no stores; else a causal decoder, with pages and states */
    tn_pooled_rows pooled;
    int32_t trailing_token; /* or TN_NONE: rows of this token at the end do not count as the last */
    int32_t vocabulary;
    int32_t result_width;
    int32_t width;      /* of an embedding as it is handed out; 1 for a score */
    int32_t max_tokens; /* of an input, with all that frames it; at most the context */

    const tn_json *prompts;     /* NULL, or strings by name */
    const char *default_prompt; /* the text, or "" */
    bool skips_prompt;          /* its rows are not pooled */
    bool lower_case;
    bool cuts_start; /* of a text that is truncated, and not its end */
    bool templated;  /* texts are the messages of a chat, if there is a template */
    bool needs_template;
    bool adds_generation_prompt;
    const char *usual_template; /* NULL, or Jinja for a checkpoint whose own takes no pair */
    bool ignores_segments;      /* every token is in segment 0 */
    tn_lookup_layout lookups;

    bool normalises;
    /* A score is this of the result, or of a result's first number less its second. */
    tn_activation activation;
} tn_task;

static inline const char *tn_task_name(tn_task_kind kind) {
    return kind == TN_TASK_EMBEDDING ? "embedding"
           : kind == TN_TASK_SCORING ? "scoring"
                                     : "generation";
}

/* Whether each input must lie within one step, or may be read in chunks. */
static inline bool tn_inputs_are_whole(const tn_task *task) {
    return task->kind != TN_TASK_GENERATION && (task->two_way || task->pooled != TN_POOL_LAST);
}

#endif
