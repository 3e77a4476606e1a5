/* A loaded model, the thread that runs its steps, and the count of answers that it has taken on. */
#ifndef TN_SERVER_ENGINE_H
#define TN_SERVER_ENGINE_H

#include <stdatomic.h>

#include "server/metrics.h"
#include "server/server.h"
#include "server/workers.h"

typedef struct tn_engine_thread tn_engine_thread;

typedef struct tn_server_engine {
    const char *name;
    const char *path;
    tine_model *model;
    const tine_tokenizer *tokenizer; /* NULL if the model runs on token ids alone */
    tine_model_info info;
    int32_t seats; /* answers that may be running or waiting */
    atomic_int seats_taken;
    tn_engine_thread *thread;
    tn_bell *stepped;
    /* The event loop's own. */
    bool broken;
    tn_model_metrics metrics;
} tn_server_engine;

/* `stepped` rings after each step. */
tine_status tn_server_engine_start(tn_server_engine *out, const tn_served_model *served,
                                   int32_t queue, tn_bell *stepped, tine_error *error);

/* Says that a stream was opened or closed. */
void tn_server_engine_wake(tn_server_engine *engine);

/* Takes all of the seats or none. Any thread may call. */
bool tn_server_engine_take_seats(tn_server_engine *engine, int32_t count);

/* Close the streams first. Does nothing to an engine that is all zeros. */
void tn_server_engine_stop(tn_server_engine *engine);

#endif
