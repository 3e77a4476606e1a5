/* Picks the ops that trials run, and sizes their steps. */
#include "tune/stage.h"

enum {
    SLICE_UNIT = 256,
    SLICE_UNITS_A_THREAD = 2, /* fewer, and a trial would time the load's balance */
    SHORTEST_STAND_IN = 1024, /* of a long context */
    /* Fewer experts fill a GPU worse, so they stand in only for an op that takes this many times
     * longer than is worth timing. */
    EXPERTS_PATIENCE = 16,
    FEWEST_STAND_IN_ROWS = 4,
};

tn_shape tn_staged_shape(const tn_engine *engine, const tn_posing *posing) {
    const int32_t window = posing->op->kind == TN_OP_ATTENTION ? posing->op->attention.window : 0;
    tn_shape shape = posing->shape;
    if (window <= shape.context && window > tn_cast_of(engine, &shape).length) {
        shape.context = TN_MIN(2 * shape.context, engine->limits.context);
    }
    return shape;
}

static tn_cast cast_for(const tn_stage_request *request) {
    tn_cast roles = tn_cast_of(request->engine, &request->posing->shape);
    roles.length = request->length > 0 ? request->length : roles.length;
    return roles;
}

static void close_cycle(tn_stage *stage) {
    memcpy(stage->ops + stage->cycle, stage->ops, stage->cycle * sizeof *stage->ops);
}

static bool is_like(const tn_weight *a, const tn_weight *b) {
    return a->rows == b->rows && a->columns == b->columns && a->format == b->format &&
           a->uses == b->uses && a->matrices == b->matrices;
}

/* The step has as many outputs as the stage's shape. */
static bool start_step(tn_stage *stage, const tn_engine *engine, tn_cast roles) {
    return tn_cast_step(&stage->step, &stage->arena, engine, roles) &&
           tn_add_outputs(&stage->step, &stage->arena,
                          TN_MIN(stage->shape.outputs, stage->step.token_count), 1);
}

/* ---- Products ---- */

tn_work tn_linear_work(const tn_engine *engine, const tn_posing *posing) {
    tn_work work = {0};
    tn_add_work(&work, engine, posing->op, 1, posing->problem.rows, 0);
    return work;
}

tine_status tn_stage_linear(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_program *program = request->engine->program;
    const tn_posing *posing = request->posing;
    *out = (tn_stage){.shape = posing->shape, .share = 1, .scale = 1};
    out->ops = tn_arena_alloc(&out->arena, 2 * (size_t)program->weight_count, sizeof *out->ops);
    if (!out->ops || !start_step(out, request->engine, tn_cast_of(request->engine, &out->shape))) {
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

/* ---- Experts ---- */

tn_work tn_routed_work(const tn_engine *engine, const tn_posing *posing) {
    const tn_experts *experts = &posing->op->experts;
    const int32_t rows = posing->problem.rows;
    return tn_experts_work(engine->program, experts, rows,
                           tn_experts_reached(experts, rows, experts->routed));
}

/* Half the rows among half the experts bring each expert as many rows as before. Returns how many
 * experts are left, which are enough for the rows to differ in their picks. */
static int32_t thin_out(tn_shape *shape, const tn_stage_request *request) {
    const tn_experts *experts = &request->posing->op->experts;
    int32_t rows = request->posing->problem.rows;
    int32_t pool = experts->routed;
    const double fewest_rows = fmax(EXPERTS_PATIENCE * request->share * rows, FEWEST_STAND_IN_ROWS);
    while (experts->top_k > 0 && rows >= 2 * fewest_rows && pool / 2 >= 2 * experts->top_k) {
        rows /= 2;
        pool /= 2;
        shape->tokens = rows;
        shape->outputs = TN_MIN(shape->outputs, rows);
        shape->sequences = shape->decode ? rows : TN_MIN(shape->sequences, rows / 2);
    }
    return pool;
}

tine_status tn_stage_experts(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_program *program = engine->program;
    const tn_op *posed = request->posing->op;
    *out = (tn_stage){.shape = request->posing->shape};
    const int32_t pool = thin_out(&out->shape, request);
    out->ops = tn_arena_alloc(&out->arena, 2 * (size_t)program->op_count, sizeof *out->ops);
    if (!out->ops || !start_step(out, engine, tn_cast_of(engine, &out->shape)) ||
        !tn_draw_routes(&out->routes, &out->arena, &posed->experts,
                        tn_rows_of(out, program, posed->output), pool)) {
        return TN_FAIL_MEMORY(error);
    }
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_EXPERTS &&
            is_like(&program->weights[op->experts.up], &program->weights[posed->experts.up])) {
            out->ops[out->cycle] = *posed;
            out->ops[out->cycle].experts.up = op->experts.up;
            out->ops[out->cycle++].experts.down = op->experts.down;
        }
    }
    close_cycle(out);
    /* Whichever of the two bounds the time, the scaled time is then no shorter than it allows. */
    const tn_work whole = tn_routed_work(engine, request->posing);
    const tn_work part =
        tn_experts_work(program, &posed->experts, out->routes.rows, out->routes.reached);
    out->scale = fmax(whole.bytes / part.bytes, whole.operations / part.operations);
    out->share = 1 / out->scale;
    return TINE_OK;
}

