/* Who holds each KV page. Transcripts share pages, and copy one before they write to it. A whole
 * page also goes into the prefix cache, where it stays after its last user until it is evicted.
 *
 * A step in flight may still use a page that is given up, but whichever step gets it next runs
 * after that one. For the same reason a page may be shared as soon as its step is submitted. */
#ifndef TN_RUNTIME_PAGE_POOL_H
#define TN_RUNTIME_PAGE_POOL_H

#include "backend/engine.h"
#include "base/memory.h"
#include "runtime/prefix_tree.h"
#include "runtime/stock.h"
#include "runtime/transcript.h"

typedef struct tn_cache_caps {
    int32_t idle_pages;
    int32_t entries;
    /* Else `idle_pages` only keeps the cache from taking more memory: freeing a page that has been
     * committed gives none back. */
    bool strict;
} tn_cache_caps;

typedef struct tn_page {
    int32_t users;
    tn_prefix *prefix; /* NULL unless it is in the cache */
} tn_page;

typedef struct tn_page_pool {
    tn_engine *engine;
    tn_cache_caps caps;
    tn_stock stock;
    tn_page *pages;
    tn_prefix_tree tree;
    TAILQ_HEAD(, tn_prefix) idle;        /* cached pages with no user, least recently used first */
    TAILQ_HEAD(, tn_transcript) resting; /* sessions with pages, likewise */
    int32_t used_pages;
    int32_t idle_pages;
    int32_t idle_leaves;
    int32_t resting_pages; /* a page that several share counts for each */
    int64_t evicted_pages;
} tn_page_pool;

bool tn_page_pool_init(tn_page_pool *pool, tn_engine *engine, tn_cache_caps caps);
void tn_page_pool_free(tn_page_pool *pool);

/* About how many pages are free, or could be evicted or reclaimed. */
static inline int32_t tn_pages_available(const tn_page_pool *pool) {
    return pool->stock.limit - TN_MAX(pool->used_pages - pool->resting_pages, 0);
}

/* How many it would have to take to compute positions up to `length`. */
int32_t tn_pages_wanted(const tn_page_pool *pool, const tn_transcript *transcript, int32_t length);

/* Gives it pages of its own for the positions from `computed` to `length`, evicting if need be.
 * With TINE_OUT_OF_MEMORY it keeps those that it got. Only for the thread that has the device. */
tine_status tn_pages_provide(tn_page_pool *pool, tn_transcript *transcript, int32_t length,
                             tine_error *error);

/* Offers its whole pages to the cache. Then it moves `computed` on, up to `most` at most, by the
 * pages that the cache has for its next tokens. */
void tn_pages_catch_up(tn_page_pool *pool, tn_transcript *transcript, int32_t most);

/* Offers its whole pages to the cache, and gives up all of them. */
void tn_pages_release(tn_page_pool *pool, tn_transcript *transcript);

/* A resting transcript keeps its pages until tn_pages_reclaim wants them. */
void tn_pages_rest(tn_page_pool *pool, tn_transcript *transcript);
void tn_pages_wake(tn_page_pool *pool, tn_transcript *transcript);

/* Releases the transcript that has rested longest. False if there is none. */
bool tn_pages_reclaim(tn_page_pool *pool);

/* `copy` has the original's tokens and room for its pages. It comes to share those, and rests. */
void tn_pages_fork(tn_page_pool *pool, tn_transcript *copy, const tn_transcript *original);

void tn_pages_clear_cache(tn_page_pool *pool);

#endif
