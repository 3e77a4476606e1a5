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

static bool copy_key(tine_tuning_key *out, tn_arena *arena, const tn_key *key, const char *device) {
    tn_buffer text = {0};
    tn_buffer_printf(&text, "%s%s%s", key->text + strlen(key->family->name) + 1,
                     device ? " on=" : "", device ? device : "");
    tine_candidate *candidates = tn_arena_alloc(arena, key->candidate_count, sizeof *candidates);
    *out = (tine_tuning_key){
        .family = key->family->name,
        .key = text.failed ? NULL : copy_text(arena, text.data),
        .candidates = candidates,
        .candidate_count = key->candidate_count,
        .chosen = key->chosen,
        .fallback = key->fallback,
        .source = key->source,
    };
    tn_buffer_free(&text);
    bool copied = candidates && out->key;
    for (int32_t i = 0; copied && i < key->candidate_count; i++) {
        candidates[i] = key->candidates[i];
        candidates[i].name = copy_text(arena, candidates[i].name);
        copied = candidates[i].name != NULL;
    }
    return copied;
}

/* The first tuner's keys bring the profile, and a later one's say whose they are. */
static tine_status add_keys(owned_report *owned, const tn_tuner *tuner, tine_error *error) {
    const tn_engine *engine = tuner->track.engine;
    tine_tuning_report *report = &owned->report;
    const char *device = report->profile ? engine->backend->name : NULL;
    tn_ceilings ceilings;
    TN_TRY(engine->backend->measure_ceilings(&ceilings, engine->device, error));
    tine_tuning_key *keys =
        tn_arena_alloc(&owned->arena, report->key_count + tuner->keys.count, sizeof *keys);
    report->profile = device ? report->profile : copy_text(&owned->arena, tuner->profile.path.text);
    bool copied = keys && report->profile;
    for (size_t i = 0; copied && i < report->key_count; i++) {
        keys[i] = report->keys[i];
    }
    report->keys = keys;
    for (size_t i = 0; copied && i < tuner->keys.count; i++) {
        const tn_key *key = &tuner->keys.items[i];
        tine_tuning_key *copy = &keys[report->key_count++];
        copied = copy_key(copy, &owned->arena, key, device);
        copy->limit_seconds = tn_least_seconds(key->family->work(engine, &key->posing), &ceilings);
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

tine_status tn_tuner_report_both(tine_tuning_report **out, tn_tuner *card, const tn_tuner *host,
                                 tine_error *error) {
    tine_tuning_report *report = NULL;
    TN_TRY(tn_tuner_report(&report, card, NULL, error));
    const tine_status status = add_keys((owned_report *)report, host, error);
    if (status != TINE_OK) {
        tine_tuning_report_free(report);
        return status;
    }
    *out = report;
    return TINE_OK;
}
