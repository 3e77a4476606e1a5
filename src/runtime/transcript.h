/* A list of tokens and the pages that hold their KV: a request's own, or a session's. */
#ifndef TN_RUNTIME_TRANSCRIPT_H
#define TN_RUNTIME_TRANSCRIPT_H

#include <sys/queue.h>

#include "base/error.h"
#include "base/text.h"

#define TN_MAX_NAMESPACE_BYTES 1024

typedef struct tn_transcript {
    /* All that KV depends on or is kept apart by, besides the tokens: a byte for the rotary table,
     * then the namespace. */
    tn_buffer scope;
    int32_t *tokens;
    size_t token_capacity;
    int32_t token_count; /* that the host knows */

    /* These are the page pool's to change, but for `computed`. */
    int32_t *pages;
    size_t page_capacity;
    int32_t page_count;
    int32_t computed;  /* positions that are in the pages, or on their way there */
    int32_t published; /* pages that have been offered to the prefix cache */
    bool resting;
    TAILQ_ENTRY(tn_transcript) rest;
} tn_transcript;

/* Free it after a failure too. */
tine_status tn_transcript_init(tn_transcript *out, const char *cache_namespace, tine_error *error);

/* Makes room for `length` tokens and their pages. */
tine_status tn_transcript_reserve(tn_transcript *transcript, int32_t length, int32_t page_tokens,
                                  tine_error *error);

/* It must hold no pages. */
void tn_transcript_free(tn_transcript *transcript);

static inline int32_t tn_rotary_table_of(const tn_transcript *transcript) {
    return transcript->scope.data[0];
}

static inline const char *tn_namespace_of(const tn_transcript *transcript) {
    return transcript->scope.data + 1;
}

#endif
