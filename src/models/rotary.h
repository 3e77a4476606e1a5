/* Rotary position tables, from a config in its old or new spelling. */
#ifndef TN_MODELS_ROTARY_H
#define TN_MODELS_ROTARY_H

#include "models/loader.h"

typedef struct tn_rotary_request {
    int32_t head_size;
    const char *layer_type;   /* picks the parameters, where a config has some for each type */
    bool may_be_partial;      /* the family can leave part of a head unturned */
    bool old_longrope_names;  /* "su" and "yarn" mean "longrope" */
    int32_t original_context; /* the family's default for original_max_position_embeddings, or 0 */
} tn_rotary_request;

/* Adds the table to the program and gives its index. YaRN may raise the loader's context. */
int32_t tn_read_rotary(tn_loader *loader, tn_rotary_request request);

#endif
