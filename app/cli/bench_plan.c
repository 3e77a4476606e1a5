/* Reads the sizes that tine bench is given, and fits them to a model. */
#include "cli/bench_plan.h"

#include <stdio.h>

#include "cli/console.h"

enum {
    DEFAULT_PROMPT = 512,
    DEFAULT_GENERATE = 128,
    MOST_SEQUENCES = 1024,
    MOST_TOKENS = 1 << 24,
    LONGEST_SETTING = 32,
    /* The companions of a timed stream must outlast it, even if the device runs a step ahead. */
    SPARE_STEPS = 2,
};

const tn_option tn_bench_option_table[] = {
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
    {"case", "SIZES", "changes to those, such as batch=8,depth=700; may be repeated",
     TN_OPTION_WORDS, TN_FIELD(cases), 0, 0},
    {0},
};

size_t tn_bench_case_count(const tn_arguments *arguments) {
    return TN_MAX(arguments->cases.count, 1);
}

static const char *name_of_case(const tn_arguments *arguments, size_t index) {
    return arguments->cases.count > 0 ? arguments->cases.items[index] : NULL;
}

static tine_status apply_setting(tn_arguments *arguments, tn_str setting, tine_error *error) {
    char name[LONGEST_SETTING];
    snprintf(name, sizeof name, "%.*s", (int)setting.length, setting.data);
    char *equals = strchr(name, '=');
    if (equals && setting.length < sizeof name) {
        *equals = '\0';
        for (const tn_option *option = tn_bench_option_table; option->name; option++) {
            if (option->kind == TN_OPTION_INT32 && strcmp(option->name, name) == 0) {
                return tn_option_set(arguments, option, equals + 1, error);
            }
        }
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                   "--case takes sizes such as batch=8,depth=700, not \"%.*s\"",
                   (int)TN_MIN(setting.length, 100), setting.data);
}

static tine_status read_case(tn_arguments *out, const tn_arguments *arguments, size_t index,
                             tine_error *error) {
    *out = *arguments;
    for (const char *rest = name_of_case(arguments, index); rest;) {
        const size_t length = strcspn(rest, ",");
        TN_TRY(apply_setting(out, (tn_str){rest, length}, error));
        rest = rest[length] ? rest + length + 1 : NULL;
    }
    if (out->prompt == 0 && out->generate == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "--prompt 0 with --generate 0 leaves nothing to time");
    }
    return TINE_OK;
}

tine_status tn_bench_check_cases(const tn_arguments *arguments, tine_error *error) {
    for (size_t i = 0; i < tn_bench_case_count(arguments); i++) {
        tn_arguments own;
        TN_TRY(read_case(&own, arguments, i, error));
    }
    return TINE_OK;
}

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
static tine_status make_plan(tn_bench_plan *out, const tn_arguments *arguments,
                             const tine_model_info *info, tine_error *error) {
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
    out->prompt = prompt;
    out->depth = given_or(arguments->depth, 0);
    out->repeat = given_or(arguments->repeat, TN_USUAL_REPEATS);
    out->decode = decode;
    out->context = arguments->load.context ? context : TN_MAX(prompt + 1, longest);
    return TINE_OK;
}

tine_status tn_bench_plan_case(tn_bench_plan *out, const tn_arguments *arguments, size_t index,
                               const tine_model_info *info, tine_error *error) {
    tn_arguments own;
    *out = (tn_bench_plan){.name = name_of_case(arguments, index)};
    TN_TRY(read_case(&own, arguments, index, error));
    return make_plan(out, &own, info, error);
}

tine_status tn_bench_check_memory(const tn_bench_plan *plan, const char *path,
                                  tine_load_options options, tine_error *error) {
    const tn_decode_case decode = plan->decode;
    if (decode.batch == 1 || decode.generate == 0) {
        return TINE_OK;
    }
    tine_model_info info = {.size = sizeof info};
    options.max_sequences = decode.batch;
    options.context = plan->context;
    TN_TRY(tine_inspect(&info, path, &options, error));
    const int64_t mean_tokens = decode.depth + (decode.generate + decode.companion_tokens) / 2;
    const double needed =
        decode.batch * (double)(mean_tokens * info.kv_bytes_per_token + info.kv_bytes_per_sequence);
    const bool has_tower = strcmp(info.tower_device, info.device) == 0;
    const int64_t tower = has_tower ? info.tower_weight_bytes + info.tower_work_bytes : 0;
    const double room = (double)(info.budget_bytes - info.weight_bytes - info.work_bytes - tower);
    /* The load refuses weights that do not fit. A split model does not say where its KV lies. */
    if (info.weight_bytes < info.budget_bytes && !info.on_cpu[0] && needed > room) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                       "--batch %d at --depth %d needs %s of KV, but the budget on %s leaves %s",
                       decode.batch, decode.depth, tn_size_of(needed).text, info.device,
                       tn_size_of(TN_MAX(room, 0)).text);
    }
    return TINE_OK;
}
