/* Whole steps, timed under two sets of choices in turn. */
#include "tune/whole_steps.h"

#include "tune/compare.h"

enum {
    STEP_DEPTH = 512,
    QUERY_ROWS = 16,
    TEXT_ROWS = 64,
    LONGEST_WHOLE_SEQUENCE = 1024, /* a tower's most rows may take a CPU minutes */
    FEWEST_TURNS = 2,
    USUAL_TURNS = 4,
    MOST_TURNS = 16,
    RUNS_A_TURN = 4,
};

/* A step that is longer than this needs no warming up, and is run once a turn. */
#define SHORT_STEP_SECONDS 0.05
#define SECONDS_A_TIMING 1.0
#define COMPILING_SECONDS 0.005 /* of a plan */
#define SECONDS_AN_AUDIT 0.15
/* A large model's chunk takes seconds on a CPU. After this many, the fewest turns will do. */
#define LONGEST_TIMING 10.0

typedef struct rehearsal {
    tn_track *track;
    const tn_listener *progress;
    tn_arena arena;
    tn_step step;       /* has no tokens if there are too few items for it */
    tn_choice *choices; /* by op, as the engine's chooser has them */
    double times[2][MOST_TURNS];
    int32_t turns;
} rehearsal;

static tn_cast cast_for(const tine_step_timing *sizes) {
    return tn_plain_cast(sizes->sequences, sizes->tokens, sizes->depth);
}

static bool fits(const tn_engine *engine, const tine_step_timing *sizes) {
    bool fitting = true;
    for (tn_store store = 0; fitting && store < TN_STORE_COUNT; store++) {
        fitting = tn_items_wanted(engine, cast_for(sizes), store) <= engine->limits.items[store];
    }
    return fitting;
}

/* Limits are rounded up. So only half of the context is sure to be within the model's, and the
 * stores may not hold a whole bucket of sequences, or of a prompt's rows. */
static tine_step_timing decode_of(const tn_engine *engine, int32_t batch) {
    const int32_t page_tokens = engine->backend->page_tokens;
    tine_step_timing sizes = {batch, 1, .depth = 0};
    while (sizes.sequences - 1 > batch / 2 && !fits(engine, &sizes)) {
        sizes.sequences--;
    }
    sizes.depth = TN_MIN(STEP_DEPTH, engine->limits.context / 2 - 1);
    while (sizes.depth >= page_tokens && !fits(engine, &sizes)) {
        sizes.depth -= sizes.depth % page_tokens + 1;
    }
    return sizes;
}

static tine_step_timing prefill_of(const tn_engine *engine) {
    const int32_t page_tokens = engine->backend->page_tokens;
    tine_step_timing sizes = {1, TN_MIN(engine->limits.tokens, engine->limits.context / 2),
                              .depth = 0};
    while (sizes.tokens > page_tokens && !fits(engine, &sizes)) {
        sizes.tokens -= page_tokens;
    }
    return sizes;
}

/* As many sequences of up to that many rows as are wanted, and fit a step. */
static tine_step_timing whole_sequences_of(const tn_engine *engine, int32_t wanted, int32_t rows) {
    tine_step_timing sizes = prefill_of(engine);
    sizes.tokens = TN_MAX(TN_MIN(sizes.tokens, rows), 1);
    sizes.sequences = TN_MIN(wanted, engine->limits.tokens / sizes.tokens);
    while (sizes.sequences > 1 && !fits(engine, &sizes)) {
        sizes.sequences--;
    }
    return sizes;
}

static void list_steps(tine_step_timing out[TN_TIMED_STEPS], const tn_engine *engine) {
    const int32_t batch = engine->limits.sequences;
    const bool decodes = tn_decodes(engine->program);
    out[0] = decodes ? decode_of(engine, 1) : whole_sequences_of(engine, 1, QUERY_ROWS);
    out[1] = decodes ? decode_of(engine, batch) : whole_sequences_of(engine, batch, TEXT_ROWS);
    out[2] = decodes ? prefill_of(engine) : whole_sequences_of(engine, 1, LONGEST_WHOLE_SEQUENCE);
}

