/* What a loaded model is doing and holding, and the call that empties its prefix cache. */
#include "runtime/model.h"
#include "runtime/sized.h"

void tine_model_get_stats(tine_model_stats *out, tine_model *model) {
    tn_scheduler *scheduler = model->scheduler;
    const tn_roster *roster = &scheduler->roster;
    const tn_page_pool *pool = &roster->pool;
    const tn_placement *placement = &model->placement;
    const int64_t page_tokens = placement->info.page_tokens;
    pthread_mutex_lock(&scheduler->lock);
    tine_model_stats stats = roster->totals;
    for (const tn_sequence *sequence = TAILQ_FIRST(&roster->queue); sequence;
         sequence = TAILQ_NEXT(sequence, link)) {
        const bool live = !sequence->cancelled && !sequence->answer.over;
        stats.running += sequence->slot >= 0;
        stats.waiting += sequence->slot < 0 && live;
    }
    stats.sessions = scheduler->sessions;
    stats.cache_entries = pool->idle_leaves;
    stats.kv_capacity_tokens = pool->stock.limit * page_tokens;
    stats.kv_used_tokens = pool->used_pages * page_tokens;
    stats.kv_resident_tokens = (pool->stock.limit - tn_stock_available(&pool->stock)) * page_tokens;
    stats.cache_bytes = pool->idle_pages * placement->page_bytes;
    stats.evicted_tokens = pool->evicted_pages * page_tokens;
    stats.device_bytes =
        placement->info.weight_bytes + placement->info.work_bytes +
        TN_MAX(scheduler->committed_pages, pool->stock.reached) * placement->page_bytes;
    pthread_mutex_unlock(&scheduler->lock);
    tn_sized_export(out, out->size, &stats, sizeof stats);
}

void tine_model_clear_cache(tine_model *model) {
    pthread_mutex_lock(&model->scheduler->lock);
    tn_pages_clear_cache(&model->scheduler->roster.pool);
    pthread_mutex_unlock(&model->scheduler->lock);
}
