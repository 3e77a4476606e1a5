/* What stands for an image in a prompt's text, and what the model's processor makes of it. */
#ifndef TN_RUNTIME_PLACEHOLDERS_H
#define TN_RUNTIME_PLACEHOLDERS_H

#include "runtime/prompt_images.h"
#include "text/template/chat.h"
#include "text/tokenizer/tokenizer.h"

/* Start from {0}. */
typedef struct tn_placeholder {
    tn_image_rules rules; /* as far as a tokenizer's files tell them */
    tn_str written;       /* by the template, for each image */
    tn_buffer framed;     /* what replaces that, with one image token in it */
} tn_placeholder;

/* Fails only if memory is short; any other failure goes to `rules.unavailable`. */
tine_status tn_placeholder_load(tn_placeholder *out, const char *folder, const tn_tokenizer *tokens,
                                const tn_chat *chat, tine_error *error);

/* Replaces each that no message holds, and moves the boundaries along. This comes before
 * tokenising, as a frame's newlines merge with their neighbours. */
tine_status tn_placeholders_frame(tn_chat_prompt *prompt, const tn_placeholder *placeholder,
                                  tine_error *error);

#endif