static tine_status set_step(rehearsal *run, const tine_step_timing *sizes, tine_error *error) {
    tn_engine *engine = run->track->engine;
    if (!fits(engine, sizes)) {
        return TINE_OK;
    }
    int32_t items[TN_STORE_COUNT];
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        items[store] = tn_items_wanted(engine, cast_for(sizes), store);
        if (tn_engine_commit(engine, store, items[store], NULL) == TINE_OUT_OF_MEMORY) {
            return TINE_OK;
        }
    }
    run->choices = tn_arena_alloc(&run->arena, engine->program->op_count, sizeof *run->choices);
    if (!run->choices || !tn_plain_step(&run->step, &run->arena, engine, cast_for(sizes))) {
        return TN_FAIL_MEMORY(error);
    }
    const tn_shape shape = tn_engine_shape_of(engine, &run->step);
    tn_engine_resolve(run->choices, engine, &shape);
    return tn_track_fill(run->track, items, error);
}

/* The last of a few runs, as the first one resolves the plan and may compile it. */
static tine_status time_step(double *seconds, const rehearsal *run, tine_error *error) {
    tn_engine *engine = run->track->engine;
    *seconds = 0;
    for (int i = 0; i < RUNS_A_TURN && (*seconds < SHORT_STEP_SECONDS); i++) {
        const tn_sample *samples = NULL;
        const double start = run->track->clock();
        TN_TRY(tn_engine_submit(engine, &run->step, error));
        TN_TRY(engine->backend->collect(&samples, engine->device, error));
        *seconds = run->track->clock() - start;
    }
    return TINE_OK;
}

static bool has_turn(int32_t turn, double spent, double seconds) {
    return turn < FEWEST_TURNS ||
           (turn < MOST_TURNS && spent < (turn < USUAL_TURNS ? LONGEST_TIMING : seconds));
}

/* times[0] is with `other`, and times[1] with the engine's own chooser. */
static tine_status time_beside(rehearsal *run, tn_chooser other, double seconds,
                               tine_error *error) {
    tn_engine *engine = run->track->engine;
    const tn_chooser choosers[] = {other, engine->chooser};
    const double start = run->track->clock();
    tine_status status = TINE_OK;
    int32_t turn = 0;
    for (; has_turn(turn, run->track->clock() - start, seconds); turn++) {
        status = status == TINE_OK ? tn_report_progress(run->progress, 1, error) : status;
        for (int32_t i = turn; i < turn + 2 && status == TINE_OK; i++) {
            tn_engine_set_chooser(engine, choosers[i % 2]);
            status = time_step(&run->times[i % 2][turn], run, error);
        }
    }
    run->turns = turn;
    tn_engine_set_chooser(engine, choosers[1]);
    return status;
}

static double median_of(rehearsal *run, int side) {
    return tn_quantile(run->times[side], run->turns, 0.5);
}

static bool is_all_estimated(const rehearsal *run) {
    const tn_engine *engine = run->track->engine;
    bool estimated = true;
    for (int32_t i = 0; estimated && i < engine->program->op_count; i++) {
        const tn_choice *choice = &run->choices[i];
        tn_choice all[TN_MAX_CANDIDATES];
        if (choice->kernel) {
            const int count =
                tn_list_candidates(all, engine->backend, engine->device, &choice->problem);
            estimated =
                tn_is_same_choice(choice, &all[tn_best_estimated(all, count, engine->device)]);
        }
    }
    return estimated;
}

/* Where tuning changed nothing, the two differ only by noise, which must not pass for a gain. */
static tine_status time_both_ways(tine_step_timing *timing, rehearsal *run, tine_error *error) {
    TN_TRY(time_beside(run, (tn_chooser){0}, SECONDS_A_TIMING, error));
    timing->untuned_seconds = median_of(run, 0);
    timing->tuned_seconds = median_of(run, 1);
    if (is_all_estimated(run)) {
        timing->tuned_seconds = timing->untuned_seconds =
            (timing->tuned_seconds + timing->untuned_seconds) / 2;
    }
    return TINE_OK;
}

tine_status tn_time_whole_steps(tine_step_timing out[TN_TIMED_STEPS], size_t *count,
                                tn_track *track, const tn_listener *progress, tine_error *error) {
    tine_step_timing wanted[TN_TIMED_STEPS];
    list_steps(wanted, track->engine);
    tine_status status = TINE_OK;
    for (size_t i = 0; i < TN_TIMED_STEPS && status == TINE_OK; i++) {
        rehearsal run = {track, .progress = progress};
        if (i != 1 || wanted[i].sequences > 1) {
            status = set_step(&run, &wanted[i], error);
        }
        if (status == TINE_OK && run.step.token_count > 0) {
            out[*count] = wanted[i];
            status = time_both_ways(&out[(*count)++], &run, error);
        }
        tn_arena_free(&run.arena);
    }
    return status;
}

