/* OpenAI's routes: chats, completions and the list of models; and its error object. */
#include "server/openai.h"

#include "server/fields.h"
#include "server/generation.h"
#include "server/routes.h"

static void write_optional(tn_buffer *out, const char *key, const char *value) {
    tn_buffer_printf(out, value ? ",\"%s\":\"%s\"" : ",\"%s\":%s", key, value ? value : "null");
}

void tn_openai_write_fault(tn_buffer *out, const tn_fault *fault, bool streamed) {
    const char *type = fault->status >= TN_HTTP_FAILED ? "server_error"
                       : fault->status == TN_HTTP_BUSY ? "rate_limit_error"
                                                       : "invalid_request_error";
    tn_buffer_printf(out, "%s{\"error\":{\"message\":", streamed ? "data: " : "");
    tn_json_quote(out, tn_str_of(fault->cause.message));
    write_optional(out, "type", type);
    write_optional(out, "param", fault->field);
    write_optional(out, "code", fault->code);
    tn_buffer_printf(out, "}}%s", streamed ? "\n\n" : "");
}

static void write_model(tn_call *call, const tn_server_engine *engine) {
    tn_buffer_append(&call->output, tn_str_of("{\"id\":"));
    tn_json_quote(&call->output, tn_str_of(engine->name));
    tn_buffer_printf(&call->output,
                     ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"tine\","
                     "\"max_model_len\":%d,\"task\":\"%s\"}",
                     (long long)call->service->started, engine->info.context, engine->info.task);
}

bool tn_route_models(tn_call *call) {
    tn_buffer_append(&call->output, tn_str_of("{\"object\":\"list\",\"data\":["));
    for (size_t i = 0; i < call->service->engine_count; i++) {
        tn_buffer_append(&call->output, tn_str_of(i ? "," : ""));
        write_model(call, &call->service->engines[i]);
    }
    tn_buffer_append(&call->output, tn_str_of("]}"));
    return true;
}

bool tn_route_model(tn_call *call) {
    const tn_str name = tn_str_of(call->path + strlen("/v1/models/"));
    if (name.length == 0) {
        return tn_route_models(call);
    }
    if (!tn_call_select_model(call, &name)) {
        return false;
    }
    write_model(call, call->engine);
    return true;
}

/* What chats and completions have in common. NULL after a fault. */
static tn_openai_form *read_form(tine_request *settings, tn_call *call) {
    tn_openai_form *form = tn_call_alloc(call, 1, sizeof *form);
    if (!form) {
        return NULL;
    }
    form->choices_each = 1;
    const tn_json *json = call->json;
    const tn_json *options = tn_json_get(json, "stream_options");
    const bool read =
        tn_read_model(call) && tn_call_need_task(call, "generation") &&
        tn_openai_refuse_unsupported(call) && tn_openai_read_settings(settings, call) &&
        tn_read_integer(&form->choices_each, call, "n", 1, TN_MOST_CHOICES) &&
        tn_read_flag(&call->streamed, call, json, "stream") &&
        (!options || tn_expect_kind(call, "stream_options", options, TN_JSON_OBJECT)) &&
        tn_read_flag(&form->with_usage, call, options, "include_usage") &&
        tn_read_flag(&form->with_token_ids, call, json, "return_token_ids");
    int32_t best_of = form->choices_each;
    if (!read || !tn_read_integer(&best_of, call, "best_of", 1, INT32_MAX)) {
        return NULL;
    }
    if (best_of > form->choices_each) {
        (void)TN_REFUSE_FIELD(call, "best_of", "best_of above n is not supported");
        return NULL;
    }
    form->stops = settings->stop;
    form->stop_count = settings->stop_count;
    return form;
}

static bool read_chat_logprobs(tine_request *settings, tn_openai_form *form, tn_call *call) {
    int32_t listed = 0;
    if (!tn_read_flag(&form->with_logprobs, call, call->json, "logprobs") ||
        !tn_read_integer(&listed, call, "top_logprobs", 0, TINE_MAX_TOP_LOGPROBS)) {
        return false;
    }
    if (listed > 0 && !form->with_logprobs) {
        return TN_REFUSE_FIELD(call, "top_logprobs", "top_logprobs needs logprobs to be true");
    }
    settings->logprobs = form->with_logprobs ? listed : -1;
    return true;
}

