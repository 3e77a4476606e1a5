/* The speed that a device's ceilings allow a program: its bytes or its operations, over those. */
#include "backend/work.h"
#include "runtime/model.h"

/* For `sequences` that each add `rows` tokens to `depth` cached ones and want one output. */
static double least_seconds(const tn_engine *engine, const tn_ceilings *ceilings, double sequences,
                            double rows, double depth) {
    const tn_program *program = engine->program;
    tn_work total = {0};
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        tn_add_work(&total, engine, op, sequences, tn_op_is_per_output(program, op) ? 1 : rows,
                    depth);
    }
    return tn_least_seconds(total, ceilings);
}

tine_status tine_model_speed_limit(tine_speed_limit *out, tine_model *model, int32_t prompt,
                                   int32_t depth, int32_t batch, tine_error *error) {
    if (prompt < 0 || depth < 0 || batch < 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "prompt, depth and batch cannot be negative");
    }
    const tn_engine *engine = &model->engine;
    tn_ceilings ceilings;
    tn_scheduler_pause(model->scheduler);
    const tine_status status = engine->backend->measure_ceilings(&ceilings, engine->device, error);
    tn_scheduler_resume(model->scheduler);
    TN_TRY(status);
    *out = (tine_speed_limit){
        .read_bytes_per_second = ceilings.read_bytes_per_second,
        .operations_per_second = ceilings.operations_per_second,
        .prefill_tokens_per_second = prompt / least_seconds(engine, &ceilings, 1, prompt, 0),
        .decode_tokens_per_second = batch / least_seconds(engine, &ceilings, batch, 1, depth),
    };
    return TINE_OK;
}
