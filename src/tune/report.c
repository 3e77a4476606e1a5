/* Reports the tuner's choices. */
#include <stdlib.h>

#include "tune/state.h"
#include "tune/whole_steps.h"

typedef struct owned_report {
    tine_tuning_report report;
    tn_arena arena;
    tine_step_timing steps[TN_TIMED_STEPS];
} owned_report;

void tine_tuning_report_free(tine_tuning_report *report) {
    if (report) {
        tn_arena_free(&((owned_report *)report)->arena);
        free(report);
    }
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
        owned->report.steps = owned->steps;
        status = tn_time_whole_steps(owned->steps, &owned->report.step_count, &tuner->track, timing,
                                     error);
    }
    if (status != TINE_OK) {
        tine_tuning_report_free(&owned->report);
        return status;
    }
    *out = &owned->report;
    return TINE_OK;
}