bool tn_route_chat(tn_call *call) {
    tine_request settings;
    tine_prompt prompt;
    bool echoes = false;
    tn_openai_form *form = read_form(&settings, call);
    if (!form || !read_chat_logprobs(&settings, form, call) || !tn_read_chat(&prompt, call) ||
        !tn_read_flag(&echoes, call, call->json, "echo")) {
        return false;
    }
    if (echoes) {
        return TN_REFUSE_FIELD(call, "echo", "echo is not supported in a chat");
    }
    form->is_chat = true;
    form->prompts = tn_call_alloc(call, 1, sizeof *form->prompts);
    tine_encoding encoding = {0};
    if (!form->prompts || !tn_generation_open(call, &settings, &prompt, 1, form->choices_each) ||
        (form->with_token_ids && !tn_call_tokenize(&encoding, call, &prompt))) {
        return false;
    }
    form->prompts[0] = (tn_openai_prompt){encoding.tokens, encoding.token_count, tn_str_of("")};
    return tn_openai_start_answer(call, form);
}

static bool read_echo(tn_str *out, tn_call *call, const tn_json *given, const tine_prompt *prompt) {
    if (given->kind == TN_JSON_STRING) {
        out->length = given->string.length;
        out->data = tn_arena_copy(&call->arena, given->string.data, out->length);
        return out->data || TN_REFUSE_MEMORY(call);
    }
    return !call->engine->tokenizer || tn_call_detokenize(out, call, prompt);
}

static bool read_prompt(tine_prompt *out, tn_openai_prompt *kept, tn_call *call,
                        const tn_json *given, bool echoes) {
    if (!given || (given->kind != TN_JSON_STRING && given->kind != TN_JSON_ARRAY)) {
        return TN_REFUSE_FIELD(call, "prompt",
                               "prompt must be a string, an array of token ids, or an array of "
                               "either");
    }
    if (!(given->kind == TN_JSON_STRING ? tn_read_text(out, call, "prompt", given->string)
                                        : tn_read_tokens(out, call, "prompt", given))) {
        return false;
    }
    *kept = (tn_openai_prompt){out->tokens, out->token_count, tn_str_of("")};
    return !echoes || read_echo(&kept->echo, call, given, out);
}

/* Each choice repeats its prompt's echo and ids. Adds the bytes of all those copies to `total`. */
static bool count_copies(size_t *total, tn_call *call, const tn_openai_form *form,
                         const tn_openai_prompt *prompt) {
    tn_buffer copy = {0};
    tn_json_quote(&copy, prompt->echo);
    if (form->with_token_ids) {
        tn_append_tokens(&copy, prompt->tokens, prompt->token_count);
    }
    *total += copy.length * (size_t)form->choices_each;
    const bool counted = !copy.failed || TN_REFUSE_MEMORY(call);
    tn_buffer_free(&copy);
    return counted && tn_call_check_answer(call, *total, "ask for fewer copies of the prompt");
}

bool tn_route_completions(tn_call *call) {
    tine_request settings;
    bool echoes = false;
    int32_t listed = 0;
    tn_openai_form *form = read_form(&settings, call);
    if (!form || !tn_read_flag(&echoes, call, call->json, "echo") ||
        !tn_read_integer(&listed, call, "top_logprobs", 0, TINE_MAX_TOP_LOGPROBS) ||
        !tn_read_integer(&settings.logprobs, call, "logprobs", 0, TINE_MAX_TOP_LOGPROBS)) {
        return false;
    }
    if (listed > 0) {
        return TN_REFUSE(call, TN_HTTP_BAD_REQUEST, "unsupported_parameter", "top_logprobs",
                         "top_logprobs is not supported in a completion; set logprobs to a number");
    }
    form->with_logprobs = settings.logprobs >= 0;
    settings.prompt_logprobs = echoes && form->with_logprobs;

    const tn_json *given = tn_json_get(call->json, "prompt");
    const bool several = tn_json_is(given, TN_JSON_ARRAY) && given->count > 0 &&
                         given->items[0].kind != TN_JSON_INTEGER;
    const size_t count = several ? given->count : 1;
    if (count > TN_MOST_CHOICES) {
        return TN_REFUSE_FIELD(call, "prompt", "prompt lists %zu prompts; the limit is %d", count,
                               TN_MOST_CHOICES);
    }
    tine_prompt *prompts = tn_call_alloc(call, count, sizeof *prompts);
    form->prompts = tn_call_alloc(call, count, sizeof *form->prompts);
    bool read = prompts && form->prompts;
    size_t copied_bytes = 0;
    for (size_t i = 0; read && i < count; i++) {
        read = read_prompt(&prompts[i], &form->prompts[i], call, several ? &given->items[i] : given,
                           echoes) &&
               count_copies(&copied_bytes, call, form, &form->prompts[i]);
    }
    return read && tn_generation_open(call, &settings, prompts, count, form->choices_each) &&
           tn_openai_start_answer(call, form);
}
