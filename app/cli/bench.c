/* tine bench: loads a model once, repeats each run, and reports it beside the machine's limit. */
#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "cli/bench_inputs.h"
#include "cli/bench_plan.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/report.h"
#include "cli/timing.h"

enum {
    WARM_UP_PROMPT = 32,
    WARM_UP_GENERATE = 4,
};

/* Of one phase. With no repeats it was skipped. */
typedef struct series {
    double tokens_per_second[TN_MOST_REPEATS];
    size_t count;
    int64_t kv_tokens;
} series;

typedef struct results {
    double load_seconds;
    series prefill;
    series decode;
    tine_model_info info;
    tine_speed_limit limit;
} results;

/* The checkpoint's own defaults are set aside, so that models are timed alike. */
static tine_request choose_sampling(tine_request given) {
    const bool cuts = given.top_k >= 0 || !isnan(given.top_p) || !isnan(given.min_p);
    tine_request request = given;
    request.temperature = isnan(given.temperature) ? (float)cuts : given.temperature;
    request.top_k = TN_MAX(given.top_k, 0);
    request.top_p = isnan(given.top_p) ? 1 : given.top_p;
    request.min_p = isnan(given.min_p) ? 0 : given.min_p;
    request.repetition_penalty = isnan(given.repetition_penalty) ? 1 : given.repetition_penalty;
    request.seed = TN_MAX(given.seed, 0);
    return request;
}

static void record(series *phase, tn_timing timing) {
    phase->tokens_per_second[phase->count++] = timing.tokens_per_second;
    phase->kv_tokens = timing.kv_tokens;
}

static tine_status time_phases(results *out, tn_workload *workload, const tn_bench_plan *run,
                               tine_error *error) {
    tn_timing timing;
    if (run->prompt > 0) {
        TN_TRY(tn_time_prefill(&timing, workload, TN_MIN(run->prompt, WARM_UP_PROMPT), error));
        for (int32_t i = 0; i < run->repeat; i++) {
            TN_TRY(tn_time_prefill(&timing, workload, run->prompt, error));
            record(&out->prefill, timing);
        }
    }
    if (run->decode.generate > 0) {
        tn_decode_case warm_up = run->decode;
        warm_up.depth = 1;
        warm_up.generate = TN_MIN(warm_up.generate, WARM_UP_GENERATE);
        TN_TRY(tn_time_decode(&timing, workload, warm_up, error));
        for (int32_t i = 0; i < run->repeat; i++) {
            TN_TRY(tn_time_decode(&timing, workload, run->decode, error));
            record(&out->decode, timing);
        }
    }
    return TINE_OK;
}

static tine_status measure(results *out, tine_model *model, const tn_bench_plan *run,
                           const tine_request *given, tine_error *error) {
    tine_model_describe(&out->info, model);
    tn_workload workload = {.model = model,
                            .sampling = choose_sampling(*given),
                            .vocabulary_size = out->info.vocabulary_size,
                            .random = (uint64_t)TN_MAX(given->seed, 0)};
    TN_TRY(time_phases(out, &workload, run, error));
    tine_model_describe(&out->info, model); /* before the limit's own buffers raise the peak */
    const int64_t mean_depth = out->decode.kv_tokens / run->decode.batch - run->decode.generate / 2;
    return tine_model_speed_limit(&out->limit, model, TN_MAX(run->prompt, 1),
                                  (int32_t)TN_MAX(mean_depth, 1), run->decode.batch, error);
}

static double median(series phase) {
    return tn_median(phase.tokens_per_second, phase.count);
}

