/* The public tokenizer: a checkpoint's template and token pipeline, joined. */
#include "runtime/prompt.h"

#include <stdlib.h>

#include "base/gguf_name.h"
#include "base/system.h"

static tine_status load_folder(tine_tokenizer *tokenizer, const char *folder, tine_error *error) {
    TN_TRY(tn_tokenizer_load(&tokenizer->tokens, folder, error));
    return tn_chat_load(&tokenizer->chat, folder, error);
}

static tine_status load_gguf(tine_tokenizer *tokenizer, const char *path, tn_arena *scratch,
                             tine_error *error) {
    tn_gguf_tokenizer stored;
    TN_TRY(tn_gguf_read_tokenizer(&stored, path, scratch, error));
    memcpy(tokenizer->end_tokens, stored.end_tokens, sizeof stored.end_tokens);
    tokenizer->end_token_count = stored.end_token_count;
    TN_TRY(tn_tokenizer_new(&tokenizer->tokens, stored.pipeline, path, error));
    return tn_chat_new(&tokenizer->chat, stored.config, "the GGUF file", error);
}

tine_status tine_tokenizer_load(tine_tokenizer **out, const char *path, tine_error *error) {
    *out = NULL;
    tine_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) {
        return TN_FAIL_MEMORY(error);
    }
    tn_arena scratch = {0};
    const tine_status status = tn_is_gguf_name(path) && !tn_path_is_folder(path)
                                   ? load_gguf(tokenizer, path, &scratch, error)
                                   : load_folder(tokenizer, path, error);
    tn_arena_free(&scratch);
    if (status != TINE_OK) {
        tine_tokenizer_free(tokenizer);
        return status;
    }
    tn_trim_heap();
    *out = tokenizer;
    return TINE_OK;
}

void tine_tokenizer_free(tine_tokenizer *tokenizer) {
    if (tokenizer) {
        tn_tokenizer_free(tokenizer->tokens);
        tn_chat_free(tokenizer->chat);
        free(tokenizer);
    }
}

bool tine_tokenizer_has_chat_template(const tine_tokenizer *tokenizer) {
    return tn_chat_has_template(tokenizer->chat);
}

static tine_status message_field(tn_json *out, const char *text, const char *name,
                                 tine_error *error) {
    if (!text) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is NULL", name);
    }
    *out = (tn_json){TN_JSON_STRING, .string = tn_str_of(text)};
    return tn_utf8_check(out->string, name, error);
}

/* The chat request that holds just these messages. */
static tine_status request_of(const tn_json **out, tn_arena *arena, const tine_prompt *prompt,
                              tine_error *error) {
    static const tn_str request_keys[] = {{"messages", 8}};
    static const tn_str message_keys[] = {{"role", 4}, {"content", 7}};
    const size_t count = prompt->message_count;
    tn_json *messages =
        count < UINT32_MAX ? tn_arena_alloc(arena, 3 * count + 2, sizeof **out) : NULL;
    if (!messages) {
        return TN_FAIL_MEMORY(error);
    }
    tn_json *next = messages + count;
    for (size_t i = 0; i < count; i++, next += 2) {
        if (message_field(&next[0], prompt->messages[i].role, "role", error) != TINE_OK ||
            message_field(&next[1], prompt->messages[i].content, "content", error) != TINE_OK) {
            tn_error_prefix(error, "messages[%zu]", i);
            return TINE_INVALID_ARGUMENT;
        }
        messages[i] = (tn_json){TN_JSON_OBJECT, 2, .items = next, .keys = message_keys};
    }
    next[0] = (tn_json){TN_JSON_ARRAY, (uint32_t)count, .items = messages};
    next[1] = (tn_json){TN_JSON_OBJECT, 1, .items = next, .keys = request_keys};
    *out = &next[1];
    return TINE_OK;
}

static tine_status parse_request(const tn_json **out, tn_arena *arena, const char *json,
                                 tine_error *error) {
    tine_error cause;
    const tine_status status = tn_json_parse(out, arena, tn_str_of(json), &cause);
    if (status == TINE_BAD_FILE) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the chat request: %s", cause.message);
    }
    return status == TINE_OK ? TINE_OK : TN_FAIL_MEMORY(error);
}

