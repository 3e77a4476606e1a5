/* The public tokenizer: a checkpoint's template and token pipeline, joined. */
#include "runtime/prompt.h"

#include <stdlib.h>

#include "base/gguf_name.h"
#include "base/system.h"

static tine_status load_folder(tine_tokenizer *tokenizer, const char *folder, tine_error *error) {
    TN_TRY(tn_tokenizer_load(&tokenizer->tokens, folder, error));
    TN_TRY(tn_chat_load(&tokenizer->chat, folder, error));
    return tn_placeholder_load(&tokenizer->placeholder, folder, tokenizer->tokens, tokenizer->chat,
                               error);
}

static tine_status load_gguf(tine_tokenizer *tokenizer, const char *path, tn_arena *scratch,
                             tine_error *error) {
    tn_gguf_tokenizer stored;
    TN_TRY(tn_gguf_read_tokenizer(&stored, path, scratch, error));
    memcpy(tokenizer->end_tokens, stored.end_tokens, sizeof stored.end_tokens);
    tokenizer->end_token_count = stored.end_token_count;
    tn_error_set(&tokenizer->placeholder.rules.unavailable, TINE_UNSUPPORTED,
                 "a GGUF model takes no images");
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
        tn_buffer_free(&tokenizer->placeholder.framed);
        free(tokenizer);
    }
}

bool tine_tokenizer_has_chat_template(const tine_tokenizer *tokenizer) {
    return tn_chat_has_template(tokenizer->chat);
}

void tine_tokenizer_limit_images(tine_tokenizer *tokenizer, int32_t max_image_tokens) {
    if (max_image_tokens > 0) {
        tn_image_processor_limit(&tokenizer->placeholder.rules.processor, max_image_tokens);
    }
}

static tine_status message_field(tn_json *out, const char *text, const char *name,
                                 tine_error *error) {
    if (!text) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is NULL", name);
    }
    *out = (tn_json){TN_JSON_STRING, .string = tn_str_of(text)};
    return tn_utf8_check(out->string, name, error);
}

/* Makes a message's text the last of its parts, after so many images. */
static tine_status put_images_before(tn_json *content, size_t count, tn_arena *arena,
                                     tine_error *error) {
    static const tn_str text_keys[] = {{"type", 4}, {"text", 4}};
    tn_json *parts = tn_arena_alloc(arena, count + 3, sizeof *parts);
    if (!parts) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        parts[i] = tn_image_part;
    }
    tn_json *members = parts + count + 1;
    members[0] = (tn_json){TN_JSON_STRING, .string = text_keys[1]};
    members[1] = *content;
    parts[count] = (tn_json){TN_JSON_OBJECT, 2, .items = members, .keys = text_keys};
    *content = (tn_json){TN_JSON_ARRAY, (uint32_t)count + 1, .items = parts};
    return TINE_OK;
}

/* The chat request that holds just these messages and images. */
static tine_status request_of(const tn_json **out, tn_arena *arena, const tine_request *request,
                              tine_error *error) {
    const tine_prompt *prompt = &request->prompt;
    static const tn_str request_keys[] = {{"messages", 8}};
    static const tn_str message_keys[] = {{"role", 4}, {"content", 7}};
    const size_t count = prompt->message_count;
    tn_json *messages =
        count < UINT32_MAX ? tn_arena_alloc(arena, 3 * count + 2, sizeof **out) : NULL;
    if (!messages) {
        return TN_FAIL_MEMORY(error);
    }
    tn_json *next = messages + count;
    size_t placed = 0;
    for (size_t i = 0; i < count; i++, next += 2) {
        if (message_field(&next[0], prompt->messages[i].role, "role", error) != TINE_OK ||
            message_field(&next[1], prompt->messages[i].content, "content", error) != TINE_OK) {
            tn_error_prefix(error, "messages[%zu]", i);
            return TINE_INVALID_ARGUMENT;
        }
        messages[i] = (tn_json){TN_JSON_OBJECT, 2, .items = next, .keys = message_keys};
        const size_t first = placed;
        while (placed < request->image_count && request->images[placed].message == i) {
            placed++;
        }
        if (placed > first) {
            TN_TRY(put_images_before(&next[1], placed - first, arena, error));
        }
    }
    if (placed < request->image_count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "images[%zu]: its message is %zu, but images go in the order of the %zu "
                       "messages",
                       placed, request->images[placed].message, count);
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

typedef struct encoder {
    const tine_request *request;
    const tn_prompt_rules *rules;
    tn_buffer *text; /* NULL, or takes the text before any image is framed */
    /* False where a chat's parts go to the template as they are, whatever their kind. */
    bool reads_media;
    tn_image_search images;
    tn_arena scratch;
    tn_chat_prompt rendered;
} encoder;

static tine_status render_chat(encoder *job, tine_error *error) {
    const char *json = job->request->prompt.chat_json;
    const tn_json *chat = NULL;
    TN_TRY(json ? parse_request(&chat, &job->scratch, json, error)
                : request_of(&chat, &job->scratch, job->request, error));
    if (json && job->reads_media) {
        TN_TRY(tn_images_take_parts(&job->images, (tn_json *)chat, error));
    }
    return tn_chat_render(&job->rendered, job->rules->tokenizer->chat, chat, error);
}

/* No byte of plain text is a message's. */
static tine_status render_text(encoder *job, tine_error *error) {
    const tine_prompt *prompt = &job->request->prompt;
    tn_buffer_append(&job->rendered.text, (tn_str){prompt->text, prompt->text_length});
    char *origins = tn_buffer_extend(&job->rendered.from_message, prompt->text_length);
    if (!origins || job->rendered.text.failed) {
        return TN_FAIL_MEMORY(error);
    }
    memset(origins, 0, prompt->text_length);
    return TINE_OK;
}

static tine_status frame_images(encoder *job, tine_error *error) {
    const tn_placeholder *placeholder = &job->rules->tokenizer->placeholder;
    if (placeholder->rules.unavailable.status != TINE_OK) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s", placeholder->rules.unavailable.message);
    }
    if (placeholder->rules.token != job->images.rules->token) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "the image token is %d in config.json, but %d in the tokenizer",
                       job->images.rules->token, placeholder->rules.token);
    }
    return tn_placeholders_frame(&job->rendered, placeholder, error);
}

