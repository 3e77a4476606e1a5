/* A request's settings: its own, else the checkpoint's, else Tine's. */
#ifndef TN_RUNTIME_SETTINGS_H
#define TN_RUNTIME_SETTINGS_H

#include "backend/sampling.h"
#include "checkpoint/checkpoint.h"
#include "runtime/prompt.h"

#define TN_MAX_END_TOKENS 64

/* What a checkpoint asks of generation. */
typedef struct tn_defaults {
    tn_sampling sampling;
    int32_t max_tokens;
    int32_t end_tokens[TN_MAX_END_TOKENS]; /* from the tokenizer and both configs */
    int32_t end_token_count;
} tn_defaults;

/* `tokenizer` may be NULL. */
tine_status tn_defaults_read(tn_defaults *out, const tn_checkpoint *checkpoint,
                             const tine_tokenizer *tokenizer, const tn_listener *listener,
                             tine_error *error);

bool tn_is_end_token(const tn_defaults *defaults, int32_t token);

/* Fills in what the request leaves unset, and checks the rest, the logit biases included. */
tine_status tn_sampling_resolve(tn_sampling *out, const tine_request *request,
                                const tn_defaults *defaults, int32_t vocabulary, tine_error *error);

#endif
