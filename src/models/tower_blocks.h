/* What the families of towers share. A loader here is the tower's own, over `vision_config`. */
#ifndef TN_MODELS_TOWER_BLOCKS_H
#define TN_MODELS_TOWER_BLOCKS_H

#include "models/tower.h"
#include "models/two_way.h"

enum {
    TN_MAX_PATCH = 64,
    TN_MAX_BLOCK = 16,
    TN_MAX_TOWER_WIDTH = 1 << 14,
    TN_MAX_TABLE_SIDE = 1 << 14,
};

typedef struct tn_tower_family {
    const char *wrapper; /* the model_type of the whole model */
    tn_tower_kind kind;
    int32_t usual_token;
    /* It reports every failure to `loader`, those in the text model's config too. */
    void (*build)(tn_tower *tower, tn_loader *loader, tn_loader *text, const void *variant);
    const void *variant;
} tn_tower_family;

/* Each ends with a family that has no wrapper. */
extern const tn_tower_family tn_qwen_towers[];
extern const tn_tower_family tn_gemma_towers[];

/* The text model's config, for reads whose failures are the tower's. */
tn_fields tn_text_fields_for(tn_loader *loader);

/* A table that turns the first half of a head's pairs by one axis, and the rest by the other. */
typedef struct tn_axial_rotary {
    int32_t head_size;
    const char *key; /* that gives that size */
    double theta;    /* by default */
    bool x_first;
    bool halved;
} tn_axial_rotary;

int32_t tn_read_axial_rotary(tn_loader *loader, tn_axial_rotary request);

/* Binds a convolution whose stride is its size, under `module`, as a product with a bias. It notes
 * in the tower which way round the channels are stored. */
tn_linear tn_bind_convolution(tn_tower *tower, tn_loader *loader, const char *module,
                              bool has_time);

/* Gives the stream: `product` of the patches' pixels, plus their rows of the table `name`. */
int32_t tn_add_patches(tn_loader *loader, int32_t pixels, tn_linear product, const char *name,
                       tn_sizes sizes);

/* A layer that norms the stream before each of its blocks, and has every bias. The names of its
 * modules are left to the caller. */
tn_two_way_layer tn_read_tower_layer(const tn_loader *loader, const char *heads_key,
                                     int32_t usual_heads, int32_t usual_inner);

#endif
