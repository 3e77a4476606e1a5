/* Assigns values to buffers by their lifetimes, in one pass over the ops. */
#include "program/memory_plan.h"

#include <stdlib.h>

#include "base/memory.h"

static void find_last_uses(int32_t *last_use, const tn_program *program) {
    for (int32_t index = 0; index < program->op_count; index++) {
        const tn_op *op = &program->ops[index];
        const int32_t touched[] = {op->input, tn_op_second_input(op), tn_op_residual(op),
                                   op->output};
        for (size_t i = 0; i < TN_COUNT(touched); i++) {
            if (touched[i] != TN_NONE) {
                last_use[touched[i]] = program->values[touched[i]].kept ? program->op_count : index;
            }
        }
    }
}

/* The free buffer of the right kind that is nearest in width, or a new one. */
static int32_t find_buffer(tn_program *program, const int32_t *busy_until, int32_t op_index,
                           const tn_value *value) {
    int32_t best = TN_NONE;
    for (int32_t index = 0; index < program->buffer_count; index++) {
        const tn_value_buffer *buffer = &program->buffers[index];
        if (busy_until[index] < op_index && buffer->per_output == value->per_output &&
            buffer->precise == value->precise &&
            (best == TN_NONE || abs(buffer->width - value->width) <
                                    abs(program->buffers[best].width - value->width))) {
            best = index;
        }
    }
    if (best == TN_NONE) {
        best = program->buffer_count++;
        program->buffers[best] =
            (tn_value_buffer){.per_output = value->per_output, .precise = value->precise};
    }
    return best;
}

bool tn_plan_memory(tn_program *program) {
    const size_t count = (size_t)program->value_count;
    program->buffers = calloc(count, sizeof *program->buffers);
    int32_t *last_use = calloc(2 * count, sizeof *last_use);
    if (!program->buffers || !last_use) {
        free(last_use);
        return false;
    }
    int32_t *busy_until = last_use + count;
    find_last_uses(last_use, program);
    for (int32_t index = 0; index < program->op_count; index++) {
        const tn_op *op = &program->ops[index];
        if (op->output == TN_NONE || (op->kind == TN_OP_LINEAR && op->linear.first_column > 0)) {
            continue;
        }
        tn_value *value = &program->values[op->output];
        const int32_t residual = tn_op_residual(op);
        const bool in_place = op->kind == TN_OP_LINEAR && residual != TN_NONE &&
                              residual != op->input && last_use[residual] == index &&
                              !op->linear.gathers;
        value->buffer = in_place                  ? program->values[residual].buffer
                        : tn_needs_given_rows(op) ? program->values[op->input].buffer
                                                  : find_buffer(program, busy_until, index, value);
        tn_value_buffer *buffer = &program->buffers[value->buffer];
        buffer->width = TN_MAX(buffer->width, value->width);
        busy_until[value->buffer] = last_use[op->output];
    }
    free(last_use);
    return true;
}
