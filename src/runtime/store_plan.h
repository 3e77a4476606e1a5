/* How the memory that weights and work leave is parted among the stores, which cannot lend any to
 * each other later. */
#ifndef TN_RUNTIME_STORE_PLAN_H
#define TN_RUNTIME_STORE_PLAN_H

#include "runtime/stores.h"

/* A default context is not cut below this for the sake of other sequences, or of a split's speed.
 */
#define TN_AMPLE_CONTEXT 8192

typedef struct tn_store_needs {
    int64_t item_bytes[TN_STORE_COUNT]; /* 0 for a store that the model does not use */
    int32_t page_tokens;
    int32_t window;
    int32_t prefill_chunk;
    int32_t sequences;
    int64_t cache_bytes; /* these two as in the load's options */
    int32_t cache_entries;
    bool packed; /* the model embeds or scores: see runtime/packer.h */
} tn_store_needs;

/* The pages that a model that embeds or scores sets aside for an input that is read in chunks. */
static inline int32_t tn_chunked_pages(int32_t context, int32_t longest_whole,
                                       int32_t page_tokens) {
    return context > longest_whole ? TN_DIVIDE_UP(context, page_tokens) : 0;
}

/* The least with which one sequence can reach `context`. */
int64_t tn_context_bytes(const tn_store_needs *needs, int32_t context);

/* The same, and a little for the cache and for other sequences. */
int64_t tn_comfortable_bytes(const tn_store_needs *needs, int32_t context);

/* The window pages and the state that a sequence within `context` holds as it decodes. */
int64_t tn_fixed_sequence_bytes(const tn_store_needs *needs, int32_t context);

/* The longest context up to `most` that fits in `room` bytes, or 0. */
int32_t tn_longest_context(const tn_store_needs *needs, int64_t room, int32_t most);

/* The same, but short enough to leave other sequences and the cache some windows and states. */
int32_t tn_usual_context(const tn_store_needs *needs, int64_t room, int32_t most);

/* Parts `room` for a context that fits it. */
void tn_plan_stores(int32_t items[TN_STORE_COUNT], tn_cache_caps *caps, const tn_store_needs *needs,
                    int64_t room, int32_t context);

#endif
