/* Times a batch of random inputs, and one short input alone. */
#include "cli/bench_inputs.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "cli/model.h"
#include "cli/report.h"
#include "cli/timing.h"

enum {
    DEFAULT_PROMPT = 128,
    DEFAULT_STEPS = 8, /* that the default batch fills */
    QUERY_TOKENS = 16,
};

typedef struct trial {
    tine_model *model;
    tine_model_info info;
    int32_t prompt;
    int32_t batch;
    int32_t repeat;
    double load_seconds;
} trial;

/* Gives the seconds of so many calls, after one that warms up. */
static tine_status time_calls(double *out, const trial *run, int32_t length, int32_t count,
                              int32_t calls, tine_error *error) {
    const size_t total = (size_t)length * count;
    int32_t *tokens = calloc(total + length, sizeof *tokens);
    tine_input *inputs = calloc(count, sizeof *inputs);
    tine_status status = tokens && inputs ? TINE_OK : TN_FAIL_MEMORY(error);
    for (size_t i = 0; status == TINE_OK && i < total; i++) {
        tokens[i] = (int32_t)(tn_random(0, i) % (uint64_t)run->info.vocabulary_size);
    }
    for (size_t i = 0; status == TINE_OK && i < (size_t)count; i++) {
        inputs[i] = (tine_input){
            .tokens = tokens + i * length, .token_count = length, .segments = tokens + total};
    }
    const tine_batch_request request = {sizeof request, inputs, .input_count = count};
    const bool scores = strcmp(run->info.task, "scoring") == 0;
    for (int32_t call = 0; status == TINE_OK && call <= calls; call++) {
        tine_results results;
        const double start = tn_seconds();
        status = (scores ? tine_score : tine_embed)(&results, run->model, &request, error);
        out[TN_MAX(call - 1, 0)] = tn_seconds() - start;
        tine_results_free(&results);
    }
    free(inputs);
    free(tokens);
    return status;
}

static tine_status measure(tn_report *report, trial *run, tine_error *error) {
    double rates[TN_MOST_REPEATS] = {0};
    double waits[TN_MOST_REPEATS];
    const int32_t queries = TN_MIN(8 * run->repeat, TN_MOST_REPEATS);
    TN_TRY(time_calls(rates, run, run->prompt, run->batch, run->repeat, error));
    TN_TRY(time_calls(waits, run, TN_MIN(QUERY_TOKENS, run->info.context), 1, queries, error));
    tine_model_describe(&run->info, run->model); /* before the limit's own buffers raise the peak */
    tine_speed_limit limit;
    TN_TRY(tine_model_speed_limit(&limit, run->model, run->prompt, 0, run->batch, error));
    for (int32_t i = 0; i < run->repeat; i++) {
        rates[i] = (double)run->prompt * run->batch / rates[i];
    }
    tn_report_reals(report, "prefill_repeats_tok_s", rates, run->repeat);
    const double rate = tn_median(rates, run->repeat);
    tn_report_real(report, "inputs_s", "inputs", rate / run->prompt, "a second");
    tn_report_real(report, "prefill_tok_s", "prefill", rate, "tokens/s");
    tn_report_real(report, "prefill_share", "  of the limit",
                   rate / limit.prefill_tokens_per_second, "%");
    tn_report_real(report, "prefill_limit_tok_s", NULL, limit.prefill_tokens_per_second, NULL);
    tn_report_real(report, "query_ms", "one short query", 1e3 * tn_median(waits, queries), "ms");
    tn_report_real(report, "read_bytes_s", NULL, limit.read_bytes_per_second, NULL);
    tn_report_real(report, "operations_s", NULL, limit.operations_per_second, NULL);
    tn_report_real(report, "load_s", "load", run->load_seconds, "s");
    tn_report_bytes(report, "peak_bytes", "peak memory", run->info.peak_bytes);
    tn_report_bytes(report, "weight_bytes", "  weights", run->info.weight_bytes);
    tn_report_offload(report, &run->info);
    return TINE_OK;
}

static tine_status make_plan(trial *run, const tn_arguments *arguments, tine_error *error) {
    const tine_model_info *info = &run->info;
    if (arguments->generate > 0 || arguments->depth > 0 || arguments->prompt == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "this model is for %s, so it has no decoding to time", info->task);
    }
    if (arguments->cases.count > 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "--case is for generation, and this model is for %s", info->task);
    }
    run->prompt = arguments->prompt > 0 ? arguments->prompt : TN_MIN(DEFAULT_PROMPT, info->context);
    run->batch = arguments->batch > 0
                     ? arguments->batch
                     : TN_DIVIDE_UP(DEFAULT_STEPS * info->prefill_chunk, run->prompt);
    run->repeat = arguments->repeat > 0 ? arguments->repeat : TN_USUAL_REPEATS;
    if (run->prompt > info->context) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED, "--prompt %d does not fit the context of %d",
                       run->prompt, info->context);
    }
    return TINE_OK;
}

tine_status tn_bench_inputs(const tn_arguments *arguments, const char *path,
                            const tine_model_info *info, tine_error *error) {
    trial run = {.info = *info};
    TN_TRY(make_plan(&run, arguments, error));
    tine_load_options options = arguments->load;
    tn_model_allow_bare_config(&options, info);
    const double start = tn_seconds();
    TN_TRY(tn_model_open(&run.model, path, options, error));
    run.load_seconds = tn_seconds() - start;

    tn_report report = {.json = arguments->json};
    tn_report_device(&report, info);
    tn_report_text(&report, "task", "task", info->task);
    tn_report_text(&report, "formats", "formats", info->formats);
    tn_report_flag(&report, "random_weights", NULL, options.random_weights);
    tn_report_count(&report, "prompt", "prompt", run.prompt);
    tn_report_count(&report, "batch", "batch", run.batch);
    tn_report_count(&report, "context", NULL, info->context);
    tn_report_count(&report, "prefill_chunk", NULL, info->prefill_chunk);
    const tine_status status = measure(&report, &run, error);
    tine_model_free(run.model);
    if (status != TINE_OK) {
        tn_buffer_free(&report.text);
        return status;
    }
    return tn_report_print(&report, error);
}
