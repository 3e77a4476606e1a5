/* The items of a model's three stores: which are free, how many users each of the others has, and
 * which the prefix cache holds. A cached item stays after its last user, until it is evicted.
 *
 * A step in flight may still use an item that is given up, but whichever step gets it next runs
 * after that one. For the same reason an item may be shared as soon as its step is submitted. */
#ifndef TN_RUNTIME_STORES_H
#define TN_RUNTIME_STORES_H

#include "backend/engine.h"
#include "base/memory.h"
#include "runtime/prefix_tree.h"
#include "runtime/stock.h"

/* On what the cache holds that nothing uses. With no bytes or no entries, there is no cache. */
typedef struct tn_cache_caps {
    int64_t bytes;
    int32_t entries;
    /* Past these it only takes no more memory, as freeing a committed item gives none back. */
    int32_t items[TN_STORE_COUNT];
    int32_t marks; /* of one prompt, so that it does not evict its own snapshots */
} tn_cache_caps;

typedef struct tn_item {
    int32_t users;
    tn_prefix *prefix; /* NULL unless it is in the cache */
} tn_item;

typedef struct tn_shelf {
    tn_stock stock;
    tn_item *items;
    int64_t item_bytes;
    TAILQ_HEAD(, tn_prefix) idle; /* whose item here has no user, the next to be evicted first */
    int32_t idle_count;
    int32_t used_count;
} tn_shelf;

typedef struct tn_stores {
    tn_engine *engine;
    tn_cache_caps caps;
    tn_shelf shelves[TN_STORE_COUNT];
    tn_prefix_tree tree;
    uint64_t clock;
    int32_t idle_leaves;
    int64_t evicted_pages;
} tn_stores;

/* Free it after a failure too. */
bool tn_stores_init(tn_stores *stores, tn_engine *engine, tn_cache_caps caps);
void tn_stores_free(tn_stores *stores);

static inline bool tn_stores_cache(const tn_stores *stores) {
    return stores->caps.bytes > 0 && stores->caps.entries > 0;
}

int64_t tn_stores_idle_bytes(const tn_stores *stores);

/* Evicts until the caps hold. */
void tn_stores_trim(tn_stores *stores);
void tn_stores_clear_cache(tn_stores *stores);

/* These two are only for the thread that has the device. The first commits memory for the next
 * `count` items at once, which is quicker; a failure shows again when they are taken. */
void tn_items_expect(tn_stores *stores, tn_store store, int32_t count);
/* Gives an item with one user, evicting if need be. */
tine_status tn_item_take(int32_t *out, tn_stores *stores, tn_store store, tine_error *error);

/* Both do nothing to TN_NONE. The first returns `number`. */
int32_t tn_item_use(tn_stores *stores, tn_store store, int32_t number);
void tn_item_give_up(tn_stores *stores, tn_store store, int32_t number);

static inline tn_item *tn_item_at(const tn_stores *stores, tn_store store, int32_t number) {
    return &stores->shelves[store].items[number];
}

/* Caches an item that has a user, unless it is cached or the node has one of that store. */
void tn_item_offer(tn_stores *stores, tn_store store, int32_t number, tn_prefix *node);

/* These are for a node's window page or state, and do nothing if it has none. */

/* Makes it proof against tn_item_pass and, as a chief one, the most recently used. */
void tn_item_keep(tn_stores *stores, tn_store store, tn_prefix *node, tn_worth worth);
/* Takes it out of the cache. Its users still have it. */
void tn_item_withdraw(tn_stores *stores, tn_store store, tn_prefix *node);
/* The same unless it is kept, as a sequence has moved past it. `node` may be NULL. */
void tn_item_pass(tn_stores *stores, tn_store store, tn_prefix *node);

#endif
