/* Makes the steps and ops that trials run. */
#include "tune/stage.h"

enum {
    SLICE_UNIT = 256,
    SLICE_UNITS_A_THREAD = 2, /* fewer, and a trial would time the load's balance */
    SHORTEST_STAND_IN = 1024, /* of a long context */
};

/* How a step's rows fall to its sequences. Those that are not `prompts` decode one row. */
typedef struct cast {
    int32_t sequences;
    int32_t prompts;
    int32_t rows;   /* of each prompt */
    int32_t length; /* of each sequence after the step, unless its rows alone are more */
} cast;

/* A context bucket stands for the lengths in its upper half, so the middle of those is timed. */
static cast cast_of(const tn_shape *shape) {
    cast out = {.sequences = shape->sequences, .length = shape->context - shape->context / 4};
    if (!shape->decode) {
        out.sequences -= shape->tokens == shape->sequences ? shape->sequences / 4 : 0;
        out.prompts = TN_MIN(TN_DIVIDE_UP(out.sequences, 2), shape->tokens - out.sequences);
        const int32_t rows = (shape->tokens - out.sequences) / out.prompts + 1;
        out.rows = TN_MIN(rows, shape->context);
        out.prompts = rows > out.rows ? out.sequences : out.prompts;
    }
    return out;
}

static cast cast_for(const tn_stage_request *request) {
    cast roles = cast_of(&request->posing->shape);
    roles.length = request->length > 0 ? request->length : roles.length;
    return roles;
}

static tn_work work_of(const tn_engine *engine, const tn_op *op, cast roles) {
    tn_work work = {0};
    tn_add_work(&work, engine, op, roles.prompts, roles.rows, TN_MAX(roles.length - roles.rows, 0));
    tn_add_work(&work, engine, op, roles.sequences - roles.prompts, 1, roles.length - 1);
    return work;
}

tn_work tn_attention_work(const tn_engine *engine, const tn_posing *posing) {
    return work_of(engine, posing->op, cast_of(&posing->shape));
}

tn_work tn_linear_work(const tn_engine *engine, const tn_posing *posing) {
    tn_work work = {0};
    tn_add_work(&work, engine, posing->op, 1, posing->problem.rows, 0);
    return work;
}

/* Every page is 0, and there are no outputs. */
static tn_step_sequence *start_step(tn_step *out, tn_arena *arena, const tn_engine *engine,
                                    cast roles) {
    const int32_t longest = TN_MAX(roles.length, roles.rows);
    const size_t pages_each = TN_DIVIDE_UP(longest, engine->backend->page_tokens);
    const int32_t count = roles.prompts * roles.rows + roles.sequences - roles.prompts;
    tn_step_sequence *sequences = tn_arena_alloc(arena, roles.sequences, sizeof *sequences);
    const int32_t *pages = tn_arena_alloc(arena, roles.sequences * pages_each, sizeof *pages);
    int32_t *tokens = tn_arena_alloc(arena, count, sizeof *tokens);
    if (!sequences || !pages || !tokens) {
        return NULL;
    }
    for (int32_t i = 0, first_row = 0; i < roles.sequences; i++) {
        const int32_t rows = i < roles.prompts ? roles.rows : 1;
        sequences[i] = (tn_step_sequence){first_row, rows, TN_MAX(roles.length - rows, 0),
                                          .slot = i, .pages = pages + i * pages_each};
        first_row += rows;
    }
    for (int32_t row = 0; row < count; row++) {
        tokens[row] = (int32_t)(tn_random(0, row) % (uint64_t)engine->program->vocabulary);
    }
    *out = (tn_step){count, roles.sequences, .tokens = tokens, .sequences = sequences};
    return sequences;
}

/* Wants the logits of every `stride`-th row. */
static bool add_outputs(tn_step *step, tn_arena *arena, int32_t count, int32_t stride) {
    tn_step_output *outputs = tn_arena_alloc(arena, count, sizeof *outputs);
    for (int32_t i = 0; outputs && i < count; i++) {
        outputs[i] = (tn_step_output){.row = (i + 1) * stride - 1, .slot = -1};
    }
    step->outputs = outputs;
    step->output_count = count;
    return outputs != NULL;
}

static int32_t page_count(const tn_step_sequence *sequence, int32_t page_tokens) {
    return TN_DIVIDE_UP(sequence->position + sequence->row_count, page_tokens);
}

