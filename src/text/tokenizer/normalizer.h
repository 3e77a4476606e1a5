/* Rewrites text before it is cut into words. */
#ifndef TN_TOKENIZER_NORMALIZER_H
#define TN_TOKENIZER_NORMALIZER_H

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/rewrite.h"

typedef struct tn_normalizer {
    struct tn_normalizer_step *steps;
    bool has_lowercase;
    size_t count;
    size_t capacity;
    tn_arena data;
} tn_normalizer;

tine_status tn_normalizer_load(tn_normalizer *self, const tn_json *root, tine_error *error);
void tn_normalizer_free(tn_normalizer *self);

/* One thread's working memory. Start from {0}. */
typedef struct tn_normalizer_scratch {
    tn_draft drafts[2];
    tn_matcher matcher;
    bool lowers_first; /* unless the normaliser has a Lowercase step */
} tn_normalizer_scratch;

void tn_normalizer_scratch_free(tn_normalizer_scratch *scratch);

/* Changes `text`, which then may lie in `scratch` until the next call. */
tine_status tn_normalize(tn_traced *text, const tn_normalizer *self, tn_normalizer_scratch *scratch,
                         tine_error *error);

#endif
