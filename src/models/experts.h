/* Experts' weights, in each layout that checkpoints store them in. */
#ifndef TN_MODELS_EXPERTS_H
#define TN_MODELS_EXPERTS_H

#include "models/loader.h"

/* An op with the config's `top_k_key` of `routed` experts, and `shared` more; it has no weights. */
tn_experts tn_read_routing(const tn_fields *config, const char *top_k_key, int32_t usual_top_k,
                           int32_t routed, int32_t shared);

typedef struct tn_expert_modules {
    const char *routed; /* holds a module for each expert, or tensors with all of them stacked */
    const char *shared; /* if the op has one */
    int32_t inner;
    bool may_be_transposed; /* stacked matrices are [in, out], unless their shape is [out, in] */
} tn_expert_modules;

/* Whether the shared expert is stored in the routed ones' formats. */
bool tn_experts_match(tn_loader *loader, const tn_experts *op, tn_expert_modules modules);

/* Stacked tensors are gate_up_proj and down_proj, or {gate,up,down}_proj.weight. */
void tn_bind_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules);

/* As gpt-oss stacks them, with biases. In its gate_up_proj, gate and up alternate. */
void tn_bind_biased_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules);

#endif
