/* Moves items between transcripts and the prefix cache. A *boundary* is a count of whole pages. */
#include "runtime/page_pool.h"

bool tn_page_pool_init(tn_page_pool *pool, tn_engine *engine, tn_cache_caps caps,
                       int32_t prefill_chunk) {
    *pool =
        (tn_page_pool){.chunk_pages = TN_DIVIDE_UP(prefill_chunk, engine->backend->page_tokens)};
    TAILQ_INIT(&pool->resting);
    return tn_stores_init(&pool->stores, engine, caps);
}

void tn_page_pool_free(tn_page_pool *pool) {
    tn_stores_free(&pool->stores);
}

static int32_t page_tokens(const tn_page_pool *pool) {
    return pool->stores.engine->backend->page_tokens;
}

static int32_t window_reach(const tn_page_pool *pool) {
    return tn_window_reach(pool->stores.engine->program->window, page_tokens(pool));
}

/* Every model has pages, if only of no bytes, since the cache's nodes hang on them. */
static bool has(const tn_page_pool *pool, tn_store store) {
    return pool->stores.shelves[store].items != NULL;
}

/* The node of one of its pages, or NULL. */
static tn_prefix *node_at(const tn_page_pool *pool, const tn_transcript *transcript,
                          int32_t index) {
    const int32_t page = tn_table_at(&transcript->tables[TN_STORE_PAGES], index);
    return page != TN_NONE ? tn_item_at(&pool->stores, TN_STORE_PAGES, page)->prefix : NULL;
}

/* Hands one use of an item to the table, at its next place or one that it has. */
static void put(tn_page_pool *pool, tn_transcript *transcript, tn_store store, int32_t index,
                int32_t number) {
    tn_table *table = &transcript->tables[store];
    tn_item_give_up(&pool->stores, store, tn_table_at(table, index));
    table->items[index] = number;
    table->end = TN_MAX(table->end, index + 1);
}

static void put_cached(tn_page_pool *pool, tn_transcript *transcript, tn_store store, int32_t index,
                       const tn_prefix *node) {
    put(pool, transcript, store, index, tn_item_use(&pool->stores, store, node->held[store].item));
}

/* Hands one use of a state to `place`. */
static void put_state(tn_page_pool *pool, int32_t *place, int32_t number) {
    tn_item_give_up(&pool->stores, TN_STORE_STATES, *place);
    *place = number;
}

/* Gives up the window pages that the rows from a boundary on do not read. */
static void slide_window(tn_page_pool *pool, tn_transcript *transcript, int32_t boundary) {
    const tn_store store = TN_STORE_WINDOW_PAGES;
    tn_table *table = &transcript->tables[store];
    for (; has(pool, store) && table->first < boundary - window_reach(pool); table->first++) {
        if (table->first < table->end) {
            tn_item_pass(&pool->stores, store, node_at(pool, transcript, table->first));
        }
        put(pool, transcript, store, table->first, TN_NONE);
    }
}

/* By its branch, or one of its first `count` marks. */
static bool is_marked(const tn_page_pool *pool, const tn_transcript *transcript, int32_t boundary,
                      int32_t count) {
    const tn_marks *marks = &transcript->marks;
    bool marked = boundary == transcript->branch;
    for (int32_t i = 0; i < TN_MIN(marks->count, count) && !marked; i++) {
        marked = marks->positions[i] / page_tokens(pool) == boundary;
    }
    return marked;
}

/* Has the cache keep what there is of the snapshot at a boundary. */
static void keep_snapshot(tn_page_pool *pool, const tn_transcript *transcript, int32_t boundary,
                          tn_worth worth) {
    tn_prefix *node = node_at(pool, transcript, boundary - 1);
    if (!node) {
        return;
    }
    tn_item_keep(&pool->stores, TN_STORE_STATES, node, worth);
    const int32_t first = TN_MAX(boundary - window_reach(pool), 0);
    for (int32_t index = boundary; index-- > first; node = node->parent) {
        const int32_t own = tn_table_at(&transcript->tables[TN_STORE_WINDOW_PAGES], index);
        if (own != TN_NONE) {
            tn_item_offer(&pool->stores, TN_STORE_WINDOW_PAGES, own, node);
        }
        tn_item_keep(&pool->stores, TN_STORE_WINDOW_PAGES, node, worth);
    }
}

