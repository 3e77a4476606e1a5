/* tine bench: sizes a run to the model, repeats it, and reports it beside the machine's limit. */
#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "cli/bench_inputs.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/report.h"
#include "cli/timing.h"

enum {
    DEFAULT_PROMPT = 512,
    DEFAULT_GENERATE = 128,
    MOST_SEQUENCES = 1024,
    MOST_TOKENS = 1 << 24,
    WARM_UP_PROMPT = 32,
    WARM_UP_GENERATE = 4,
    /* The companions of a timed stream must outlast it, even if the device runs a step ahead. */
    SPARE_STEPS = 2,
};

typedef struct plan {
    int32_t prompt;
    int32_t repeat;
    tn_decode_case decode;
    int32_t context;
} plan;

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

static int32_t given_or(int32_t given, int32_t otherwise) {
    return given >= 0 ? given : otherwise;
}

/* The first sequence of a batch decodes a token in each step that reads a later one's prompt. */
static int64_t head_start(tn_decode_case decode, int32_t prefill_chunk) {
    int64_t steps = 0;
    for (int32_t decoding = 1; decoding < decode.batch; decoding++) {
        steps += TN_DIVIDE_UP(decode.depth, TN_MAX(prefill_chunk - decoding, 1));
    }
    return steps;
}

/* Defaults shrink to fit the context; numbers that the user gave do not. */
static tine_status make_plan(plan *out, const tn_arguments *arguments, const tine_model_info *info,
                             tine_error *error) {
    const int32_t context = info->context;
    tn_decode_case decode = {.batch = given_or(arguments->batch, 1),
                             .depth = TN_MAX(arguments->depth, 1)};
    const int64_t beside_timed = decode.depth + 1 + (decode.batch > 1 ? SPARE_STEPS : 0);
    const int64_t lead = head_start(decode, info->prefill_chunk);
    const int32_t room = (int32_t)TN_MAX(context - beside_timed - lead, 1);
    decode.generate = given_or(arguments->generate, TN_MIN(DEFAULT_GENERATE, room));
    const int32_t prompt =
        given_or(arguments->prompt, TN_MIN(DEFAULT_PROMPT, TN_MAX(context - 1, 1)));
    if (prompt >= context) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "--prompt %d and one token of answer do not fit the context of %d", prompt,
                       context);
    }
    const int64_t decoded = decode.generate ? beside_timed + decode.generate : 0;
    if (decoded > context) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "--depth %d and --generate %d need %lld tokens, but the context is %d",
                       decode.depth, decode.generate, (long long)decoded, context);
    }
    const int32_t longest = (int32_t)TN_MIN(decoded ? decoded + lead : 0, context);
    decode.companion_tokens = longest - decode.depth;
    *out = (plan){.prompt = prompt,
                  .repeat = given_or(arguments->repeat, TN_USUAL_REPEATS),
                  .decode = decode,
                  .context = arguments->load.context ? context : TN_MAX(prompt + 1, longest)};
    return TINE_OK;
}

/* The checkpoint's own defaults are set aside, so that models are timed alike. */
static tine_request choose_sampling(tine_request given) {
    const bool cuts = given.top_k >= 0 || !isnan(given.top_p) || !isnan(given.min_p);
    tine_request request = given;
    request.temperature = isnan(given.temperature) ? (float)cuts : given.temperature;
    request.top_k = given_or(given.top_k, 0);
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

static tine_status time_phases(results *out, tn_workload *workload, const plan *run,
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

static tine_status measure(results *out, tine_model *model, const plan *run,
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

static tine_status print_results(const results *found, const plan *run, bool random_weights,
                                 const tn_arguments *arguments, tine_error *error) {
    const tine_model_info *info = &found->info;
    const int64_t kv_bytes = TN_MAX(kv_bytes_of(&found->prefill, 1, info),
                                    kv_bytes_of(&found->decode, run->decode.batch, info));
    tn_report report = {.json = arguments->json};
    tn_report_device(&report, info);
    tn_report_text(&report, "formats", "formats", info->formats);
    tn_report_flag(&report, "random_weights", NULL, random_weights);
    tn_report_count(&report, "prompt", "prompt", run->prompt);
    tn_report_count(&report, "generate", "generate", run->decode.generate);
    tn_report_count(&report, "depth", "depth", given_or(arguments->depth, 0));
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

static tine_status bench(const tn_arguments *arguments, tine_error *error) {
    tine_load_options options = arguments->load;
    options.max_sequences = given_or(arguments->batch, 1);
    options.cache_bytes = 0; /* or a repeat would reuse the last one's prompt */
    const tn_model_need need = {.parts = TN_HUB_EVERYTHING, .takes_config = true, .load = &options};
    tn_path path;
    tine_model_info info = {.size = sizeof info};
    plan run;
    TN_TRY(tn_model_locate(&path, arguments->operands[0], need, error));
    TN_TRY(tine_inspect(&info, path.text, &options, error));
    if (info.dimensions > 0) {
        TN_TRY(tine_inspect(&info, path.text, &arguments->load, error));
        return tn_bench_inputs(arguments, path.text, &info, error);
    }
    TN_TRY(make_plan(&run, arguments, &info, error));
    options.context = run.context;
    tn_model_allow_bare_config(&options, &info);

    tine_model *model = NULL;
    const double start = tn_seconds();
    TN_TRY(tn_model_open(&model, path.text, options, error));
    results found = {.load_seconds = tn_seconds() - start, .info.size = sizeof found.info};
    const tine_status status = measure(&found, model, &run, &arguments->request, error);
    tine_model_free(model);
    TN_TRY(status);
    return print_results(&found, &run, options.random_weights, arguments, error);
}

static tine_status check_options(const tn_arguments *arguments, tine_error *error) {
    if (arguments->prompt == 0 && arguments->generate == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "--prompt 0 with --generate 0 leaves nothing to time");
    }
    return TINE_OK;
}

static const tn_option option_table[] = {
    {"prompt", "N", "tokens to prefill; 0 skips the phase (default: 512)", TN_OPTION_INT32,
     TN_FIELD(prompt), 0, MOST_TOKENS},
    {"generate", "N", "tokens to decode; 0 skips the phase (default: 128)", TN_OPTION_INT32,
     TN_FIELD(generate), 0, MOST_TOKENS},
    {"depth", "N", "tokens in each sequence before it decodes (default: 0)", TN_OPTION_INT32,
     TN_FIELD(depth), 0, MOST_TOKENS},
    {"batch", "N", "sequences that decode together (default: 1)", TN_OPTION_INT32, TN_FIELD(batch),
     1, MOST_SEQUENCES},
    {"repeat", "N", "runs to take the median of (default: 3)", TN_OPTION_INT32, TN_FIELD(repeat), 1,
     TN_MOST_REPEATS},
    {0},
};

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
    .options = {option_table, tn_json_option_table, tn_sampling_option_table, tn_load_option_table},
    .check = check_options,
    .run = bench,
};
