/* Puts steps together by hand for tests and benchmarks. */
#include "support/rig.h"

#include <stdlib.h>

#include "base/memory.h"

tine_status rig_open(test_rig *rig, tine_device device, const char *target, int32_t threads,
                     tine_error *error) {
    memset(rig, 0, sizeof *rig);
    const tn_backend *backend = tn_backend_for(device);
    if (!backend) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "this build lacks the back end");
    }
    const tn_device_options options = {.threads = threads, .target = target};
    return tn_engine_open(&rig->engine, backend, &options, error);
}

tine_status rig_prepare(test_rig *rig, const tn_program *program, tn_limits limits,
                        tine_error *error) {
    rig->pages_each = TN_DIVIDE_UP(limits.context, rig->engine.backend->page_tokens);
    const int32_t pages = rig->pages_each * limits.sequences;
    limits.items[TN_STORE_PAGES] = limits.items[TN_STORE_WINDOW_PAGES] = pages;
    limits.items[TN_STORE_STATES] = 2 * limits.sequences + (rig->takes_snapshots ? pages : 0);
    rig->pages = calloc(3 * (size_t)pages, sizeof *rig->pages);
    rig->tokens = calloc(limits.tokens, sizeof *rig->tokens);
    rig->outputs = calloc(limits.outputs, sizeof *rig->outputs);
    if (!rig->pages || !rig->tokens || !rig->outputs) {
        return TN_FAIL_MEMORY(error);
    }
    rig->window_pages = rig->pages + pages;
    rig->snapshots = rig->window_pages + pages;
    for (int32_t i = 0; i < pages; i++) {
        rig->snapshots[i] = 2 * limits.sequences + i;
        const uint64_t other = tn_random(1, i) % (uint64_t)(i + 1);
        rig->pages[i] = rig->pages[other];
        rig->pages[other] = i;
    }
    rig->step = (tn_step){.tokens = rig->tokens, .sequences = rig->sequences};
    rig->step.outputs = rig->outputs;
    tn_engine_assign(&rig->engine, program, &limits);
    TN_TRY(tn_engine_prepare(&rig->engine, error));
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        TN_TRY(tn_engine_commit(&rig->engine, store, limits.items[store], error));
    }
    return TINE_OK;
}

void rig_close(test_rig *rig) {
    tn_engine_close(&rig->engine);
    free(rig->pages);
    free(rig->tokens);
    free(rig->outputs);
}

/* Unlike the sequence's other pages. */
static const int32_t *window_pages_of(test_rig *rig, int32_t sequence) {
    const tn_engine *engine = &rig->engine;
    const int32_t first_seen = rig->lengths[sequence] - engine->program->window + 1;
    const int32_t last = engine->limits.items[TN_STORE_WINDOW_PAGES] - 1;
    int32_t *pages = rig->window_pages + sequence * rig->pages_each;
    for (int32_t i = 0; i < rig->pages_each; i++) {
        const bool behind = i < first_seen / engine->backend->page_tokens;
        pages[i] = behind ? -1 : last - rig->pages[sequence * rig->pages_each + i];
    }
    return pages;
}

void rig_go_back(test_rig *rig, int32_t sequence, int32_t length) {
    const int32_t page = length / rig->engine.backend->page_tokens - 1;
    rig->lengths[sequence] = length;
    rig->states[sequence] = rig->snapshots[sequence * rig->pages_each + page];
}

void rig_append(test_rig *rig, int32_t sequence, const int32_t *tokens, int32_t count,
                int32_t rotary_table) {
    /* A sequence has two states, so that some steps work in place and some do not. */
    const int32_t state = 2 * sequence + rig->lengths[sequence] / 2 % 2;
    rig->sequences[rig->step.sequence_count++] = (tn_step_sequence){
        .first_row = rig->step.token_count,
        .row_count = count,
        .position = rig->lengths[sequence],
        .slot = sequence,
        .rotary_table = rotary_table,
        .pages = rig->pages + sequence * rig->pages_each,
        .window_pages = window_pages_of(rig, sequence),
        .state_from = rig->lengths[sequence] > 0 ? rig->states[sequence] : -1,
        .state_to = state,
        .snapshots = rig->takes_snapshots ? rig->snapshots + sequence * rig->pages_each : NULL,
    };
    rig->states[sequence] = state;
    memcpy(rig->tokens + rig->step.token_count, tokens, count * sizeof *tokens);
    rig->step.token_count += count;
    rig->lengths[sequence] += count;
}

void rig_want(test_rig *rig, int32_t offset, bool sample) {
    const tn_step_sequence *sequence = &rig->sequences[rig->step.sequence_count - 1];
    rig->outputs[rig->step.output_count++] = (tn_step_output){
        .row = sequence->first_row + offset,
        .slot = sample ? sequence->slot : -1,
        .position = sequence->position + offset,
    };
}

tine_status rig_submit(test_rig *rig, tine_error *error) {
    const tine_status status = tn_engine_submit(&rig->engine, &rig->step, error);
    rig->step.token_count = 0;
    rig->step.sequence_count = 0;
    rig->step.output_count = 0;
    return status;
}

tine_status rig_run(float *out, int32_t rows, test_rig *rig, tine_error *error) {
    const tn_backend *backend = rig->engine.backend;
    const tn_sample *samples = NULL;
    TN_TRY(rig_submit(rig, error));
    TN_TRY(backend->collect(&samples, rig->engine.device, error));
    const int32_t result = rig->engine.program->result;
    return rows > 0 ? backend->read_value(out, rig->engine.device, result, 0, rows, error)
                    : TINE_OK;
}

tine_device rig_device_named(const char *name) {
    static const char *const names[] = {
        [TINE_DEVICE_CPU] = "cpu", [TINE_DEVICE_CUDA] = "cuda", [TINE_DEVICE_REF] = "ref"};
    for (size_t device = TINE_DEVICE_CPU; device < TN_COUNT(names); device++) {
        if (strcmp(name, names[device]) == 0) {
            return (tine_device)device;
        }
    }
    return TINE_DEVICE_AUTO;
}