static tn_str content_of(tn_page_key *room, const tn_page_pool *pool,
                         const tn_transcript *transcript, int32_t index) {
    const int32_t count = page_tokens(pool);
    return tn_page_content(room, &transcript->images, transcript->tokens, index * count, count);
}

static tn_prefix *find_page(const tn_page_pool *pool, const tn_prefix *parent,
                            const tn_transcript *transcript, int32_t index) {
    tn_page_key room;
    return tn_prefix_find(&pool->stores.tree, parent, content_of(&room, pool, transcript, index));
}

/* NULL if the cache lacks the pages before this one. */
static tn_prefix *parent_of(const tn_page_pool *pool, const tn_transcript *transcript,
                            int32_t index) {
    return index > 0 ? node_at(pool, transcript, index - 1)
                     : tn_prefix_find(&pool->stores.tree, NULL, tn_buffer_str(&transcript->scope));
}

static tn_prefix *find_or_add_node(tn_page_pool *pool, const tn_transcript *transcript,
                                   int32_t index) {
    tn_prefix_tree *tree = &pool->stores.tree;
    tn_page_key room;
    const tn_str content = content_of(&room, pool, transcript, index);
    tn_prefix *parent = parent_of(pool, transcript, index);
    if (!parent && index == 0) {
        parent = tn_prefix_add(tree, NULL, tn_buffer_str(&transcript->scope));
    }
    if (!parent) {
        return NULL;
    }
    tn_prefix *node = tn_prefix_find(tree, parent, content);
    if (!node && !node_at(pool, transcript, index)) {
        node = tn_prefix_add(tree, parent, content);
    }
    if (index == 0 && parent->children == 0) {
        tn_prefix_remove(tree, parent);
    }
    return node;
}

static void pass_rolling_state(tn_page_pool *pool, const tn_transcript *transcript) {
    tn_item_pass(&pool->stores, TN_STORE_STATES,
                 node_at(pool, transcript, transcript->rolling - 1));
}

/* If another transcript got there first, this one changes over to those pages and frees its own. */
static void publish_page(tn_page_pool *pool, tn_transcript *transcript, int32_t index) {
    tn_stores *stores = &pool->stores;
    tn_prefix *node = find_or_add_node(pool, transcript, index);
    if (!node) {
        return;
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const int32_t own = tn_table_at(&transcript->tables[store], index);
        if (own != TN_NONE) {
            tn_item_offer(stores, store, own, node);
        }
        if (own != TN_NONE && store != TN_STORE_STATES && node->held[store].item != TN_NONE) {
            put_cached(pool, transcript, store, index, node);
        }
    }
    if (is_marked(pool, transcript, index + 1, stores->caps.marks)) {
        const bool is_chief = is_marked(pool, transcript, index + 1, TN_CHIEF_MARKS);
        keep_snapshot(pool, transcript, index + 1, is_chief ? TN_WORTH_CHIEF : TN_WORTH_MINOR);
    }
    const bool has_own_state = tn_table_at(&transcript->tables[TN_STORE_STATES], index) != TN_NONE;
    if ((has_own_state || !has(pool, TN_STORE_STATES)) && transcript->rolling != index + 1) {
        pass_rolling_state(pool, transcript);
        transcript->rolling = index + 1;
    }
}

