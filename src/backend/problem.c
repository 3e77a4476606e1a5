/* Buckets steps, poses each op's problem, and lists its candidates. */
#include "backend/problem.h"

#include "base/memory.h"

enum {
    SMALLEST_CONTEXT = 256,
    REMEMBERED_OPS = 32,
};

static int32_t bucket(int32_t size, int32_t limit) {
    int64_t power = 1;
    while (power < size) {
        power *= 2;
    }
    return size == 0 ? 0 : (int32_t)TN_MIN(power, limit);
}

static int32_t context_bucket(int32_t length, int32_t limit) {
    return bucket(TN_MAX(length, SMALLEST_CONTEXT), limit);
}

tn_shape tn_shape_of(const tn_step *step, const tn_limits *limits) {
    int32_t longest = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        longest = TN_MAX(longest, step->sequences[i].position + step->sequences[i].row_count);
    }
    return (tn_shape){
        .tokens = bucket(step->token_count, limits->tokens),
        .sequences = bucket(step->sequence_count, limits->sequences),
        .outputs = bucket(step->output_count, limits->outputs),
        .context = context_bucket(longest, limits->context),
        .decode = step->token_count == step->sequence_count,
    };
}

tn_problem tn_problem_of(const tn_program *program, const tn_op *op, const tn_shape *shape) {
    tn_problem problem = {
        .op = op->kind,
        .rows = tn_op_is_per_output(program, op) ? shape->outputs : shape->tokens,
        .in = op->input != TN_NONE ? program->values[op->input].width : 0,
        .out = op->output != TN_NONE ? program->values[op->output].width : 0,
    };
    if (op->kind == TN_OP_EMBED) {
        problem.format = program->weights[op->embed.table].format;
    } else if (op->kind == TN_OP_LINEAR) {
        problem.format = program->weights[op->linear.weight].format;
        problem.norm = op->linear.norm.kind;
        problem.bias = op->linear.bias != TN_NONE;
        problem.activation = op->linear.activation;
        problem.gated = op->linear.gated;
        problem.residual = op->linear.residual != TN_NONE;
        problem.gathers = op->linear.gathers;
        problem.precise = program->values[op->output].precise;
    } else if (op->kind == TN_OP_ATTENTION) {
        const int32_t window = op->attention.window;
        problem.decode = shape->decode;
        problem.sequences = shape->sequences;
        problem.context = window ? context_bucket(window, shape->context) : shape->context;
        problem.heads = op->attention.heads;
        problem.kv_heads = op->attention.kv_heads;
        problem.head_size = op->attention.head_size;
        problem.windowed = window != 0;
    }
    return problem;
}

int tn_list_candidates(tn_choice out[TN_MAX_CANDIDATES], const tn_backend *backend,
                       const void *device, const tn_problem *problem) {
    int count = 0;
    for (const tn_kernel *const *entry = backend->kernels; *entry; entry++) {
        const tn_kernel *kernel = *entry;
        if ((int32_t)kernel->op != problem->op) {
            continue;
        }
        tn_config configs[TN_MAX_CONFIGS] = {0};
        const int legal = kernel->configs ? kernel->configs(configs, device, kernel, problem) : 1;
        for (int i = 0; i < legal && count < TN_MAX_CANDIDATES; i++) {
            out[count++] = (tn_choice){kernel, *problem, configs[i]};
        }
    }
    return count;
}

int tn_best_estimated(const tn_choice *candidates, int count, const void *device) {
    int best = 0;
    double lowest = INFINITY;
    for (int i = 0; i < count; i++) {
        const tn_kernel *kernel = candidates[i].kernel;
        const double seconds = kernel->estimate ? kernel->estimate(device, &candidates[i]) : 0;
        if (seconds < lowest) {
            lowest = seconds;
            best = i;
        }
    }
    return best;
}

static bool next_bucket(int32_t *size, int32_t first, int32_t limit) {
    const bool more = *size < limit;
    *size = more ? bucket(*size + 1, limit) : first;
    return more;
}

/* Counts through the shapes like an odometer. Only attention looks past the rows. */
static bool next_shape(tn_shape *shape, const tn_limits *limits, tn_op_kind kind) {
    const int32_t most_sequences = TN_MIN(limits->sequences, shape->tokens);
    const bool can_decode = shape->tokens <= bucket(shape->sequences, limits->tokens);
    if (kind == TN_OP_ATTENTION) {
        shape->decode = can_decode && !shape->decode;
        if (shape->decode ||
            next_bucket(&shape->context, context_bucket(1, limits->context), limits->context) ||
            next_bucket(&shape->sequences, 1, most_sequences)) {
            return true;
        }
    }
    const bool more = next_bucket(&shape->tokens, 1, limits->tokens);
    shape->outputs = TN_MIN(shape->tokens, limits->outputs);
    return more;
}

tine_status tn_visit_problems(const tn_program *program, const tn_limits *limits,
                              tn_problem_visitor visit, void *user, tine_error *error) {
    const tn_shape largest = {limits->tokens, limits->sequences, limits->outputs, limits->context,
                              0};
    tn_problem seen[REMEMBERED_OPS]; /* layers repeat, so most ops add nothing */
    size_t seen_count = 0;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const tn_problem signature = tn_problem_of(program, op, &largest);
        bool repeated = false;
        for (size_t i = 0; i < TN_MIN(seen_count, REMEMBERED_OPS); i++) {
            repeated = repeated || memcmp(&seen[i], &signature, sizeof signature) == 0;
        }
        if (repeated) {
            continue;
        }
        seen[seen_count++ % REMEMBERED_OPS] = signature;
        tn_shape shape = {1, 1, 1, context_bucket(1, limits->context), 0};
        do {
            const tn_problem problem = tn_problem_of(program, op, &shape);
            TN_TRY(visit(&problem, user, error));
        } while (next_shape(&shape, limits, op->kind));
    }
    return TINE_OK;
}
