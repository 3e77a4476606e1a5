/* Steps a model for as long as it has work, and sleeps when it has none. */
#include "server/engine.h"

#include <stdlib.h>

struct tn_engine_thread {
    pthread_t id;
    tine_model *model;
    tn_bell *stepped;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool woken;
    bool stopping;
};

static bool await_work(tn_engine_thread *thread) {
    pthread_mutex_lock(&thread->lock);
    while (!thread->woken && !thread->stopping) {
        pthread_cond_wait(&thread->changed, &thread->lock);
    }
    thread->woken = false;
    const bool goes_on = !thread->stopping;
    pthread_mutex_unlock(&thread->lock);
    return goes_on;
}

static void *run_steps(void *user) {
    tn_engine_thread *thread = user;
    while (await_work(thread)) {
        for (bool busy = true; busy;) {
            busy = tine_model_step(thread->model);
            tn_bell_ring(thread->stepped); /* even with no step, a stream may have failed */
        }
    }
    return NULL;
}

tine_status tn_server_engine_start(tn_server_engine *out, const tn_served_model *served,
                                   int32_t queue, tn_bell *stepped, tine_error *error) {
    out->name = served->name;
    out->path = served->path.text;
    out->model = served->model;
    out->stepped = stepped;
    out->info.size = sizeof out->info;
    tine_model_describe(&out->info, out->model);
    tine_model_tokenizer(&out->tokenizer, out->model, NULL);
    out->seats = out->info.max_sequences + queue;

    tn_engine_thread *thread = malloc(sizeof *thread);
    if (!thread) {
        return TN_FAIL_MEMORY(error);
    }
    *thread = (tn_engine_thread){.model = out->model,
                                 .stepped = stepped,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER};
    const tine_status status = tn_thread_start(&thread->id, run_steps, thread, error);
    if (status != TINE_OK) {
        free(thread);
        return status;
    }
    out->thread = thread;
    return TINE_OK;
}

static void raise_flag(tn_engine_thread *thread, bool *flag) {
    pthread_mutex_lock(&thread->lock);
    *flag = true;
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->changed);
}

void tn_server_engine_wake(tn_server_engine *engine) {
    raise_flag(engine->thread, &engine->thread->woken);
}

bool tn_server_engine_take_seats(tn_server_engine *engine, int32_t count) {
    int taken = atomic_load(&engine->seats_taken);
    while (taken + count <= engine->seats) {
        if (atomic_compare_exchange_weak(&engine->seats_taken, &taken, taken + count)) {
            return true;
        }
    }
    return false;
}

void tn_server_engine_stop(tn_server_engine *engine) {
    if (engine->thread) {
        raise_flag(engine->thread, &engine->thread->stopping);
        pthread_join(engine->thread->id, NULL);
        free(engine->thread);
        engine->thread = NULL;
    }
}
