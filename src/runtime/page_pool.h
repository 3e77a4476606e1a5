/* What each transcript holds of the stores. Transcripts share items, and write only to their own.
 *
 * Every whole page goes into the prefix cache, with the window page of the same tokens. To resume
 * after a page takes a *snapshot* as well: the window pages that reach back from there, and the
 * state. A transcript has a rolling snapshot at its last whole page, and takes the older ones back
 * out of the cache, but for those at its marks and at its end. */
#ifndef TN_RUNTIME_PAGE_POOL_H
#define TN_RUNTIME_PAGE_POOL_H

#include "runtime/stores.h"
#include "runtime/transcript.h"

typedef struct tn_page_pool {
    tn_stores stores;
    int32_t chunk_pages;
    TAILQ_HEAD(, tn_transcript) resting;   /* sessions with pages, least recently used first */
    int32_t resting_items[TN_STORE_COUNT]; /* one that several share counts for each */
} tn_page_pool;

/* The window pages before a page boundary that the rows after it read. */
static inline int32_t tn_window_reach(int32_t window, int32_t page_tokens) {
    return TN_DIVIDE_UP(TN_MAX(window - 1, 0), page_tokens);
}

/* Those that a sequence holds besides, as it decodes: the last row's, and the next's. */
#define TN_OPEN_WINDOW_PAGES 2

/* Free it after a failure too. */
bool tn_page_pool_init(tn_page_pool *pool, tn_engine *engine, tn_cache_caps caps,
                       int32_t prefill_chunk);
void tn_page_pool_free(tn_page_pool *pool);

/* The items that some transcripts have yet to take. Start from {0}. */
typedef struct tn_demand {
    int32_t items[TN_STORE_COUNT];
    int32_t passing; /* window pages besides, of which a step holds a chunk's worth at most */
} tn_demand;

/* Adds what it takes to compute positions up to `length`. False if that is nothing. */
bool tn_demand_add(tn_demand *demand, const tn_page_pool *pool, const tn_transcript *transcript,
                   int32_t length);

/* About whether so many are free, or could be evicted or reclaimed. */
bool tn_demand_fits(const tn_demand *demand, const tn_page_pool *pool);

/* Readies it for a step from `computed` to `length`, evicting if need be; with `may_go_back`, also
 * for that step's last row to be computed again. After a success the step must be submitted before
 * the transcript catches up, rests or is released. With TINE_OUT_OF_MEMORY it keeps the pages that
 * it got. Only for the thread that has the device. */
tine_status tn_pages_provide(tn_page_pool *pool, tn_transcript *transcript, int32_t length,
                             bool may_go_back, tine_error *error);

/* Finds states for the snapshots in its rows from `position` to `computed`, as far as any are to
 * spare. So call it once every sequence of the step has what it must have. */
void tn_pages_plan_snapshots(tn_page_pool *pool, tn_transcript *transcript, int32_t position);

/* Brings `computed` back to its last row, or as near before that as it has a state for. */
void tn_pages_go_back(tn_page_pool *pool, tn_transcript *transcript);

/* Offers what it has computed to the cache, and gives up what only its last step needed. Then it
 * moves `computed` on, up to `most` at most, as far as the cache can take it. */
void tn_pages_catch_up(tn_page_pool *pool, tn_transcript *transcript, int32_t most);

/* Offers what it has computed to the cache, and gives up everything. */
void tn_pages_release(tn_page_pool *pool, tn_transcript *transcript);

/* A resting transcript keeps its items until tn_pages_reclaim wants them. */
void tn_pages_rest(tn_page_pool *pool, tn_transcript *transcript);
void tn_pages_wake(tn_page_pool *pool, tn_transcript *transcript);

/* Releases the transcript that has rested longest. False if there is none. */
bool tn_pages_reclaim(tn_page_pool *pool);

/* `copy` has the original's tokens and room for its pages. It comes to share those, and rests. */
void tn_pages_fork(tn_page_pool *pool, tn_transcript *copy, const tn_transcript *original);

#endif
