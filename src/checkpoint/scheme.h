/* How a safetensors checkpoint's config says that it is quantised, and the import of its tensors.
 */
#ifndef TN_CHECKPOINT_SCHEME_H
#define TN_CHECKPOINT_SCHEME_H

#include "checkpoint/checkpoint.h"

/* What a tensor is for, as far as that decides whether a quantiser takes it. */
typedef enum tn_role {
    TN_ROLE_MATRIX,
    TN_ROLE_EXPERT,
    TN_ROLE_GATES, /* a few rows, each of which steers a whole head */
    TN_ROLE_ROUTER,
    TN_ROLE_TABLE,
    TN_ROLE_HEAD,
    TN_ROLE_TIED, /* a table that is the head too */
    TN_ROLE_POSITIONS,
    TN_ROLE_PATCHES, /* a tower's first product, of pixels */
    TN_ROLE_FINAL,   /* a small product that makes an embedding or a score */
    TN_ROLE_VECTOR
} tn_role;

typedef struct tn_scheme {
    const struct tn_container *container; /* NULL: the config names no quantisation */
    tn_fields fields;
    bool is_mxfp4; /* gpt-oss's own */
} tn_scheme;

/* Failures, here and in the other two, go to `failure`. */
tn_scheme tn_scheme_read(tn_checkpoint *checkpoint, tine_error *failure);

/* Puts a tensor with a source in place of each set that holds a quantised weight, and gives MLX's
 * tensors their usual names. It passes over those that are accounted for. */
void tn_scheme_import(const tn_scheme *scheme, tn_tensors *tensors);

/* A weight of which there is only the config. */
typedef struct tn_module {
    const char *name; /* "model.layers.0.mlp.up_proj" */
    tn_role role;
    int32_t columns;
    tn_format floats; /* the config's dtype */
} tn_module;

/* The format that the config gives it. */
tn_format tn_scheme_format(const tn_scheme *scheme, tn_module module);

#endif