/* Its last step has been submitted, so what that writes may be shared, and what it reads reused. */
static void settle(tn_page_pool *pool, tn_transcript *transcript) {
    const int32_t size = page_tokens(pool);
    const int32_t known = TN_MIN(transcript->computed, transcript->token_count);
    while (tn_stores_cache(&pool->stores) && transcript->published < known / size) {
        publish_page(pool, transcript, transcript->published++);
    }
    const int32_t before_last_row = TN_MAX(known - 1, 0) / size;
    slide_window(pool, transcript, before_last_row);
    tn_table *snapshots = &transcript->tables[TN_STORE_STATES];
    const int32_t nearest = tn_table_at(snapshots, before_last_row - 1);
    if (!transcript->may_go_back) {
        put_state(pool, &transcript->earlier_state, TN_NONE);
    } else if (nearest != TN_NONE) {
        put_state(pool, &transcript->earlier_state,
                  tn_item_use(&pool->stores, TN_STORE_STATES, nearest));
        transcript->earlier_position = before_last_row * size;
    }
    for (; snapshots->first < snapshots->end; snapshots->first++) {
        put(pool, transcript, TN_STORE_STATES, snapshots->first, TN_NONE);
    }
}

static void resume_at(tn_page_pool *pool, tn_transcript *transcript, int32_t boundary) {
    const tn_prefix *node = NULL;
    const int32_t start = transcript->computed / page_tokens(pool);
    slide_window(pool, transcript, boundary);
    for (int32_t index = start; index < boundary; index++) {
        node = find_page(pool, parent_of(pool, transcript, index), transcript, index);
        put_cached(pool, transcript, TN_STORE_PAGES, index, node);
        if (index >= boundary - window_reach(pool)) {
            put_cached(pool, transcript, TN_STORE_WINDOW_PAGES, index, node);
        }
        if (index + 1 < boundary && is_marked(pool, transcript, index + 1, TN_CHIEF_MARKS)) {
            keep_snapshot(pool, transcript, index + 1, TN_WORTH_CHIEF);
        }
        if (index + 1 == boundary) {
            put_state(
                pool, &transcript->state,
                tn_item_use(&pool->stores, TN_STORE_STATES, node->held[TN_STORE_STATES].item));
        }
    }
    put_state(pool, &transcript->earlier_state, TN_NONE);
    transcript->published = boundary;
    transcript->computed = boundary * page_tokens(pool);
}

void tn_pages_catch_up(tn_page_pool *pool, tn_transcript *transcript, int32_t most) {
    settle(pool, transcript);
    const int32_t start = transcript->computed / page_tokens(pool);
    const tn_prefix *node = parent_of(pool, transcript, start);
    int32_t furthest = start;
    int32_t past_gap = 0; /* the first boundary whose window is clear of all missing pages */
    for (int32_t index = start; node && index < most / page_tokens(pool); index++) {
        node = find_page(pool, node, transcript, index);
        if (!node) {
            break;
        }
        transcript->branch = index + 1;
        if (node->held[TN_STORE_WINDOW_PAGES].item == TN_NONE) {
            past_gap = index + 1 + window_reach(pool);
        }
        if (index + 1 >= past_gap &&
            (node->held[TN_STORE_STATES].item != TN_NONE || !has(pool, TN_STORE_STATES))) {
            furthest = index + 1;
        }
    }
    if (furthest > start) {
        resume_at(pool, transcript, furthest);
    }
    tn_stores_trim(&pool->stores);
}

static bool is_shared(const tn_page_pool *pool, tn_store store, int32_t number) {
    const tn_item *item = number != TN_NONE ? tn_item_at(&pool->stores, store, number) : NULL;
    return item && (item->users > 1 || item->prefix);
}

static bool writes_shared_page(const tn_page_pool *pool, const tn_transcript *transcript,
                               tn_store store) {
    const int32_t index = transcript->computed / page_tokens(pool);
    return is_shared(pool, store, tn_table_at(&transcript->tables[store], index));
}

