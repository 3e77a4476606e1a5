/* Shares the device among the threads that embed or score, and keeps a GPU busy between turns. */
#include "runtime/batcher.h"

#include <pthread.h>
#include <stdlib.h>

struct tn_batcher {
    pthread_mutex_t lock; /* of the packer and its batches; it is open while the device works */
    pthread_cond_t turn_ended;
    bool driven;
    uint64_t turns;
    int32_t pausing;    /* threads that wait to pause, ahead of any that would drive */
    tine_error failure; /* a device that has failed once is not used again */
    tn_packer packer;
    int64_t tokens;
    int64_t steps;
    int32_t committed[TN_STORE_COUNT];
};

tine_status tn_batcher_new(tn_batcher **out, tn_engine *engine, const tn_task *task,
                           const tine_model_info *info, tine_error *error) {
    tn_batcher *batcher = calloc(1, sizeof *batcher);
    if (!batcher) {
        return TN_FAIL_MEMORY(error);
    }
    pthread_mutex_init(&batcher->lock, NULL);
    pthread_cond_init(&batcher->turn_ended, NULL);
    if (!tn_packer_init(&batcher->packer, engine, task, info)) {
        tn_batcher_free(batcher);
        return TN_FAIL_MEMORY(error);
    }
    *out = batcher;
    return TINE_OK;
}

void tn_batcher_free(tn_batcher *batcher) {
    if (batcher) {
        pthread_cond_destroy(&batcher->turn_ended);
        pthread_mutex_destroy(&batcher->lock);
        tn_arena_free(&batcher->packer.arena);
        free(batcher);
    }
}

static void give_up(tn_batcher *batcher, const tine_error *cause) {
    tn_error_set(&batcher->failure, TINE_DEVICE_ERROR, "%s", cause->message);
    tn_packer_land(&batcher->packer, &batcher->failure);
}

static tine_status commit(const tn_packer *packer, tine_error *error) {
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        TN_TRY(tn_engine_commit(packer->engine, store, packer->items[store], error));
    }
    return TINE_OK;
}

static void submit(tn_batcher *batcher) {
    tn_packer *packer = &batcher->packer;
    if (batcher->failure.status != TINE_OK || !tn_packer_pack(packer)) {
        return;
    }
    batcher->tokens += packer->step.token_count;
    batcher->steps++;
    tine_error error;
    pthread_mutex_unlock(&batcher->lock);
    const tine_status room = commit(packer, &error);
    const tine_status status =
        room == TINE_OK ? tn_engine_submit(packer->engine, &packer->step, &error) : room;
    pthread_mutex_lock(&batcher->lock);
    if (room == TINE_OUT_OF_MEMORY) { /* smaller steps may still run */
        tn_packer_land(packer, &error);
    } else if (status != TINE_OK) {
        give_up(batcher, &error);
    }
}

static tine_status read_results(const tn_packer *packer, tine_error *error) {
    const tn_engine *engine = packer->engine;
    const tn_sample *samples = NULL;
    TN_TRY(engine->backend->collect(&samples, engine->device, error));
    return packer->step.output_count == 0
               ? TINE_OK
               : engine->backend->read_value(packer->results, engine->device,
                                             engine->program->result, 0, packer->step.output_count,
                                             error);
}

static void collect(tn_batcher *batcher) {
    if (batcher->packer.step.token_count == 0) {
        return;
    }
    tine_error error;
    pthread_mutex_unlock(&batcher->lock);
    const tine_status status = read_results(&batcher->packer, &error);
    pthread_mutex_lock(&batcher->lock);
    if (status == TINE_OK) {
        tn_packer_land(&batcher->packer, NULL);
    } else {
        give_up(batcher, &error);
    }
}

