/* Reads a request's flags, numbers and prompts, and says what is wrong with one. */
#include "server/fields.h"

#include <float.h>
#include <math.h>

bool tn_expect_kind(tn_call *call, const char *field, const tn_json *value, tn_json_kind kind) {
    if (!tn_json_is(value, kind)) {
        return TN_REFUSE_FIELD(call, field, "%s: expected %s, found %s", field,
                               tn_json_kind_name(kind),
                               value ? tn_json_kind_name(value->kind) : "nothing");
    }
    return true;
}

bool tn_read_flag(bool *out, tn_call *call, const tn_json *object, const char *field) {
    const tn_json *value = tn_json_get(object, field);
    if (value && !tn_expect_kind(call, field, value, TN_JSON_BOOLEAN)) {
        return false;
    }
    *out = value ? value->boolean : *out;
    return true;
}

bool tn_read_real(float *out, tn_call *call, const char *field) {
    const tn_json *value = tn_json_get(call->json, field);
    double number = *out;
    if (value && !(tn_json_number(&number, value) && fabs(number) <= FLT_MAX)) {
        return TN_REFUSE_FIELD(call, field, "%s must be a finite number", field);
    }
    *out = (float)number;
    return true;
}

/* With no limit of the field's own, a larger number than fits means as much as the largest. */
bool tn_read_integer(int32_t *out, tn_call *call, const char *field, int32_t least, int32_t most) {
    const tn_json *value = tn_json_get(call->json, field);
    if (!value) {
        return true;
    }
    double number = NAN;
    tn_json_number(&number, value);
    if (number != floor(number) || number < least || (number > most && most < INT32_MAX)) {
        return TN_REFUSE_FIELD(call, field, "%s must be a whole number from %d to %d", field, least,
                               most);
    }
    *out = (int32_t)TN_MIN(number, most);
    return true;
}

bool tn_read_model(tn_call *call) {
    const tn_json *name = tn_json_get(call->json, "model");
    return (!name || tn_expect_kind(call, "model", name, TN_JSON_STRING)) &&
           tn_call_select_model(call, name ? &name->string : NULL);
}

bool tn_read_tokens(tine_prompt *out, tn_call *call, const char *field, const tn_json *array) {
    if (!tn_expect_kind(call, field, array, TN_JSON_ARRAY)) {
        return false;
    }
    int32_t *tokens = tn_call_alloc(call, array->count, sizeof *tokens);
    if (!tokens) {
        return false;
    }
    const int32_t vocabulary = call->engine->info.vocabulary_size;
    for (uint32_t i = 0; i < array->count; i++) {
        const tn_json *id = &array->items[i];
        if (id->kind != TN_JSON_INTEGER || id->integer < 0 || id->integer >= vocabulary) {
            return TN_REFUSE_FIELD(call, field, "%s: item %u must be a token id from 0 to %d",
                                   field, i, vocabulary - 1);
        }
        tokens[i] = (int32_t)id->integer;
    }
    *out = (tine_prompt){.tokens = tokens, .token_count = array->count};
    return true;
}

bool tn_call_tokenize(tine_encoding *out, tn_call *call, const tine_prompt *prompt) {
    *out = (tine_encoding){0};
    tine_encoding made;
    tine_error cause;
    if (tine_tokenize(&made, call->engine->tokenizer, prompt, &cause) != TINE_OK) {
        return tn_call_refuse_as(call, &cause);
    }
    *out = made;
    out->text = tn_arena_copy(&call->arena, made.text, made.text_length);
    out->tokens =
        (int32_t *)tn_arena_copy(&call->arena, made.tokens, made.token_count * sizeof *made.tokens);
    tine_encoding_free(&made);
    return (out->text && out->tokens) || TN_REFUSE_MEMORY(call);
}

/* A token may stand for thousands of bytes, so the text is measured before it is made. */
bool tn_call_detokenize(tn_str *out, tn_call *call, const tine_prompt *prompt) {
    int32_t *known = tn_call_alloc(call, prompt->token_count, sizeof *known);
    if (!known) {
        return false;
    }
    tine_prompt kept = {.tokens = known};
    size_t bytes = 0;
    for (size_t i = 0; i < prompt->token_count; i++) {
        const tine_prompt one = {.tokens = &prompt->tokens[i], .token_count = 1};
        tine_encoding piece;
        const tine_status status = tine_tokenize(&piece, call->engine->tokenizer, &one, NULL);
        if (status == TINE_OUT_OF_MEMORY) {
            return TN_REFUSE_MEMORY(call);
        }
        if (status == TINE_OK) { /* else it only pads the model's vocabulary, and has no text */
            known[kept.token_count++] = prompt->tokens[i];
            bytes += piece.text_length;
            tine_encoding_free(&piece);
        }
    }
    tine_encoding decoded;
    if (!tn_call_check_answer(call, bytes, "give fewer tokens") ||
        !tn_call_tokenize(&decoded, call, &kept)) {
        return false;
    }
    *out = (tn_str){decoded.text, decoded.text_length};
    return true;
}

/* An empty text shows which tokens are added, and a letter shows which of them go in front. */
static bool drop_added_tokens(tine_prompt *prompt, tn_call *call) {
    tine_encoding added;
    tine_encoding letter;
    if (!tn_call_tokenize(&added, call, &(tine_prompt){.text = ""}) ||
        !tn_call_tokenize(&letter, call, &(tine_prompt){.text = "a", .text_length = 1})) {
        return false;
    }
    const size_t count = TN_MIN(added.token_count, TN_MIN(letter.token_count, prompt->token_count));
    size_t in_front = 0;
    while (in_front < count && added.tokens[in_front] == letter.tokens[in_front]) {
        in_front++;
    }
    prompt->tokens += in_front;
    prompt->token_count -= count;
    return true;
}

bool tn_read_text(tine_prompt *out, tn_call *call, const char *field, tn_str text) {
    const tine_prompt prompt = {.text = text.data, .text_length = text.length};
    bool adds_tokens = true;
    tine_encoding encoding;
    if (!tn_call_need_tokenizer(call, field) ||
        !tn_read_flag(&adds_tokens, call, call->json, "add_special_tokens") ||
        !tn_call_tokenize(&encoding, call, &prompt)) {
        return false;
    }
    *out = (tine_prompt){.tokens = encoding.tokens, .token_count = encoding.token_count};
    return adds_tokens || drop_added_tokens(out, call);
}

bool tn_read_chat(tine_prompt *out, tn_call *call) {
    bool adds_tokens = false;
    if (!tn_expect_kind(call, "messages", tn_json_get(call->json, "messages"), TN_JSON_ARRAY) ||
        !tn_call_need_tokenizer(call, "messages") ||
        !tn_read_flag(&adds_tokens, call, call->json, "add_special_tokens")) {
        return false;
    }
    if (adds_tokens) {
        return TN_REFUSE_FIELD(
            call, "add_special_tokens",
            "add_special_tokens cannot be true in a chat: the template adds them");
    }
    if (!tine_tokenizer_has_chat_template(call->engine->tokenizer)) {
        return TN_REFUSE_FIELD(call, "messages", "%s has no chat template; use /v1/completions",
                               call->engine->name);
    }
    *out = (tine_prompt){.chat_json = tn_buffer_str(&call->body).data};
    return true;
}

void tn_append_tokens(tn_buffer *out, const int32_t *tokens, size_t count) {
    tn_buffer_append(out, tn_str_of("["));
    for (size_t i = 0; i < count; i++) {
        tn_buffer_printf(out, i ? ",%d" : "%d", tokens[i]);
    }
    tn_buffer_append(out, tn_str_of("]"));
}
