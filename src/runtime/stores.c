/* Counts each item's users, and moves items between them, the cache and the stock. */
#include "runtime/stores.h"

#include "base/system.h"

bool tn_stores_init(tn_stores *stores, tn_engine *engine, tn_cache_caps caps) {
    *stores = (tn_stores){engine, caps, .tree.seed = tn_random_seed()};
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        tn_shelf *shelf = &stores->shelves[store];
        const int32_t count = engine->limits.items[store];
        TAILQ_INIT(&shelf->idle);
        shelf->item_bytes = (int64_t)engine->item_bytes[store];
        if (count > 0) {
            shelf->items = calloc((size_t)count, sizeof *shelf->items);
            if (!shelf->items || !tn_stock_init(&shelf->stock, count)) {
                return false;
            }
        }
    }
    return true;
}

void tn_stores_free(tn_stores *stores) {
    tn_prefix_tree_clear(&stores->tree);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        tn_stock_free(&stores->shelves[store].stock);
        free(stores->shelves[store].items);
    }
}

static void start_idling(tn_stores *stores, tn_store store, tn_prefix *node) {
    tn_shelf *shelf = &stores->shelves[store];
    if (node->held[store].worth == TN_WORTH_MINOR) {
        TAILQ_INSERT_HEAD(&shelf->idle, node, held[store].idle);
        node->held[store].idle_since = 0;
    } else {
        TAILQ_INSERT_TAIL(&shelf->idle, node, held[store].idle);
        node->held[store].idle_since = ++stores->clock;
    }
    shelf->idle_count++;
    stores->idle_leaves += store == TN_STORE_PAGES && node->children == 0;
}

static void stop_idling(tn_stores *stores, tn_store store, tn_prefix *node) {
    tn_shelf *shelf = &stores->shelves[store];
    TAILQ_REMOVE(&shelf->idle, node, held[store].idle);
    shelf->idle_count--;
    stores->idle_leaves -= store == TN_STORE_PAGES && node->children == 0;
}

static bool is_idle(const tn_stores *stores, tn_store store, const tn_prefix *node) {
    const int32_t number = node->held[store].item;
    return number != TN_NONE && tn_item_at(stores, store, number)->users == 0;
}

int32_t tn_item_use(tn_stores *stores, tn_store store, int32_t number) {
    tn_item *item = number != TN_NONE ? tn_item_at(stores, store, number) : NULL;
    if (item && item->users++ == 0) {
        stores->shelves[store].used_count++;
        if (item->prefix) {
            stop_idling(stores, store, item->prefix);
        }
    }
    return number;
}

void tn_item_give_up(tn_stores *stores, tn_store store, int32_t number) {
    tn_item *item = number != TN_NONE ? tn_item_at(stores, store, number) : NULL;
    if (!item || --item->users > 0) {
        return;
    }
    stores->shelves[store].used_count--;
    if (item->prefix) {
        start_idling(stores, store, item->prefix);
    } else {
        tn_stock_return(&stores->shelves[store].stock, number);
    }
}

void tn_item_offer(tn_stores *stores, tn_store store, int32_t number, tn_prefix *node) {
    tn_item *item = tn_item_at(stores, store, number);
    if (!item->prefix && node->held[store].item == TN_NONE) {
        item->prefix = node;
        node->held[store] = (tn_prefix_item){.item = number};
    }
}

void tn_item_keep(tn_stores *stores, tn_store store, tn_prefix *node, tn_worth worth) {
    if (worth < node->held[store].worth) {
        return;
    }
    node->held[store].worth = worth;
    if (is_idle(stores, store, node)) {
        stop_idling(stores, store, node);
        start_idling(stores, store, node);
    }
}

void tn_item_withdraw(tn_stores *stores, tn_store store, tn_prefix *node) {
    const int32_t number = node->held[store].item;
    if (number == TN_NONE) {
        return;
    }
    if (is_idle(stores, store, node)) {
        stop_idling(stores, store, node);
        tn_stock_return(&stores->shelves[store].stock, number);
    }
    tn_item_at(stores, store, number)->prefix = NULL;
    node->held[store].item = TN_NONE;
}

void tn_item_pass(tn_stores *stores, tn_store store, tn_prefix *node) {
    if (node && node->held[store].worth == TN_WORTH_PASSING) {
        tn_item_withdraw(stores, store, node);
    }
}

