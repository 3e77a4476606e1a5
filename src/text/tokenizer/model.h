/* The model, which turns one word into ids: what BPE, WordPiece and Unigram share. */
#ifndef TN_TOKENIZER_MODEL_H
#define TN_TOKENIZER_MODEL_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/trie.h"
#include "text/tokenizer/vocabulary.h"

typedef struct tn_word_model tn_word_model;

/* Words to encode, one after another, and memory to do it in. */
typedef struct tn_word_job {
    const tn_word_model *model;
    tn_tokens *out;
    bool bars_control; /* the word may come from a message */
    tn_buffer spelling;
    tn_buffer cells;
    tn_buffer queue;
    tine_error *error;
} tn_word_job;

typedef struct tn_word_model_kind {
    /* Sets the model's `state`, which is passed to `free` even if this fails. */
    tine_status (*load)(tn_word_model *model, const tn_json *json, tine_error *error);
    tine_status (*encode)(tn_word_job *job, tn_str word);
    void (*free)(void *state);
} tn_word_model_kind;

extern const tn_word_model_kind tn_bpe, tn_wordpiece, tn_unigram;

struct tn_word_model {
    const tn_word_model_kind *kind;
    void *state;
    tn_vocabulary vocabulary; /* the added tokens join it later */
    int32_t unknown_id;       /* or -1 */
    int32_t byte_ids[256];    /* of <0x00> to <0xFF>; -1 if absent, or there is no byte fallback */
};

tine_status tn_word_model_load(tn_word_model *model, const tn_json *root, tine_error *error);
void tn_word_model_free(tn_word_model *model);
void tn_word_job_free(tn_word_job *job);

/* For the kinds' own use. */

/* Reads "vocab" as an object from spellings to ids. */
tine_status tn_word_model_read_ids(tn_word_model *model, const tn_json *json, tine_error *error);
tine_status tn_word_model_read_byte_fallback(tn_word_model *model, const tn_json *json,
                                             tine_error *error);
tine_status tn_word_model_build_trie(tn_trie *trie, const tn_word_model *model, tine_error *error);

/* Whether byte tokens can spell all of `text`. */
bool tn_word_model_has_bytes(const tn_word_model *model, tn_str text);

/* Appends the unknown token, for `text`, or fails if the model has none. */
tine_status tn_word_job_push_unknown(tn_word_job *job, tn_str text);

/* Uninitialised room in one of the job's buffers; NULL if memory is short. */
static inline void *tn_word_job_room(tn_buffer *buffer, size_t count, size_t item_size) {
    return TN_RESERVE(buffer->data, buffer->capacity, count * item_size) ? buffer->data : NULL;
}

static inline bool tn_word_job_allows(const tn_word_job *job, int32_t id) {
    return id >= 0 && !(job->bars_control && tn_vocabulary_is_control(&job->model->vocabulary, id));
}

static inline tine_status tn_tokens_push(tn_tokens *tokens, int32_t id, tine_error *error) {
    if (!TN_RESERVE(tokens->ids, tokens->capacity, tokens->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    tokens->ids[tokens->count++] = id;
    return TINE_OK;
}

#endif
