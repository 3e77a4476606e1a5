/* The fields that chats and completions share: those that are honoured, and those refused. */
#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "server/fields.h"
#include "server/openai.h"

enum {
    LONGEST_SALT = 128
};

/* Fields of OpenAI, vLLM and llama.cpp. Each may be null, empty, or the number that turns it off,
 * where false is 0 and true is 1. */
static const struct {
    const char *name;
    double neutral;
} unsupported[] = {
    {"allowed_token_ids", NAN},
    {"audio", NAN},
    {"bad_words", NAN},
    {"chat_template", NAN},
    {"continue_final_message", 0},
    {"documents", NAN},
    {"dry_multiplier", 0},
    {"dynatemp_range", 0},
    {"grammar", NAN},
    {"guided_choice", NAN},
    {"guided_grammar", NAN},
    {"guided_json", NAN},
    {"guided_regex", NAN},
    {"include_stop_str_in_output", 0},
    {"json_schema", NAN},
    {"length_penalty", 1},
    {"mirostat", 0},
    {"prompt_embeds", NAN},
    {"prompt_logprobs", NAN},
    {"reasoning_effort", NAN},
    {"skip_special_tokens", 1},
    {"stop_token_ids", NAN},
    {"structured_outputs", NAN},
    {"suffix", NAN},
    {"truncate_prompt_tokens", NAN},
    {"typical_p", 1},
    {"use_beam_search", 0},
    {"xtc_probability", 0},
};

static bool is_neutral(const tn_json *value, double neutral) {
    double number = NAN;
    if (!value) {
        return true;
    }
    if (tn_json_number(&number, value)) {
        return number == neutral;
    }
    if (value->kind == TN_JSON_BOOLEAN) {
        return value->boolean == neutral;
    }
    return value->kind == TN_JSON_STRING ? value->string.length == 0 : value->count == 0;
}

static bool says(const tn_json *value, const char *word) {
    return tn_json_is(value, TN_JSON_STRING) && tn_str_is(value->string, word);
}

static bool refuse(tn_call *call, const char *field, const char *detail) {
    return TN_REFUSE(call, TN_HTTP_BAD_REQUEST, "unsupported_parameter", field,
                     "%s is not supported%s", field, detail);
}

static bool refuse_calls(tn_call *call, const char *list, const char *choice_field) {
    const tn_json *choice = tn_json_get(call->json, choice_field);
    if (says(choice, "none")) {
        return true;
    }
    if (!is_neutral(tn_json_get(call->json, list), NAN)) {
        return refuse(call, list, ": the model's calls would not be parsed");
    }
    return !choice || says(choice, "auto") ||
           refuse(call, choice_field, ", except for \"none\" and \"auto\"");
}

bool tn_openai_refuse_unsupported(tn_call *call) {
    for (size_t i = 0; i < TN_COUNT(unsupported); i++) {
        if (!is_neutral(tn_json_get(call->json, unsupported[i].name), unsupported[i].neutral)) {
            return refuse(call, unsupported[i].name, "");
        }
    }
    if (tn_json_get(call->json, "web_search_options")) { /* even an empty one asks for a search */
        return refuse(call, "web_search_options", "");
    }
    const tn_json *sigmas = tn_json_get(call->json, "top_n_sigma");
    if (!is_neutral(sigmas, -1) && !is_neutral(sigmas, 0)) {
        return refuse(call, "top_n_sigma", "");
    }
    const tn_json *format = tn_json_get(call->json, "response_format");
    if (format && !says(tn_json_get(format, "type"), "text")) {
        return refuse(call, "response_format", ", except for {\"type\": \"text\"}");
    }
    const tn_json *kinds = tn_json_get(call->json, "modalities");
    if (!is_neutral(kinds, NAN) && !(kinds->count == 1 && says(&kinds->items[0], "text"))) {
        return refuse(call, "modalities", ", except for [\"text\"]");
    }
    return refuse_calls(call, "tools", "tool_choice") &&
           refuse_calls(call, "functions", "function_call");
}

static bool read_seed(tine_request *out, tn_call *call) {
    const tn_json *seed = tn_json_get(call->json, "seed");
    if (seed && !tn_expect_kind(call, "seed", seed, TN_JSON_INTEGER)) {
        return false;
    }
    if (seed) { /* -1 is how the clients of other servers ask for a fresh one */
        out->seed = seed->integer == -1 ? -1 : seed->integer & INT64_MAX;
    }
    return true;
}

static bool holds_nul(tn_str text) {
    return strlen(text.data) != text.length;
}

