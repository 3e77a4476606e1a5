/* One race between a key's candidates. */
#include "tune/race.h"

#include <stdlib.h>

#include "tune/compare.h"

enum {
    CHECKED_ROWS = 4,
    INPUT_SEED = 1,
    RESIDUAL_SEED = 2,
    POISON_SEED = 3, /* plus the candidate's index */
    ROUNDS_BEFORE_DROPPING = 2,
    LONGER_CONTEXT = 1024, /* than the shortest, at which a product is first timed */
};

/* A candidate whose best run is this much slower than the leader's is not timed further. */
#define LAGGARD 1.25
/* One that is this many times slower than the fallback, as unsorted experts are on a whole prompt,
 * is not waited for: if a start has no time for it, or if a run takes that many seconds. */
#define HOPELESS 4.0
#define LONG_RUN_SECONDS 0.25
/* A run may be this many times as long as it should be before its problem is sliced. */
#define SLICE_BEYOND 2.0
/* An op that takes more of a run than this owes too little to its neighbours for them to count. */
#define LONG_OP_SHARE 0.5
#define LEAST_SECONDS 1e-9

typedef struct runner {
    tine_verdict verdict;
    bool dropped;
    bool among_layers; /* its times are of whole runs there, over the problem's uses */
    int32_t run_count;
    double times[2 * TN_MAX_TIMED_RUNS];
} runner;

typedef struct race {
    const tn_key *key;
    tn_track *track;
    tn_stage_request request;
    tn_stage alone;
    tn_stage among_layers; /* has no cycle if the race does not go there */
    const tn_stage *stage; /* the one in use */
    double alone_seconds;  /* the fallback's time, once the race has gone among the layers */
    tn_choice choices[TN_MAX_CANDIDATES];
    tn_choice *lineup; /* by op of a run */
    runner *runners;
    float *expected; /* [CHECKED_ROWS, the output's width] */
    float *actual;
    int32_t ops_a_run;
    int32_t next_op;
    int32_t next_column;
    int32_t next_turn; /* of the routes */
    int32_t ops_in_turn;
    double run_cost; /* by the host's clock: the fallback's last run, or what was expected of it */
    bool late;
} race;

tine_status tn_track_fill(tn_track *track, const int32_t items[TN_STORE_COUNT], tine_error *error) {
    tn_engine *engine = track->engine;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        if (items[store] > track->filled[store]) {
            TN_TRY(tn_engine_commit(engine, store, items[store], error));
            TN_TRY(engine->backend->fill_store(engine->device, store, items[store], error));
            track->filled[store] = items[store];
        }
    }
    return TINE_OK;
}

static bool has_time_for(race *heat, double seconds) {
    heat->late = heat->late || heat->track->clock() + seconds > heat->track->deadline;
    return !heat->late;
}

static tine_status run_ops(double *seconds, const race *heat, int32_t candidate, int32_t first,
                           int32_t count, tine_error *error) {
    const tn_stage *stage = heat->stage;
    const tn_engine *engine = heat->track->engine;
    int32_t uses = 0;
    for (int32_t i = 0; i < count; i++) {
        const bool contested = !stage->choices || tn_is_same_problem(&stage->choices[i].problem,
                                                                     &heat->key->posing.problem);
        heat->lineup[i] = contested ? heat->choices[candidate] : stage->choices[i];
        uses += contested;
    }
    tn_trial trial = {
        .ops = stage->ops + first,
        .op_count = count,
        .choices = heat->lineup,
        .shape = &stage->shape,
        .step = &stage->step,
        .first_column = heat->next_column,
        .columns = stage->columns,
    };
    memcpy(trial.store_widths, stage->store_widths, sizeof trial.store_widths);
    TN_TRY(engine->backend->run_trial(seconds, engine->device, &trial, error));
    *seconds = fmax(*seconds * stage->scale / uses, LEAST_SECONDS);
    return TINE_OK;
}

static int32_t rows_of(const race *heat, int32_t value) {
    return tn_rows_of(&heat->alone, heat->track->engine->program, value);
}

static tine_status fill(const race *heat, int32_t value, uint64_t seed, tine_error *error) {
    const tn_engine *engine = heat->track->engine;
    return value == TN_NONE ? TINE_OK
                            : engine->backend->fill_value(engine->device, value,
                                                          rows_of(heat, value), seed, error);
}

