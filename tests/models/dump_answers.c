/* dump_answers MODEL DEVICE SCRIPT OUTPUT: puts one chat to a model through the public calls, and
 * writes the logits of every output of every step as float32.
 *
 * SCRIPT is {"chat": "<a request>", "token": T, "max_tokens": N, "prefill_chunk": C, "quantize":
 * Q}. The answer is N times the token T. The chat is asked with its prompt's logprobs, then
 * without. A JSON line for each of those gives the outputs' positions, and what was computed. */
#include <stdio.h>

#include "runtime/model.h"
#include "support/rig.h"

enum {
    MOST_OUTPUTS = 128
};

/* Stands before the back end. Logits last only until the next step, so it waits for each, but the
 * scheduler still runs as far ahead as it would. */
static struct {
    const tn_engine *engine;
    const tn_backend *inner;
    tn_backend outer;
    tn_sample samples[2][MOST_OUTPUTS];
    int submitted;
    int collected;
    float *row;
    FILE *out;
    const char *comma;
} tap;

static tine_status submit(void *device, const tn_plan *plan, const tn_step *step,
                          tine_error *error) {
    const tn_program *program = tap.engine->program;
    const tn_sample *samples = NULL;
    TN_TRY(tap.inner->submit(device, plan, step, error));
    TN_TRY(tap.inner->collect(&samples, device, error));
    memcpy(tap.samples[tap.submitted++ % 2], samples, step->output_count * sizeof *samples);
    for (int32_t i = 0; i < step->output_count; i++) {
        TN_TRY(tap.inner->read_value(tap.row, device, program->result, i, 1, error));
        fwrite(tap.row, sizeof *tap.row, program->vocabulary, tap.out);
        printf("%s%d", tap.comma, step->outputs[i].position);
        tap.comma = ", ";
    }
    return TINE_OK;
}

static tine_status collect(const tn_sample **out, void *device, tine_error *error) {
    (void)device;
    (void)error;
    *out = tap.samples[tap.collected++ % 2];
    return TINE_OK;
}

static int32_t number(const tn_json *script, const char *key) {
    return (int32_t)tn_json_get(script, key)->integer;
}

static bool keep_last(const tine_event *event, void *user) {
    *(tine_event *)user = *event;
    return true;
}

static tine_status ask(tine_model *model, const tn_json *script, bool scores, tine_error *error) {
    const tine_logit_bias forced = {number(script, "token"), 1000};
    tine_request request;
    tine_request_init(&request, sizeof request);
    request.prompt.chat_json = tn_json_get(script, "chat")->string.data;
    request.max_tokens = number(script, "max_tokens");
    request.logit_bias = &forced;
    request.logit_bias_count = 1;
    request.prompt_logprobs = scores;
    tine_event last = {0};
    tap.comma = "";
    printf("{\"positions\": [");
    TN_TRY(tine_generate(model, &request, keep_last, &last, error));
    tine_model_stats stats = {.size = sizeof stats};
    tine_model_get_stats(&stats, model);
    printf("], \"cached\": %d, \"tower_runs\": %d}\n", last.cached_tokens, (int)stats.tower_runs);
    return TINE_OK;
}

static tine_status run(tine_model **model, tn_arena *arena, char **argv, tine_error *error) {
    const tn_json *script = NULL;
    TN_TRY(tn_json_load(&script, arena, argv[3], error));
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = rig_device_named(argv[2]);
    options.prefill_chunk = number(script, "prefill_chunk");
    options.quantize = (tine_quantize)number(script, "quantize");
    TN_TRY(tine_model_load(model, argv[1], &options, error));
    tn_engine *engine = &(*model)->engine;
    tap.engine = engine;
    tap.inner = engine->backend;
    tap.outer = *engine->backend;
    tap.outer.submit = submit;
    tap.outer.collect = collect;
    engine->backend = &tap.outer;
    tap.row = tn_arena_alloc(arena, engine->program->vocabulary, sizeof *tap.row);
    tap.out = fopen(argv[4], "wb");
    if (!tap.row || !tap.out) {
        return TN_FAIL(error, TINE_IO_ERROR, "cannot write %s", argv[4]);
    }
    TN_TRY(ask(*model, script, true, error));
    return ask(*model, script, false, error);
}

int main(int argc, char **argv) {
    tine_error error = {TINE_INVALID_ARGUMENT, "usage: MODEL DEVICE SCRIPT OUTPUT"};
    tine_model *model = NULL;
    tn_arena arena = {0};
    const tine_status status = argc == 5 ? run(&model, &arena, argv, &error) : error.status;
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    if (tap.out) {
        fclose(tap.out);
    }
    tine_model_free(model);
    tn_arena_free(&arena);
    return (int)status;
}
