/* Measures one key: checks each candidate, times them in turn, and picks the winner. */
#ifndef TN_TUNE_RACE_H
#define TN_TUNE_RACE_H

#include "tune/keys.h"

#define TN_MAX_TIMED_RUNS 100

/* What holds from one race to the next. */
typedef struct tn_track {
    tn_engine *engine;
    const tn_listener *listener;
    double (*clock)(void);
    int32_t threads;
    int32_t warmup_runs;
    int32_t timed_runs;
    double margin;      /* as a fraction */
    double run_seconds; /* how long one timed run should be */
    size_t store_bytes; /* that trials may touch, of each store */
    double deadline;    /* by `clock`; may be INFINITY */
    int32_t filled[TN_STORE_COUNT];
    const tn_kernel *unusable; /* it has a costly setup and has failed, so it is not tried again */
} tn_track;

/* Such as a compilation, and unlike the loading of a few kernels. */
static inline bool tn_has_costly_setup(const tn_kernel *kernel) {
    return kernel->setup_seconds >= 0.5;
}

/* Leaves the key as it was if the race cannot end by the deadline. A candidate's failure is a
 * warning; only the fallback's, the device's or a lack of memory is an error. */
tine_status tn_race(tn_key *key, const tn_keys *keys, tn_track *track, tine_error *error);

/* Commits each store's first items and fills them with random numbers, unless that is done. */
tine_status tn_track_fill(tn_track *track, const int32_t items[TN_STORE_COUNT], tine_error *error);

#endif
