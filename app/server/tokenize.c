/* /tokenize and /detokenize, in vLLM's shapes. */
#include "server/fields.h"
#include "server/routes.h"

static bool read_prompt(tine_prompt *out, tn_call *call) {
    const tn_json *text = tn_json_get(call->json, "prompt");
    if (!tn_json_get(call->json, "messages")) {
        return tn_expect_kind(call, "prompt", text, TN_JSON_STRING) &&
               tn_read_text(out, call, "prompt", text->string);
    }
    if (text) {
        return TN_REFUSE_FIELD(call, "prompt", "give prompt or messages, not both");
    }
    tine_prompt chat;
    tine_encoding encoding;
    if (!tn_read_chat(&chat, call) || !tn_call_tokenize(&encoding, call, &chat)) {
        return false;
    }
    *out = (tine_prompt){.tokens = encoding.tokens, .token_count = encoding.token_count};
    return true;
}

bool tn_route_tokenize(tn_call *call) {
    tine_prompt prompt;
    if (!tn_read_model(call) || !read_prompt(&prompt, call)) {
        return false;
    }
    tn_buffer_printf(&call->output,
                     "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", prompt.token_count,
                     call->engine->info.context);
    tn_append_tokens(&call->output, prompt.tokens, prompt.token_count);
    tn_buffer_append(&call->output, tn_str_of("}"));
    return true;
}

bool tn_route_detokenize(tn_call *call) {
    tine_prompt prompt;
    tn_str text;
    if (!tn_read_model(call) || !tn_call_need_tokenizer(call, "tokens") ||
        !tn_read_tokens(&prompt, call, "tokens", tn_json_get(call->json, "tokens")) ||
        !tn_call_detokenize(&text, call, &prompt)) {
        return false;
    }
    tn_buffer_append(&call->output, tn_str_of("{\"prompt\":"));
    tn_json_quote(&call->output, text);
    tn_buffer_append(&call->output, tn_str_of("}"));
    return true;
}