static int32_t pages_wanted(const tn_page_pool *pool, const tn_transcript *transcript,
                            tn_store store, int32_t length) {
    const int32_t missing = TN_DIVIDE_UP(length, page_tokens(pool)) - transcript->tables[store].end;
    return has(pool, store) ? TN_MAX(missing, 0) + writes_shared_page(pool, transcript, store) : 0;
}

static bool needs_state(const tn_page_pool *pool, const tn_transcript *transcript) {
    return has(pool, TN_STORE_STATES) &&
           (transcript->state == TN_NONE || is_shared(pool, TN_STORE_STATES, transcript->state));
}

static int32_t held_count(const tn_transcript *transcript, tn_store store) {
    return store == TN_STORE_STATES
               ? (transcript->state != TN_NONE) + (transcript->earlier_state != TN_NONE)
               : transcript->tables[store].end - transcript->tables[store].first;
}

bool tn_demand_add(tn_demand *demand, const tn_page_pool *pool, const tn_transcript *transcript,
                   int32_t length) {
    const int32_t pages = pages_wanted(pool, transcript, TN_STORE_PAGES, length);
    const int32_t windows = pages_wanted(pool, transcript, TN_STORE_WINDOW_PAGES, length);
    const int32_t growth =
        window_reach(pool) + TN_OPEN_WINDOW_PAGES - held_count(transcript, TN_STORE_WINDOW_PAGES);
    const int32_t lasting = TN_MIN(windows, TN_MAX(growth, 0));
    demand->items[TN_STORE_PAGES] += pages;
    demand->items[TN_STORE_WINDOW_PAGES] += lasting;
    demand->items[TN_STORE_STATES] += needs_state(pool, transcript);
    demand->passing += windows - lasting;
    return pages > 0 || windows > 0 || needs_state(pool, transcript);
}

bool tn_demand_fits(const tn_demand *demand, const tn_page_pool *pool) {
    bool fits = true;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const tn_shelf *shelf = &pool->stores.shelves[store];
        const int32_t busy = TN_MAX(shelf->used_count - pool->resting_items[store], 0);
        const int32_t passing =
            store == TN_STORE_WINDOW_PAGES ? TN_MIN(demand->passing, pool->chunk_pages) : 0;
        fits = fits && busy + demand->items[store] + passing <= shelf->stock.limit;
    }
    return fits;
}

static tine_status take(int32_t *out, tn_page_pool *pool, tn_store store, tine_error *error) {
    tine_status status = TINE_OK;
    do {
        status = tn_item_take(out, &pool->stores, store, error);
    } while (status == TINE_OUT_OF_MEMORY && tn_pages_reclaim(pool));
    return status;
}

/* Gives an item to write in place of a shared one: a new one, or if there is none the same, once
 * the search has taken it from its other users. */
static tine_status take_instead(int32_t *out, tn_page_pool *pool, tn_store store, int32_t shared,
                                tine_error *error) {
    const tine_status status = take(out, pool, store, error);
    if (status != TINE_OUT_OF_MEMORY || shared == TN_NONE) {
        return status;
    }
    const tn_item *item = tn_item_at(&pool->stores, store, shared);
    if (item->users == 1 && item->prefix && store != TN_STORE_PAGES) {
        tn_item_withdraw(&pool->stores, store, item->prefix);
    }
    *out = shared;
    return is_shared(pool, store, shared) ? status : TINE_OK;
}

static tine_status make_own(tn_page_pool *pool, tn_transcript *transcript, tn_store store,
                            tine_error *error) {
    const tn_engine *engine = pool->stores.engine;
    const int32_t index = transcript->computed / page_tokens(pool);
    const int32_t shared = transcript->tables[store].items[index];
    int32_t own = TN_NONE;
    TN_TRY(take_instead(&own, pool, store, shared, error));
    transcript->published = TN_MIN(transcript->published, index);
    if (own == shared) {
        return TINE_OK;
    }
    const tine_status status =
        engine->backend->copy_page(engine->device, store, own, shared, error);
    if (status == TINE_OK) {
        put(pool, transcript, store, index, own);
    } else {
        tn_item_give_up(&pool->stores, store, own);
    }
    return status;
}