static bool read_stops(tine_request *out, tn_call *call) {
    const tn_json *given = tn_json_get(call->json, "stop");
    if (!given) {
        return true;
    }
    const bool several = given->kind == TN_JSON_ARRAY;
    const size_t count = several ? given->count : 1;
    const char **stops = tn_call_alloc(call, count, sizeof *stops);
    out->stop = stops;
    out->stop_count = 0;
    for (size_t i = 0; stops && i < count; i++) {
        const tn_json *stop = several ? &given->items[i] : given;
        if (stop->kind != TN_JSON_STRING || holds_nul(stop->string)) {
            return TN_REFUSE_FIELD(call, "stop",
                                   "stop must be a string with no NUL, or an array of them");
        }
        if (stop->string.length > 0) { /* forms send an empty one for none */
            stops[out->stop_count] =
                tn_arena_copy(&call->arena, stop->string.data, stop->string.length);
            if (!stops[out->stop_count++]) {
                return TN_REFUSE_MEMORY(call);
            }
        }
    }
    return stops && (out->stop_count == 0 || tn_call_need_tokenizer(call, "stop"));
}

static bool read_biases(tine_request *out, tn_call *call) {
    const tn_json *given = tn_json_get(call->json, "logit_bias");
    if (is_neutral(given, NAN)) {
        return true;
    }
    if (!tn_expect_kind(call, "logit_bias", given, TN_JSON_OBJECT)) {
        return false;
    }
    tine_logit_bias *biases = tn_call_alloc(call, given->count, sizeof *biases);
    out->logit_bias = biases;
    out->logit_bias_count = given->count;
    for (uint32_t i = 0; biases && i < given->count; i++) {
        const tn_str key = given->keys[i];
        char *end = NULL;
        const long long token = strtoll(key.data, &end, 10);
        double bias = NAN;
        tn_json_number(&bias, &given->items[i]);
        if (!isdigit((unsigned char)key.data[0]) || end != key.data + key.length ||
            token > INT32_MAX || !(fabs(bias) <= FLT_MAX)) {
            return TN_REFUSE_FIELD(call, "logit_bias", "logit_bias must map token ids to numbers");
        }
        biases[i] = (tine_logit_bias){(int32_t)token, (float)bias};
    }
    return biases != NULL;
}

/* A request may narrow its key's namespace, and never leave it. */
static bool read_namespace(tine_request *out, tn_call *call) {
    const tn_json *salt = tn_json_get(call->json, "cache_salt");
    bool may_reuse = true;
    if (!tn_read_flag(&may_reuse, call, call->json, "cache_prompt") ||
        (salt && !tn_expect_kind(call, "cache_salt", salt, TN_JSON_STRING))) {
        return false;
    }
    if (salt && (salt->string.length > LONGEST_SALT || holds_nul(salt->string))) {
        return TN_REFUSE_FIELD(call, "cache_salt",
                               "cache_salt must be at most %d bytes, with no NUL", LONGEST_SALT);
    }
    const size_t capacity = 2 * (size_t)LONGEST_SALT;
    char *name = tn_call_alloc(call, capacity, 1);
    if (name && may_reuse) {
        snprintf(name, capacity, "%s:%s", call->cache_namespace, salt ? salt->string.data : "");
    } else if (name) {
        snprintf(name, capacity, "%s!%llx", call->cache_namespace,
                 (unsigned long long)tn_random_seed());
    }
    out->cache_namespace = name;
    return name != NULL;
}

/* llama.cpp's name for max_tokens, where -1 is unset and -2 is until the context is full. */
static bool read_n_predict(tine_request *out, tn_call *call) {
    int32_t count = -1;
    const bool read = tn_read_integer(&count, call, "n_predict", -2, INT32_MAX);
    if (count != -1) {
        out->max_tokens = count == -2 ? INT32_MAX : count;
    }
    return read;
}

bool tn_openai_read_settings(tine_request *out, tn_call *call) {
    *out = *call->service->defaults;
    const bool read =
        tn_read_real(&out->temperature, call, "temperature") &&
        tn_read_real(&out->top_p, call, "top_p") && tn_read_real(&out->min_p, call, "min_p") &&
        tn_read_real(&out->repetition_penalty, call, "repeat_penalty") &&
        tn_read_real(&out->repetition_penalty, call, "repetition_penalty") &&
        tn_read_real(&out->presence_penalty, call, "presence_penalty") &&
        tn_read_real(&out->frequency_penalty, call, "frequency_penalty") &&
        tn_read_integer(&out->top_k, call, "top_k", -1, INT32_MAX) && read_n_predict(out, call) &&
        tn_read_integer(&out->max_tokens, call, "max_tokens", 0, INT32_MAX) &&
        tn_read_integer(&out->max_tokens, call, "max_completion_tokens", 0, INT32_MAX) &&
        tn_read_integer(&out->min_tokens, call, "min_tokens", 0, INT32_MAX) &&
        tn_read_flag(&out->ignore_eos, call, call->json, "ignore_eos");
    if (tn_json_get(call->json, "top_k")) {
        out->top_k = TN_MAX(out->top_k, 0); /* -1 keeps all in vLLM, but is unset in Tine */
    }
    return read && read_seed(out, call) && read_stops(out, call) && read_biases(out, call) &&
           read_namespace(out, call);
}