bool tn_plain_step(tn_step *out, tn_arena *arena, const tn_engine *engine, int32_t sequences,
                   int32_t rows, int32_t depth) {
    const cast roles = {sequences, sequences, rows, depth + rows};
    if (!start_step(out, arena, engine, roles)) {
        return false;
    }
    int32_t *pages = (int32_t *)out->sequences[0].pages;
    for (int32_t i = 0; i < sequences * page_count(out->sequences, engine->backend->page_tokens);
         i++) {
        pages[i] = i;
    }
    return add_outputs(out, arena, sequences, rows);
}

static bool is_like(const tn_weight *a, const tn_weight *b) {
    return a->rows == b->rows && a->columns == b->columns && a->format == b->format &&
           a->uses == b->uses;
}

static void close_cycle(tn_stage *stage) {
    memcpy(stage->ops + stage->cycle, stage->ops, stage->cycle * sizeof *stage->ops);
}

tine_status tn_stage_linear(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_program *program = request->engine->program;
    const tn_posing *posing = request->posing;
    *out = (tn_stage){.kv_width = program->store_widths[TN_STORE_PAGES], .share = 1, .scale = 1};
    out->ops = tn_arena_alloc(&out->arena, 2 * (size_t)program->weight_count, sizeof *out->ops);
    if (!out->ops ||
        !start_step(&out->step, &out->arena, request->engine, cast_of(&posing->shape)) ||
        !add_outputs(&out->step, &out->arena, TN_MIN(posing->shape.outputs, out->step.token_count),
                     1)) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t index = 0; index < program->weight_count; index++) {
        if (is_like(&program->weights[index], &program->weights[posing->op->linear.weight])) {
            out->ops[out->cycle] = *posing->op;
            out->ops[out->cycle++].linear.weight = index;
        }
    }
    const int32_t wanted = (int32_t)(request->share * posing->problem.out) / SLICE_UNIT;
    const int32_t columns = SLICE_UNIT * TN_MAX(wanted, SLICE_UNITS_A_THREAD * request->threads);
    if (request->share < 1 && columns < posing->problem.out) {
        out->columns = columns;
        out->share = (double)columns / posing->problem.out;
    }
    close_cycle(out);
    return TINE_OK;
}

/* The pages that the step writes to are its own. Those that it only reads are shared, round and
 * round, once there are no more. Returns how many are used; 0 if `available` are too few. */
static int32_t deal_pages(const tn_step *step, int32_t page_tokens, int32_t available) {
    int32_t written = 0;
    int32_t wanted = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const int32_t count = page_count(&step->sequences[i], page_tokens);
        wanted += count;
        written += count - step->sequences[i].position / page_tokens;
    }
    if (wanted > available && 2 * written > available) {
        return 0;
    }
    const int32_t shared = wanted > available ? available - written : 0;
    int32_t next_own = shared;
    int32_t next_shared = 0;
    for (const tn_step_sequence *sequence = step->sequences;
         sequence < step->sequences + step->sequence_count; sequence++) {
        for (int32_t page = 0; page < page_count(sequence, page_tokens); page++) {
            const bool is_shared = shared > 0 && page < sequence->position / page_tokens;
            ((int32_t *)sequence->pages)[page] = is_shared ? next_shared++ % shared : next_own++;
        }
    }
    return next_own;
}

/* Swaps the numbers in pairs, which leaves no two pages of a sequence consecutive. */
static void fragment(const tn_step *step, int32_t page_tokens, int32_t used) {
    for (int32_t i = 0; i < step->sequence_count; i++) {
        int32_t *pages = (int32_t *)step->sequences[i].pages;
        for (int32_t page = 0; page < page_count(&step->sequences[i], page_tokens); page++) {
            pages[page] = (pages[page] ^ 1) < used ? pages[page] ^ 1 : pages[page];
        }
    }
}

static cast stand_in(tn_stage *stage, const tn_stage_request *request) {
    const tn_op *op = request->posing->op;
    cast roles = cast_for(request);
    const double whole = work_of(request->engine, op, roles).operations;
    const int32_t length = (int32_t)(request->share * roles.length);
    roles.length = TN_MIN(roles.length, TN_MAX(length, SHORTEST_STAND_IN));
    stage->share = work_of(request->engine, op, roles).operations / whole;
    stage->scale = 1 / stage->share;
    return roles;
}

static int32_t kv_width_of(const tn_attention *attention) {
    return 2 * attention->kv_heads * attention->head_size;
}

/* How many pages of that width fit in the real pages that a trial may touch. */
static int32_t narrow_pages(const tn_stage_request *request, int32_t kv_width) {
    const tn_engine *engine = request->engine;
    const size_t page_bytes = (size_t)engine->program->store_widths[TN_STORE_PAGES] *
                              engine->backend->page_tokens * engine->backend->kv_number_bytes;
    const size_t real = TN_MIN(TN_MAX(request->kv_bytes / page_bytes, 1),
                               (size_t)engine->limits.items[TN_STORE_PAGES]);
    return (int32_t)(real * engine->program->store_widths[TN_STORE_PAGES] / kv_width);
}

