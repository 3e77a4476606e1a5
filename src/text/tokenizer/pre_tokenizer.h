/* Cuts normalised text into the words that the model sees. */
#ifndef TN_TOKENIZER_PRE_TOKENIZER_H
#define TN_TOKENIZER_PRE_TOKENIZER_H

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/rewrite.h"

typedef struct tn_pre_tokenizer {
    struct tn_pre_step *steps;
    size_t count;
    size_t capacity;
    tn_arena strings;
    /* The last step, left to the caller so that it can look a word up first: tn_bytes_spell. */
    bool spells_bytes;
} tn_pre_tokenizer;

tine_status tn_pre_tokenizer_load(tn_pre_tokenizer *self, const tn_json *root, tine_error *error);
void tn_pre_tokenizer_free(tn_pre_tokenizer *self);

/* Set the first five fields. */
typedef struct tn_pre_job {
    const tn_pre_tokenizer *pre_tokenizer;
    tine_status (*take_word)(void *user, tn_str word);
    void *user;
    tn_matcher *matcher;
    tine_error *error;
    tn_draft *drafts; /* one for each step */
    size_t room;      /* how many more bytes the steps may add to the text */
} tn_pre_job;

/* Hands over each word, in order. None is empty. */
tine_status tn_pre_tokenize(tn_pre_job *job, tn_traced text);
void tn_pre_job_free(tn_pre_job *job);

typedef enum tn_prepend_scheme {
    TN_PREPEND_ALWAYS,
    TN_PREPEND_FIRST,
    TN_PREPEND_NEVER
} tn_prepend_scheme;

/* Reads a Metaspace step's scheme, in its old or its new spelling. */
tine_status tn_prepend_scheme_read(tn_prepend_scheme *out, const tn_json *json, tine_error *error);

#endif
