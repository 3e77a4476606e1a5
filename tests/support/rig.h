/* Runs a program step by step, with no runtime: each sequence owns a slot and scattered pages. */
#ifndef TN_TESTS_RIG_H
#define TN_TESTS_RIG_H

#include "backend/engine.h"

#define RIG_MAX_SEQUENCES 320

typedef struct test_rig {
    tn_engine engine;
    int32_t pages_each;
    int32_t *pages;
    int32_t *window_pages; /* -1 where they must not be followed */
    /* Set before rig_prepare: a state is kept at the end of every page, for rig_go_back. */
    bool takes_snapshots;
    int32_t *snapshots;
    int32_t states[RIG_MAX_SEQUENCES]; /* the latest */
    int32_t *tokens;
    tn_step_output *outputs;
    int32_t lengths[RIG_MAX_SEQUENCES]; /* zero one to start its sequence again */
    tn_step_sequence sequences[RIG_MAX_SEQUENCES];
    tn_step step; /* the one being put together */
} test_rig;

/* Opens the device alone, so that a caller can tell a missing device from a failure. */
tine_status rig_open(test_rig *rig, tine_device device, const char *target, int32_t threads,
                     tine_error *error);

/* Works out `limits.items` itself. */
tine_status rig_prepare(test_rig *rig, const tn_program *program, tn_limits limits,
                        tine_error *error);
void rig_close(test_rig *rig);

/* Adds the next tokens of a sequence to the step. */
void rig_append(test_rig *rig, int32_t sequence, const int32_t *tokens, int32_t count,
                int32_t rotary_table);

/* To a whole number of pages, having taken snapshots. */
void rig_go_back(test_rig *rig, int32_t sequence, int32_t length);

/* Asks for the output of a row of the sequence that was appended last. */
void rig_want(test_rig *rig, int32_t offset, bool sample);

/* Submits the step and starts an empty one. */
tine_status rig_submit(test_rig *rig, tine_error *error);

/* Submits the step, waits for it and reads `rows` rows of the result. */
tine_status rig_run(float *out, int32_t rows, test_rig *rig, tine_error *error);

/* TINE_DEVICE_AUTO if there is none of that name. */
tine_device rig_device_named(const char *name);

#endif
