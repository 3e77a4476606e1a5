/* Llama and its near kin: RMS norms, rotary positions, grouped KV heads and a gated feed-forward.
 */
#include <math.h>

#include "models/blocks.h"
#include "models/family.h"
#include "models/rotary.h"

typedef enum window_rule {
    NO_WINDOW,
    WINDOW_IN_EVERY_LAYER,
    WINDOW_IF_ENABLED, /* by use_sliding_window, from layer max_window_layers on */
} window_rule;

/* How a family differs from the others, and what its config means by leaving a field out. */
typedef struct variant {
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool query_key_value_bias;
    bool head_norms;
    bool joined_projections; /* qkv_proj and gate_up_proj */
    window_rule window_rule;
    tn_rotary_request rotary;
    int32_t default_window;
    int32_t default_kv_heads;  /* 0: as many as there are heads */
    int32_t default_head_size; /* 0: the hidden size over the heads */
    int32_t default_context;
    double default_epsilon;
} variant;

typedef struct shape {
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t inner;
    bool attention_bias;
    bool mlp_bias;
    float epsilon;
    tn_activation activation;
    int32_t window;
    int32_t first_windowed_layer;
    const tn_json *layer_types;
} shape;

static void read_heads(shape *out, const tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    out->heads = tn_field_integer(config, "num_attention_heads", TN_REQUIRED, 1, TN_MAX_HEADS);
    const char *key = "num_key_value_heads";
    const bool has_default = kind->default_kv_heads && !tn_field_is_null(config, key);
    out->kv_heads = tn_field_integer(config, key, has_default ? kind->default_kv_heads : out->heads,
                                     1, TN_MAX_HEADS);
    if (out->heads % out->kv_heads != 0) {
        tn_field_fail(config, TINE_BAD_FILE, key, "is %d, which does not divide %d heads",
                      out->kv_heads, out->heads);
    }
    const int32_t usual =
        kind->default_head_size ? kind->default_head_size : loader->hidden_size / out->heads;
    out->head_size = tn_field_integer(config, "head_dim", usual, 1, TN_MAX_WIDTH);
    tn_check_head_size(config, tn_field_is_set(config, "head_dim") ? "head_dim" : "hidden_size",
                       out->head_size);
}

static void read_windows(shape *out, const tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    const bool enabled = kind->window_rule == WINDOW_IF_ENABLED
                             ? tn_field_boolean(config, "use_sliding_window", false)
                             : kind->window_rule == WINDOW_IN_EVERY_LAYER;
    if (enabled && !tn_field_is_null(config, "sliding_window")) {
        out->window = tn_field_integer(config, "sliding_window", kind->default_window, 1, 1 << 30);
    }
    if (kind->window_rule == WINDOW_IF_ENABLED) {
        out->first_windowed_layer = tn_field_integer(config, "max_window_layers", 28, 0, INT32_MAX);
    }
    out->layer_types = tn_field_array(config, "layer_types", TN_JSON_STRING);
    if (out->layer_types && out->layer_types->count != (uint32_t)loader->layers) {
        tn_field_fail(config, TINE_BAD_FILE, "layer_types", "has %u items for %d layers",
                      out->layer_types->count, loader->layers);
    }
}

static const char *const layer_type_names[] = {"full_attention", "sliding_attention"};

static bool is_windowed(const tn_loader *loader, const shape *sizes, int32_t layer) {
    if (!sizes->layer_types) {
        return sizes->window && layer >= sizes->first_windowed_layer;
    }
    const char *type = sizes->layer_types->items[layer].string.data;
    const bool windowed = strcmp(type, layer_type_names[true]) == 0;
    if (!windowed && strcmp(type, layer_type_names[false]) != 0) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, "layer_types",
                      "has \"%.100s\", which is not a supported type of layer", type);
    } else if (windowed && !sizes->window) {
        tn_field_fail(&loader->config, TINE_BAD_FILE, "layer_types",
                      "has sliding_attention, but no sliding_window is in use");
    }
    return windowed;
}

