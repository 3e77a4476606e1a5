/* What the files of the OpenAI dialect share. */
#ifndef TN_SERVER_OPENAI_H
#define TN_SERVER_OPENAI_H

#include "server/call.h"

typedef struct tn_openai_prompt {
    const int32_t *tokens; /* of a chat, only if they are to be returned */
    size_t token_count;
    tn_str echo;
} tn_openai_prompt;

/* What an answer is to hold. It lives in the call's arena. */
typedef struct tn_openai_form {
    bool is_chat;
    bool with_logprobs;
    bool with_token_ids;
    bool with_usage; /* at the end of a stream */
    tn_openai_prompt *prompts;
    int32_t choices_each;
    const char *const *stops;
    size_t stop_count;
} tn_openai_form;

/* Lays the request's sampling fields, stop strings and limits over the operator's. */
bool tn_openai_read_settings(tine_request *out, tn_call *call);

/* Refuses a field that would change the answer and that Tine cannot honour. */
bool tn_openai_refuse_unsupported(tn_call *call);

/* Gives a call whose streams are open its writer. */
bool tn_openai_start_answer(tn_call *call, const tn_openai_form *form);

/* The logprobs of one choice that are not yet written, as the insides of JSON arrays. */
typedef struct tn_openai_logprobs {
    tn_buffer entries; /* a chat's "content", or a completion's "top_logprobs" */
    tn_buffer tokens;
    tn_buffer values;
    tn_buffer offsets;
    tn_str unmatched_echo;
    size_t echo_reach; /* how far into that the next token may start */
    size_t offset;     /* in characters */
} tn_openai_logprobs;

void tn_openai_logprobs_add(tn_openai_logprobs *list, const tine_tokenizer *tokenizer,
                            const tn_openai_form *form, const tine_event *event);
size_t tn_openai_logprobs_bytes(const tn_openai_logprobs *list);

/* Writes the JSON object, and frees the list's buffers. */
void tn_openai_logprobs_flush(tn_buffer *out, tn_openai_logprobs *list, bool is_chat);
void tn_openai_logprobs_free(tn_openai_logprobs *list);

void tn_openai_write_fault(tn_buffer *out, const tn_fault *fault, bool streamed);

#endif
