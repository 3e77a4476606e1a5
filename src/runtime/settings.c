/* Reads generation_config.json, and lays a request over it. */
#include "runtime/settings.h"

#include <stdlib.h>

#include "base/system.h"
#include "runtime/sized.h"

/* Below this, a temperature is greedy for all purposes, and dividing by it could overflow. */
#define LOWEST_TEMPERATURE 1e-5f
#define LARGEST_BIAS 1e6f

/* A setting that is a float of the same name in a request, a tn_sampling and the config. */
typedef struct real_setting {
    const char *name;
    size_t in_request;
    size_t in_sampling;
    float usual;
    float lowest;
    float highest;
} real_setting;

#define SETTING(name) #name, offsetof(tine_request, name), offsetof(tn_sampling, name)

static const real_setting real_settings[] = {
    {SETTING(temperature), 1, 0, 1000},
    {SETTING(top_p), 1, 0, 1},
    {SETTING(min_p), 0, 0, 1},
    {SETTING(repetition_penalty), 1, 0.001f, 1000},
    {SETTING(presence_penalty), 0, -1000, 1000},
    {SETTING(frequency_penalty), 0, -1000, 1000},
};

static float *field_at(void *holder, size_t offset) {
    return (float *)((char *)holder + offset);
}

void tine_request_init(tine_request *request, size_t size) {
    tine_request unset = {
        .max_tokens = -1, .top_k = -1, .seed = -1, .logprobs = -1, .min_tokens = -1};
    for (size_t i = 0; i < TN_COUNT(real_settings); i++) {
        *field_at(&unset, real_settings[i].in_request) = NAN;
    }
    tn_sized_export(request, size, &unset, sizeof unset);
}

bool tn_is_end_token(const tn_defaults *defaults, int32_t token) {
    bool found = false;
    for (int32_t i = 0; i < defaults->end_token_count; i++) {
        found = found || defaults->end_tokens[i] == token;
    }
    return found;
}

static void read_end_tokens(tn_defaults *defaults, const tn_fields *fields) {
    const char *key = "eos_token_id";
    const tn_json *value = tn_json_get(fields->object, key);
    const bool several = tn_json_is(value, TN_JSON_ARRAY);
    const uint32_t count = several ? value->count : value != NULL;
    for (uint32_t i = 0; i < count; i++) {
        double id = NAN;
        tn_json_number(&id, several ? &value->items[i] : value);
        if (id != floor(id) || fabs(id) > INT32_MAX) {
            tn_field_fail(fields, TINE_BAD_FILE, key, "must be a token id or a list of them");
        } else if (tn_is_end_token(defaults, (int32_t)id)) {
            continue;
        } else if (defaults->end_token_count == TN_MAX_END_TOKENS) {
            tn_field_fail(fields, TINE_UNSUPPORTED, key, "makes more than %d end tokens",
                          TN_MAX_END_TOKENS);
        } else {
            defaults->end_tokens[defaults->end_token_count++] = (int32_t)id;
        }
    }
}

/* Of what changes an answer in transformers and means nothing here. */
static void warn_of_unused(const tn_fields *generation, const tn_listener *listener) {
    static const struct {
        const char *name;
        double neutral;
    } unused[] = {
        {"bad_words_ids", 0},
        {"begin_suppress_tokens", 0},
        {"epsilon_cutoff", 0},
        {"eta_cutoff", 0},
        {"forced_bos_token_id", NAN},
        {"forced_eos_token_id", NAN},
        {"min_length", 0},
        {"min_new_tokens", 0},
        {"no_repeat_ngram_size", 0},
        {"num_beams", 1},
        {"sequence_bias", 0},
        {"stop_strings", 0},
        {"suppress_tokens", 0},
        {"typical_p", 1},
    };
    for (size_t i = 0; i < TN_COUNT(unused); i++) {
        const tn_json *value = tn_json_get(generation->object, unused[i].name);
        double number = tn_json_is(value, TN_JSON_ARRAY) && value->count == 0 ? 0 : NAN;
        tn_json_number(&number, value);
        if (tn_field_is_set(generation, unused[i].name) && number != unused[i].neutral) {
            tn_warn(listener, "%s: %s is not supported, and has no effect", generation->file,
                    unused[i].name);
        }
    }
}

