/* GGUF files, presented as the parts of a Hugging Face checkpoint. A `path` names any file of a
 * split set. */
#ifndef TN_GGUF_H
#define TN_GGUF_H

#include "base/json.h"
#include "checkpoint/tensors.h"

/* Gives a config.json, which also holds the sampling defaults. It lives in `arena`. */
tine_status tn_gguf_open(const tn_json **config, tn_tensors *tensors, const char *path,
                         tn_arena *arena, tine_error *error);

#define TN_GGUF_END_TOKENS 16

typedef struct tn_gguf_tokenizer {
    const tn_json *pipeline; /* a tokenizer.json */
    const tn_json *config;   /* a tokenizer_config.json */
    int32_t end_tokens[TN_GGUF_END_TOKENS];
    int32_t end_token_count;
} tn_gguf_tokenizer;

/* The trees live in `arena`. */
tine_status tn_gguf_read_tokenizer(tn_gguf_tokenizer *out, const char *path, tn_arena *arena,
                                   tine_error *error);

#endif
