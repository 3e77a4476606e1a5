/* The feed-forward of Mixtral and the Qwens: routed experts, in all layers or some. */
#ifndef TN_MODELS_MIXTURE_H
#define TN_MODELS_MIXTURE_H

#include "models/blocks.h"

/* What a family's config means by leaving a field out. */
typedef struct tn_usual_mixture {
    int32_t experts; /* 0: the family is dense */
    int32_t top_k;
    int32_t inner;        /* of moe_intermediate_size; 0: intermediate_size is the experts' */
    int32_t shared_inner; /* 0: the family has no shared expert */
    bool renormalises;
    bool has_options;         /* norm_topk_prob, decoder_sparse_step and mlp_only_layers */
    bool always_renormalises; /* whatever the first of those says */
    bool may_be_transposed;   /* see tn_expert_modules */
} tn_usual_mixture;

typedef struct tn_mixture {
    tn_feed_forward dense; /* for layers with no experts */
    tn_experts op;         /* less its weights */
    int32_t inner;
    int32_t shared_inner;
    bool may_be_transposed;
    int32_t period;              /* the last layer of every so many has experts, */
    const tn_json *dense_layers; /* unless it is listed here */
} tn_mixture;

tn_mixture tn_read_mixture(tn_loader *loader, const tn_usual_mixture *usual, tn_feed_forward dense);

/* Adds the current layer's feed-forward to the stream. */
int32_t tn_add_mixture(tn_loader *loader, int32_t stream, const tn_mixture *mixture);

#endif
