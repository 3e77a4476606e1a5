/* Counts each page's users, and moves pages between transcripts, the cache and the stock. */
#include "runtime/page_pool.h"

#include "base/system.h"

bool tn_page_pool_init(tn_page_pool *pool, tn_engine *engine, tn_cache_caps caps) {
    *pool = (tn_page_pool){engine, caps, .tree.seed = tn_random_seed()};
    TAILQ_INIT(&pool->idle);
    TAILQ_INIT(&pool->resting);
    pool->pages = calloc((size_t)engine->limits.items[TN_STORE_PAGES], sizeof *pool->pages);
    return pool->pages && tn_stock_init(&pool->stock, engine->limits.items[TN_STORE_PAGES]);
}

void tn_page_pool_free(tn_page_pool *pool) {
    tn_prefix_tree_clear(&pool->tree);
    tn_stock_free(&pool->stock);
    free(pool->pages);
}

static int32_t page_tokens(const tn_page_pool *pool) {
    return pool->engine->backend->page_tokens;
}

static void use(tn_page_pool *pool, int32_t number) {
    tn_page *page = &pool->pages[number];
    if (page->users++ > 0) {
        return;
    }
    pool->used_pages++;
    if (page->prefix) {
        TAILQ_REMOVE(&pool->idle, page->prefix, idle);
        pool->idle_pages--;
        pool->idle_leaves -= page->prefix->children == 0;
    }
}

static void give_up(tn_page_pool *pool, int32_t number) {
    tn_page *page = &pool->pages[number];
    if (--page->users > 0) {
        return;
    }
    pool->used_pages--;
    if (page->prefix) {
        TAILQ_INSERT_TAIL(&pool->idle, page->prefix, idle);
        pool->idle_pages++;
        pool->idle_leaves += page->prefix->children == 0;
    } else {
        tn_stock_return(&pool->stock, number);
    }
}

/* Puts a page at `index`, which is the transcript's next place or one that it has. */
static void put(tn_page_pool *pool, tn_transcript *transcript, int32_t index, int32_t number) {
    use(pool, number);
    if (index < transcript->page_count) {
        give_up(pool, transcript->pages[index]);
    } else {
        transcript->page_count++;
    }
    transcript->pages[index] = number;
}

/* Pages are given up from the last to the first, so the oldest is nearly always a leaf. */
static bool evict(tn_page_pool *pool) {
    tn_prefix *oldest = TAILQ_FIRST(&pool->idle);
    while (oldest && oldest->children > 0) {
        oldest = TAILQ_NEXT(oldest, idle);
    }
    if (!oldest) {
        return false;
    }
    TAILQ_REMOVE(&pool->idle, oldest, idle);
    pool->idle_pages--;
    pool->evicted_pages++;
    const tn_prefix *parent = oldest->parent;
    const bool bares_parent = parent->parent && parent->children == 1;
    pool->idle_leaves -= !(bares_parent && pool->pages[parent->page].users == 0);
    pool->pages[oldest->page].prefix = NULL;
    tn_stock_return(&pool->stock, oldest->page);
    tn_prefix_remove(&pool->tree, oldest);
    return true;
}

static tn_str tokens_of_page(const tn_page_pool *pool, const tn_transcript *transcript,
                             int32_t index) {
    const size_t count = (size_t)page_tokens(pool);
    return (tn_str){(const char *)(transcript->tokens + index * count), count * sizeof(int32_t)};
}

/* NULL if the cache lacks the pages before this one. */
static tn_prefix *parent_of(const tn_page_pool *pool, const tn_transcript *transcript,
                            int32_t index) {
    return index > 0 ? pool->pages[transcript->pages[index - 1]].prefix
                     : tn_prefix_find(&pool->tree, NULL, tn_buffer_str(&transcript->scope));
}

