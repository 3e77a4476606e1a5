/* Counts an op's weights, KV and multiply-adds. */
#include "backend/work.h"

/* The query and key pairs of a sequence's first `length` tokens. */
static double pairs_within(double length, int32_t window) {
    const double full = window ? fmin(length, window) : length;
    return full * (full + 1) / 2 + (length - full) * full;
}

tn_work tn_experts_work(const tn_program *program, const tn_experts *experts, double rows,
                        double reached) {
    const tn_weight *up = &program->weights[experts->up];
    const tn_weight *down = &program->weights[experts->down];
    const double bytes = (double)(tn_weight_bytes(up) + tn_weight_bytes(down)) / up->matrices;
    const double routes = rows * (experts->top_k + experts->shared);
    return (tn_work){.bytes = (reached + experts->shared) * bytes,
                     .operations = routes * 3 * up->rows * up->columns / up->matrices};
}

void tn_add_work(tn_work *total, const tn_engine *engine, const tn_op *op, double sequences,
                 double rows, double depth) {
    if (op->kind == TN_OP_LINEAR) {
        const tn_weight *weight = &engine->program->weights[op->linear.weight];
        total->bytes += (double)tn_weight_bytes(weight);
        total->operations += 2.0 * weight->rows * weight->columns * sequences * rows;
    } else if (op->kind == TN_OP_ATTENTION) {
        const tn_attention *attention = &op->attention;
        const int32_t window = attention->window;
        const double tokens = rows + (window ? fmin(depth, window - 1) : depth);
        const double pairs = pairs_within(depth + rows, window) - pairs_within(depth, window);
        total->bytes += sequences * tokens * 2 * attention->kv_heads * attention->head_size *
                        tn_kv_number_bytes(engine->backend, engine->program);
        total->operations += sequences * pairs * 4 * attention->heads * attention->head_size;
    } else if (op->kind == TN_OP_TWO_WAY) {
        const tn_attention *attention = &op->attention;
        const double pairs = 2 * pairs_within(rows, attention->window) - rows;
        total->operations += sequences * pairs * 4 * attention->heads * attention->head_size;
    } else if (op->kind == TN_OP_EXPERTS) {
        const tn_experts *experts = &op->experts;
        const double missed = 1 - (double)experts->top_k / TN_MAX(experts->routed, 1);
        /* As many as rows that pick evenly are expected to reach. */
        const double reached = experts->routed * (1 - pow(missed, sequences * rows));
        const tn_work work = tn_experts_work(engine->program, experts, sequences * rows, reached);
        total->bytes += work.bytes;
        total->operations += work.operations;
    } else if (op->kind == TN_OP_DELTA) {
        const tn_delta *delta = &op->delta;
        const double numbers = (double)delta->value_heads * delta->key_size * delta->value_size;
        total->bytes += sequences * numbers * 2 * sizeof(float); /* read, and written */
        total->operations += sequences * rows * numbers * 6;
    }
}

double tn_least_seconds(tn_work work, const tn_ceilings *ceilings) {
    return fmax(work.bytes / ceilings->read_bytes_per_second,
                work.operations / ceilings->operations_per_second);
}
