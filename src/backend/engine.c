/* Resolves and caches plans, and passes steps to the back end. */
#include "backend/engine.h"

#include <stdlib.h>

#include "backend/problem.h"
#include "base/memory.h"

tine_status tn_engine_open(tn_engine *engine, const tn_backend *backend,
                           const tn_device_options *options, tine_error *error) {
    void *device = NULL;
    TN_TRY(backend->open(&device, options, error));
    engine->backend = backend;
    engine->device = device;
    return TINE_OK;
}

void tn_engine_close(tn_engine *engine) {
    if (engine->device) {
        engine->backend->close(engine->device);
    }
    free(engine->choices);
    *engine = (tn_engine){0};
}

typedef struct scratch_search {
    const tn_engine *engine;
    size_t most;
} scratch_search;

static tine_status note_scratch(const tn_posing *posing, void *user, tine_error *error) {
    const tn_problem *problem = &posing->problem;
    scratch_search *search = user;
    const tn_engine *engine = search->engine;
    tn_choice candidates[TN_MAX_CANDIDATES];
    const int count = tn_list_candidates(candidates, engine->backend, engine->device, problem);
    if (count == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "the %s back end has no %s kernel for %d rows of width %d to %d",
                       engine->backend->name, tn_op_kind_name((tn_op_kind)problem->op),
                       problem->rows, problem->in, problem->out);
    }
    for (int i = 0; i < count; i++) {
        const tn_kernel *kernel = candidates[i].kernel;
        const size_t bytes = kernel->scratch ? kernel->scratch(engine->device, &candidates[i]) : 0;
        search->most = TN_MAX(search->most, bytes);
    }
    return TINE_OK;
}

tine_status tn_engine_scratch(size_t *out, const tn_engine *engine, const tn_program *program,
                              const tn_limits *limits, tine_error *error) {
    scratch_search search = {engine, 0};
    const tn_limits rounded = tn_round_limits(limits);
    TN_TRY(tn_visit_problems(program, &rounded, note_scratch, &search, error));
    *out = search.most;
    return TINE_OK;
}

void tn_engine_assign(tn_engine *engine, const tn_program *program, const tn_limits *limits) {
    engine->program = program;
    engine->limits = tn_round_limits(limits);
    memset(engine->item_bytes, 0, sizeof engine->item_bytes);
    for (int32_t i = 0; i < tn_part_count(engine); i++) {
        tn_engine *part = tn_part(engine, i);
        part->limits = engine->limits;
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            engine->item_bytes[store] += tn_item_bytes(part->backend, part->program, store);
        }
    }
}

tine_status tn_engine_prepare(tn_engine *engine, tine_error *error) {
    const tn_program *program = engine->program;
    if (engine->parts) {
        return engine->backend->prepare(engine->device, program, &engine->limits, 0, error);
    }
    size_t scratch_bytes = 0;
    TN_TRY(tn_engine_scratch(&scratch_bytes, engine, program, &engine->limits, error));
    engine->choices = calloc((size_t)program->op_count * TN_MAX_PLANS, sizeof *engine->choices);
    if (!engine->choices) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < TN_MAX_PLANS; i++) {
        engine->plans[i] = (tn_plan){.choices = engine->choices + (size_t)i * program->op_count,
                                     .index = i,
                                     .engine = engine};
    }
    return engine->backend->prepare(engine->device, program, &engine->limits, scratch_bytes, error);
}

void tn_engine_set_chooser(tn_engine *engine, tn_chooser chooser) {
    engine->chooser = chooser;
    for (int32_t i = 0; i < TN_MAX_PLANS; i++) {
        engine->plans[i].shape = (tn_shape){0};
        engine->last_used[i] = 0;
    }
}

static tn_choice choose(const tn_engine *engine, const tn_problem *problem, tn_chooser chooser) {
    tn_choice candidates[TN_MAX_CANDIDATES];
    const int count = tn_list_candidates(candidates, engine->backend, engine->device, problem);
    if (count == 0) { /* a back end need have no executors */
        return (tn_choice){.problem = *problem};
    }
    int index = tn_best_estimated(candidates, count, engine->device);
    if (chooser.choose) {
        index = chooser.choose(candidates, count, index, chooser.user);
    }
    return candidates[index];
}

void tn_engine_resolve(tn_choice *out, const tn_engine *engine, const tn_shape *shape) {
    const tn_program *program = engine->program;
    for (int32_t index = 0; index < program->op_count; index++) {
        const tn_problem problem = tn_problem_of(program, &program->ops[index], shape);
        int32_t twin = index - 1; /* the same op of the layer before is close by */
        while (twin >= 0 && !tn_is_same_problem(&out[twin].problem, &problem)) {
            twin--;
        }
        if (problem.rows == 0) {
            out[index] = (tn_choice){.problem = problem};
        } else {
            out[index] = twin >= 0 ? out[twin] : choose(engine, &problem, engine->chooser);
        }
    }
}