/* Gives the stage's step pages of that width, and says how many it took. */
static tine_status give_pages(int32_t *used, tn_stage *stage, const tn_stage_request *request,
                              int32_t kv_width, tine_error *error) {
    const int32_t page_tokens = request->engine->backend->page_tokens;
    *used = deal_pages(&stage->step, page_tokens, narrow_pages(request, kv_width));
    if (*used == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "there are too few pages to time it on");
    }
    if (request->posing->problem.fragmented) {
        fragment(&stage->step, page_tokens, *used);
    }
    return TINE_OK;
}

tine_status tn_stage_attention(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_op *op = request->posing->op;
    const int32_t width = kv_width_of(&op->attention);
    const int32_t layers = engine->program->store_widths[TN_STORE_PAGES] / width;
    *out = (tn_stage){0};
    out->ops = tn_arena_alloc(&out->arena, 2 * (size_t)layers, sizeof *out->ops);
    if (!out->ops || !start_step(&out->step, &out->arena, engine, stand_in(out, request))) {
        return TN_FAIL_MEMORY(error);
    }
    int32_t used = 0;
    TN_TRY(give_pages(&used, out, request, width, error));
    out->cycle = TN_MIN(narrow_pages(request, width) / used, layers);
    out->kv_width = out->cycle * width;
    out->pages = (int32_t)TN_DIVIDE_UP((int64_t)used * out->kv_width,
                                       engine->program->store_widths[TN_STORE_PAGES]);
    for (int32_t layer = 0; layer < out->cycle; layer++) {
        out->ops[layer] = *op;
        out->ops[layer].attention.kv_offset = layer * width;
    }
    close_cycle(out);
    return TINE_OK;
}

/* The ops end just before one that poses the problem, so each that does has its real successors. */
static int32_t count_first_ops(const tn_stage *stage, const tn_stage_request *request,
                               double seconds) {
    const tn_engine *engine = request->engine;
    int32_t count = 0;
    int32_t uses = 0;
    for (int32_t i = 0; i < engine->program->op_count && (seconds > 0 || count == 0); i++) {
        const tn_choice *choice = &stage->choices[i];
        if (tn_is_same_problem(&choice->problem, &request->posing->problem) && uses++ >= 2) {
            count = i;
        }
        seconds -= tn_estimate(choice, engine->device);
    }
    return count;
}

/* A bucket may reach past the last of a model's learnt positions. */
static cast cast_for_layers(const tn_stage_request *request) {
    const tn_program *program = request->engine->program;
    cast roles = cast_for(request);
    const tn_op *first = program->ops;
    if (first->kind == TN_OP_EMBED && first->embed.positions != TN_NONE) {
        roles.length = TN_MIN(roles.length, program->weights[first->embed.positions].rows);
    }
    return roles;
}

tine_status tn_stage_layers(tn_stage *out, const tn_stage_request *request, double seconds,
                            tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_program *program = engine->program;
    const tn_shape *shape = &request->posing->shape;
    *out = (tn_stage){.ops = program->ops, .share = 1, .scale = 1};
    out->choices = tn_arena_alloc(&out->arena, program->op_count, sizeof *out->choices);
    if (!out->choices || !start_step(&out->step, &out->arena, engine, cast_for_layers(request)) ||
        !add_outputs(&out->step, &out->arena, shape->outputs, 1)) {
        return TN_FAIL_MEMORY(error);
    }
    tn_engine_resolve(out->choices, engine, shape);
    out->cycle = count_first_ops(out, request, seconds);
    for (int32_t i = 0; i < out->cycle; i++) {
        const tn_op *op = &out->ops[i];
        out->kv_width += op->kind == TN_OP_ATTENTION ? kv_width_of(&op->attention) : 0;
    }
    if (out->kv_width == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "there are too few layers to time it in");
    }
    int32_t used = 0;
    TN_TRY(give_pages(&used, out, request, out->kv_width, error));
    const int32_t wanted =
        out->step.sequence_count * page_count(out->step.sequences, engine->backend->page_tokens);
    if (used < wanted && request->posing->op->kind == TN_OP_ATTENTION) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "it would find its shared pages in the caches");
    }
    out->pages =
        (int32_t)TN_DIVIDE_UP((int64_t)used * out->kv_width, program->store_widths[TN_STORE_PAGES]);
    return TINE_OK;
}