/* Pages are given up from the last to the first, so the oldest is nearly always a leaf. */
static tn_prefix *oldest_in(const tn_stores *stores, tn_store store) {
    tn_prefix *oldest = TAILQ_FIRST(&stores->shelves[store].idle);
    while (store == TN_STORE_PAGES && oldest && oldest->children > 0) {
        oldest = TAILQ_NEXT(oldest, held[store].idle);
    }
    return oldest;
}

/* A page takes its node with it, and all else that the node holds. */
static bool evict(tn_stores *stores, tn_store store) {
    tn_prefix *oldest = oldest_in(stores, store);
    if (!oldest) {
        return false;
    }
    tn_item_withdraw(stores, store, oldest);
    if (store == TN_STORE_PAGES) {
        tn_item_withdraw(stores, TN_STORE_WINDOW_PAGES, oldest);
        tn_item_withdraw(stores, TN_STORE_STATES, oldest);
        const tn_prefix *parent = oldest->parent;
        stores->idle_leaves += parent->children == 1 && is_idle(stores, store, parent);
        stores->evicted_pages++;
        tn_prefix_remove(&stores->tree, oldest);
    }
    return true;
}

static bool evict_from_any(tn_stores *stores) {
    tn_store chosen = TN_STORE_PAGES;
    uint64_t earliest = UINT64_MAX;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const tn_prefix *oldest = oldest_in(stores, store);
        if (oldest && oldest->held[store].idle_since < earliest) {
            earliest = oldest->held[store].idle_since;
            chosen = store;
        }
    }
    return evict(stores, chosen);
}

int64_t tn_stores_idle_bytes(const tn_stores *stores) {
    int64_t bytes = 0;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        bytes += stores->shelves[store].idle_count * stores->shelves[store].item_bytes;
    }
    return bytes;
}

void tn_stores_trim(tn_stores *stores) {
    while (stores->idle_leaves > stores->caps.entries && evict(stores, TN_STORE_PAGES)) {
    }
    while (tn_stores_idle_bytes(stores) > stores->caps.bytes && evict_from_any(stores)) {
    }
}

/* Each state in use may have a rolling snapshot, which is no reason to evict another. */
static int32_t surplus_of(const tn_stores *stores, tn_store store) {
    const tn_shelf *shelf = &stores->shelves[store];
    const int32_t rolling = store == TN_STORE_STATES ? shelf->used_count : 0;
    return TN_MAX(shelf->idle_count - rolling - stores->caps.items[store], 0);
}

void tn_items_expect(tn_stores *stores, tn_store store, int32_t count) {
    const tn_stock *stock = &stores->shelves[store].stock;
    const int32_t reach = tn_stock_reach_after(stock, count - surplus_of(stores, store));
    (void)tn_engine_commit(stores->engine, store, TN_MIN(reach, stock->limit), NULL);
}

static tine_status refuse(const tn_stores *stores, tn_store store, tine_error *error) {
    const long long count = stores->shelves[store].stock.limit;
    if (store == TN_STORE_STATES) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                       "the device has run out of memory, with only %lld recurrent states", count);
    }
    return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                   "the device has run out of memory, with %s for only %lld tokens",
                   store == TN_STORE_PAGES ? "KV" : "windowed KV",
                   count * stores->engine->backend->page_tokens);
}

/* Another process may have taken memory that the plan counted on. The stock then ends here, until
 * the device next gives an item. */
tine_status tn_item_take(int32_t *out, tn_stores *stores, tn_store store, tine_error *error) {
    tn_stock *stock = &stores->shelves[store].stock;
    const int32_t planned = stores->engine->limits.items[store];
    if (stock->returned_count == 0 && surplus_of(stores, store) > 0) {
        evict(stores, store);
    }
    if (stock->returned_count == 0 && stock->reached < planned) {
        const tine_status status =
            tn_engine_commit(stores->engine, store, stock->reached + 1, error);
        if (status != TINE_OK && status != TINE_OUT_OF_MEMORY) {
            return status;
        }
        stock->limit = status == TINE_OK ? planned : stock->reached;
    }
    if (tn_stock_available(stock) == 0 && !evict(stores, store)) {
        return refuse(stores, store, error);
    }
    *out = tn_item_use(stores, store, tn_stock_take(stock));
    return TINE_OK;
}

/* From the highest item down, so that they come back out of the stock in a row. */
void tn_stores_clear_cache(tn_stores *stores) {
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const tn_shelf *shelf = &stores->shelves[store];
        for (int32_t number = shelf->stock.reached; number-- > 0;) {
            if (shelf->items[number].prefix) {
                tn_item_withdraw(stores, store, shelf->items[number].prefix);
            }
        }
    }
    tn_prefix_tree_clear(&stores->tree);
}
