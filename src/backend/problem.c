/* Buckets steps, poses each op's problem, and lists its candidates. */
#include "backend/problem.h"

#include "base/memory.h"

enum {
    SMALLEST_CONTEXT = 256,
};

int32_t tn_bucket(int32_t size) {
    int32_t power = size > 0;
    while (power < size) {
        power *= 2;
    }
    return power;
}

static int32_t context_bucket(int32_t length, int32_t limit) {
    return tn_bucket(TN_MIN(TN_MAX(length, SMALLEST_CONTEXT), limit));
}

tn_limits tn_round_limits(const tn_limits *limits) {
    tn_limits rounded = *limits;
    rounded.tokens = tn_bucket(limits->tokens);
    rounded.sequences = tn_bucket(limits->sequences);
    rounded.outputs = tn_bucket(limits->outputs);
    rounded.context = tn_bucket(limits->context);
    return rounded;
}

static bool is_lone_decode(const tn_shape *shape) {
    return shape->decode && shape->sequences == 1;
}

/* Window pages are reused as the window moves, so they are taken to be in no order. */
bool tn_is_fragmented(const tn_shape *shape, tn_store store) {
    return store == TN_STORE_WINDOW_PAGES ? !is_lone_decode(shape) : shape->fragmented;
}

tn_shape tn_shape_of(const tn_step *step, const tn_program *program, const tn_limits *limits,
                     int32_t page_tokens) {
    tn_shape shape = {
        .tokens = tn_bucket(step->token_count),
        .sequences = tn_bucket(step->sequence_count),
        .outputs = tn_bucket(step->output_count),
        .decode = step->token_count == step->sequence_count && !step->given,
        .fed = step->given != NULL,
    };
    const bool order_counts = program->store_widths[TN_STORE_PAGES] > 0 && !is_lone_decode(&shape);
    int32_t longest = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *sequence = &step->sequences[i];
        const int32_t length = sequence->position + sequence->row_count;
        const int32_t pages = order_counts ? TN_DIVIDE_UP(length, page_tokens) : 0;
        longest = TN_MAX(longest, length);
        for (int32_t page = 1; page < pages && !shape.fragmented; page++) {
            shape.fragmented = sequence->pages[page] != sequence->pages[page - 1] + 1;
        }
    }
    shape.context = context_bucket(longest, limits->context);
    return shape;
}

tn_shape tn_shape_of_rows(int32_t rows, const tn_limits *limits) {
    rows = TN_MAX(TN_MIN(rows, TN_MIN(limits->tokens, limits->context)), 1);
    return (tn_shape){tn_bucket(rows), 1, 1, context_bucket(rows, limits->context),
                      .decode = rows == 1};
}

tn_problem tn_problem_of(const tn_program *program, const tn_op *op, const tn_shape *shape) {
    tn_problem problem = {
        .op = op->kind,
        .rows = tn_op_is_per_output(program, op) ? shape->outputs : shape->tokens,
        .in = op->input != TN_NONE ? program->values[op->input].width : 0,
        .out = op->output != TN_NONE ? program->values[op->output].width : 0,
    };
    if (tn_needs_given_rows(op) && !shape->fed) {
        problem.rows = 0;
    } else if (op->kind == TN_OP_LOOKUP) {
        problem.format = program->weights[op->lookup.table].format;
    } else if (op->kind == TN_OP_TWO_WAY) {
        const tn_attention *own = &op->attention;
        problem.sequences = shape->sequences;
        problem.context = TN_MIN(shape->context, shape->tokens);
        problem.heads = own->heads;
        problem.kv_heads = own->kv_heads;
        problem.head_size = own->head_size;
        problem.windowed = own->window != 0;
        problem.prepares = own->rotary != TN_NONE || own->query_norm.kind || own->key_norm.kind ||
                           own->value_norm.kind;
    } else if (op->kind == TN_OP_EMBED) {
        problem.format = program->weights[op->embed.table].format;
    } else if (op->kind == TN_OP_LINEAR) {
        problem.format = program->weights[op->linear.weight].format;
        problem.out = tn_linear_width(program, &op->linear);
        problem.first_column = op->linear.first_column;
        problem.ordered = op->linear.order != TN_NONE;
        problem.norm = op->linear.norm.kind;
        problem.precise_input = program->values[op->input].precise;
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
        problem.causal = !(op->attention.sees_ahead && shape->fed);
        problem.soft_cap = op->attention.soft_cap != 0;
        problem.sinks = op->attention.sinks != TN_NONE;
        problem.narrow_kv = program->narrow_kv;
        problem.shares_kv = op->attention.source == TN_KV_SHARED;
        problem.fragmented = tn_is_fragmented(shape, tn_attention_store(&op->attention));
    } else if (op->kind == TN_OP_EXPERTS) {
        const tn_experts *experts = &op->experts;
        problem.format = program->weights[experts->up].format;
        problem.bias = experts->up_bias != TN_NONE;
        problem.activation = experts->activation;
        problem.experts = experts->routed + experts->shared;
        problem.top_k = experts->top_k + experts->shared;
        problem.down_format = program->weights[experts->down].format;
        problem.ordered = experts->up_order != TN_NONE || experts->down_order != TN_NONE;
        problem.inner = program->weights[experts->down].columns;
    } else if (op->kind == TN_OP_DELTA) {
        problem.decode = shape->decode;
        problem.sequences = shape->sequences;
        problem.heads = op->delta.value_heads;
        problem.kv_heads = op->delta.key_heads;
        problem.head_size = op->delta.key_size;
    }
    return problem;
}

