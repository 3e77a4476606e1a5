/* The tuner's modes and budgets, and its answers to the planner. */
#include <stdlib.h>

#include "tune/state.h"
#include "tune/whole_steps.h"

/* A start takes short runs and little memory. Without a budget there is time for steadier ones. */
#define STARTUP_RUN_SECONDS 0.4e-3
#define THOROUGH_RUN_SECONDS 1e-3
#define STARTUP_STORE_BYTES ((size_t)64 << 20)
#define THOROUGH_STORE_BYTES ((size_t)512 << 20)
/* Of a start's budget. The rest is for a run that overstays, and for saving. */
#define RACING_SHARE 0.85
#define STARTUP_LOCK_SECONDS 0.2
#define THOROUGH_LOCK_SECONDS 10.0

tine_status tn_tuner_check_options(const tine_load_options *options, tine_error *error) {
    const struct {
        const char *name;
        double value;
        double lowest;
        double highest;
    } ranges[] = {
        {"tuning", options->tuning, TINE_TUNING_DEFAULT, TINE_TUNING_OFF},
        {"tuning_seconds", options->tuning_seconds, 0, INFINITY},
        {"warmup_runs", options->warmup_runs, 0, TN_MAX_TIMED_RUNS},
        {"timed_runs", options->timed_runs, 1, TN_MAX_TIMED_RUNS},
        {"margin_basis_points", options->margin_basis_points, 0, 10000},
    };
    for (size_t i = 0; i < TN_COUNT(ranges); i++) {
        if (!(ranges[i].value >= ranges[i].lowest && ranges[i].value <= ranges[i].highest)) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is %g; it must be from %g to %g",
                           ranges[i].name, ranges[i].value, ranges[i].lowest, ranges[i].highest);
        }
    }
    if (options->profile_folder && !options->profile_folder[0]) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "profile_folder is empty; NULL means none");
    }
    return TINE_OK;
}

static int choose(const tn_choice *candidates, int count, int estimated, void *user) {
    const tn_key *key = tn_key_for(&((tn_tuner *)user)->keys, &candidates->problem);
    return key && key->candidate_count == count ? key->chosen : estimated;
}

static void reject(const tn_choice *choice, const tine_error *cause, void *user) {
    const tn_tuner *tuner = user;
    tn_key *key = tn_key_for(&tuner->keys, &choice->problem);
    if (key && key->chosen != key->fallback) {
        tn_warn(&tuner->listener, "tuning %s: %s failed, so %s is used: %s", key->text,
                key->candidates[key->chosen].name, key->candidates[key->fallback].name,
                cause->message);
        key->candidates[key->chosen].verdict = TINE_VERDICT_FAILED;
        key->candidates[key->chosen].seconds = NAN;
        key->chosen = key->fallback;
    }
}

static void take_charge(tn_tuner *tuner) {
    tn_engine_set_chooser(tuner->track.engine, (tn_chooser){choose, reject, tuner});
}

typedef struct ranked_key {
    tn_key *key;
    double cost;
} ranked_key;

/* Seconds that the key's ops take of a typical request. */
static double cost_of(const tn_key *key, const tn_engine *engine) {
    const tn_program *program = engine->program;
    int32_t uses = !key->posing.op;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if ((int32_t)op->kind == key->posing.problem.op) {
            const tn_problem problem = tn_problem_of(program, op, &key->posing.shape);
            uses += tn_is_same_problem(&problem, &key->posing.problem);
        }
    }
    return key->estimate * uses * key->family->frequency(&key->posing.problem, engine);
}

static int by_family_then_cost(const void *left, const void *right) {
    const ranked_key *a = left;
    const ranked_key *b = right;
    if (a->key->family != b->key->family) {
        return a->key->family < b->key->family ? -1 : 1;
    }
    return a->cost != b->cost ? (a->cost < b->cost) - (a->cost > b->cost)
                              : (a->key > b->key) - (a->key < b->key);
}

static int32_t families_in(const ranked_key *queue, size_t count) {
    int32_t families = 0;
    for (size_t i = 0; i < count; i++) {
        families += i == 0 || queue[i].key->family != queue[i - 1].key->family;
    }
    return families;
}

/* Each family gets an equal part of the time that is left when its turn comes. */
static tine_status race_in_order(tn_tuner *tuner, const ranked_key *queue, size_t count, double end,
                                 const tn_listener *progress, tine_error *error) {
    tn_track *track = &tuner->track;
    for (size_t i = 0; i < count; i++) {
        const double now = track->clock();
        if (i == 0 || queue[i].key->family != queue[i - 1].key->family) {
            track->deadline = now + (end - now) / families_in(queue + i, count - i);
        }
        if (now < track->deadline) {
            TN_TRY(tn_report_progress(progress, isinf(end) ? (double)i / (double)count : 1, error));
            tn_key *key = queue[i].key;
            TN_TRY(key->posing.op ? tn_race(key, &tuner->keys, track, error)
                                  : tn_race_executors(key, track, progress, error));
        }
    }
    return TINE_OK;
}

/* A start goes on without its profile, but saving one is the point of measuring everything. */
static tine_status save(tn_tuner *tuner, bool required, tine_error *error) {
    const double patience = required ? THOROUGH_LOCK_SECONDS : STARTUP_LOCK_SECONDS;
    tine_error cause;
    if (!tuner->profile.path.text[0] ||
        tn_profile_save(&tuner->keys, &tuner->profile, patience, &cause) == TINE_OK) {
        return TINE_OK;
    }
    tn_error_prefix(&cause, "the tuning profile was not saved");
    if (required) {
        return TN_FAIL(error, cause.status, "%s", cause.message);
    }
    tn_warn(&tuner->listener, "%s", cause.message);
    return TINE_OK;
}