static void report_speeds(tn_report *report, const results *found) {
    const double prefill = median(found->prefill);
    const double decode = median(found->decode);
    const double prefill_limit = isnan(prefill) ? NAN : found->limit.prefill_tokens_per_second;
    const double decode_limit = isnan(decode) ? NAN : found->limit.decode_tokens_per_second;
    tn_report_real(report, "prefill_tok_s", "prefill", prefill, "tokens/s");
    tn_report_real(report, "prefill_share", "  of the limit", prefill / prefill_limit, "%");
    tn_report_real(report, "prefill_limit_tok_s", NULL, prefill_limit, NULL);
    tn_report_reals(report, "prefill_repeats_tok_s", found->prefill.tokens_per_second,
                    found->prefill.count);
    tn_report_real(report, "decode_tok_s", "decode", decode, "tokens/s");
    tn_report_real(report, "decode_share", "  of the limit", decode / decode_limit, "%");
    tn_report_real(report, "decode_limit_tok_s", NULL, decode_limit, NULL);
    tn_report_reals(report, "decode_repeats_tok_s", found->decode.tokens_per_second,
                    found->decode.count);
    tn_report_real(report, "read_bytes_s", NULL, found->limit.read_bytes_per_second, NULL);
    tn_report_real(report, "operations_s", NULL, found->limit.operations_per_second, NULL);
}

static int64_t kv_bytes_of(const series *phase, int32_t sequences, const tine_model_info *info) {
    const int64_t fixed = phase->count > 0 ? sequences * info->kv_bytes_per_sequence : 0;
    return phase->kv_tokens * info->kv_bytes_per_token + fixed;
}

static tn_report start_report(const tn_bench_plan *run, const tn_arguments *arguments) {
    tn_report report = {.json = arguments->json};
    if (run->name) {
        tn_report_text(&report, "case", "case", run->name);
    }
    return report;
}

static tine_status print_results(const results *found, const tn_bench_plan *run,
                                 bool random_weights, const tn_arguments *arguments,
                                 tine_error *error) {
    const tine_model_info *info = &found->info;
    const int64_t kv_bytes = TN_MAX(kv_bytes_of(&found->prefill, 1, info),
                                    kv_bytes_of(&found->decode, run->decode.batch, info));
    tn_report report = start_report(run, arguments);
    tn_report_device(&report, info);
    tn_report_text(&report, "formats", "formats", info->formats);
    tn_report_flag(&report, "random_weights", NULL, random_weights);
    tn_report_count(&report, "prompt", "prompt", run->prompt);
    tn_report_count(&report, "generate", "generate", run->decode.generate);
    tn_report_count(&report, "depth", "depth", run->depth);
    tn_report_count(&report, "batch", "batch", run->decode.batch);
    tn_report_count(&report, "context", NULL, info->context);
    tn_report_count(&report, "prefill_chunk", NULL, info->prefill_chunk);
    report_speeds(&report, found);
    tn_report_real(&report, "load_s", "load", found->load_seconds, "s");
    tn_report_bytes(&report, "peak_bytes", "peak memory", info->peak_bytes);
    tn_report_bytes(&report, "weight_bytes", "  weights", info->weight_bytes);
    tn_report_bytes(&report, "kv_bytes", "  KV in use", kv_bytes);
    tn_report_offload(&report, info);
    return tn_report_print(&report, error);
}

typedef struct job {
    const tn_arguments *arguments;
    tn_path path;
    tine_load_options options;
    tn_bench_plan *plans;
    size_t plan_count;
    size_t failures;
    tine_model *model;
    double load_seconds;
} job;

/* One case's failure is reported in its place, and leaves the others to run. */
static tine_status excuse(job *work, const tn_bench_plan *run, tine_status status,
                          tine_error *error) {
    if (status == TINE_OK || !run->name) {
        return status;
    }
    work->failures++;
    tn_report report = start_report(run, work->arguments);
    tn_report_text(&report, "error", "error", error->message);
    tn_report_flag(&report, "fits", NULL,
                   status != TINE_OUT_OF_MEMORY && status != TINE_CONTEXT_EXCEEDED);
    TN_TRY(tn_report_print(&report, error));
    return status == TINE_DEVICE_ERROR ? status : TINE_OK;
}