/* The plan for a shape. A new one takes the place of the least recently used. */
static const tn_plan *plan_for(tn_engine *engine, const tn_shape *shape) {
    int32_t index = 0;
    bool found = false;
    for (int32_t i = 0; i < TN_MAX_PLANS && !found; i++) {
        found = memcmp(&engine->plans[i].shape, shape, sizeof *shape) == 0;
        index = found || engine->last_used[i] < engine->last_used[index] ? i : index;
    }
    tn_plan *plan = &engine->plans[index];
    engine->last_used[index] = ++engine->clock;
    if (!found) {
        plan->shape = *shape;
        plan->serial = engine->clock;
        tn_engine_resolve(plan->choices, engine, shape);
        const tn_problem whole = tn_whole_problem_of(engine->program, shape);
        plan->executor = whole.rows > 0 ? choose(engine, &whole, engine->chooser) : (tn_choice){0};
    }
    return plan;
}

size_t tn_item_bytes(const tn_backend *backend, const tn_program *program, tn_store store) {
    const size_t each = store == TN_STORE_STATES
                            ? sizeof(float)
                            : (size_t)backend->page_tokens * backend->kv_number_bytes;
    return backend->item_bytes ? backend->item_bytes(program, store)
                               : each * program->store_widths[store];
}

tine_status tn_engine_commit(tn_engine *engine, tn_store store, int32_t count, tine_error *error) {
    const tn_backend *backend = engine->backend;
    if (backend->commit && count > engine->committed[store]) {
        TN_TRY(backend->commit(engine->device, store, count, error));
        engine->committed[store] = count;
    }
    return TINE_OK;
}

tn_shape tn_engine_shape_of(const tn_engine *engine, const tn_step *step) {
    return tn_shape_of(step, engine->program, &engine->limits, engine->backend->page_tokens);
}

const tn_plan *tn_engine_plan(tn_engine *engine, const tn_step *step) {
    const tn_shape shape = tn_engine_shape_of(engine, step);
    return plan_for(engine, &shape);
}

tine_status tn_engine_submit(tn_engine *engine, const tn_step *step, tine_error *error) {
    const tn_plan *plan = engine->parts ? NULL : tn_engine_plan(engine, step);
    return engine->backend->submit(engine->device, plan, step, error);
}

/* Puts the estimate's choice in place of a failed one, unless that is the one that failed. */
static bool give_way(const tn_plan *plan, tn_choice failed, const tine_error *cause) {
    const tn_engine *engine = plan->engine;
    const tn_choice fallback = choose(engine, &failed.problem, (tn_chooser){0});
    if (!engine->chooser.reject || tn_is_same_choice(&fallback, &failed)) {
        return false;
    }
    engine->chooser.reject(&failed, cause, engine->chooser.user);
    for (int32_t index = 0; index < engine->program->op_count; index++) {
        if (tn_is_same_choice(&plan->choices[index], &failed)) {
            plan->choices[index] = fallback;
        }
    }
    return true;
}

static tine_status launch_ops(void *device, const tn_program *program, const tn_plan *plan,
                              int32_t first, int32_t count, tine_error *error) {
    for (int32_t index = first; index < first + count; index++) {
        const tn_choice *choice = &plan->choices[index];
        tine_error cause;
        while (choice->kernel &&
               choice->kernel->launch(device, &program->ops[index], choice, &cause) != TINE_OK) {
            if (!give_way(plan, *choice, &cause)) {
                return TN_FAIL(error, cause.status, "%s", cause.message);
            }
        }
    }
    return TINE_OK;
}

tine_status tn_plan_launch(void *device, const tn_program *program, const tn_plan *plan,
                           tine_error *error) {
    const tn_choice *executor = &plan->executor;
    const tn_chooser *chooser = &plan->engine->chooser;
    int32_t next = 0;
    if (executor->kernel && executor->kernel->runs) {
        const tn_op_run run = executor->kernel->runs(program);
        tine_error cause;
        TN_TRY(launch_ops(device, program, plan, 0, run.first, error));
        const bool ran = executor->kernel->launch(device, NULL, executor, &cause) == TINE_OK;
        if (!ran && chooser->reject) {
            chooser->reject(executor, &cause, chooser->user);
        }
        next = run.first + (ran ? run.count : 0);
    }
    return launch_ops(device, program, plan, next, program->op_count - next, error);
}

tine_status tn_plan_launch_segment(void *device, const tn_program *program, const tn_plan *plan,
                                   int32_t segment, tine_error *error) {
    const tn_segment *own = &program->segments[segment];
    return launch_ops(device, program, plan, own->first_op, own->op_count, error);
}
