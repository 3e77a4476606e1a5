/* A loaded model. */
#ifndef TN_RUNTIME_MODEL_H
#define TN_RUNTIME_MODEL_H

#include "runtime/batcher.h"
#include "runtime/intake.h"
#include "runtime/placement.h"
#include "runtime/scheduler.h"
#include "tune/tuner.h"

/* One part's share of a task that a listener hears of as a whole. */
typedef struct tn_stretch {
    const tn_listener *listener;
    double start;
    double length;
} tn_stretch;

struct tine_model {
    tine_load_options options; /* its pointers are not to be used after the load */
    tn_listener listener;
    tn_stretch loading;          /* of the part whose weights are being taken in */
    tn_listener device_listener; /* reports to that */
    tn_checkpoint checkpoint;
    tn_architecture architecture;
    tn_placement placement;
    tn_vision vision;
    tine_tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    tine_error no_tokenizer;
    tn_defaults defaults;
    tn_sequence_rules rules;
    tn_engine engine;
    tn_tuner *tuners[TN_SIDE_COUNT]; /* by part of the engine */
    /* A model that generates has the first, and any other the two after it. */
    tn_scheduler *scheduler;
    tn_batcher *batcher;
    tn_intake *intake;
};

/* Says that the model is not for the task that is `wanted`. */
tine_status tn_refuse_task(const tine_model *model, const char *wanted, tine_error *error);
tine_status tn_require_task(const tine_model *model, tn_task_kind kind, tine_error *error);

/* Takes the device, with no step in flight, until tn_model_resume. */
void tn_model_pause(tine_model *model);
void tn_model_resume(tine_model *model);

/* tine_model_load, on a machine other than this build's own. */
tine_status tn_model_load_on(tine_model **out, tn_machine machine, const char *path,
                             const tine_load_options *options, tine_error *error);

#endif