/* A template would put a placeholder for an image or a sound, and the model would answer blind. */
static tine_status refuse_media(const tn_json *request, tine_error *error) {
    const tn_json *messages = tn_json_get(request, "messages");
    for (uint32_t i = 0; tn_json_is(messages, TN_JSON_ARRAY) && i < messages->count; i++) {
        const tn_json *parts = tn_json_get(&messages->items[i], "content");
        for (uint32_t part = 0; tn_json_is(parts, TN_JSON_ARRAY) && part < parts->count; part++) {
            const tn_json *type = tn_json_get(&parts->items[part], "type");
            if (tn_json_is(type, TN_JSON_STRING) && !tn_json_get(&parts->items[part], "text") &&
                !tn_json_get(&parts->items[part], "thinking")) {
                return TN_FAIL(error, TINE_UNSUPPORTED,
                               "messages[%u].content[%u] is of type \"%.100s\", but only text can "
                               "be given to a model",
                               i, part, type->string.data);
            }
        }
    }
    return TINE_OK;
}

/* Counts tokens back from the end, a stretch at a time. A cut through a token adds to the count, so
 * a boundary errs towards the start, where a snapshot is still of use. */
static tine_status place_boundaries(tn_marks *out, size_t token_count,
                                    const tn_tokenizer *tokenizer, const tn_chat_prompt *chat,
                                    tine_error *error) {
    _Static_assert(TN_CHAT_BOUNDARIES < TN_MOST_MARKS, "the prompt's end is a mark too");
    tn_tokens after = {0};
    tine_status status = TINE_OK;
    size_t end = chat->text.length;
    for (size_t placed = 0; placed < chat->boundary_count && status == TINE_OK; placed++) {
        size_t start = 0;
        size_t next = 0;
        for (size_t i = 0; i < chat->boundary_count; i++) {
            if (chat->boundaries[i] > start && (chat->boundaries[i] < end || placed == 0)) {
                start = chat->boundaries[i];
                next = i;
            }
        }
        const tn_encode_input stretch = {{chat->text.data + start, end - start},
                                         (const uint8_t *)chat->from_message.data + start,
                                         .post_process = false};
        status = tn_tokenizer_encode(&after, tokenizer, &stretch, error);
        out->positions[next] = (int32_t)(token_count - TN_MIN(after.count, token_count));
        end = start;
    }
    out->count = (int32_t)chat->boundary_count;
    free(after.ids);
    return status;
}

static tine_status encode_chat(tn_tokens *ids, tn_buffer *text, tn_marks *boundaries,
                               const tine_tokenizer *tokenizer, const tine_prompt *prompt,
                               tine_error *error) {
    tn_arena arena = {0};
    tn_chat_prompt rendered = {0};
    const tn_json *request = NULL;
    tine_status status = prompt->chat_json
                             ? parse_request(&request, &arena, prompt->chat_json, error)
                             : request_of(&request, &arena, prompt, error);
    if (status == TINE_OK && !text) {
        status = refuse_media(request, error);
    }
    if (status == TINE_OK) {
        status = tn_chat_render(&rendered, tokenizer->chat, request, error);
    }
    if (status == TINE_OK) { /* the template writes BOS itself, so there is no post-processing */
        const tn_encode_input input = {tn_buffer_str(&rendered.text),
                                       (const uint8_t *)rendered.from_message.data,
                                       .post_process = false};
        status = tn_tokenizer_encode(ids, tokenizer->tokens, &input, error);
    }
    if (status == TINE_OK && boundaries) {
        status = place_boundaries(boundaries, ids->count, tokenizer->tokens, &rendered, error);
    }
    if (text) {
        *text = rendered.text;
    } else {
        tn_buffer_free(&rendered.text);
    }
    tn_buffer_free(&rendered.from_message);
    tn_arena_free(&arena);
    return status;
}