static tine_status encode_text(tn_encoded_prompt *out, encoder *job, tine_error *error) {
    const bool is_chat = tn_prompt_is_chat(&job->request->prompt);
    TN_TRY((is_chat ? render_chat : render_text)(job, error));
    const tn_chat_prompt *rendered = &job->rendered;
    if (job->text) {
        tn_buffer_append(job->text, tn_buffer_str(&rendered->text));
    }
    if (job->images.count > 0) {
        TN_TRY(frame_images(job, error));
    }
    /* A template writes BOS itself, so a chat has no post-processing. */
    const tn_encode_input input = {tn_buffer_str(&rendered->text),
                                   is_chat ? (const uint8_t *)rendered->from_message.data : NULL,
                                   .post_process = !is_chat};
    const tn_tokenizer *tokens = job->rules->tokenizer->tokens;
    TN_TRY(tn_tokenizer_encode(&out->ids, tokens, &input, error));
    return job->rules->wants_boundaries
               ? place_boundaries(&out->boundaries, out->ids.count, tokens, rendered, error)
               : TINE_OK;
}

static tine_status copy_tokens(tn_tokens *ids, const tine_prompt *prompt, tine_error *error) {
    if (!TN_RESERVE(ids->ids, ids->capacity, TN_MAX(prompt->token_count, 1))) {
        return TN_FAIL_MEMORY(error);
    }
    ids->count = prompt->token_count;
    memcpy(ids->ids, prompt->tokens, ids->count * sizeof *ids->ids);
    return TINE_OK;
}

static tine_status place_images(tn_encoded_prompt *out, encoder *job, tine_error *error) {
    const tine_prompt *prompt = &job->request->prompt;
    const tn_image_search *images = &job->images;
    const size_t places = tn_images_count_markers(&out->ids, images->rules->token, prompt->tokens);
    if (places != images->count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the count of images is %zu, but %s %zu image placeholders%s", images->count,
                       tn_prompt_is_chat(prompt) ? "the chat template wrote" : "the prompt has",
                       places,
                       tn_prompt_is_chat(prompt) ? "; it may take images only from the user" : "");
    }
    out->images = images->found;
    out->image_count = images->count;
    return tn_images_widen(&out->ids, &out->boundaries, images, prompt->tokens, error);
}

static tine_status run_encoder(tn_encoded_prompt *out, encoder *job, tine_error *error) {
    const tine_prompt *prompt = &job->request->prompt;
    if (!!prompt->messages + !!prompt->chat_json + !!prompt->text + !!prompt->tokens != 1) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "a prompt has exactly one of messages, chat_json, text and tokens");
    }
    if (job->request->image_count > 0 && !job->request->images) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "images is NULL, but image_count is not 0");
    }
    if (!prompt->chat_json) {
        TN_TRY(tn_images_take_given(&job->images, error));
    }
    TN_TRY(prompt->tokens ? copy_tokens(&out->ids, prompt, error) : encode_text(out, job, error));
    return job->images.count > 0 ? place_images(out, job, error) : TINE_OK;
}

static tine_status encode(tn_encoded_prompt *out, encoder job, tine_error *error) {
    job.images = (tn_image_search){job.rules->images, job.request->images, job.request->image_count,
                                   .arena = &out->arena};
    const tine_status status = run_encoder(out, &job, error);
    tn_buffer_free(&job.rendered.text);
    tn_buffer_free(&job.rendered.from_message);
    tn_arena_free(&job.scratch);
    return status;
}

tine_status tn_prompt_encode(tn_encoded_prompt *out, const tine_request *request,
                             const tn_prompt_rules *rules, tine_error *error) {
    return encode(out, (encoder){request, rules, .reads_media = true}, error);
}

void tn_encoded_prompt_free(tn_encoded_prompt *prompt) {
    free(prompt->ids.ids);
    tn_arena_free(&prompt->arena);
    *prompt = (tn_encoded_prompt){0};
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
    const tn_image_rules *images = &tokenizer->placeholder.rules;
    const tn_prompt_rules rules = {tokenizer, .images = images};
    const tine_request request = {.prompt = *prompt};
    tn_encoded_prompt encoded = {0};
    tn_buffer text = {0};
    const encoder job = {&request, &rules, &text,
                         .reads_media = images->unavailable.status != TINE_UNSUPPORTED};
    tine_status status = encode(&encoded, job, error);
    const tn_tokens ids = encoded.ids;
    tn_arena_free(&encoded.arena);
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
