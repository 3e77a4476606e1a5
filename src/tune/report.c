/* Reports the tuner's choices, and times whole steps with them and without. */
#include <stdlib.h>

#include "tune/state.h"

enum {
    STEP_DEPTH = 512,
    FEWEST_TURNS = 3,
    MOST_TURNS = 15,
    RUNS_A_TURN = 4,
};

/* A step that is longer than this needs no warming up, and is run once a turn. */
#define SHORT_STEP_SECONDS 0.05
#define SECONDS_A_STEP_TIMING 1.0

typedef struct owned_report {
    tine_tuning_report report;
    tn_arena arena;
} owned_report;

void tine_tuning_report_free(tine_tuning_report *report) {
    if (report) {
        tn_arena_free(&((owned_report *)report)->arena);
        free(report);
    }
}

/* The last of a few runs, as the first one resolves the plan and may compile it. */
static tine_status time_step(double *seconds, const tn_track *track, const tn_step *step,
                             tine_error *error) {
    tn_engine *engine = track->engine;
    *seconds = 0;
    for (int run = 0; run < RUNS_A_TURN && (*seconds < SHORT_STEP_SECONDS); run++) {
        const tn_sample *samples = NULL;
        const double start = track->clock();
        TN_TRY(tn_engine_submit(engine, step, error));
        TN_TRY(engine->backend->collect(&samples, engine->device, error));
        *seconds = track->clock() - start;
    }
    return TINE_OK;
}

static tine_status time_both_ways(tine_step_timing *timing, tn_track *track, const tn_step *step,
                                  const tn_listener *progress, tine_error *error) {
    const tn_chooser choosers[] = {{0}, track->engine->chooser};
    const double end = track->clock() + SECONDS_A_STEP_TIMING;
    double times[2][MOST_TURNS];
    tine_status status = TINE_OK;
    int32_t turns = 0;
    for (; turns < FEWEST_TURNS || (turns < MOST_TURNS && track->clock() < end); turns++) {
        status = status == TINE_OK ? tn_report_progress(progress, 1, error) : status;
        for (int32_t i = turns; i < turns + 2 && status == TINE_OK; i++) {
            tn_engine_set_chooser(track->engine, choosers[i % 2]);
            status = time_step(&times[i % 2][turns], track, step, error);
        }
    }
    tn_engine_set_chooser(track->engine, choosers[1]);
    TN_TRY(status);
    timing->untuned_seconds = tn_quantile(times[0], turns, 0.5);
    timing->tuned_seconds = tn_quantile(times[1], turns, 0.5);
    return TINE_OK;
}

/* One sequence's decode, a full batch's, and a full chunk of a prompt. */
static tine_status add_steps(owned_report *owned, tn_track *track, const tn_listener *progress,
                             tine_error *error) {
    const tn_engine *engine = track->engine;
    const tn_limits *limits = &engine->limits;
    const int32_t page_tokens = engine->backend->page_tokens;
    /* Limits are rounded up, so only half of the context is sure to be within the model's. */
    const int32_t context = limits->context / 2;
    const int32_t depth = TN_MIN(STEP_DEPTH, context - 1);
    const int32_t batch_pages = limits->pages / limits->sequences;
    const tine_step_timing wanted[] = {
        {1, 1, .depth = depth},
        {limits->sequences, 1,
         .depth = (int32_t)TN_MIN(depth, (int64_t)TN_MAX(batch_pages, 1) * page_tokens - 1)},
        {1, TN_MIN(limits->tokens, context), .depth = 0},
    };
    tine_step_timing *steps = tn_arena_alloc(&owned->arena, TN_COUNT(wanted), sizeof *steps);
    if (!steps) {
        return TN_FAIL_MEMORY(error);
    }
    owned->report.steps = steps;
    for (size_t i = 0; i < TN_COUNT(wanted); i++) {
        tine_step_timing timing = wanted[i];
        const int32_t pages =
            timing.sequences * TN_DIVIDE_UP(timing.depth + timing.tokens, page_tokens);
        if (pages > limits->pages || (i == 1 && timing.sequences == 1)) {
            continue;
        }
        tn_step step;
        if (!tn_plain_step(&step, &owned->arena, engine, timing.sequences, timing.tokens,
                           timing.depth)) {
            return TN_FAIL_MEMORY(error);
        }
        TN_TRY(tn_track_fill_pages(track, pages, error));
        TN_TRY(time_both_ways(&timing, track, &step, progress, error));
        steps[owned->report.step_count++] = timing;
    }
    return TINE_OK;
}

static const char *copy_text(tn_arena *arena, const char *text) {
    return tn_arena_copy(arena, text, strlen(text));
}

static bool copy_key(tine_tuning_key *out, tn_arena *arena, const tn_key *key) {
    tine_candidate *candidates = tn_arena_alloc(arena, key->candidate_count, sizeof *candidates);
    *out = (tine_tuning_key){
        .family = key->family->name,
        .key = copy_text(arena, key->text + strlen(key->family->name) + 1),
        .candidates = candidates,
        .candidate_count = key->candidate_count,
        .chosen = key->chosen,
        .fallback = key->fallback,
        .source = key->source,
    };
    bool copied = candidates && out->key;
    for (int32_t i = 0; copied && i < key->candidate_count; i++) {
        candidates[i] = key->candidates[i];
        candidates[i].name = copy_text(arena, candidates[i].name);
        copied = candidates[i].name != NULL;
    }
    return copied;
}

static tine_status add_keys(owned_report *owned, const tn_tuner *tuner, tine_error *error) {
    const tn_engine *engine = tuner->track.engine;
    tn_ceilings ceilings;
    TN_TRY(engine->backend->measure_ceilings(&ceilings, engine->device, error));
    tine_tuning_key *keys = tn_arena_alloc(&owned->arena, tuner->keys.count, sizeof *keys);
    owned->report = (tine_tuning_report){copy_text(&owned->arena, tuner->profile.path.text), keys,
                                         .key_count = tuner->keys.count};
    bool copied = keys && owned->report.profile;
    for (size_t i = 0; copied && i < tuner->keys.count; i++) {
        const tn_key *key = &tuner->keys.items[i];
        copied = copy_key(&keys[i], &owned->arena, key);
        keys[i].limit_seconds =
            tn_least_seconds(key->family->work(engine, &key->posing), &ceilings);
    }
    return copied ? TINE_OK : TN_FAIL_MEMORY(error);
}

tine_status tn_tuner_report(tine_tuning_report **out, tn_tuner *tuner, const tn_listener *timing,
                            tine_error *error) {
    owned_report *owned = calloc(1, sizeof *owned);
    if (!owned) {
        return TN_FAIL_MEMORY(error);
    }
    tine_status status = add_keys(owned, tuner, error);
    if (status == TINE_OK && timing && tuner->keys.count > 0) {
        status = add_steps(owned, &tuner->track, timing, error);
    }
    if (status != TINE_OK) {
        tine_tuning_report_free(&owned->report);
        return status;
    }
    *out = &owned->report;
    return TINE_OK;
}