static tine_status route(race *heat, tine_error *error) {
    const tn_engine *engine = heat->track->engine;
    const tn_routes *routes = &heat->stage->routes;
    heat->ops_in_turn = 0;
    return routes->rows == 0
               ? TINE_OK
               : engine->backend->write_value(engine->device, routes->experts->scores, routes->rows,
                                              tn_scores_of_turn(routes, heat->next_turn++), error);
}

/* A product may write only some of its output's columns. */
static size_t output_width(const race *heat) {
    return heat->track->engine->program->values[heat->alone.ops->output].width;
}

/* The output starts different for each candidate, so that one which writes nothing is wrong. */
static tine_status compute(float *out, double *seconds, const race *heat, int32_t candidate,
                           tine_error *error) {
    const tn_engine *engine = heat->track->engine;
    const tn_op *op = heat->alone.ops;
    TN_TRY(fill(heat, op->output, POISON_SEED + candidate, error));
    TN_TRY(fill(heat, tn_op_residual(op), RESIDUAL_SEED, error));
    TN_TRY(run_ops(seconds, heat, candidate, 0, 1, error));
    const int32_t rows = rows_of(heat, op->output);
    for (int32_t i = 0; i < TN_MIN(rows, CHECKED_ROWS); i++) {
        const int32_t row = rows <= CHECKED_ROWS ? i : (rows - 1) * i / (CHECKED_ROWS - 1);
        TN_TRY(engine->backend->read_value(out + i * output_width(heat), engine->device, op->output,
                                           row, 1, error));
    }
    return TINE_OK;
}

static bool agrees(const race *heat) {
    const tn_problem *problem = &heat->key->posing.problem;
    const size_t width = output_width(heat);
    const size_t columns = heat->alone.columns ? heat->alone.columns : problem->out;
    bool close = true;
    for (size_t start = problem->first_column; start < CHECKED_ROWS * width; start += width) {
        close = close && tn_rows_agree(heat->actual + start, heat->expected + start, columns);
    }
    return close;
}

static void disqualify(race *heat, int32_t candidate, tine_verdict verdict, const char *cause) {
    heat->runners[candidate].verdict = verdict;
    heat->runners[candidate].dropped = true;
    tn_warn(heat->track->listener, "tuning %s: %s is left out: %s", heat->key->text,
            heat->key->candidates[candidate].name, cause);
}

static tine_status set_inputs(race *heat, tine_error *error) {
    TN_TRY(tn_track_fill(heat->track, heat->alone.items, error));
    TN_TRY(fill(heat, heat->alone.ops->input, INPUT_SEED, error));
    return route(heat, error);
}

static bool is_affordable(const race *heat, const tn_choice *choice) {
    const tn_track *track = heat->track;
    const double slowness = tn_estimate(choice, track->engine->device) / heat->key->estimate;
    const int32_t runs = 1 + track->warmup_runs + ROUNDS_BEFORE_DROPPING;
    const double waiting = slowness > HOPELESS ? runs * slowness * heat->run_cost : 0;
    return choice->kernel->setup_seconds + waiting <= (track->deadline - track->clock()) / 2;
}

static tine_status check_all(race *heat, tine_error *error) {
    const tn_key *key = heat->key;
    TN_TRY(set_inputs(heat, error));
    double usual = 0;
    TN_TRY(compute(heat->expected, &usual, heat, key->fallback, error));
    for (int32_t i = 0; i < key->candidate_count && has_time_for(heat, heat->run_cost); i++) {
        tine_error cause;
        double seconds = 0;
        if (i == key->fallback) {
            continue;
        }
        const tn_kernel *kernel = heat->choices[i].kernel;
        if (kernel == heat->track->unusable) {
            heat->runners[i] = (runner){TINE_VERDICT_FAILED, .dropped = true};
        } else if (!is_affordable(heat, &heat->choices[i])) {
            heat->runners[i].dropped = true;
        } else if (compute(heat->actual, &seconds, heat, i, &cause) != TINE_OK) {
            disqualify(heat, i, TINE_VERDICT_FAILED, cause.message);
            heat->track->unusable = tn_has_costly_setup(kernel) ? kernel : heat->track->unusable;
        } else if (!agrees(heat)) {
            disqualify(heat, i, TINE_VERDICT_WRONG, "its output differs from the fallback's");
        } else if (kernel->setup_seconds == 0 && seconds > HOPELESS * usual &&
                   seconds * heat->alone.share > LONG_RUN_SECONDS) {
            heat->runners[i] =
                (runner){TINE_VERDICT_TIMED, .dropped = true, .run_count = 1, .times = {seconds}};
        }
    }
    return TINE_OK;
}

/* To the next layers' weights and the next slice, and to other experts before a layer comes again,
 * so no candidate finds them cached by another. */
