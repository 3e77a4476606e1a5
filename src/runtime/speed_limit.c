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
    tn_ceilings ceilings[TN_SIDE_COUNT] = {0};
    const double prompts = model->batcher ? batch : 1;
    double prefill_seconds = 0;
    double decode_seconds = 0;
    for (int32_t i = 0; i < tn_part_count(&model->engine); i++) { /* parts take turns */
        const tn_engine *part = tn_part(&model->engine, i);
        tn_model_pause(model);
        const tine_status status =
            part->backend->measure_ceilings(&ceilings[i], part->device, error);
        tn_model_resume(model);
        TN_TRY(status);
        prefill_seconds += least_seconds(part, &ceilings[i], prompts, prompt, 0);
        decode_seconds += least_seconds(part, &ceilings[i], batch, 1, depth);
    }
    *out = (tine_speed_limit){
        .read_bytes_per_second = ceilings[0].read_bytes_per_second,
        .operations_per_second = ceilings[0].operations_per_second,
        .prefill_tokens_per_second = prompts * prompt / prefill_seconds,
        .decode_tokens_per_second = model->batcher ? NAN : batch / decode_seconds,
    };
    return TINE_OK;
}
