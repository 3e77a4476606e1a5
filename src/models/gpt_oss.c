/* gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a
 * clamped SwiGLU. */
#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"

static const tn_usual_sizes usual = {
    .vocabulary = 201088,
    .layers = 36,
    .hidden_size = 2880,
    .inner = 2880,
    .heads = 64,
    .kv_heads = 8,
    .head_size = 64,
    .window = 128,
    .context = 131072,
    .epsilon = 1e-5,
};

static const char usual_rotary[] = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                                   "\"original_max_position_embeddings\": 4096}";

static void check_blocks(const tn_loader *loader, const char *key, int32_t width) {
    if (loader->scheme.is_mxfp4 && width % TN_CODE_BLOCK != 0) {
        tn_field_fail(&loader->config, TINE_BAD_FILE, key,
                      "is %d, but MXFP4 needs a multiple of %d", width, TN_CODE_BLOCK);
    }
}

static tn_experts read_experts(const tn_fields *config) {
    const char *key = tn_field_spelling(config, "num_local_experts", "num_experts");
    const int32_t experts = tn_read_size(config, key, 128, TN_MAX_EXPERTS);
    tn_experts op = tn_read_routing(config, "num_experts_per_tok", 4, experts, 0);
    op.activation = TN_ACTIVATION_CLAMPED_SILU;
    op.limit = (float)tn_field_real(config, "swiglu_limit", 7, 1e-3, 1e6);
    return op;
}

static int32_t add_experts(tn_loader *loader, int32_t stream, tn_experts op, int32_t inner) {
    const int32_t hidden = loader->hidden_size;
    tn_linear router = tn_bind_linear(
        loader, (tn_projection){hidden,
                                {{"mlp.router", .out = op.routed, .role = TN_ROLE_ROUTER}},
                                .bias = true});
    router.norm = op.norm = tn_bind_rms_norm(loader, "post_attention_layernorm", hidden);
    op.scores = tn_build_scores(&loader->builder, stream, router);
    op.residual = stream;
    tn_bind_biased_experts(&op, loader, (tn_expert_modules){"mlp.experts", .inner = inner});
    tn_damp_seeded(loader, router.bias);
    tn_damp_seeded(loader, op.down_bias);
    return tn_build_experts(&loader->builder, stream, op);
}

static void build(tn_loader *loader, const void *variant) {
    (void)variant;
    const tn_fields *config = &loader->config;
    tn_read_sizes(loader, &usual);
    loader->routed = true;
    tn_layer_types types;
    tn_read_layer_types(&types, loader, TN_LAYER_SLIDING, 2);
    tn_self_attention attention[2];
    for (tn_layer_type type = TN_LAYER_FULL; type <= TN_LAYER_SLIDING; type++) {
        const bool bias = tn_field_boolean(config, "attention_bias", true);
        attention[type] = (tn_self_attention){tn_read_heads(loader, &usual), .bias_in = bias,
                                              .bias_out = bias, .sinks = true};
        const tn_rotary_request rotary = {type, .theta = 150000, .usual_parameters = usual_rotary};
        tn_place_attention(&attention[type], loader, &types, rotary,
                           tn_read_window(config, &usual));
    }
    const tn_experts experts = read_experts(config);
    const int32_t inner = tn_read_size(config, "intermediate_size", usual.inner, TN_MAX_WIDTH);
    check_blocks(loader, "hidden_size", loader->hidden_size);
    check_blocks(loader, "intermediate_size", inner);

    const tn_vocabulary vocabulary = tn_begin_decoder(loader, false);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(vocabulary.table));
    while (tn_next_layer(loader)) {
        stream = tn_add_self_attention(loader, stream, &attention[types.of[loader->layer]]);
        stream = add_experts(loader, stream, experts, inner);
    }
    tn_end_decoder(loader, stream, vocabulary.head, 0);
}

const tn_family tn_gpt_oss_families[] = {{"gpt_oss", build, .takes_mxfp4 = true}, {0}};
