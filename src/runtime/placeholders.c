/* Learns a family's image tokens from the tokenizer's files, as transformers' processors do. */
#include "runtime/placeholders.h"

#define QWEN_IMAGE_TOKEN "<|image_pad|>"

static tine_status find_token(tn_str *out, const char *name, const tn_tokenizer *tokens,
                              const tn_chat *chat, tine_error *error) {
    *out = tn_chat_special_token(chat, name);
    if (out->length == 0 || tn_tokenizer_find(tokens, *out) < 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "tokenizer_config.json: %s does not name one of the tokenizer's tokens",
                       name);
    }
    return TINE_OK;
}

static tine_status load(tn_placeholder *out, const char *folder, const tn_tokenizer *tokens,
                        const tn_chat *chat, tine_error *error) {
    TN_TRY(tn_image_processor_load(&out->rules.processor, folder, error));
    const tn_processor_kind kind = out->rules.processor.kind;
    tn_str image = tn_str_of(QWEN_IMAGE_TOKEN);
    tn_str opening = tn_str_of("");
    tn_str closing = opening;
    if (kind != TN_PROCESSOR_QWEN || tn_chat_special_token(chat, "image_token").length > 0 ||
        tn_tokenizer_find(tokens, image) < 0) {
        TN_TRY(find_token(&image, "image_token", tokens, chat, error));
    }
    if (kind != TN_PROCESSOR_QWEN) {
        TN_TRY(find_token(&opening, "boi_token", tokens, chat, error));
        TN_TRY(find_token(&closing, "eoi_token", tokens, chat, error));
    }
    const tn_str gap = tn_str_of(kind == TN_PROCESSOR_GEMMA3 ? "\n\n" : "");
    const tn_str frame[] = {gap, opening, image, closing, gap};
    for (size_t i = 0; i < TN_COUNT(frame); i++) {
        tn_buffer_append(&out->framed, frame[i]);
    }
    out->written = kind == TN_PROCESSOR_GEMMA3 ? opening : image;
    out->rules.token = tn_tokenizer_find(tokens, image);
    out->rules.most_pixels = INT64_MAX; /* tokenising decodes nothing */
    return out->framed.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

tine_status tn_placeholder_load(tn_placeholder *out, const char *folder, const tn_tokenizer *tokens,
                                const tn_chat *chat, tine_error *error) {
    return load(out, folder, tokens, chat, &out->rules.unavailable) == TINE_OUT_OF_MEMORY
               ? TN_FAIL_MEMORY(error)
               : TINE_OK;
}

static bool is_placeholder_at(const tn_chat_prompt *prompt, size_t at, tn_str written) {
    return tn_str_starts_with(tn_str_after(tn_buffer_str(&prompt->text), at), written) &&
           !memchr(prompt->from_message.data + at, 1, written.length);
}

static void copy_stretch(tn_chat_prompt *to, const tn_chat_prompt *from, size_t start, size_t end) {
    if (end > start) {
        tn_buffer_append(&to->text, (tn_str){from->text.data + start, end - start});
        tn_buffer_append(&to->from_message, (tn_str){from->from_message.data + start, end - start});
    }
}

tine_status tn_placeholders_frame(tn_chat_prompt *prompt, const tn_placeholder *placeholder,
                                  tine_error *error) {
    const tn_str framed = tn_buffer_str(&placeholder->framed);
    tn_chat_prompt old = *prompt;
    prompt->text = prompt->from_message = (tn_buffer){0};
    size_t copied = 0;
    for (size_t at = 0; at < old.text.length; at = TN_MAX(at + 1, copied)) {
        if (!is_placeholder_at(&old, at, placeholder->written)) {
            continue;
        }
        copy_stretch(prompt, &old, copied, at);
        tn_buffer_append(&prompt->text, framed);
        char *origins = tn_buffer_extend(&prompt->from_message, framed.length);
        if (origins) {
            memset(origins, 0, framed.length);
        }
        copied = at + placeholder->written.length;
        for (size_t i = 0; i < old.boundary_count; i++) {
            prompt->boundaries[i] += old.boundaries[i] > at ? framed.length - (copied - at) : 0;
        }
    }
    copy_stretch(prompt, &old, copied, old.text.length);
    tn_buffer_free(&old.text);
    tn_buffer_free(&old.from_message);
    return prompt->text.failed || prompt->from_message.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}
