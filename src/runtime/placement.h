/* Which device a model goes on, and how much of it the model may take. */
#ifndef TN_RUNTIME_PLACEMENT_H
#define TN_RUNTIME_PLACEMENT_H

#include "models/family.h"
#include "runtime/offload.h"
#include "runtime/store_plan.h"

/* The back ends that `cuda` and `cpu` stand for. Tests have others, on machines with no card. */
typedef struct tn_machine {
    const tn_backend *card; /* NULL if the build has none */
    const tn_backend *host;
    int32_t rung; /* for tests: `auto` splits the model there, whatever fits; 0: as it must */
} tn_machine;

/* What one part of a model has of its device. */
typedef struct tn_share {
    const char *device;
    int64_t free_bytes;
    int64_t budget_bytes;
    int64_t weight_bytes;
    int64_t work_bytes;
    int64_t tower_bytes;
    tn_store_needs needs;
} tn_share;

typedef struct tn_placement {
    tn_limits limits;
    tine_model_info info;
    tn_share shares[TN_SIDE_COUNT]; /* by part of the engine */
    int32_t share_count;
    tn_cache_caps cache;
    tn_offload offload;
    int32_t whole_rows; /* as it was asked for */
    bool fits_if_split; /* though it does not on the card that was asked for */
} tn_placement;

typedef struct tn_placing {
    const tn_architecture *architecture;
    tine_load_options options;
    tn_machine machine;
    const tn_listener *listener;        /* outlives the engine */
    int64_t tower_bytes[TN_SIDE_COUNT]; /* to leave free for a vision tower */
    int32_t whole_rows;                 /* of an image that no step may cut, or 0 */
} tn_placing;

/* Opens `engine` on the device that the options ask for, or splits it, and plans memory. A model
 * that does not fit is no failure here: `info.fits` says so. */
tine_status tn_place(tn_placement *out, tn_engine *engine, tn_placing job, tine_error *error);

/* Plans memory again, with each part where it is now. */
tine_status tn_place_again(tn_placement *placement, tn_engine *engine, tn_placing job,
                           tine_error *error);

/* The bytes of activations and scratch that a program would take on the engine's device. */
tine_status tn_estimate_work(int64_t *out, const tn_engine *engine, const tn_program *program,
                             const tn_limits *limits, tine_error *error);

/* Tells the listener what is where, if the model is split. */
void tn_announce_placement(const tn_placement *placement, const tn_listener *listener);

/* Says that the model does not fit, with the numbers and what would. */
tine_status tn_refuse_placement(const tn_placement *placement, tine_error *error);

#endif
