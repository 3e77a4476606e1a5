/* Sets the stage for timing one problem: a step like a real one, and ops from several layers. */
#ifndef TN_TUNE_STAGE_H
#define TN_TUNE_STAGE_H

#include "backend/problem.h"
#include "backend/work.h"
#include "base/memory.h"

/* Free `arena`, also after a failure. */
typedef struct tn_stage {
    tn_arena arena;
    tn_op *ops; /* the cycle twice over, so that any run of up to `cycle` ops lies in a row */
    int32_t cycle;
    tn_choice *choices; /* by op, if the ops pose other problems too; else NULL */
    tn_step step;
    int32_t kv_width; /* these two as in tn_trial */
    int32_t columns;
    int32_t pages; /* real pages that must hold random numbers */
    double share;  /* of the problem's work that a trial does */
    double scale;  /* from a trial's time to the problem's, where the back end does not see to it */
} tn_stage;

typedef struct tn_stage_request {
    const tn_engine *engine;
    const tn_posing *posing;
    int32_t length; /* of each sequence; 0: the middle of the lengths that the shape stands for */
    double share;   /* of the work that is worth doing to time it, at most 1 */
    int32_t threads;
    size_t kv_bytes; /* that a trial may touch */
} tn_stage_request;

/* TINE_UNSUPPORTED: the problem cannot be staged within the request. */
tine_status tn_stage_linear(tn_stage *out, const tn_stage_request *request, tine_error *error);
tine_status tn_stage_attention(tn_stage *out, const tn_stage_request *request, tine_error *error);

/* The first layers of a real decode step, which take about `seconds`, with the choices made so far.
 * TINE_UNSUPPORTED also if they pose the problem less than twice. */
tine_status tn_stage_layers(tn_stage *out, const tn_stage_request *request, double seconds,
                            tine_error *error);

/* The work of one op on the step that stands for its problem, at full size. */
tn_work tn_linear_work(const tn_engine *engine, const tn_posing *posing);
tn_work tn_attention_work(const tn_engine *engine, const tn_posing *posing);

/* A step of like sequences on consecutive pages from 0, with seeded tokens and logits for each. */
bool tn_plain_step(tn_step *out, tn_arena *arena, const tn_engine *engine, int32_t sequences,
                   int32_t rows, int32_t depth);

#endif