static void end_turn(tn_batcher *batcher) {
    tn_packer *packer = &batcher->packer;
    while (batcher->failure.status != TINE_OK && !TAILQ_EMPTY(&packer->queue)) {
        tn_packer_fail(packer, TAILQ_FIRST(&packer->queue), &batcher->failure);
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const int32_t reached = TN_MAX(packer->items[store], packer->engine->committed[store]);
        batcher->committed[store] = TN_MAX(batcher->committed[store], reached);
    }
    batcher->driven = false;
    batcher->turns++;
    pthread_cond_broadcast(&batcher->turn_ended);
}

/* On a device that runs by itself, a turn leaves the next step running. */
static void drive(tn_batcher *batcher) {
    batcher->driven = true;
    collect(batcher);
    submit(batcher);
    if (batcher->packer.engine->backend->steps_ahead == 0) {
        collect(batcher);
    }
    end_turn(batcher);
}

bool tn_batcher_step(tn_batcher *batcher, const tn_batch *batch) {
    pthread_mutex_lock(&batcher->lock);
    const bool has_work = batch ? batch->queued : tn_packer_has_work(&batcher->packer);
    for (const uint64_t turn = batcher->turns; has_work && batcher->turns == turn;) {
        if (batcher->driven || batcher->pausing > 0) {
            pthread_cond_wait(&batcher->turn_ended, &batcher->lock);
        } else {
            drive(batcher);
        }
    }
    pthread_mutex_unlock(&batcher->lock);
    return has_work;
}

void tn_batcher_offer(tn_batcher *batcher, tn_batch *batch, size_t ready) {
    pthread_mutex_lock(&batcher->lock);
    if (batch->ready == 0) {
        tn_packer_add(&batcher->packer, batch);
    }
    batch->ready = ready;
    pthread_mutex_unlock(&batcher->lock);
}

tine_status tn_batcher_poll(tine_results *out, tn_batcher *batcher, const tn_batch *batch,
                            tine_error *error) {
    pthread_mutex_lock(&batcher->lock);
    *out = batch->results;
    const tine_status status = batch->failure.status;
    if (status != TINE_OK) {
        tn_error_set(error, status, "%s", batch->failure.message);
    }
    pthread_mutex_unlock(&batcher->lock);
    return status;
}

void tn_batcher_drop(tn_batcher *batcher, tn_batch *batch) {
    pthread_mutex_lock(&batcher->lock);
    tn_packer_remove(&batcher->packer, batch);
    pthread_mutex_unlock(&batcher->lock);
}

void tn_batcher_pause(tn_batcher *batcher) {
    pthread_mutex_lock(&batcher->lock);
    batcher->pausing++;
    while (batcher->driven) {
        pthread_cond_wait(&batcher->turn_ended, &batcher->lock);
    }
    batcher->pausing--;
    batcher->driven = true;
    collect(batcher);
    pthread_mutex_unlock(&batcher->lock);
}

bool tn_batcher_is_idle(tn_batcher *batcher) {
    pthread_mutex_lock(&batcher->lock);
    const bool idle = TAILQ_EMPTY(&batcher->packer.queue);
    pthread_mutex_unlock(&batcher->lock);
    return idle;
}

void tn_batcher_resume(tn_batcher *batcher) {
    pthread_mutex_lock(&batcher->lock);
    end_turn(batcher);
    pthread_mutex_unlock(&batcher->lock);
}

void tn_batcher_count(tine_model_stats *stats, int32_t committed[TN_STORE_COUNT],
                      tn_batcher *batcher) {
    pthread_mutex_lock(&batcher->lock);
    for (const tn_batch *batch = TAILQ_FIRST(&batcher->packer.queue); batch;
         batch = TAILQ_NEXT(batch, link)) {
        const bool started = batch->packed > 0 || batch->packed_rows > 0;
        stats->running += started;
        stats->waiting += !started;
    }
    stats->prompt_tokens = batcher->tokens;
    stats->steps = batcher->steps;
    memcpy(committed, batcher->committed, sizeof batcher->committed);
    pthread_mutex_unlock(&batcher->lock);
}
