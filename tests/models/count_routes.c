/* count_routes CONFIG DEVICE TOKENS: runs a prompt of random tokens through seeded weights. For
 * each experts op, it prints a line with how often each expert was picked. It fails unless the
 * logits are finite. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "models/family.h"
#include "support/rig.h"

typedef struct job {
    tn_arena arena;
    tn_checkpoint checkpoint;
    tn_architecture architecture;
    test_rig rig;
} job;

/* So that every router's scores are still there after the step. */
static bool keep_scores(tn_program *program) {
    const size_t most = (size_t)program->buffer_count + program->op_count;
    tn_value_buffer *buffers = realloc(program->buffers, most * sizeof *buffers);
    if (!buffers) {
        return false;
    }
    program->buffers = buffers;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_EXPERTS) {
            tn_value *scores = &program->values[op->experts.scores];
            scores->buffer = program->buffer_count++;
            buffers[scores->buffer] = (tn_value_buffer){scores->width, scores->per_output, true};
        }
    }
    return true;
}

static void print_loads(float *scores, int32_t rows, const tn_experts *experts) {
    int32_t loads[TN_MAX_EXPERTS] = {0};
    for (int32_t row = 0; row < rows; row++, scores += experts->routed + experts->shared) {
        for (int32_t pick = 0; pick < experts->top_k; pick++) {
            int32_t best = 0;
            for (int32_t i = 0; i < experts->routed; i++) {
                best = scores[i] > scores[best] ? i : best;
            }
            scores[best] = -INFINITY;
            loads[best]++;
        }
    }
    for (int32_t i = 0; i < experts->routed; i++) {
        printf("%d%c", loads[i], i + 1 < experts->routed ? ' ' : '\n');
    }
}

static tine_status count(job *work, int32_t rows, tine_error *error) {
    tn_program *program = &work->architecture.program;
    const size_t width = TN_MAX(program->vocabulary, TN_MAX_EXPERTS + 1);
    int32_t *tokens = tn_arena_alloc(&work->arena, rows, sizeof *tokens);
    float *numbers = tn_arena_alloc(&work->arena, rows * width, sizeof *numbers);
    if (!tokens || !numbers || !keep_scores(program)) {
        return TN_FAIL_MEMORY(error);
    }
    const tn_limits limits = {.tokens = rows, .sequences = 1, .outputs = rows, .context = rows};
    TN_TRY(rig_prepare(&work->rig, program, limits, error));
    for (int32_t row = 0; row < rows; row++) {
        tokens[row] = (int32_t)(tn_random(7, row) % (uint64_t)program->vocabulary);
    }
    rig_append(&work->rig, 0, tokens, rows, 0);
    for (int32_t row = 0; row < rows; row++) {
        rig_want(&work->rig, row, false);
    }
    TN_TRY(rig_run(numbers, rows, &work->rig, error));
    for (size_t i = 0; i < (size_t)rows * program->vocabulary; i++) {
        if (!isfinite(numbers[i])) {
            return TN_FAIL(error, TINE_BAD_FILE, "the logits are not finite");
        }
    }
    const tn_engine *engine = &work->rig.engine;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_EXPERTS) {
            TN_TRY(engine->backend->read_value(numbers, engine->device, op->experts.scores, 0, rows,
                                               error));
            print_loads(numbers, rows, &op->experts);
        }
    }
    return TINE_OK;
}

static tine_status run(job *work, char **argv, tine_error *error) {
    TN_TRY(rig_open(&work->rig, rig_device_named(argv[2]), NULL, tn_usable_cores(), error));
    TN_TRY(tn_checkpoint_open(&work->checkpoint, argv[1], error));
    TN_TRY(tn_architecture_build(&work->architecture, &work->checkpoint,
                                 (tn_build_options){.seeded = true}, error));
    return count(work, (int32_t)strtol(argv[3], NULL, 10), error);
}

int main(int argc, char **argv) {
    job work = {0};
    tine_error error = {TINE_INVALID_ARGUMENT, "usage: CONFIG DEVICE TOKENS"};
    const tine_status status = argc == 4 ? run(&work, argv, &error) : error.status;
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    rig_close(&work.rig);
    tn_program_free(&work.architecture.program);
    tn_checkpoint_close(&work.checkpoint);
    tn_arena_free(&work.arena);
    return (int)status;
}