static void bind_attention(tn_decoder_layer *layer, tn_loader *loader, const variant *kind,
                           const shape *sizes) {
    const int32_t hidden = loader->hidden_size;
    const int32_t queries = sizes->heads * sizes->head_size;
    const int32_t keys = sizes->kv_heads * sizes->head_size;
    const tn_projection joined = {hidden, .parts = {{"self_attn.qkv_proj", queries + 2 * keys}}};
    const tn_projection apart = {
        hidden,
        {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
        .bias = sizes->attention_bias || kind->query_key_value_bias,
    };
    layer->project_in = tn_bind_linear(loader, kind->joined_projections ? joined : apart);
    layer->project_in.norm =
        tn_bind_norm(loader, "input_layernorm", TN_NORM_RMS, hidden, sizes->epsilon);
    layer->attention = tn_attention_of(sizes->heads, sizes->kv_heads, sizes->head_size);
    if (kind->head_norms) {
        layer->attention.query_norm =
            tn_bind_norm(loader, "self_attn.q_norm", TN_NORM_RMS, sizes->head_size, sizes->epsilon);
        layer->attention.key_norm =
            tn_bind_norm(loader, "self_attn.k_norm", TN_NORM_RMS, sizes->head_size, sizes->epsilon);
    }
    layer->project_out = tn_bind_linear(
        loader,
        (tn_projection){queries, {{"self_attn.o_proj", hidden}}, .bias = sizes->attention_bias});
    tn_loader_skip(loader, "self_attn.rotary_emb.inv_freq");
}

static void bind_feed_forward(tn_decoder_layer *layer, tn_loader *loader, const variant *kind,
                              const shape *sizes) {
    const int32_t hidden = loader->hidden_size;
    const int32_t inner = sizes->inner;
    const tn_projection joined = {hidden, .parts = {{"mlp.gate_up_proj", 2 * inner}}};
    const tn_projection apart = {
        hidden, {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}, .bias = sizes->mlp_bias};
    layer->up = tn_bind_linear(loader, kind->joined_projections ? joined : apart);
    layer->up.norm =
        tn_bind_norm(loader, "post_attention_layernorm", TN_NORM_RMS, hidden, sizes->epsilon);
    layer->up.activation = sizes->activation;
    layer->up.gated = true;
    layer->down = tn_bind_linear(
        loader, (tn_projection){inner, {{"mlp.down_proj", hidden}}, .bias = sizes->mlp_bias});
}

static shape read_shape(tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    loader->layers = tn_field_integer(config, "num_hidden_layers", TN_REQUIRED, 1, TN_MAX_LAYERS);
    loader->hidden_size = tn_field_integer(config, "hidden_size", TN_REQUIRED, 1, TN_MAX_WIDTH);
    loader->context = tn_read_context(config, "max_position_embeddings", kind->default_context);
    shape sizes = {0};
    sizes.inner = tn_field_integer(config, "intermediate_size", TN_REQUIRED, 1, TN_MAX_WIDTH);
    sizes.attention_bias =
        kind->reads_attention_bias && tn_field_boolean(config, "attention_bias", false);
    sizes.mlp_bias = kind->reads_mlp_bias && tn_field_boolean(config, "mlp_bias", false);
    sizes.epsilon = tn_read_epsilon(config, "rms_norm_eps", kind->default_epsilon);
    sizes.activation = tn_read_activation(config, "hidden_act", "silu");
    read_heads(&sizes, loader, kind);
    read_windows(&sizes, loader, kind);
    return sizes;
}

static void build(tn_loader *loader, const void *row) {
    static const char *const roots[] = {"model.", "language_model.model.", "model.language_model.",
                                        "", NULL};
    const variant *kind = row;
    const shape sizes = read_shape(loader, kind);
    tn_loader_find_root(loader, roots, "layers.");
    const tn_vocabulary vocabulary = tn_bind_vocabulary(loader, "embed_tokens", false);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(vocabulary.table));
    int32_t rotaries[] = {TN_NONE, TN_NONE}; /* by layer type */
    for (int32_t index = 0; index < loader->layers && !tn_builder_failed(&loader->builder);
         index++) {
        const bool windowed = is_windowed(loader, &sizes, index);
        if (rotaries[windowed] == TN_NONE) {
            tn_rotary_request request = kind->rotary;
            request.head_size = sizes.head_size;
            request.layer_type = layer_type_names[windowed];
            rotaries[windowed] = tn_read_rotary(loader, request);
        }
        tn_decoder_layer layer;
        tn_loader_enter_layer(loader, "layers", index);
        bind_attention(&layer, loader, kind, &sizes);
        bind_feed_forward(&layer, loader, kind, &sizes);
        layer.attention.window = windowed ? sizes.window : 0;
        layer.attention.rotary = rotaries[windowed];
        stream = tn_add_decoder_layer(loader, stream, index, layer);
    }
    tn_loader_enter_root(loader);
    tn_loader_skip(loader, "rotary_emb.inv_freq");
    const tn_norm norm =
        tn_bind_norm(loader, "norm", TN_NORM_RMS, loader->hidden_size, sizes.epsilon);
    tn_add_language_head(loader, stream, norm, vocabulary.head);
}

static const variant llama = {
    .reads_attention_bias = true,
    .reads_mlp_bias = true,
    .default_context = 2048,
    .default_epsilon = 1e-6,
};

static const variant mistral = {
    .window_rule = WINDOW_IN_EVERY_LAYER,
    .default_window = 4096,
    .default_kv_heads = 8,
    .default_context = 131072,
    .default_epsilon = 1e-6,
};

static const variant qwen2 = {
    .query_key_value_bias = true,
    .window_rule = WINDOW_IF_ENABLED,
    .default_window = 4096,
    .default_kv_heads = 32,
    .default_context = 32768,
    .default_epsilon = 1e-6,
};

static const variant qwen3 = {
    .reads_attention_bias = true,
    .head_norms = true,
    .window_rule = WINDOW_IF_ENABLED,
    .default_window = 4096,
    .default_kv_heads = 32,
    .default_head_size = 128,
    .default_context = 32768,
    .default_epsilon = 1e-6,
};

static const variant phi3 = {
    .joined_projections = true,
    .window_rule = WINDOW_IN_EVERY_LAYER,
    .rotary = {.may_be_partial = true, .old_longrope_names = true, .original_context = 4096},
    .default_context = 4096,
    .default_epsilon = 1e-5,
};

const tn_family tn_llama_families[] = {
    {"llama", build, &llama}, {"mistral", build, &mistral}, {"qwen2", build, &qwen2},
    {"qwen3", build, &qwen3}, {"phi3", build, &phi3},       {0},
};
