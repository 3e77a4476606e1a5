/* Rotary position tables, from a config in its old or new spelling. */
#ifndef TN_MODELS_ROTARY_H
#define TN_MODELS_ROTARY_H

#include "models/config.h"

/* A default that is left 0 is the usual one. */
typedef struct tn_rotary_request {
    tn_layer_type layer_type; /* picks the parameters, where a config has some for each type */
    int32_t head_size;
    double theta;                 /* the family's default */
    double part;                  /* its default partial_rotary_factor; 0: it turns whole heads */
    int32_t original_context;     /* its default original_max_position_embeddings */
    const char *usual_parameters; /* as JSON, for a config that has none */
    bool old_longrope_names;      /* "su" and "yarn" mean "longrope" */
    /* Parameters that name no layer type are for the other layers, and theta is
     * rope_local_base_freq. */
    bool is_local;
    const char *theta_key; /* where an older config has theta, if the family has its own name */
    bool has_ntk;          /* GTE's type of that name */
} tn_rotary_request;

/* Adds the table to the program and gives its index. YaRN may raise the loader's context. */
int32_t tn_read_rotary(tn_loader *loader, tn_rotary_request request);

#endif