tn_problem tn_whole_problem_of(const tn_program *program, const tn_shape *shape) {
    const bool posed = tn_has_whole_steps(program) && is_lone_decode(shape) && shape->outputs == 1;
    return (tn_problem){program, program->op_count, TN_WHOLE_STEP, .rows = posed,
                        .context = shape->context};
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
        const double seconds = tn_estimate(&candidates[i], device);
        if (seconds < lowest) {
            lowest = seconds;
            best = i;
        }
    }
    return best;
}

/* Moves one wheel of an odometer on, and says whether it did so without going round. */
static bool turn(int32_t *wheel, int32_t first, int32_t last) {
    const bool more = *wheel < last;
    *wheel = more ? TN_MAX(2 * *wheel, 1) : first;
    return more;
}

static bool next_shape(tn_shape *shape, const tn_program *program, const tn_limits *limits) {
    bool more = turn(&shape->fed, 0, program->given_width > 0) || turn(&shape->fragmented, 0, 1) ||
                turn(&shape->context, context_bucket(1, limits->context), limits->context) ||
                turn(&shape->sequences, 1, TN_MIN(limits->sequences, shape->tokens)) ||
                turn(&shape->tokens, 1, limits->tokens);
    if (!more && shape->decode) {
        shape->decode = 0;
        more = true;
    }
    shape->outputs = TN_MIN(shape->tokens, limits->outputs);
    return more;
}

static bool can_occur(const tn_shape *shape) {
    if (shape->decode) {
        return shape->tokens == shape->sequences && !shape->fed &&
               !(shape->fragmented && is_lone_decode(shape));
    }
    const int32_t fewest_sequences = shape->sequences / 2 + 1;
    return shape->tokens + shape->fed > fewest_sequences &&
           shape->tokens <= (int64_t)shape->sequences * shape->context;
}

/* Ops that pose one problem at the largest shape pose the same ones over all shapes. Layers repeat,
 * so a twin is mostly close by. */
static bool has_earlier_twin(const tn_program *program, const tn_op *op, const tn_limits *limits) {
    const tn_shape largest = {limits->tokens, limits->sequences, limits->outputs,
                              .context = limits->context, .fed = 1};
    const tn_problem own = tn_problem_of(program, op, &largest);
    for (const tn_op *other = op; other != program->ops;) {
        const tn_problem problem = tn_problem_of(program, --other, &largest);
        if (tn_is_same_problem(&problem, &own)) {
            return true;
        }
    }
    return false;
}

tine_status tn_visit_whole_steps(const tn_program *program, const tn_limits *limits,
                                 tn_problem_visitor visit, void *user, tine_error *error) {
    tn_posing posing = {.shape = tn_shape_of_rows(1, limits)};
    for (bool more = tn_has_whole_steps(program); more;
         more = turn(&posing.shape.context, 0, limits->context)) {
        posing.problem = tn_whole_problem_of(program, &posing.shape);
        TN_TRY(visit(&posing, user, error));
    }
    return TINE_OK;
}

tine_status tn_visit_problems(const tn_program *program, const tn_limits *limits,
                              tn_problem_visitor visit, void *user, tine_error *error) {
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (has_earlier_twin(program, op, limits)) {
            continue;
        }
        tn_posing posing = {
            .op = op,
            .shape = {1, 1, 1, .context = context_bucket(1, limits->context), .decode = 1}};
        do {
            const tn_problem problem = can_occur(&posing.shape)
                                           ? tn_problem_of(program, op, &posing.shape)
                                           : posing.problem;
            if (problem.rows > 0 && !tn_is_same_problem(&problem, &posing.problem)) {
                posing.problem = problem;
                TN_TRY(visit(&posing, user, error));
            }
        } while (next_shape(&posing.shape, program, limits));
    }
    return TINE_OK;
}
