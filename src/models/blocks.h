/* The blocks that families are made of. Each binds its weights in the loader's scope, adds its ops
 * and gives the value that they make. */
#ifndef TN_MODELS_BLOCKS_H
#define TN_MODELS_BLOCKS_H

#include "models/config.h"
#include "models/rotary.h"

/* Finds the root of a model that names its tensors as Llama does, and binds its vocabulary. */
tn_vocabulary tn_begin_decoder(tn_loader *loader, bool tied_by_default);

/* Enters each such model's layer in turn, until the last or a failure. */
bool tn_next_layer(tn_loader *loader);

/* Adds its final norm and its ending. A `soft_cap` of 0 is none. */
void tn_end_decoder(tn_loader *loader, int32_t stream, int32_t head, float soft_cap);

/* stream + post_norm(o_proj(attention(q, k and v of input_layernorm(stream)))) */
typedef struct tn_self_attention {
    tn_attention op; /* less the weights that the flags stand for */
    bool bias_in;
    bool bias_out;
    bool joined;     /* qkv_proj */
    bool gated;      /* q_proj has a gate after each head */
    bool head_norms; /* of queries and keys */
    bool value_norm; /* with no weight */
    bool sinks;
    bool post_norm; /* post_attention_layernorm */
} tn_self_attention;

/* Gives `block` the rotary table of a layer type, and `window` if that type slides. It does nothing
 * if no layer is of the type, for a config need not describe it then. */
void tn_place_attention(tn_self_attention *block, tn_loader *loader, const tn_layer_types *types,
                        tn_rotary_request rotary, int32_t window);

int32_t tn_add_self_attention(tn_loader *loader, int32_t stream, const tn_self_attention *block);

/* Adds the product that follows attention or the delta rule. After the last layer's, no token's row
 * matters but the outputs', so the rest are dropped there unless a mean is wanted. */
int32_t tn_add_projection_out(tn_loader *loader, int32_t mixed, tn_linear project_out);

/* Refuses a model whose next op would overfill a store with `width` more numbers. */
void tn_check_store(tn_loader *loader, tn_store store, int32_t width);

/* down_proj(activation(gate_proj(x)) * up_proj(x)) of x = norm(stream), all under "mlp." */
typedef struct tn_feed_forward {
    const char *norm;
    int32_t inner;
    tn_activation activation;
    bool bias;
    bool joined;      /* gate_up_proj */
    bool no_residual; /* else the stream is added to it */
} tn_feed_forward;

int32_t tn_add_feed_forward(tn_loader *loader, int32_t stream, tn_feed_forward block);

/* A merge of stream + norm(input), to which a caller may add. */
tn_merge tn_bind_post_norm(tn_loader *loader, const char *module, int32_t stream);

/* In a deep model of random weights, whatever is alike for all tokens (attention's averages, and
 * biases) grows until every token picks the same experts. So in a routed model, this shrinks the
 * seeded weight that lets such a thing into the stream or the scores. It may be TN_NONE. */
void tn_damp_seeded(tn_loader *loader, int32_t weight);

#endif