typedef struct exception {
    tn_chooser rule;
    const tn_key *key;
} exception;

static int choose_but_for_one(const tn_choice *candidates, int count, int estimated, void *user) {
    const exception *but = user;
    return tn_is_same_problem(&candidates->problem, &but->key->posing.problem)
               ? estimated
               : but->rule.choose(candidates, count, estimated, but->rule.user);
}

static bool poses(const rehearsal *run, const tn_key *key) {
    bool found = false;
    for (int32_t i = 0; i < run->track->engine->program->op_count; i++) {
        found = found || tn_is_same_problem(&run->choices[i].problem, &key->posing.problem);
    }
    return found;
}

static tine_status audit_step(rehearsal *run, const tn_keys *keys, tine_error *error) {
    const tn_kernel *executor = tn_engine_plan(run->track->engine, &run->step)->executor.kernel;
    if (executor && executor->runs) { /* the step says nothing of the kernels that it stands for */
        return TINE_OK;
    }
    for (tn_key *key = keys->items; key < keys->items + keys->count; key++) {
        if (key->chosen != key->fallback && poses(run, key)) {
            exception but = {run->track->engine->chooser, key};
            const tn_chooser without = {choose_but_for_one, .user = &but};
            TN_TRY(time_beside(run, without, SECONDS_AN_AUDIT, error));
            key->chosen = median_of(run, 1) > median_of(run, 0) ? key->fallback : key->chosen;
        }
    }
    return TINE_OK;
}

tine_status tn_audit_winners(const tn_keys *keys, tn_track *track, const tn_listener *progress,
                             tine_error *error) {
    tine_status status = TINE_OK;
    for (int32_t batch = 1; batch <= track->engine->limits.sequences && status == TINE_OK;
         batch *= 2) {
        rehearsal run = {track, .progress = progress};
        const tine_step_timing sizes = decode_of(track->engine, batch);
        status = set_step(&run, &sizes, error);
        if (status == TINE_OK && run.step.token_count > 0) {
            status = audit_step(&run, keys, error);
        }
        tn_arena_free(&run.arena);
    }
    return status;
}

static bool is_affordable(const tn_key *key, const tn_track *track, const tine_step_timing *sizes) {
    const tn_engine *engine = track->engine;
    const double seconds = 2 * USUAL_TURNS * (RUNS_A_TURN * key->estimate + COMPILING_SECONDS);
    bool affordable = track->clock() + seconds < track->deadline;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        affordable &= tn_items_wanted(engine, cast_for(sizes), store) * engine->item_bytes[store] <=
                      track->store_bytes;
    }
    return affordable;
}

static tine_status race_executors(tn_key *key, rehearsal *run, tine_error *error) {
    exception but = {run->track->engine->chooser, key};
    int32_t winner = key->fallback;
    double best = 1 - run->track->margin; /* as a share of the fallback's time */
    for (int32_t i = 0; i < key->candidate_count; i++) {
        if (i == key->fallback) {
            continue;
        }
        key->chosen = i;
        const tine_status status =
            time_beside(run, (tn_chooser){choose_but_for_one, .user = &but}, 0, error);
        const bool failed = key->chosen != i;
        key->chosen = key->fallback;
        TN_TRY(status);
        const int32_t pair[] = {key->fallback, i};
        for (int side = 0; side < 2 - failed; side++) {
            key->candidates[pair[side]].seconds = median_of(run, side);
            key->candidates[pair[side]].verdict = TINE_VERDICT_TIMED;
        }
        if (!failed && median_of(run, 1) < best * median_of(run, 0)) {
            best = median_of(run, 1) / median_of(run, 0);
            winner = i;
        }
    }
    tn_key_decide(key, winner, &(tn_stage){.scale = 1});
    return TINE_OK;
}

tine_status tn_race_executors(tn_key *key, tn_track *track, const tn_listener *progress,
                              tine_error *error) {
    const tine_step_timing sizes = {1, 1, .depth = key->posing.shape.context / 2};
    rehearsal run = {track, .progress = progress};
    tine_status status =
        is_affordable(key, track, &sizes) ? set_step(&run, &sizes, error) : TINE_OK;
    if (status == TINE_OK && run.step.token_count > 0) {
        status = race_executors(key, &run, error);
    }
    tn_arena_free(&run.arena);
    return status;
}
