/* From a checkpoint to a program, by way of the family that its config names. */
#ifndef TN_MODELS_FAMILY_H
#define TN_MODELS_FAMILY_H

#include "models/loader.h"
#include "models/tower.h"

typedef struct tn_family {
    const char *name; /* the config's model_type */
    void (*build)(tn_loader *loader, const void *variant);
    const void *variant; /* for families that share a builder */
    const char *wrapper; /* the model_type of the multimodal model around it, if it has its own */
    bool takes_mxfp4;
    bool is_encoder;
} tn_family;

/* Each ends with a family that has no name. */
extern const tn_family tn_llama_families[];
extern const tn_family tn_qwen3_5_families[];
extern const tn_family tn_gemma_families[];
extern const tn_family tn_gemma4_families[];
extern const tn_family tn_gpt_oss_families[];
extern const tn_family tn_gpt2_families[];
extern const tn_family tn_bert_families[];
extern const tn_family tn_modernbert_families[];

typedef struct tn_architecture {
    const char *family;
    int32_t layers;
    int32_t hidden_size;
    int32_t context; /* the most that the checkpoint allows */
    tn_program program;
    tn_task task;
} tn_architecture;

typedef struct tn_build_options {
    bool seeded;
    tine_quantize quantize;
    tine_kv_type kv_type;
    tn_tower *tower; /* or NULL; it is left as it is if the config has no vision tower */
} tn_build_options;

/* With `seeded`, weights are made up in the config's dtype and quantisation. Otherwise they point
 * into the checkpoint, every tensor of which must be used or knowingly skipped. */
tine_status tn_architecture_build(tn_architecture *out, tn_checkpoint *checkpoint,
                                  tn_build_options options, tine_error *error);

#endif
