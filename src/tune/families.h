/* The families of problems that are tuned. All that the tuner knows of an op is in this table. */
#ifndef TN_TUNE_FAMILIES_H
#define TN_TUNE_FAMILIES_H

#include "base/text.h"
#include "tune/stage.h"

typedef struct tn_kernel_family {
    const char *name;
    bool (*includes)(const tn_problem *problem);
    /* Appends all that tells its problems apart, as " name=value" or " flag". */
    void (*write_key)(tn_buffer *out, const tn_backend *backend, const tn_problem *problem);
    /* How often a step poses the problem, in steps for each typical request. */
    double (*frequency)(const tn_problem *problem, const tn_engine *engine);
    /* NULL in the family of whole steps, which are timed as they are. */
    tine_status (*stage)(tn_stage *out, const tn_stage_request *request, tine_error *error);
    tn_work (*work)(const tn_engine *engine, const tn_posing *posing);
} tn_kernel_family;

/* Ends with a family that has no name. What one leaves of its budget goes to those after it. */
extern const tn_kernel_family tn_kernel_families[];

#endif
