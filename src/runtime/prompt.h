/* From any kind of prompt to token ids: the one path that every caller takes. */
#ifndef TN_RUNTIME_PROMPT_H
#define TN_RUNTIME_PROMPT_H

#include "checkpoint/gguf/gguf.h"
#include "runtime/placeholders.h"

struct tine_tokenizer {
    tn_tokenizer *tokens;
    tn_chat *chat;
    tn_placeholder placeholder;
    int32_t end_tokens[TN_GGUF_END_TOKENS]; /* of a GGUF file, besides its eos_token */
    int32_t end_token_count;
};

static inline bool tn_prompt_is_chat(const tine_prompt *prompt) {
    return prompt->messages || prompt->chat_json;
}

/* Start from {0}, and free it after a failure too. */
typedef struct tn_encoded_prompt {
    tn_tokens ids;       /* with each image's whole run */
    tn_marks boundaries; /* of a chat's messages, if they were asked for; none is inside a run */
    tn_prompt_image *images;
    size_t image_count;
    tn_arena arena;
} tn_encoded_prompt;

typedef struct tn_prompt_rules {
    const tine_tokenizer *tokenizer; /* a prompt of ids needs none */
    const tn_image_rules *images;    /* NULL: the model reads text alone */
    bool wants_boundaries;
} tn_prompt_rules;

/* Reads the request's prompt and images for a model. */
tine_status tn_prompt_encode(tn_encoded_prompt *out, const tine_request *request,
                             const tn_prompt_rules *rules, tine_error *error);
void tn_encoded_prompt_free(tn_encoded_prompt *prompt);

/* Refuses an id that is negative or not below `vocabulary`, as being in `what`. */
tine_status tn_check_token(int32_t id, int32_t vocabulary, const char *what, tine_error *error);

#endif