tine_status tn_prompt_encode(tn_tokens *ids, tn_buffer *text, tn_marks *boundaries,
                             const tine_tokenizer *tokenizer, const tine_prompt *prompt,
                             tine_error *error) {
    if (!!prompt->messages + !!prompt->chat_json + !!prompt->text + !!prompt->tokens != 1) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "a prompt has exactly one of messages, chat_json, text and tokens");
    }
    if (prompt->tokens) {
        if (!TN_RESERVE(ids->ids, ids->capacity, TN_MAX(prompt->token_count, 1))) {
            return TN_FAIL_MEMORY(error);
        }
        ids->count = prompt->token_count;
        memcpy(ids->ids, prompt->tokens, ids->count * sizeof *ids->ids);
        return TINE_OK;
    }
    if (tn_prompt_is_chat(prompt)) {
        return encode_chat(ids, text, boundaries, tokenizer, prompt, error);
    }
    const tn_encode_input input = {{prompt->text, prompt->text_length}, .post_process = true};
    if (text) {
        tn_buffer_append(text, input.text);
    }
    return tn_tokenizer_encode(ids, tokenizer->tokens, &input, error);
}

tine_status tn_check_token(int32_t id, int32_t vocabulary, const char *what, tine_error *error) {
    if (id < 0 || id >= vocabulary) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "%s has token id %d, but the vocabulary's ids are 0 to %d", what, id,
                       vocabulary - 1);
    }
    return TINE_OK;
}

static tine_status decode(tn_buffer *text, const tn_tokenizer *tokenizer, const tn_tokens *ids,
                          tn_detokenizer_options options, tine_error *error) {
    tn_detokenizer *detokenizer = NULL;
    options.keep_control_tokens = true;
    TN_TRY(tn_detokenizer_new(&detokenizer, tokenizer, options, error));
    for (size_t i = 0; i < ids->count; i++) {
        tn_detokenizer_push(text, detokenizer, ids->ids[i]);
    }
    tn_detokenizer_finish(text, detokenizer);
    tn_detokenizer_free(detokenizer);
    return TINE_OK;
}

/* Gives the text and the ids to the caller, or frees them. */
static tine_status hand_over(tine_encoding *out, tn_buffer text, tn_tokens ids, tine_status status,
                             tine_error *error) {
    if (status == TINE_OK && !tn_buffer_extend(&text, 0)) {
        status = TN_FAIL_MEMORY(error);
    }
    *out = (tine_encoding){text.data, text.length, ids.ids, ids.count};
    if (status != TINE_OK) {
        tine_encoding_free(out);
    }
    return status;
}

tine_status tine_tokenize(tine_encoding *out, const tine_tokenizer *tokenizer,
                          const tine_prompt *prompt, tine_error *error) {
    tn_tokens ids = {0};
    tn_buffer text = {0};
    tine_status status = tn_prompt_encode(&ids, &text, NULL, tokenizer, prompt, error);
    for (size_t i = 0; status == TINE_OK && prompt->tokens && i < ids.count; i++) {
        status =
            tn_check_token(ids.ids[i], tn_tokenizer_size(tokenizer->tokens), "the prompt", error);
    }
    if (status == TINE_OK && prompt->tokens) {
        status = decode(&text, tokenizer->tokens, &ids, (tn_detokenizer_options){0}, error);
    }
    return hand_over(out, text, ids, status, error);
}

tine_status tine_token_bytes(tine_encoding *out, const tine_tokenizer *tokenizer, int32_t token,
                             tine_error *error) {
    const tn_detokenizer_options options = {.continues_text = true, .keep_stray_bytes = true};
    tn_buffer text = {0};
    const tine_status status =
        decode(&text, tokenizer->tokens, &(tn_tokens){&token, .count = 1}, options, error);
    return hand_over(out, text, (tn_tokens){0}, status, error);
}

void tine_encoding_free(tine_encoding *encoding) {
    free(encoding->text);
    free(encoding->tokens);
    *encoding = (tine_encoding){0};
}
