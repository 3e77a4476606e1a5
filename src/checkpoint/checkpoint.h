/* A Hugging Face checkpoint folder, a GGUF file or a bare config.json: configs and mapped tensors.
 */
#ifndef TN_CHECKPOINT_H
#define TN_CHECKPOINT_H

#include "base/file.h"
#include "checkpoint/fields.h"
#include "checkpoint/pipeline.h"
#include "checkpoint/tensors.h"

/* Start from {0}; close it after a failure too. */
typedef struct tn_checkpoint {
    tn_arena arena;
    const char *folder; /* of config.json, or the GGUF file; NULL for a bare config */
    tn_path config_path;
    tn_path generation_path;
    const tn_json *config;
    const tn_json *generation; /* or NULL */
    tn_pipeline pipeline;
    tn_tensors tensors;
    bool has_weights;
} tn_checkpoint;

tine_status tn_checkpoint_open(tn_checkpoint *checkpoint, const char *path, tine_error *error);
void tn_checkpoint_close(tn_checkpoint *checkpoint);

/* The top of config.json. */
tn_fields tn_checkpoint_fields(const tn_checkpoint *checkpoint, tine_error *failure);

/* The part of it that describes the language model: `text_config` if there is one, else the top. */
tn_fields tn_checkpoint_text_fields(const tn_checkpoint *checkpoint, tine_error *failure);

/* The top of a file that may be absent. So it is if `folder` is NULL, or no folder. */
tn_fields tn_checkpoint_side_fields(tn_checkpoint *checkpoint, const char *folder, const char *name,
                                    tine_error *failure);

#endif