static tine_status provide_pages(tn_page_pool *pool, tn_transcript *transcript, tn_store store,
                                 int32_t length, tine_error *error) {
    const tn_table *table = &transcript->tables[store];
    const int32_t wanted = pages_wanted(pool, transcript, store, length);
    if (wanted > 1) {
        tn_items_expect(&pool->stores, store, wanted);
    }
    if (writes_shared_page(pool, transcript, store)) {
        TN_TRY(make_own(pool, transcript, store, error));
    }
    while (wanted > 0 && table->end < TN_DIVIDE_UP(length, page_tokens(pool))) {
        int32_t fresh = TN_NONE;
        TN_TRY(take(&fresh, pool, store, error));
        put(pool, transcript, store, table->end, fresh);
    }
    return TINE_OK;
}

/* One that a step can do without, so no session is robbed for it. TN_NONE if there is none. */
static int32_t spare_state(tn_page_pool *pool) {
    int32_t state = TN_NONE;
    return tn_item_take(&state, &pool->stores, TN_STORE_STATES, NULL) == TINE_OK ? state : TN_NONE;
}

/* It holds on to the state that the step starts from, or another sequence might write there. */
static tine_status provide_state(tn_page_pool *pool, tn_transcript *transcript, tine_error *error) {
    put_state(pool, &transcript->earlier_state, TN_NONE);
    int32_t next = transcript->state;
    if (needs_state(pool, transcript)) {
        TN_TRY(take_instead(&next, pool, TN_STORE_STATES, transcript->state, error));
    } else if (transcript->may_go_back) {
        next = spare_state(pool);
    }
    if (next != TN_NONE && next != transcript->state) {
        transcript->earlier_state = transcript->state;
        transcript->earlier_position = transcript->computed;
        transcript->state = next;
    }
    return TINE_OK;
}

tine_status tn_pages_provide(tn_page_pool *pool, tn_transcript *transcript, int32_t length,
                             bool may_go_back, tine_error *error) {
    if (transcript->computed == transcript->branch * page_tokens(pool)) {
        /* It may be another's rolling one. */
        keep_snapshot(pool, transcript, transcript->branch, TN_WORTH_CHIEF);
    }
    TN_TRY(provide_pages(pool, transcript, TN_STORE_PAGES, length, error));
    TN_TRY(provide_pages(pool, transcript, TN_STORE_WINDOW_PAGES, length, error));
    transcript->may_go_back = may_go_back;
    return has(pool, TN_STORE_STATES) ? provide_state(pool, transcript, error) : TINE_OK;
}

void tn_pages_plan_snapshots(tn_page_pool *pool, tn_transcript *transcript, int32_t position) {
    const int32_t size = page_tokens(pool);
    const int32_t length = transcript->computed;
    tn_table *table = &transcript->tables[TN_STORE_STATES];
    if (!has(pool, TN_STORE_STATES)) {
        return;
    }
    table->first = position / size;
    table->end = TN_DIVIDE_UP(length, size);
    if (length / size > table->first) { /* or the next one might evict a mark's */
        pass_rolling_state(pool, transcript);
    }
    /* The latest first, as it saves the most when states are few. */
    for (int32_t boundary = table->end; boundary > table->first; boundary--) {
        const bool caches = tn_stores_cache(&pool->stores) &&
                            (boundary == length / size ||
                             is_marked(pool, transcript, boundary, pool->stores.caps.marks));
        const bool goes_back = transcript->may_go_back && boundary == (length - 1) / size;
        const bool wanted = boundary * size <= length && (caches || goes_back);
        table->items[boundary - 1] = wanted ? spare_state(pool) : TN_NONE;
    }
}