/* Races the missing keys until `end`. Those not reached are saved as estimated. */
static tine_status measure_missing(tn_tuner *tuner, double end, const tn_listener *progress,
                                   tine_error *error) {
    const tn_keys *keys = &tuner->keys;
    const tn_engine *engine = tuner->track.engine;
    ranked_key *queue = calloc(keys->count + 1, sizeof *queue);
    if (!queue) {
        return TN_FAIL_MEMORY(error);
    }
    size_t count = 0;
    for (tn_key *key = keys->items; key < keys->items + keys->count; key++) {
        key->stand_in = (tn_cast){0};
        if (key->missing) {
            queue[count++] = (ranked_key){key, cost_of(key, engine)};
        }
    }
    qsort(queue, count, sizeof *queue, by_family_then_cost);
    memset(tuner->track.filled, 0, sizeof tuner->track.filled);
    tine_status status = race_in_order(tuner, queue, count, end, progress, error);
    if (status == TINE_OK && tuner->thorough && engine->backend->overlaps &&
        tn_decodes(engine->program)) {
        status = tn_audit_winners(keys, &tuner->track, progress, error);
    }
    for (size_t i = 0; i < count; i++) {
        tn_key *key = queue[i].key;
        key->missing = false;
        key->unsaved = key->unsaved || (status == TINE_OK && key->source == TINE_SOURCE_ESTIMATE);
    }
    free(queue);
    take_charge(tuner);
    if (count > 0) {
        TN_TRY(save(tuner, tuner->thorough && status == TINE_OK, error));
    }
    return status;
}

/* A load for one sequence is often for one answer, which would never earn a costly setup back. */
static void set_up_stored_choices(const tn_tuner *tuner) {
    const tn_engine *engine = tuner->track.engine;
    for (tn_key *key = tuner->keys.items; key < tuner->keys.items + tuner->keys.count; key++) {
        if (key->chosen == key->fallback) {
            continue;
        }
        tn_choice choices[TN_MAX_CANDIDATES];
        tn_list_candidates(choices, engine->backend, engine->device, &key->posing.problem);
        const tn_choice *choice = &choices[key->chosen];
        if (tn_has_costly_setup(choice->kernel) && engine->limits.sequences == 1) {
            key->chosen = key->fallback;
        } else if (choice->kernel->warm) {
            choice->kernel->warm(engine->device, choice);
        }
    }
}

tine_status tn_tuner_open(tn_tuner **out, tn_engine *engine, const tine_load_options *options,
                          double (*clock)(void), tine_error *error) {
    tn_tuner *tuner = *out = calloc(1, sizeof *tuner);
    if (!tuner) {
        return TN_FAIL_MEMORY(error);
    }
    tuner->listener = (tn_listener){.on_warning = options->on_warning, .user = options->user};
    tuner->track = (tn_track){
        .engine = engine,
        .listener = &tuner->listener,
        .clock = clock,
        .threads = options->threads,
        .warmup_runs = options->warmup_runs,
        .timed_runs = options->timed_runs,
        .margin = options->margin_basis_points / 1e4,
        .run_seconds = STARTUP_RUN_SECONDS,
        .store_bytes = STARTUP_STORE_BYTES,
    };
    const char *folder = options->profile_folder;
    TN_TRY(tn_keys_list(&tuner->keys, engine, error));
    if (folder) {
        TN_TRY(tn_profile_locate(&tuner->profile, folder, engine, options->threads, error));
    }
    if (folder && options->tuning != TINE_TUNING_OFF) {
        tn_profile_load(&tuner->keys, &tuner->profile, &tuner->listener);
        set_up_stored_choices(tuner);
    }
    take_charge(tuner);
    return TINE_OK;
}

tine_status tn_tuner_start(tn_tuner *tuner, const tine_load_options *options, tine_error *error) {
    const double start = tuner->track.clock();
    if (options->tuning != TINE_TUNING_STARTUP &&
        (options->tuning != TINE_TUNING_DEFAULT || !options->profile_folder)) {
        return TINE_OK;
    }
    const tn_listener progress = {.on_progress = options->on_progress, .user = options->user};
    tine_error cause;
    const tine_status status =
        measure_missing(tuner, start + RACING_SHARE * options->tuning_seconds, &progress, &cause);
    if (status == TINE_CANCELLED) {
        return TN_FAIL(error, status, "%s", cause.message);
    }
    if (status != TINE_OK) { /* the model may well run all the same */
        tn_warn(&tuner->listener, "tuning stopped early: %s", cause.message);
    }
    return TINE_OK;
}

tine_status tn_tuner_measure_all(tn_tuner *tuner, const tn_listener *progress, tine_error *error) {
    tuner->thorough = true;
    tuner->track.run_seconds = THOROUGH_RUN_SECONDS;
    tuner->track.store_bytes = THOROUGH_STORE_BYTES;
    for (size_t i = 0; i < tuner->keys.count; i++) {
        tuner->keys.items[i].missing = true;
    }
    return measure_missing(tuner, INFINITY, progress, error);
}

void tn_tuner_free(tn_tuner *tuner) {
    if (tuner) {
        tn_keys_free(&tuner->keys);
        free(tuner);
    }
}
