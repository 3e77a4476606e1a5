/* What a loaded model is doing and holding, and the call that empties its prefix cache. */
#include "runtime/model.h"
#include "runtime/sized.h"

static void count_memory(tine_model_stats *stats, const tine_model *model) {
    const tn_stores *stores = &model->scheduler->roster.pool.stores;
    const tine_model_info *info = &model->placement.info;
    const int64_t page_tokens = info->page_tokens;
    const bool only_windows = info->kv_bytes_per_token == 0 && model->engine.program->window > 0;
    const tn_shelf *pages = &stores->shelves[only_windows ? TN_STORE_WINDOW_PAGES : TN_STORE_PAGES];
    stats->kv_capacity_tokens = pages->stock.limit * page_tokens;
    stats->kv_used_tokens = pages->used_count * page_tokens;
    stats->kv_resident_tokens = (pages->used_count + pages->idle_count) * page_tokens;
    stats->cache_entries = stores->idle_leaves;
    stats->cache_bytes = tn_stores_idle_bytes(stores);
    stats->evicted_tokens = stores->evicted_pages * page_tokens;
    stats->device_bytes = info->weight_bytes + info->work_bytes + model->scheduler->tower_bytes;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const tn_shelf *shelf = &stores->shelves[store];
        const int32_t committed = TN_MAX(model->scheduler->committed[store], shelf->stock.reached);
        stats->device_bytes += committed * model->placement.shares[0].needs.item_bytes[store];
        stats->kv_used_bytes += shelf->used_count * shelf->item_bytes;
        stats->kv_usage =
            fmax(stats->kv_usage, (double)shelf->used_count / TN_MAX(shelf->stock.limit, 1));
    }
}

static tine_model_stats stats_of_batches(const tine_model *model) {
    const tn_share *share = &model->placement.shares[0];
    tine_model_stats stats = {.device_bytes = share->weight_bytes + share->work_bytes};
    int32_t committed[TN_STORE_COUNT];
    tn_batcher_count(&stats, committed, model->batcher);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        stats.device_bytes += committed[store] * share->needs.item_bytes[store];
    }
    return stats;
}

static tine_model_stats stats_of_requests(const tine_model *model) {
    tn_scheduler *scheduler = model->scheduler;
    const tn_roster *roster = &scheduler->roster;
    pthread_mutex_lock(&scheduler->lock);
    tine_model_stats stats = roster->totals;
    for (const tn_sequence *sequence = TAILQ_FIRST(&roster->queue); sequence;
         sequence = TAILQ_NEXT(sequence, link)) {
        const bool live = !sequence->cancelled && !sequence->answer.over;
        stats.running += sequence->slot >= 0;
        stats.waiting += sequence->slot < 0 && live;
    }
    stats.sessions = scheduler->sessions;
    count_memory(&stats, model);
    stats.image_bytes = scheduler->vision ? tn_image_cache_bytes(&scheduler->vision->cache) : 0;
    pthread_mutex_unlock(&scheduler->lock);
    return stats;
}

void tine_model_get_stats(tine_model_stats *out, tine_model *model) {
    const tine_model_stats stats =
        model->batcher ? stats_of_batches(model) : stats_of_requests(model);
    tn_sized_export(out, out->size, &stats, sizeof stats);
}

void tine_model_clear_cache(tine_model *model) {
    if (!model->scheduler) {
        return;
    }
    pthread_mutex_lock(&model->scheduler->lock);
    tn_stores_clear_cache(&model->scheduler->roster.pool.stores);
    if (model->scheduler->vision) {
        tn_image_cache_clear(&model->vision.cache);
    }
    pthread_mutex_unlock(&model->scheduler->lock);
}
