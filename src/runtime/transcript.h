/* A list of tokens and the items that hold their KV and state: a request's own, or a session's. */
#ifndef TN_RUNTIME_TRANSCRIPT_H
#define TN_RUNTIME_TRANSCRIPT_H

#include <sys/queue.h>

#include "base/error.h"
#include "base/text.h"
#include "runtime/image_rows.h"

#define TN_MAX_NAMESPACE_BYTES 1024
#define TN_MOST_MARKS 16
#define TN_CHIEF_MARKS 4 /* whose snapshots are renewed by each prompt that has them */

/* Positions at which a later prompt is likely to leave this one, the likeliest first. */
typedef struct tn_marks {
    int32_t positions[TN_MOST_MARKS];
    int32_t count;
} tn_marks;

/* Items by page. It holds those from `first` to `end` that are not TN_NONE. */
typedef struct tn_table {
    int32_t *items;
    size_t capacity;
    int32_t first;
    int32_t end;
} tn_table;

static inline int32_t tn_table_at(const tn_table *table, int32_t index) {
    return index >= table->first && index < table->end ? table->items[index] : TN_NONE;
}

typedef struct tn_transcript {
    /* All that KV depends on or is kept apart by, besides tokens and images: a byte for the rotary
     * table, then the namespace. */
    tn_buffer scope;
    int32_t *tokens;
    size_t token_capacity;
    int32_t token_count; /* that the host knows */
    tn_image_rows images;

    tn_marks marks;

    /* These are the page pool's to change, but for `computed`. */
    tn_table tables[TN_STORE_COUNT]; /* that of states has the snapshots of its latest step */
    int32_t computed;                /* positions that are in the stores, or on their way there */
    int32_t state;                   /* after those, or TN_NONE */
    int32_t earlier_state;           /* after `earlier_position`, or TN_NONE */
    int32_t earlier_position;
    bool may_go_back;
    /* These three count whole pages. */
    int32_t published; /* that have been offered to the prefix cache */
    int32_t rolling;   /* before the latest snapshot that it made */
    int32_t branch;    /* that it found in the cache, with or without a snapshot after them */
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

/* The state that a step from `computed` starts with. */
static inline int32_t tn_starting_state(const tn_transcript *transcript) {
    return transcript->earlier_state != TN_NONE ? transcript->earlier_state : transcript->state;
}

static inline int32_t tn_rotary_table_of(const tn_transcript *transcript) {
    return transcript->scope.data[0];
}

static inline const char *tn_namespace_of(const tn_transcript *transcript) {
    return transcript->scope.data + 1;
}

#endif
