/* A loaded model. */
#ifndef TN_RUNTIME_MODEL_H
#define TN_RUNTIME_MODEL_H

#include "runtime/placement.h"
#include "runtime/scheduler.h"
#include "tune/tuner.h"

struct tine_model {
    tine_load_options options; /* its pointers are not to be used after the load */
    tn_listener listener;
    tn_checkpoint checkpoint;
    tn_architecture architecture;
    tn_placement placement;
    tine_tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    tine_error no_tokenizer;
    tn_defaults defaults;
    tn_sequence_rules rules;
    tn_engine engine;
    tn_tuner *tuner;
    tn_scheduler *scheduler;
};

#endif
