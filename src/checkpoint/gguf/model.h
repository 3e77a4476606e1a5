/* A GGUF model while it is being presented as a Hugging Face checkpoint. */
#ifndef TN_GGUF_MODEL_H
#define TN_GGUF_MODEL_H

#include "checkpoint/gguf/header.h"

typedef struct tn_gguf_model tn_gguf_model;

/* Which tensors an architecture has besides the usual ones, or names in its own way. */
typedef enum tn_gguf_names {
    TN_GGUF_USUAL_NAMES,
    TN_GGUF_HYBRID_NAMES,
    TN_GGUF_GEMMA_NAMES,
    TN_GGUF_GPT2_NAMES,
    TN_GGUF_GPT_OSS_NAMES,
    TN_GGUF_PHI3_NAMES,
} tn_gguf_names;

typedef struct tn_gguf_architecture {
    const char *name;
    const char *model_type;
    void (*write_config)(tn_gguf_model *model); /* what only this one has */
    tn_gguf_names names;
    bool pairs_rotary_rows; /* of queries and keys, where Tine has halves */
    bool adds_one_to_norms;
    bool tiles_value_heads; /* of the delta rule: each key head's first, then each one's second */
} tn_gguf_architecture;

struct tn_gguf_model {
    tn_arena *arena;
    tine_error failure;
    tn_gguf_header header; /* of the first file */
    tn_gguf_tensors tensors;
    const tn_gguf_architecture *architecture;
    tn_fields keys; /* the architecture's own */
    tn_buffer config;
    /* What the config says, as far as the tensors' layouts depend on it. */
    int32_t layers;
    int32_t extra_layers; /* after those, for drafting tokens */
    int32_t hidden_size;
    int32_t heads;
    int32_t head_size;
    int32_t key_heads; /* these four are the delta rule's */
    int32_t value_heads;
    int32_t key_size;
    int32_t value_size;
};

/* Finds the architecture, and writes `config` as the text of a config.json. */
void tn_gguf_write_config(tn_gguf_model *model);

/* Adds the tensors under the names and shapes that the families know. */
tine_status tn_gguf_present(tn_tensors *out, const tn_gguf_model *model, tine_error *error);

#endif