/* Keeps the plans that fit, and sizes the load to the largest of them. */
static tine_status make_plans(job *work, const tine_model_info *info, tine_error *error) {
    const tn_arguments *arguments = work->arguments;
    const tine_load_options given = work->options;
    work->options.context = work->options.max_sequences = 0;
    for (size_t i = 0; i < tn_bench_case_count(arguments); i++) {
        tn_bench_plan *run = &work->plans[work->plan_count];
        tine_status status = tn_bench_plan_case(run, arguments, i, info, error);
        if (status == TINE_OK) {
            status = tn_bench_check_memory(run, work->path.text, given, error);
        }
        TN_TRY(excuse(work, run, status, error));
        if (status == TINE_OK) {
            work->plan_count++;
            work->options.context = TN_MAX(work->options.context, run->context);
            work->options.max_sequences = TN_MAX(work->options.max_sequences, run->decode.batch);
        }
    }
    return TINE_OK;
}

static tine_status run_plan(const job *work, const tn_bench_plan *run, tine_error *error) {
    results found = {.load_seconds = work->load_seconds, .info.size = sizeof found.info};
    TN_TRY(measure(&found, work->model, run, &work->arguments->request, error));
    return print_results(&found, run, work->options.random_weights, work->arguments, error);
}

static tine_status run_cases(job *work, const tine_model_info *info, tine_error *error) {
    TN_TRY(make_plans(work, info, error));
    if (work->plan_count > 0) {
        tn_model_allow_bare_config(&work->options, info);
        const double start = tn_seconds();
        TN_TRY(tn_model_open(&work->model, work->path.text, work->options, error));
        work->load_seconds = tn_seconds() - start;
    }
    for (const tn_bench_plan *run = work->plans; run < work->plans + work->plan_count; run++) {
        TN_TRY(excuse(work, run, run_plan(work, run, error), error));
    }
    return work->failures > 0
               ? TN_FAIL(error, TINE_INVALID_ARGUMENT, "%zu of %zu cases did not run",
                         work->failures, work->arguments->cases.count)
               : TINE_OK;
}

static tine_status bench(const tn_arguments *arguments, tine_error *error) {
    job work = {arguments, .options = arguments->load};
    work.options.max_sequences = TN_MAX(arguments->batch, 1);
    work.options.cache_bytes = 0; /* or a repeat would reuse the last one's prompt */
    const tn_model_need need = {
        .parts = TN_HUB_EVERYTHING, .takes_config = true, .load = &work.options};
    tine_model_info info = {.size = sizeof info};
    TN_TRY(tn_model_locate(&work.path, arguments->operands[0], need, error));
    TN_TRY(tine_inspect(&info, work.path.text, &work.options, error));
    if (info.dimensions > 0) {
        TN_TRY(tine_inspect(&info, work.path.text, &arguments->load, error));
        return tn_bench_inputs(arguments, work.path.text, &info, error);
    }
    work.plans = calloc(tn_bench_case_count(arguments), sizeof *work.plans);
    const tine_status status = work.plans ? run_cases(&work, &info, error) : TN_FAIL_MEMORY(error);
    tine_model_free(work.model);
    free(work.plans);
    return status;
}

const tn_command tn_command_bench = {
    .name = "bench",
    .operands = "MODEL",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Measure speed and memory",
    .details = TN_MODEL_HELP
    "\nA bare config.json is timed with random weights. Prompts are random tokens, and go the\n"
    "way of any request. Decoding is greedy unless --temperature, --top-k, --top-p or --min-p\n"
    "is given, and its speed is summed over the batch. A model that embeds or scores is\n"
    "timed on --batch inputs of --prompt tokens (default: 128), and on one short query.",
    .options = {tn_bench_option_table, tn_json_option_table, tn_sampling_option_table,
                tn_load_option_table},
    .check = tn_bench_check_cases,
    .run = bench,
};
