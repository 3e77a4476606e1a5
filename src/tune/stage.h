/* Sets the stage for timing one problem: a step like a real one, and ops from several layers. */
#ifndef TN_TUNE_STAGE_H
#define TN_TUNE_STAGE_H

#include "backend/problem.h"
#include "backend/work.h"
#include "tune/cast.h"
#include "tune/routes.h"

/* Free `arena`, also after a failure. */
typedef struct tn_stage {
    tn_arena arena;
    tn_op *ops; /* the cycle twice over, so that any run of up to `cycle` ops lies in a row */
    int32_t cycle;
    tn_choice *choices; /* by op, if the ops pose other problems too; else NULL */
    tn_shape shape;
    tn_step step;
    int32_t store_widths[TN_STORE_COUNT]; /* as in tn_trial; 0 where no op uses the store */
    int32_t items[TN_STORE_COUNT];        /* real ones, which must hold random numbers */
    int32_t columns;                      /* as in tn_trial */
    tn_routes routes; /* of experts ops that run without their router; else it has no rows */
    tn_cast stand_in; /* of a prefill that is timed on a shorter context; else it has no length */
    double share;     /* of the problem's work that a trial does */
    double scale; /* from a trial's time to the problem's, where the back end does not see to it */
} tn_stage;

typedef struct tn_stage_request {
    const tn_engine *engine;
    const tn_posing *posing;
    int32_t length;   /* of each sequence; 0: the middle of the lengths that the shape stands for */
    tn_cast stand_in; /* of a prefill that is timed on a shorter context; else it has no length */
    double share;     /* of the work that is worth doing to time it, at most 1 */
    int32_t threads;
    size_t store_bytes; /* that a trial may touch, of each store */
} tn_stage_request;

static inline int32_t tn_rows_of(const tn_stage *stage, const tn_program *program, int32_t value) {
    return program->values[value].per_output ? stage->step.output_count : stage->step.token_count;
}

/* The shape to time a problem at. One whose context is capped by a window stands for all longer
 * sequences too, so its window is filled. */
tn_shape tn_staged_shape(const tn_engine *engine, const tn_posing *posing);

/* TINE_UNSUPPORTED: the problem cannot be staged within the request. */
tine_status tn_stage_linear(tn_stage *out, const tn_stage_request *request, tine_error *error);
tine_status tn_stage_experts(tn_stage *out, const tn_stage_request *request, tine_error *error);
tine_status tn_stage_attention(tn_stage *out, const tn_stage_request *request, tine_error *error);
tine_status tn_stage_two_way(tn_stage *out, const tn_stage_request *request, tine_error *error);

/* The first layers of a real decode step, which take about `seconds`, with the choices made so far.
 * TINE_UNSUPPORTED also if they pose the problem less than twice. */
tine_status tn_stage_layers(tn_stage *out, const tn_stage_request *request, double seconds,
                            tine_error *error);

/* The work of one op on the step that stands for its problem, at full size. */
tn_work tn_linear_work(const tn_engine *engine, const tn_posing *posing);
tn_work tn_routed_work(const tn_engine *engine, const tn_posing *posing);
tn_work tn_attention_work(const tn_engine *engine, const tn_posing *posing);
tn_work tn_step_work(const tn_engine *engine, const tn_posing *posing);

#endif
