/* From any kind of prompt to token ids: the one path that every caller takes. */
#ifndef TN_RUNTIME_PROMPT_H
#define TN_RUNTIME_PROMPT_H

#include "checkpoint/gguf/gguf.h"
#include "runtime/transcript.h"
#include "text/template/chat.h"
#include "text/tokenizer/tokenizer.h"

struct tine_tokenizer {
    tn_tokenizer *tokens;
    tn_chat *chat;
    int32_t end_tokens[TN_GGUF_END_TOKENS]; /* of a GGUF file, besides its eos_token */
    int32_t end_token_count;
};

static inline bool tn_prompt_is_chat(const tine_prompt *prompt) {
    return prompt->messages || prompt->chat_json;
}

/* Fills `ids` and, unless the prompt is ids already, `text`. The caller frees both, also after a
 * failure. With a NULL `text` the ids are for a model to read, so a chat may hold text alone. A
 * prompt of ids needs no tokenizer. `boundaries` may be NULL, and gains those of a chat's messages.
 */
tine_status tn_prompt_encode(tn_tokens *ids, tn_buffer *text, tn_marks *boundaries,
                             const tine_tokenizer *tokenizer, const tine_prompt *prompt,
                             tine_error *error);

/* Refuses an id that is negative or not below `vocabulary`, as being in `what`. */
tine_status tn_check_token(int32_t id, int32_t vocabulary, const char *what, tine_error *error);

#endif