/* If another transcript got there first, this one changes over to that page and frees its own. */
static void publish_page(tn_page_pool *pool, tn_transcript *transcript, int32_t index) {
    const tn_str content = tokens_of_page(pool, transcript, index);
    tn_page *page = &pool->pages[transcript->pages[index]];
    tn_prefix *parent = parent_of(pool, transcript, index);
    if (!parent && index == 0) {
        parent = tn_prefix_add(&pool->tree, NULL, tn_buffer_str(&transcript->scope), -1);
    }
    if (!parent) {
        return;
    }
    const tn_prefix *known = tn_prefix_find(&pool->tree, parent, content);
    if (known) {
        put(pool, transcript, index, known->page);
    } else if (!page->prefix) {
        page->prefix = tn_prefix_add(&pool->tree, parent, content, transcript->pages[index]);
    }
    if (index == 0 && parent->children == 0) {
        tn_prefix_remove(&pool->tree, parent);
    }
}

static void publish(tn_page_pool *pool, tn_transcript *transcript) {
    const bool caches = pool->caps.idle_pages > 0 && pool->caps.entries > 0;
    const int32_t whole = TN_MIN(transcript->computed, transcript->token_count) / page_tokens(pool);
    while (caches && transcript->published < whole) {
        publish_page(pool, transcript, transcript->published++);
    }
}

void tn_pages_catch_up(tn_page_pool *pool, tn_transcript *transcript, int32_t most) {
    const int32_t size = page_tokens(pool);
    publish(pool, transcript);
    for (int32_t index = transcript->computed / size; index < most / size; index++) {
        const tn_prefix *parent = parent_of(pool, transcript, index);
        const tn_prefix *next =
            parent ? tn_prefix_find(&pool->tree, parent, tokens_of_page(pool, transcript, index))
                   : NULL;
        if (!next) {
            return;
        }
        put(pool, transcript, index, next->page);
        transcript->published = index + 1;
        transcript->computed = (index + 1) * size;
    }
}

static bool is_shared(const tn_page_pool *pool, const tn_transcript *transcript, int32_t index) {
    const tn_page *page =
        index < transcript->page_count ? &pool->pages[transcript->pages[index]] : NULL;
    return page && (page->users > 1 || page->prefix);
}

int32_t tn_pages_wanted(const tn_page_pool *pool, const tn_transcript *transcript, int32_t length) {
    const int32_t size = page_tokens(pool);
    return TN_MAX(TN_DIVIDE_UP(length, size) - transcript->page_count, 0) +
           is_shared(pool, transcript, transcript->computed / size);
}

static tine_status commit(tn_engine *engine, int32_t count, tine_error *error) {
    TN_TRY(tn_engine_commit(engine, TN_STORE_PAGES, count, error));
    return tn_engine_commit(engine, TN_STORE_WINDOW_PAGES, count, error);
}

/* Another process may have taken memory that the plan counted on. The stock then ends here, until
 * the device next gives a page. */
static tine_status take(int32_t *out, tn_page_pool *pool, tine_error *error) {
    tn_stock *stock = &pool->stock;
    const int32_t planned = pool->engine->limits.items[TN_STORE_PAGES];
    if (stock->returned_count == 0 && pool->idle_pages > pool->caps.idle_pages) {
        evict(pool);
    }
    if (stock->returned_count == 0 && stock->reached < planned) {
        const tine_status status = commit(pool->engine, stock->reached + 1, error);
        if (status != TINE_OK && status != TINE_OUT_OF_MEMORY) {
            return status;
        }
        stock->limit = status == TINE_OK ? planned : stock->reached;
    }
    while (tn_stock_available(stock) == 0) {
        if (!evict(pool) && !tn_pages_reclaim(pool)) {
            return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                           "the device has run out of memory, with KV for only %lld tokens",
                           (long long)stock->limit * page_tokens(pool));
        }
    }
    *out = tn_stock_take(stock);
    return TINE_OK;
}

