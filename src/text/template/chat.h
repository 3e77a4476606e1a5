/* A checkpoint's chat template: turns a chat request into the prompt that transformers would. */
#ifndef TN_TEXT_CHAT_H
#define TN_TEXT_CHAT_H

#include "base/json.h"

/* Immutable once loaded, so any number of threads may use it. */
typedef struct tn_chat tn_chat;

/* Reads the special tokens and the template from `folder`: tokenizer_config.json,
 * special_tokens_map.json, chat_template.jinja and their kin, all optional. A template that is
 * missing or does not parse is no error until it is rendered, as plain text still works. */
tine_status tn_chat_load(tn_chat **out, const char *folder, tine_error *error);

/* The same from a parsed tokenizer_config.json alone. Errors name `place`, which must last. */
tine_status tn_chat_new(tn_chat **out, const tn_json *config, const char *place, tine_error *error);
void tn_chat_free(tn_chat *chat);

bool tn_chat_has_template(const tn_chat *chat);

/* The text of "eos_token", "bos_token", ...; empty if the checkpoint names none. */
tn_str tn_chat_special_token(const tn_chat *chat, const char *name);

#define TN_CHAT_BOUNDARIES 15

/* Start from {0}; free both buffers, also after a failure. */
typedef struct tn_chat_prompt {
    tn_buffer text;
    tn_buffer from_message; /* a byte for each of `text`: 1 if it came from the request, else 0 */
    /* Offsets in `text` between messages, where a later chat may go another way: after the system's
     * messages and the tools, after the last message, after the last of the user's, and then from
     * the last back. */
    size_t boundaries[TN_CHAT_BOUNDARIES];
    size_t boundary_count;
} tn_chat_prompt;

/* `request` is a chat-completions request: "messages", and optionally "tools",
 * "chat_template_kwargs" and "add_generation_prompt" (true unless given). */
tine_status tn_chat_render(tn_chat_prompt *out, const tn_chat *chat, const tn_json *request,
                           tine_error *error);

#endif