static tine_status move_on(race *heat, tine_error *error) {
    const tn_stage *stage = heat->stage;
    heat->next_op = (heat->next_op + heat->ops_a_run) % stage->cycle;
    heat->next_column += stage->columns;
    if (heat->next_column + stage->columns > heat->key->posing.problem.out) {
        heat->next_column = 0;
    }
    heat->ops_in_turn += heat->ops_a_run;
    const bool repeats = heat->ops_in_turn + heat->ops_a_run > stage->cycle;
    return repeats && tn_routes_can_move(&stage->routes) ? route(heat, error) : TINE_OK;
}

static tine_status run_once(race *heat, int32_t candidate, bool timed, tine_error *error) {
    runner *entry = &heat->runners[candidate];
    const double start = heat->track->clock();
    double seconds = 0;
    tine_error cause;
    const tine_status status =
        run_ops(&seconds, heat, candidate, heat->next_op, heat->ops_a_run, &cause);
    if (status != TINE_OK && candidate == heat->key->fallback) {
        return TN_FAIL(error, status, "%s", cause.message);
    }
    if (status != TINE_OK) {
        disqualify(heat, candidate, TINE_VERDICT_FAILED, cause.message);
    } else if (timed) {
        entry->times[entry->run_count++] = seconds;
        entry->verdict = TINE_VERDICT_TIMED;
    }
    heat->run_cost =
        candidate == heat->key->fallback ? heat->track->clock() - start : heat->run_cost;
    return move_on(heat, error);
}

/* Rounds start with each candidate in turn, so that none always follows the same one. */
static tine_status run_round(race *heat, int32_t round, bool timed, tine_error *error) {
    const int32_t count = heat->key->candidate_count;
    for (int32_t turn = 0; turn < count; turn++) {
        const int32_t candidate = (round + turn) % count;
        if (!heat->runners[candidate].dropped && has_time_for(heat, heat->run_cost)) {
            TN_TRY(run_once(heat, candidate, timed, error));
        }
    }
    return TINE_OK;
}

static double quantile_since(runner *entry, int32_t first_run, double fraction) {
    return tn_quantile(entry->times + first_run, entry->run_count - first_run, fraction);
}

/* Among layers, that is the fallback's time alone plus the difference that the candidate makes. */
static double op_seconds_since(race *heat, int32_t candidate, int32_t first_run, double fraction) {
    const double own = quantile_since(&heat->runners[candidate], first_run, fraction);
    if (!heat->runners[candidate].among_layers) {
        return own;
    }
    const double usual = quantile_since(&heat->runners[heat->key->fallback], first_run, fraction);
    return fmax(heat->alone_seconds + own - usual, LEAST_SECONDS);
}

/* The candidate still running whose times are lowest at that quantile. */
static int32_t leader(race *heat, double fraction) {
    int32_t best = heat->key->fallback;
    for (int32_t i = 0; i < heat->key->candidate_count; i++) {
        if (!heat->runners[i].dropped && quantile_since(&heat->runners[i], 0, fraction) <
                                             quantile_since(&heat->runners[best], 0, fraction)) {
            best = i;
        }
    }
    return best;
}

static void drop_laggards(race *heat) {
    const double fastest = op_seconds_since(heat, leader(heat, 0), 0, 0);
    for (int32_t i = 0; i < heat->key->candidate_count; i++) {
        runner *entry = &heat->runners[i];
        entry->dropped = entry->dropped || (i != heat->key->fallback &&
                                            op_seconds_since(heat, i, 0, 0) > LAGGARD * fastest);
    }
}

/* By more than the margin, and by more than the middle half of either's runs is wide. */
static bool beats_fallback(race *heat, int32_t candidate, int32_t first_run) {
    runner *pair[] = {&heat->runners[heat->key->fallback], &heat->runners[candidate]};
    if (heat->late || pair[1]->dropped) {
        return false;
    }
    double noise = 0;
    for (size_t i = 0; i < TN_COUNT(pair); i++) {
        noise = fmax(noise, quantile_since(pair[i], first_run, 0.75) -
                                quantile_since(pair[i], first_run, 0.25));
    }
    const double standing = op_seconds_since(heat, heat->key->fallback, first_run, 0.5);
    const double gain = standing - op_seconds_since(heat, candidate, first_run, 0.5);
    return gain > heat->track->margin * standing && gain > noise;
}

