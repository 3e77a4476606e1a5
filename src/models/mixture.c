/* A router, its experts and perhaps a shared one. */
#include "models/mixture.h"

#include "models/experts.h"

tn_mixture tn_read_mixture(tn_loader *loader, const tn_usual_mixture *usual,
                           tn_feed_forward dense) {
    const tn_fields *config = &loader->config;
    tn_mixture out = {.dense = dense, .inner = dense.inner, .period = 1};
    const char *key = tn_field_spelling(config, "num_local_experts", "num_experts");
    const int32_t experts = usual->experts ? tn_field_integer(config, key, usual->experts,
                                                              !usual->has_options, TN_MAX_EXPERTS)
                                           : 0;
    if (experts == 0) {
        return out;
    }
    loader->routed = true;
    out.op = tn_read_routing(config, "num_experts_per_tok", usual->top_k, experts,
                             usual->shared_inner != 0);
    out.may_be_transposed = usual->may_be_transposed;
    out.op.activation = dense.activation;
    if (usual->inner) {
        out.inner = tn_read_size(config, "moe_intermediate_size", usual->inner, TN_MAX_WIDTH);
    }
    if (usual->shared_inner) {
        out.shared_inner = tn_read_size(config, "shared_expert_intermediate_size",
                                        usual->shared_inner, TN_MAX_WIDTH);
    }
    if (usual->has_options) {
        out.op.renormalises = usual->always_renormalises ||
                              tn_field_boolean(config, "norm_topk_prob", usual->renormalises);
        out.period = tn_read_size(config, "decoder_sparse_step", 1, INT32_MAX);
        out.dense_layers = tn_field_array(config, "mlp_only_layers", TN_JSON_INTEGER);
    }
    return out;
}

static bool has_experts(const tn_mixture *mixture, int32_t layer) {
    bool listed = false;
    for (uint32_t i = 0; mixture->dense_layers && i < mixture->dense_layers->count; i++) {
        listed = listed || mixture->dense_layers->items[i].integer == layer;
    }
    return mixture->op.routed > 0 && (layer + 1) % mixture->period == 0 && !listed;
}

static int32_t add_experts(tn_loader *loader, int32_t stream, tn_experts op, const char *router,
                           tn_expert_modules modules) {
    tn_projection scores = {.in = loader->hidden_size};
    tn_slice *next = scores.parts;
    if (op.routed) {
        *next++ = (tn_slice){router, .out = op.routed, .role = TN_ROLE_ROUTER};
    }
    if (op.shared) {
        *next = (tn_slice){"mlp.shared_expert_gate", .out = 1, .role = TN_ROLE_ROUTER};
    }
    tn_linear linear = tn_bind_linear(loader, scores);
    linear.norm = op.norm;
    op.scores = tn_build_scores(&loader->builder, stream, linear);
    tn_bind_experts(&op, loader, modules);
    return tn_build_experts(&loader->builder, stream, op);
}

int32_t tn_add_mixture(tn_loader *loader, int32_t stream, const tn_mixture *mixture) {
    if (!has_experts(mixture, loader->layer)) {
        return tn_add_feed_forward(loader, stream, mixture->dense);
    }
    const bool as_mixtral = tn_loader_find(loader, "block_sparse_moe.gate.weight");
    const char *router = as_mixtral ? "block_sparse_moe.gate" : "mlp.gate";
    tn_expert_modules modules = {as_mixtral ? "block_sparse_moe.experts" : "mlp.experts",
                                 "mlp.shared_expert", mixture->inner, mixture->may_be_transposed};
    tn_experts op = mixture->op;
    op.norm = tn_bind_rms_norm(loader, mixture->dense.norm, loader->hidden_size);
    op.residual = stream;
    if (op.shared &&
        (mixture->shared_inner != mixture->inner || !tn_experts_match(loader, &op, modules))) {
        /* A shared expert that is unlike the routed ones is an op of its own, after theirs. */
        tn_experts routed = op;
        routed.shared = 0;
        op.residual = add_experts(loader, stream, routed, router, modules);
        op.routed = op.top_k = 0;
        modules.inner = mixture->shared_inner;
    }
    return add_experts(loader, stream, op, router, modules);
}
