/* The modules of a sentence-transformers pipeline, as a folder's modules.json lists them. */
#ifndef TN_CHECKPOINT_PIPELINE_H
#define TN_CHECKPOINT_PIPELINE_H

#include "checkpoint/fields.h"

#define TN_MAX_STAGES 16

typedef enum tn_stage_kind {
    TN_STAGE_TRANSFORMER,
    TN_STAGE_POOLING,
    TN_STAGE_LOGIT_SCORE,
    TN_STAGE_DENSE,
    TN_STAGE_NORMALIZE
} tn_stage_kind;

typedef struct tn_pipeline_stage {
    tn_stage_kind kind;
    const char *folder;
    const char *prefix; /* of a Dense module's tensors: "2_Dense/" */
} tn_pipeline_stage;

/* The transformer comes first. If any stage follows, that is a pooling or a logit score, and the
 * rest are dense or normalise. With no modules.json there are none. */
typedef struct tn_pipeline {
    const char *folder;
    const char *file;
    tn_pipeline_stage stages[TN_MAX_STAGES];
    int32_t count;
} tn_pipeline;

/* What it points to lies in `arena`, as `folder` must. */
tine_status tn_pipeline_read(tn_pipeline *out, tn_arena *arena, const char *folder,
                             tine_error *error);

#endif