void tn_pages_go_back(tn_page_pool *pool, tn_transcript *transcript) {
    const int32_t size = page_tokens(pool);
    const int32_t last_row = transcript->computed - 1;
    if (!has(pool, TN_STORE_STATES)) {
        transcript->computed = last_row;
    } else if (transcript->earlier_state != TN_NONE &&
               transcript->earlier_position / size == last_row / size) {
        put_state(pool, &transcript->state, transcript->earlier_state);
        transcript->earlier_state = TN_NONE;
        transcript->computed = transcript->earlier_position;
    } else {
        tn_pages_release(pool, transcript);
    }
}

/* From the last page to the first, so that eviction leaves the snapshots of a shorter prefix. */
void tn_pages_release(tn_page_pool *pool, tn_transcript *transcript) {
    tn_pages_wake(pool, transcript);
    settle(pool, transcript);
    put_state(pool, &transcript->state, TN_NONE);
    put_state(pool, &transcript->earlier_state, TN_NONE);
    /* One that has only followed another would keep each of that one's rolling snapshots. */
    const bool has_run = transcript->rolling > 0 || transcript->computed % page_tokens(pool) > 0;
    for (int32_t index = transcript->tables[TN_STORE_PAGES].end; index-- > 0;) {
        if (has_run && (index + 1 == transcript->rolling ||
                        is_marked(pool, transcript, index + 1, TN_CHIEF_MARKS))) {
            keep_snapshot(pool, transcript, index + 1, TN_WORTH_CHIEF);
        }
        for (tn_store store = TN_STORE_STATES; store-- > 0;) {
            tn_item_give_up(&pool->stores, store, tn_table_at(&transcript->tables[store], index));
        }
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        transcript->tables[store].first = transcript->tables[store].end = 0;
    }
    transcript->computed = transcript->published = transcript->rolling = transcript->branch = 0;
    tn_stores_trim(&pool->stores);
}

static void count_resting(tn_page_pool *pool, tn_transcript *transcript, bool resting) {
    transcript->resting = resting;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        pool->resting_items[store] += (resting ? 1 : -1) * held_count(transcript, store);
    }
}

void tn_pages_rest(tn_page_pool *pool, tn_transcript *transcript) {
    settle(pool, transcript);
    tn_stores_trim(&pool->stores);
    if (transcript->tables[TN_STORE_PAGES].end > 0 && !transcript->resting) {
        TAILQ_INSERT_TAIL(&pool->resting, transcript, rest);
        count_resting(pool, transcript, true);
    }
}

void tn_pages_wake(tn_page_pool *pool, tn_transcript *transcript) {
    if (transcript->resting) {
        TAILQ_REMOVE(&pool->resting, transcript, rest);
        count_resting(pool, transcript, false);
    }
}

bool tn_pages_reclaim(tn_page_pool *pool) {
    tn_transcript *oldest = TAILQ_FIRST(&pool->resting);
    if (oldest) {
        tn_pages_release(pool, oldest);
    }
    return oldest != NULL;
}

void tn_pages_fork(tn_page_pool *pool, tn_transcript *copy, const tn_transcript *original) {
    tn_stores *stores = &pool->stores;
    const int32_t pages = TN_DIVIDE_UP(original->computed, page_tokens(pool));
    for (tn_store store = 0; store < TN_STORE_STATES && has(pool, store); store++) {
        const tn_table *table = &original->tables[store];
        for (int32_t index = 0; index < pages; index++) {
            put(pool, copy, store, index, tn_item_use(stores, store, tn_table_at(table, index)));
        }
        copy->tables[store].first = table->first;
    }
    copy->state = tn_item_use(stores, TN_STORE_STATES, original->state);
    copy->earlier_state = tn_item_use(stores, TN_STORE_STATES, original->earlier_state);
    copy->earlier_position = original->earlier_position;
    copy->may_go_back = original->may_go_back;
    copy->scope.data[0] = original->scope.data[0];
    copy->computed = original->computed;
    copy->published = original->published;
    tn_pages_rest(pool, copy);
}