/* ---- Stores ---- */

/* How many items of that width fit in the real ones that a trial may touch. */
static int32_t narrow_items(const tn_stage_request *request, tn_store store, int32_t width) {
    const tn_engine *engine = request->engine;
    const size_t affordable =
        request->store_bytes / tn_item_bytes(engine->backend, engine->program, store);
    const size_t real = TN_MIN(TN_MAX(affordable, 1), (size_t)engine->limits.items[store]);
    return (int32_t)(real * engine->program->store_widths[store] / width);
}

/* Gives the stage's step items of that width, and says how many it took. */
static tine_status deal(int32_t *used, tn_stage *stage, const tn_stage_request *request,
                        tn_store store, int32_t width, tine_error *error) {
    *used = tn_deal_items(&stage->step, request->engine, &stage->shape, store,
                          narrow_items(request, store, width));
    return *used > 0 ? TINE_OK
                     : TN_FAIL(error, TINE_UNSUPPORTED, "there is too little room to time it in");
}

static void occupy(tn_stage *stage, const tn_program *program, tn_store store, int32_t used,
                   int32_t width) {
    stage->store_widths[store] = width;
    stage->items[store] =
        (int32_t)TN_DIVIDE_UP((int64_t)used * width, program->store_widths[store]);
}

/* ---- Attention ---- */

static tn_work work_of(const tn_engine *engine, const tn_op *op, tn_cast roles) {
    tn_work work = {0};
    tn_add_work(&work, engine, op, roles.prompts, roles.rows, TN_MAX(roles.length - roles.rows, 0));
    tn_add_work(&work, engine, op, roles.sequences - roles.prompts, 1, roles.length - 1);
    return work;
}

tn_work tn_attention_work(const tn_engine *engine, const tn_posing *posing) {
    return work_of(engine, posing->op, tn_cast_of(engine, &posing->shape));
}

tn_work tn_step_work(const tn_engine *engine, const tn_posing *posing) {
    const tn_program *program = engine->program;
    const int32_t depth = tn_cast_of(engine, &posing->shape).length - 1;
    tn_work work = {0};
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        tn_add_work(&work, engine, op, 1, 1, depth);
    }
    return work;
}

/* A shorter context saves nothing while it still fills the window. */
static tn_cast stand_in(tn_stage *stage, const tn_stage_request *request) {
    const tn_op *op = request->posing->op;
    const int32_t window = op->attention.window;
    tn_cast roles = cast_for(request);
    const double whole = work_of(request->engine, op, roles).operations;
    const int32_t seen = window ? TN_MIN(roles.length, window) : roles.length;
    const int32_t length = TN_MAX((int32_t)(request->share * seen), SHORTEST_STAND_IN);
    if (length < seen) {
        roles.length = length;
        stage->stand_in = stage->shape.decode ? (tn_cast){0} : roles;
    }
    stage->share = work_of(request->engine, op, roles).operations / whole;
    stage->scale = 1 / stage->share;
    return roles;
}

/* The store is laid out as if all its layers were like this one, whatever the others' heads are. */
tine_status tn_stage_attention(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_op *op = request->posing->op;
    const tn_store store = tn_attention_store(&op->attention);
    const int32_t width = tn_kv_width(&op->attention);
    const int32_t layers = engine->program->store_widths[store] / width;
    *out = (tn_stage){.shape = request->posing->shape};
    out->ops = tn_arena_alloc(&out->arena, 2 * (size_t)layers, sizeof *out->ops);
    if (!out->ops || !start_step(out, engine, stand_in(out, request))) {
        return TN_FAIL_MEMORY(error);
    }
    int32_t used = 0;
    TN_TRY(deal(&used, out, request, store, width, error));
    out->cycle = TN_MIN(narrow_items(request, store, width) / used, layers);
    occupy(out, engine->program, store, used, out->cycle * width);
    for (int32_t layer = 0; layer < out->cycle; layer++) {
        out->ops[layer] = *op;
        out->ops[layer].attention.kv_offset = layer * width;
    }
    close_cycle(out);
    return TINE_OK;
}