static tine_status make_own(tn_page_pool *pool, tn_transcript *transcript, int32_t index,
                            tine_error *error) {
    const tn_engine *engine = pool->engine;
    const int32_t shared = transcript->pages[index];
    int32_t own = 0;
    const tine_status status = take(&own, pool, error);
    if (status == TINE_OUT_OF_MEMORY && !is_shared(pool, transcript, index)) {
        return TINE_OK; /* the search for a page took this one from its other users */
    }
    TN_TRY(status);
    put(pool, transcript, index, own);
    transcript->published = TN_MIN(transcript->published, index);
    tine_status copied = TINE_OK;
    for (tn_store store = 0; store < TN_STORE_STATES && copied == TINE_OK; store++) {
        copied = engine->backend->copy_page(engine->device, store, own, shared, error);
    }
    if (copied != TINE_OK) {
        transcript->computed = index * page_tokens(pool);
    }
    return copied;
}

tine_status tn_pages_provide(tn_page_pool *pool, tn_transcript *transcript, int32_t length,
                             tine_error *error) {
    const int32_t wanted = tn_pages_wanted(pool, transcript, length);
    if (wanted > 1) { /* committing is quicker all at once; a failure shows again below */
        const int32_t evictable = TN_MAX(pool->idle_pages - pool->caps.idle_pages, 0);
        const int32_t reach = tn_stock_reach_after(&pool->stock, wanted - evictable);
        (void)commit(pool->engine, TN_MIN(reach, pool->stock.limit), NULL);
    }
    const int32_t first = transcript->computed / page_tokens(pool);
    if (is_shared(pool, transcript, first)) {
        TN_TRY(make_own(pool, transcript, first, error));
    }
    while (transcript->page_count < TN_DIVIDE_UP(length, page_tokens(pool))) {
        int32_t fresh = 0;
        TN_TRY(take(&fresh, pool, error));
        put(pool, transcript, transcript->page_count, fresh);
    }
    return TINE_OK;
}

void tn_pages_release(tn_page_pool *pool, tn_transcript *transcript) {
    tn_pages_wake(pool, transcript);
    publish(pool, transcript);
    while (transcript->page_count > 0) {
        give_up(pool, transcript->pages[--transcript->page_count]);
    }
    transcript->computed = transcript->published = 0;
    while (((pool->caps.strict && pool->idle_pages > pool->caps.idle_pages) ||
            pool->idle_leaves > pool->caps.entries) &&
           evict(pool)) {
    }
}

void tn_pages_rest(tn_page_pool *pool, tn_transcript *transcript) {
    publish(pool, transcript);
    if (transcript->page_count > 0 && !transcript->resting) {
        TAILQ_INSERT_TAIL(&pool->resting, transcript, rest);
        transcript->resting = true;
        pool->resting_pages += transcript->page_count;
    }
}

void tn_pages_wake(tn_page_pool *pool, tn_transcript *transcript) {
    if (transcript->resting) {
        TAILQ_REMOVE(&pool->resting, transcript, rest);
        transcript->resting = false;
        pool->resting_pages -= transcript->page_count;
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
    for (int32_t i = 0; i < TN_DIVIDE_UP(original->computed, page_tokens(pool)); i++) {
        put(pool, copy, i, original->pages[i]);
    }
    copy->scope.data[0] = original->scope.data[0];
    copy->computed = original->computed;
    copy->published = original->published;
    tn_pages_rest(pool, copy);
}

/* From the highest page down, so that they come back out of the stock in a row. */
void tn_pages_clear_cache(tn_page_pool *pool) {
    for (int32_t number = pool->stock.reached; number-- > 0;) {
        tn_page *page = &pool->pages[number];
        if (page->prefix && page->users == 0) {
            tn_stock_return(&pool->stock, number);
        }
        page->prefix = NULL;
    }
    TAILQ_INIT(&pool->idle);
    pool->idle_pages = pool->idle_leaves = 0;
    tn_prefix_tree_clear(&pool->tree);
}
