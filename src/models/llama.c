/* Llama and its near kin: RMS norms, rotary positions, grouped KV heads, and a gated feed-forward
 * that may be a mixture of experts. */
#include "models/family.h"
#include "models/mixture.h"

/* How a family differs from the others, and what its config means by leaving a field out. */
typedef struct variant {
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool query_key_value_bias;
    bool head_norms;
    bool joined_projections; /* qkv_proj and gate_up_proj */
    bool has_window;
    bool window_is_optional; /* by use_sliding_window */
    bool window_starts_late; /* at layer max_window_layers */
    tn_rotary_request rotary;
    tn_usual_sizes usual;
    tn_usual_mixture mixture;
} variant;

/* Gives the window, or 0. */
static int32_t read_windows(tn_layer_types *types, const tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    const bool enabled = kind->window_is_optional
                             ? tn_field_boolean(config, "use_sliding_window", false)
                             : kind->has_window;
    const int32_t window = enabled ? tn_read_window(config, &kind->usual) : 0;
    const int32_t first = kind->window_starts_late
                              ? tn_field_integer(config, "max_window_layers", 28, 0, INT32_MAX)
                              : 0;
    tn_read_layer_types(types, loader, TN_LAYER_SLIDING, 1);
    if (window && !tn_field_is_set(config, "layer_types")) {
        for (int32_t layer = first; layer < loader->layers; layer++) {
            types->of[layer] = TN_LAYER_SLIDING;
        }
    }
    return window;
}

static tn_self_attention read_attention(const tn_loader *loader, const variant *kind) {
    const bool bias =
        kind->reads_attention_bias && tn_field_boolean(&loader->config, "attention_bias", false);
    return (tn_self_attention){
        .op = tn_read_heads(loader, &kind->usual),
        .bias_in = bias || kind->query_key_value_bias,
        .bias_out = bias,
        .joined = kind->joined_projections,
        .head_norms = kind->head_norms,
    };
}

static tn_mixture read_feed_forward(tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    tn_feed_forward dense = {"post_attention_layernorm", .joined = kind->joined_projections};
    dense.inner = tn_read_size(config, "intermediate_size", kind->usual.inner, TN_MAX_WIDTH);
    dense.activation = tn_read_activation(config, "hidden_act", "silu");
    dense.bias = kind->reads_mlp_bias && tn_field_boolean(config, "mlp_bias", false);
    return tn_read_mixture(loader, &kind->mixture, dense);
}

static void build(tn_loader *loader, const void *row) {
    const variant *kind = row;
    tn_read_sizes(loader, &kind->usual);
    const tn_mixture feed_forward = read_feed_forward(loader, kind);
    tn_layer_types types;
    const int32_t window = read_windows(&types, loader, kind);
    tn_self_attention attention[2];
    tn_rotary_request rotary = kind->rotary;
    for (tn_layer_type type = TN_LAYER_FULL; type <= TN_LAYER_SLIDING; type++) {
        attention[type] = read_attention(loader, kind);
        rotary.layer_type = type;
        tn_place_attention(&attention[type], loader, &types, rotary, window);
    }

    const tn_vocabulary vocabulary = tn_begin_decoder(loader, false);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(vocabulary.table));
    stream = tn_add_images(loader, stream);
    while (tn_next_layer(loader)) {
        stream = tn_add_self_attention(loader, stream, &attention[types.of[loader->layer]]);
        stream = tn_add_mixture(loader, stream, &feed_forward);
        stream = tn_add_deep_images(loader, stream);
    }
    tn_end_decoder(loader, stream, vocabulary.head, 0);
}

static const variant llama = {
    .reads_attention_bias = true,
    .reads_mlp_bias = true,
    .usual = {.context = 2048, .epsilon = 1e-6},
};

static const variant mistral = {
    .has_window = true,
    .usual = {.kv_heads = 8, .window = 4096, .context = 131072, .epsilon = 1e-6},
};

static const variant mixtral = {
    .has_window = true,
    .rotary = {.theta = 1e6},
    .usual = {.vocabulary = 32000,
              .layers = 32,
              .hidden_size = 4096,
              .inner = 14336,
              .heads = 32,
              .kv_heads = 8,
              .context = 131072,
              .epsilon = 1e-5},
    .mixture = {.experts = 8, .top_k = 2},
};

static const variant qwen2 = {
    .query_key_value_bias = true,
    .window_is_optional = true,
    .window_starts_late = true,
    .usual = {.kv_heads = 32, .window = 4096, .context = 32768, .epsilon = 1e-6},
};

static const variant qwen3 = {
    .reads_attention_bias = true,
    .head_norms = true,
    .window_is_optional = true,
    .window_starts_late = true,
    .usual = {.kv_heads = 32, .head_size = 128, .window = 4096, .context = 32768, .epsilon = 1e-6},
};

static const variant qwen3_moe = {
    .reads_attention_bias = true,
    .head_norms = true,
    .window_is_optional = true,
    .usual = {.vocabulary = 151936,
              .layers = 24,
              .hidden_size = 2048,
              .inner = 6144,
              .heads = 32,
              .kv_heads = 4,
              .window = 4096,
              .context = 32768,
              .epsilon = 1e-6},
    .mixture = {.experts = 128, .top_k = 8, .inner = 768, .has_options = true},
};

static const variant qwen3_vl = {
    .reads_attention_bias = true,
    .head_norms = true,
    .rotary = {.theta = 5e5},
    .usual = {.kv_heads = 32, .head_size = 128, .context = 128000, .epsilon = 1e-6},
};

static const variant qwen3_vl_moe = {
    .reads_attention_bias = true,
    .head_norms = true,
    .rotary = {.theta = 5e5},
    .usual = {.inner = 5632, .kv_heads = 16, .context = 128000, .epsilon = 1e-6},
    .mixture = {.experts = 60,
                .top_k = 4,
                .inner = 1408,
                .has_options = true,
                .always_renormalises = true,
                .may_be_transposed = true},
};

static const variant phi3 = {
    .joined_projections = true,
    .has_window = true,
    .rotary = {.part = 1, .old_longrope_names = true, .original_context = 4096},
    .usual = {.context = 4096, .epsilon = 1e-5},
};

const tn_family tn_llama_families[] = {
    {"llama", build, .variant = &llama},
    {"mistral", build, .variant = &mistral},
    {"mixtral", build, .variant = &mixtral},
    {"qwen2", build, .variant = &qwen2},
    {"qwen3", build, .variant = &qwen3},
    {"qwen3_moe", build, .variant = &qwen3_moe},
    {"phi3", build, .variant = &phi3},
    {"qwen3_vl_text", build, &qwen3_vl, .wrapper = "qwen3_vl"},
    {"qwen3_vl_moe_text", build, &qwen3_vl_moe, .wrapper = "qwen3_vl_moe"},
    {0},
};