tine_status tn_defaults_read(tn_defaults *out, const tn_checkpoint *checkpoint,
                             const tine_tokenizer *tokenizer, const tn_listener *listener,
                             tine_error *error) {
    tine_error failure = {0};
    const tn_fields top = tn_checkpoint_fields(checkpoint, &failure);
    const tn_fields own = {checkpoint->generation, checkpoint->generation_path.text, "", &failure};
    const tn_fields generation = own.object ? own : top; /* where older checkpoints keep them */
    warn_of_unused(&generation, listener);
    *out = (tn_defaults){0};
    for (const real_setting *setting = real_settings;
         setting < real_settings + TN_COUNT(real_settings); setting++) {
        *field_at(&out->sampling, setting->in_sampling) = (float)tn_field_real(
            &generation, setting->name, setting->usual, setting->lowest, setting->highest);
    }
    if (!tn_field_boolean(&generation, "do_sample", true)) {
        out->sampling.temperature = 0;
    }
    const int32_t top_k = tn_field_integer(&generation, "top_k", 0, -1, INT32_MAX);
    out->sampling.top_k = TN_MAX(top_k, 0);
    out->max_tokens = tn_field_integer(&generation, "max_new_tokens", INT32_MAX, 1, INT32_MAX);

    const tn_str end =
        tokenizer ? tn_chat_special_token(tokenizer->chat, "eos_token") : (tn_str){0};
    if (end.length > 0) {
        out->end_tokens[out->end_token_count++] = tn_tokenizer_find(tokenizer->tokens, end);
    }
    _Static_assert(TN_GGUF_END_TOKENS + 2 <= TN_MAX_END_TOKENS, "with the two named as eos");
    for (int32_t i = 0; tokenizer && i < tokenizer->end_token_count; i++) {
        out->end_tokens[out->end_token_count++] = tokenizer->end_tokens[i];
    }
    const tn_fields text = tn_checkpoint_text_fields(checkpoint, &failure);
    read_end_tokens(out, &top);
    read_end_tokens(out, &text);
    read_end_tokens(out, &generation);
    return failure.status == TINE_OK ? TINE_OK
                                     : TN_FAIL(error, failure.status, "%s", failure.message);
}

static tine_status check_bias(bool *listed, tine_logit_bias entry, int32_t vocabulary,
                              tine_error *error) {
    TN_TRY(tn_check_token(entry.token, vocabulary, "logit_bias", error));
    if (listed[entry.token]) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "logit_bias has token %d twice", entry.token);
    }
    if (entry.bias != -INFINITY && !(fabsf(entry.bias) <= LARGEST_BIAS)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "logit_bias of token %d is %g; it must be within %g of 0, or -infinity",
                       entry.token, entry.bias, LARGEST_BIAS);
    }
    listed[entry.token] = true;
    return TINE_OK;
}

static tine_status check_biases(const tine_request *request, int32_t vocabulary,
                                tine_error *error) {
    if (request->logit_bias_count == 0) {
        return TINE_OK;
    }
    bool *listed = calloc((size_t)vocabulary, sizeof *listed);
    tine_status status = listed ? TINE_OK : TN_FAIL_MEMORY(error);
    int32_t banned = 0;
    for (size_t i = 0; status == TINE_OK && i < request->logit_bias_count; i++) {
        status = check_bias(listed, request->logit_bias[i], vocabulary, error);
        banned += request->logit_bias[i].bias == -INFINITY;
    }
    free(listed);
    if (status == TINE_OK && banned == vocabulary) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "logit_bias bans every token");
    }
    return status;
}

static tine_status check_count(const char *name, int64_t value, int64_t highest,
                               tine_error *error) {
    if (value < -1 || value > highest) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is %lld; it must be from 0 to %lld", name,
                       (long long)value, (long long)highest);
    }
    return TINE_OK;
}

tine_status tn_sampling_resolve(tn_sampling *out, const tine_request *request,
                                const tn_defaults *defaults, int32_t vocabulary,
                                tine_error *error) {
    *out = defaults->sampling;
    for (const real_setting *setting = real_settings;
         setting < real_settings + TN_COUNT(real_settings); setting++) {
        const float value = *field_at((void *)request, setting->in_request);
        if (value < setting->lowest || value > setting->highest) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is %g; it must be from %g to %g",
                           setting->name, value, setting->lowest, setting->highest);
        }
        if (!isnan(value)) {
            *field_at(out, setting->in_sampling) = value;
        }
    }
    if (out->temperature < LOWEST_TEMPERATURE || out->top_p == 0) {
        out->temperature = 0;
        out->top_p = 1;
    }
    TN_TRY(check_count("max_tokens", request->max_tokens, INT32_MAX, error));
    TN_TRY(check_count("min_tokens", request->min_tokens, INT32_MAX, error));
    TN_TRY(check_count("top_k", request->top_k, INT32_MAX, error));
    TN_TRY(check_count("seed", request->seed, INT64_MAX, error));
    TN_TRY(check_count("logprobs", request->logprobs, TINE_MAX_TOP_LOGPROBS, error));
    out->top_k = request->top_k >= 0 ? request->top_k : out->top_k;
    out->seed = request->seed >= 0 ? (uint64_t)request->seed : tn_random_seed();
    out->logprobs = TN_MIN(request->logprobs, vocabulary);
    return check_biases(request, vocabulary, error);
}