/* It is timed on shorter sequences, then on fewer, while that leaves more work than is wanted. */
tine_status tn_stage_two_way(tn_stage *out, const tn_stage_request *request, tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_op *op = request->posing->op;
    tn_cast roles = tn_cast_of(engine, &request->posing->shape);
    const double whole = work_of(engine, op, roles).operations;
    *out = (tn_stage){.shape = request->posing->shape, .cycle = 1, .share = 1};
    while (out->share > request->share && roles.sequences * roles.rows > SHORTEST_STAND_IN) {
        const bool shorter = roles.rows > SHORTEST_STAND_IN;
        roles = tn_plain_cast(roles.sequences >> !shorter, roles.rows >> shorter, 0);
        out->share = work_of(engine, op, roles).operations / whole;
    }
    out->scale = 1 / out->share;
    out->stand_in = roles;
    out->ops = tn_arena_alloc(&out->arena, 2, sizeof *out->ops);
    if (!out->ops || !start_step(out, engine, roles)) {
        return TN_FAIL_MEMORY(error);
    }
    out->ops[0] = *op;
    close_cycle(out);
    return TINE_OK;
}

/* ---- The first layers ---- */

/* Takes the ops that a plan has kernels for, with their choices, and returns how many. */
static int32_t take_planned_ops(tn_stage *stage, const tn_engine *engine) {
    tn_engine_resolve(stage->choices, engine, &stage->shape);
    int32_t count = 0;
    for (int32_t i = 0; i < engine->program->op_count; i++) {
        if (stage->choices[i].kernel) {
            stage->ops[count] = engine->program->ops[i];
            stage->choices[count++] = stage->choices[i];
        }
    }
    return count;
}

/* The ops end just before one that poses the problem, so each that does has its real successors. */
static int32_t count_first_ops(const tn_stage *stage, const tn_stage_request *request,
                               int32_t planned, double seconds) {
    const tn_engine *engine = request->engine;
    int32_t count = 0;
    int32_t uses = 0;
    for (int32_t i = 0; i < planned && (seconds > 0 || count == 0); i++) {
        const tn_choice *choice = &stage->choices[i];
        if (tn_is_same_problem(&choice->problem, &request->posing->problem) && uses++ >= 2) {
            count = i;
        }
        seconds -= tn_estimate(choice, engine->device);
    }
    return count;
}

/* How far into an item of the store the ops reach. */
static int32_t width_for(const tn_op *ops, int32_t count, tn_store store) {
    int32_t width = 0;
    for (const tn_op *op = ops; op < ops + count; op++) {
        if (op->kind == TN_OP_ATTENTION && store == tn_attention_store(&op->attention)) {
            width = TN_MAX(width, op->attention.kv_offset + tn_kv_width(&op->attention));
        } else if (op->kind == TN_OP_DELTA && store == TN_STORE_STATES) {
            width = op->delta.state_offset + tn_delta_state_width(&op->delta);
        }
    }
    return width;
}

/* A bucket may reach past the last of a model's learnt positions. */
static tn_cast cast_for_layers(const tn_stage_request *request) {
    const tn_program *program = request->engine->program;
    tn_cast roles = cast_for(request);
    const tn_op *first = program->ops;
    if (first->kind == TN_OP_EMBED && first->embed.positions != TN_NONE) {
        roles.length = TN_MIN(roles.length, program->weights[first->embed.positions].rows);
    }
    return roles;
}

static tine_status give_layers_items(tn_stage *stage, const tn_stage_request *request,
                                     tn_store store, tine_error *error) {
    const tn_op *posed = request->posing->op;
    const int32_t width = width_for(stage->ops, stage->cycle, store);
    if (width == 0) {
        return TINE_OK;
    }
    int32_t used = 0;
    TN_TRY(deal(&used, stage, request, store, width, error));
    if (posed->kind == TN_OP_ATTENTION && store == tn_attention_store(&posed->attention) &&
        used < tn_items_wanted(request->engine, cast_for_layers(request), store)) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "it would find its shared pages in the caches");
    }
    occupy(stage, request->engine->program, store, used, width);
    return TINE_OK;
}

tine_status tn_stage_layers(tn_stage *out, const tn_stage_request *request, double seconds,
                            tine_error *error) {
    const tn_engine *engine = request->engine;
    const tn_program *program = engine->program;
    *out = (tn_stage){.shape = request->posing->shape, .share = 1, .scale = 1};
    out->choices = tn_arena_alloc(&out->arena, program->op_count, sizeof *out->choices);
    out->ops = tn_arena_alloc(&out->arena, program->op_count, sizeof *out->ops);
    if (!out->ops || !out->choices || !start_step(out, engine, cast_for_layers(request))) {
        return TN_FAIL_MEMORY(error);
    }
    out->cycle = count_first_ops(out, request, take_planned_ops(out, engine), seconds);
    if (out->cycle == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "there are too few layers to time it in");
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        TN_TRY(give_layers_items(out, request, store, error));
    }
    return TINE_OK;
}