static tine_status run_rounds(race *heat, tine_error *error) {
    const tn_track *track = heat->track;
    for (int32_t round = -track->warmup_runs; round < track->timed_runs && !heat->late; round++) {
        if (round == ROUNDS_BEFORE_DROPPING) {
            drop_laggards(heat);
        }
        TN_TRY(run_round(heat, abs(round), round >= 0, error));
    }
    return TINE_OK;
}

/* A kernel that is fastest beside copies of itself may hold up the ones around it in a step. So
 * those left run again there. */
static tine_status run_among_layers(race *heat, tine_error *error) {
    const tn_key *key = heat->key;
    int32_t rivals = 0;
    for (int32_t i = 0; i < key->candidate_count; i++) {
        rivals += i != key->fallback && !heat->runners[i].dropped;
    }
    if (rivals == 0) {
        return TINE_OK;
    }
    heat->stage = &heat->among_layers;
    heat->next_op = heat->next_column = 0;
    TN_TRY(tn_track_fill(heat->track, heat->stage->items, error));
    if (run_ops(&(double){0}, heat, key->fallback, 0, heat->stage->cycle, NULL) != TINE_OK) {
        heat->stage = &heat->alone; /* another key's stored choice may be what fails */
        return set_inputs(heat, error);
    }
    heat->ops_a_run = heat->stage->cycle;
    heat->alone_seconds = quantile_since(&heat->runners[key->fallback], 0, 0.5);
    for (runner *entry = heat->runners; entry < heat->runners + key->candidate_count; entry++) {
        *entry = entry->dropped ? *entry : (runner){.among_layers = true};
    }
    return run_rounds(heat, error);
}

static tine_status stage_layers(tn_stage *out, const race *heat, tine_error *error) {
    return tn_stage_layers(out, &heat->request, heat->track->run_seconds, error);
}

static tine_status run_again(race *again, int32_t winner, tine_error *error) {
    const int32_t fallback = again->key->fallback;
    for (int32_t i = 0; i < again->key->candidate_count; i++) {
        again->runners[i] = (runner){.dropped = i != winner && i != fallback};
    }
    again->next_op = again->next_column = 0;
    again->ops_a_run =
        again->stage->choices ? again->stage->cycle : TN_MIN(again->ops_a_run, again->stage->cycle);
    again->lineup = tn_arena_alloc(&again->alone.arena, again->ops_a_run, sizeof *again->lineup);
    if (!again->lineup) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_track_fill(again->track, again->stage->items, error));
    return run_rounds(again, error);
}

/* Runs the winner and the fallback as before, but on sequences of another length. */
static tine_status loses_at(bool *loses, race *heat, int32_t winner, int32_t length,
                            tine_error *error) {
    tn_posing posing = heat->key->posing;
    posing.shape.context = TN_MAX(posing.shape.context, length);
    race again = *heat;
    again.request.posing = &posing;
    again.request.length = length;
    again.stage = &again.alone;
    tine_status status = heat->stage->choices
                             ? stage_layers(&again.alone, &again, error)
                             : heat->key->family->stage(&again.alone, &again.request, error);
    if (status == TINE_OK) {
        again.runners =
            tn_arena_alloc(&again.alone.arena, heat->key->candidate_count, sizeof(runner));
        status = again.runners ? run_again(&again, winner, error) : TN_FAIL_MEMORY(error);
    }
    heat->late = again.late;
    *loses = status == TINE_OK && !again.late &&
             (again.runners[winner].dropped || leader(&again, 0.5) != winner);
    tn_arena_free(&again.alone.arena);
    return status == TINE_UNSUPPORTED ? TINE_OK : status;
}

/* A decode key serves all the lengths of its bucket. One with no context serves any length, and
 * among layers that changes what its kernels find in the caches. */
static tine_status loses_elsewhere(bool *loses, race *heat, int32_t winner, tine_error *error) {
    const tn_posing *posing = &heat->key->posing;
    const int32_t context = posing->shape.context;
    const int32_t longer = TN_MIN(LONGER_CONTEXT, heat->track->engine->limits.context);
    *loses = false;
    if (posing->shape.decode && posing->problem.context > 0) {
        TN_TRY(loses_at(loses, heat, winner, posing->problem.context / 2 + 1, error));
        return *loses ? TINE_OK : loses_at(loses, heat, winner, context, error);
    }
    return heat->stage->choices && longer > context ? loses_at(loses, heat, winner, longer, error)
                                                    : TINE_OK;
}

