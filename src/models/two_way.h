/* The layer of encoders and vision towers: two-way attention, then a feed-forward, each with a
 * layer norm and a residual. */
#ifndef TN_MODELS_TWO_WAY_H
#define TN_MODELS_TWO_WAY_H

#include "models/config.h"

/* Names are of modules in the loader's scope. Its width is the loader's `hidden_size`. */
typedef struct tn_two_way_layer {
    tn_attention op;
    const char *heads[3]; /* queries, keys and values; or one module that makes them all */
    const char *attention_out;
    const char *attention_norm; /* or NULL */
    bool attention_bias;

    const char *up;
    const char *down;
    const char *feed_norm;
    int32_t inner;
    tn_activation activation;
    bool gated;     /* `up` makes the gates, then what they multiply */
    bool gate_last; /* or the other way round */
    bool up_bias;
    bool down_bias;

    bool norm_bias;
    bool post_norm; /* each norm follows its block's residual, and else is of the block's input */
    bool gathers;   /* only the outputs' rows go on after attention */
} tn_two_way_layer;

int32_t tn_add_two_way_layer(tn_loader *loader, int32_t stream, const tn_two_way_layer *layer);

/* Heads that share out the hidden size; `key` is the config's field for their number. */
tn_attention tn_read_two_way_heads(const tn_loader *loader, const char *key, int32_t usual);

/* Of the hidden size. Its tensors may have the old names "gamma" and "beta". */
tn_norm tn_bind_layer_norm(tn_loader *loader, const char *module, bool has_bias);

/* The stream, through such a norm. */
int32_t tn_add_layer_norm(tn_loader *loader, int32_t stream, const char *module, bool has_bias);

#endif
