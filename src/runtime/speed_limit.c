/* The speed that a device's ceilings allow a program: its bytes or its operations, over those. */
#include "runtime/model.h"

typedef struct work {
    double bytes;
    double operations;
} work;

/* The query and key pairs of a sequence's first `length` tokens. */
static double pairs_within(double length, int32_t window) {
    const double full = window ? fmin(length, window) : length;
    return full * (full + 1) / 2 + (length - full) * full;
}

/* Of `sequences` that each add `rows` tokens to `depth` cached ones and want one output. */
static work work_of(const tn_engine *engine, double sequences, double rows, double depth) {
    const tn_program *program = engine->program;
    work total = {0};
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_LINEAR) {
            const tn_weight *weight = &program->weights[op->linear.weight];
            total.bytes += (double)tn_weight_bytes(weight);
            total.operations += 2.0 * weight->rows * weight->columns * sequences *
                                (tn_op_is_per_output(program, op) ? 1 : rows);
        } else if (op->kind == TN_OP_ATTENTION) {
            const tn_attention *attention = &op->attention;
            const int32_t window = attention->window;
            const double tokens = rows + (window ? fmin(depth, window - 1) : depth);
            const double pairs = pairs_within(depth + rows, window) - pairs_within(depth, window);
            total.bytes += sequences * tokens * 2 * attention->kv_heads * attention->head_size *
                           engine->backend->kv_number_bytes;
            total.operations += sequences * pairs * 4 * attention->heads * attention->head_size;
        }
    }
    return total;
}

static double seconds_for(work total, const tn_ceilings *ceilings) {
    return fmax(total.bytes / ceilings->read_bytes_per_second,
                total.operations / ceilings->operations_per_second);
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
        .prefill_tokens_per_second = prompt / seconds_for(work_of(engine, 1, prompt, 0), &ceilings),
        .decode_tokens_per_second =
            batch / seconds_for(work_of(engine, batch, 1, depth), &ceilings),
    };
    return TINE_OK;
}