/* The best of many is partly luck, so it must beat the fallback again, in fresh runs. */
static tine_status find_winner(int32_t *winner, race *heat, tine_error *error) {
    const int32_t rounds = heat->track->timed_runs;
    *winner = heat->key->fallback;
    TN_TRY(run_rounds(heat, error));
    if (heat->among_layers.cycle > 0 && !heat->late) {
        TN_TRY(run_among_layers(heat, error));
    }
    const int32_t challenger = heat->late ? *winner : leader(heat, 0.5);
    if (!beats_fallback(heat, challenger, 0)) {
        return TINE_OK;
    }
    for (int32_t i = 0; i < heat->key->candidate_count; i++) {
        heat->runners[i].dropped = i != challenger && i != heat->key->fallback;
    }
    for (int32_t round = 0; round < rounds; round++) {
        TN_TRY(run_round(heat, round, true, error));
    }
    bool loses = !beats_fallback(heat, challenger, rounds);
    if (!loses) {
        TN_TRY(loses_elsewhere(&loses, heat, challenger, error));
    }
    *winner = loses ? *winner : challenger;
    return TINE_OK;
}

static void record(tn_key *key, race *heat, int32_t winner) {
    for (int32_t i = 0; i < key->candidate_count; i++) {
        runner *entry = &heat->runners[i];
        key->candidates[i].verdict = entry->verdict;
        key->candidates[i].seconds =
            entry->verdict == TINE_VERDICT_TIMED ? op_seconds_since(heat, i, 0, 0.5) : NAN;
    }
    tn_key_decide(key, winner, &heat->alone);
}

static tine_status hold_race(tn_key *key, race *heat, tine_error *error) {
    const tn_track *track = heat->track;
    const tn_engine *engine = track->engine;
    const double op_seconds = key->estimate * heat->alone.share;
    heat->ops_a_run = (int32_t)fmax(fmin(track->run_seconds / op_seconds, heat->alone.cycle), 1);
    heat->run_cost = op_seconds * heat->ops_a_run;
    const int32_t runs = key->candidate_count * (1 + track->warmup_runs + track->timed_runs);
    if (!has_time_for(heat, runs * heat->run_cost)) {
        return TINE_OK;
    }
    tn_arena *arena = &heat->alone.arena;
    const size_t checked = CHECKED_ROWS * output_width(heat);
    heat->runners = tn_arena_alloc(arena, key->candidate_count, sizeof *heat->runners);
    heat->expected = tn_arena_alloc(arena, checked, sizeof *heat->expected);
    heat->actual = tn_arena_alloc(arena, checked, sizeof *heat->actual);
    heat->lineup = tn_arena_alloc(arena, TN_MAX(heat->alone.cycle, heat->among_layers.cycle),
                                  sizeof *heat->lineup);
    if (!heat->runners || !heat->lineup || !heat->expected || !heat->actual) {
        return TN_FAIL_MEMORY(error);
    }
    tn_list_candidates(heat->choices, engine->backend, engine->device, &key->posing.problem);
    int32_t winner = 0;
    TN_TRY(check_all(heat, error));
    TN_TRY(find_winner(&winner, heat, error));
    if (!heat->late) {
        record(key, heat, winner);
    }
    return TINE_OK;
}

static tine_status set_stages(race *heat, tine_error *error) {
    const tn_key *key = heat->key;
    const tn_track *track = heat->track;
    heat->request = (tn_stage_request){
        .engine = track->engine,
        .posing = &key->posing,
        .share = fmin(SLICE_BEYOND * track->run_seconds / key->estimate, 1),
        .threads = track->threads,
        .store_bytes = track->store_bytes,
    };
    heat->stage = &heat->alone;
    TN_TRY(key->family->stage(&heat->alone, &heat->request, error));
    if (!track->engine->backend->overlaps || !key->posing.shape.decode ||
        !tn_decodes(track->engine->program) || key->estimate > LONG_OP_SHARE * track->run_seconds) {
        return TINE_OK;
    }
    const tine_status status = stage_layers(&heat->among_layers, heat, error);
    if (status == TINE_UNSUPPORTED) {
        heat->among_layers.cycle = 0;
        return TINE_OK;
    }
    return status;
}

tine_status tn_race(tn_key *key, const tn_keys *keys, tn_track *track, tine_error *error) {
    race heat = {.key = key, .track = track};
    tine_status status = set_stages(&heat, error);
    if (status == TINE_OK && !tn_key_borrow(key, keys, &heat.alone)) {
        status = hold_race(key, &heat, error);
    } else if (status == TINE_UNSUPPORTED) {
        status = TINE_OK;
    }
    tn_arena_free(&heat.alone.arena);
    tn_arena_free(&heat.among_layers.arena);
    return status;
}
