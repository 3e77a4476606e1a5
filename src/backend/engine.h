/* A program on a device: opens the back end, and keeps a plan for each shape of step. */
#ifndef TN_BACKEND_ENGINE_H
#define TN_BACKEND_ENGINE_H

#include "backend/backend.h"
#include "program/cut.h"

/* Picks among a problem's candidates, by index. `estimated` is the one that estimates favour. */
typedef struct tn_chooser {
    int (*choose)(const tn_choice *candidates, int count, int estimated, void *user);
    /* Hears that a choice other than the estimate's failed to launch. May be NULL. */
    void (*reject)(const tn_choice *choice, const tine_error *cause, void *user);
    void *user;
} tn_chooser;

/* Start from {0}; close it after a failure too. Slots, pages and results are reached through
 * `backend` and `device`. */
typedef struct tn_engine {
    const tn_backend *backend;
    void *device;
    const tn_program *program;
    tn_limits limits;                  /* rounded */
    struct tn_engine *parts;           /* NULL unless it is split: see backend/split.h */
    size_t item_bytes[TN_STORE_COUNT]; /* over all its parts */
    int32_t committed[TN_STORE_COUNT];
    tn_chooser chooser; /* unset: the estimates decide */
    tn_choice *choices; /* of all the plans */
    tn_plan plans[TN_MAX_PLANS];
    uint64_t last_used[TN_MAX_PLANS];
    uint64_t clock;
} tn_engine;

/* An engine that is not split is its own one part. */
static inline int32_t tn_part_count(const tn_engine *engine) {
    return engine->parts ? TN_SIDE_COUNT : 1;
}

static inline tn_engine *tn_part(tn_engine *engine, int32_t index) {
    return engine->parts ? &engine->parts[index] : engine;
}

tine_status tn_engine_open(tn_engine *engine, const tn_backend *backend,
                           const tn_device_options *options, tine_error *error);
void tn_engine_close(tn_engine *engine);

/* The scratch that any candidate may need. Refuses, by name, an op that the back end lacks. */
tine_status tn_engine_scratch(size_t *out, const tn_engine *engine, const tn_program *program,
                              const tn_limits *limits, tine_error *error);

/* The limits allow no more sequences or outputs than tokens. */
void tn_engine_assign(tn_engine *engine, const tn_program *program, const tn_limits *limits);

/* Gives the device the assigned program's weights. */
tine_status tn_engine_prepare(tn_engine *engine, tine_error *error);

/* The choice for each op at a shape, as the chooser has it now. */
void tn_engine_resolve(tn_choice *out, const tn_engine *engine, const tn_shape *shape);

/* Drops every plan, so that the chooser is asked again. */
void tn_engine_set_chooser(tn_engine *engine, tn_chooser chooser);

/* The memory that one item of a store takes on a back end. */
size_t tn_item_bytes(const tn_backend *backend, const tn_program *program, tn_store store);

tine_status tn_engine_commit(tn_engine *engine, tn_store store, int32_t count, tine_error *error);
tn_shape tn_engine_shape_of(const tn_engine *engine, const tn_step *step);
const tn_plan *tn_engine_plan(tn_engine *engine, const tn_step *step);
tine_status tn_engine_submit(tn_engine *engine, const tn_step *step, tine_error *error);

#endif
