/* Qwen3-Next, and Qwen3.5 and 3.6: most layers have the gated delta rule in place of attention, and
 * the others have attention with a gate. */
#include "models/family.h"
#include "models/mixture.h"

typedef struct variant {
    bool joined_projections; /* in_proj_qkvz and in_proj_ba */
    tn_usual_sizes usual;
    tn_usual_mixture mixture;
} variant;

static int32_t read_delta_size(const tn_fields *config, const char *key) {
    const int32_t size = tn_read_size(config, key, 128, TN_MAX_DELTA_SIZE);
    if (size % 2 != 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, key, "is %d; it must be even", size);
    }
    return size;
}

static tn_delta read_delta(const tn_fields *config) {
    tn_delta op = {.value_heads = tn_read_size(config, "linear_num_value_heads", 32, TN_MAX_HEADS)};
    op.key_heads = tn_read_kv_heads(config, "linear_num_key_heads", 16, op.value_heads);
    op.key_size = read_delta_size(config, "linear_key_head_dim");
    op.value_size = read_delta_size(config, "linear_value_head_dim");
    op.tap_count = tn_read_size(config, "linear_conv_kernel_dim", 4, TN_MAX_DELTA_TAPS);
    static const char *const keys[] = {"hidden_act", "output_gate_type"};
    for (size_t i = 0; i < TN_COUNT(keys); i++) {
        if (tn_read_activation(config, keys[i], "silu") != TN_ACTIVATION_SILU) {
            tn_field_fail(config, TINE_UNSUPPORTED, keys[i], "must be silu in this family");
        }
    }
    return op;
}

static tn_projection separate_projection(int32_t hidden, const tn_delta *op) {
    return (tn_projection){
        hidden,
        .parts = {{"linear_attn.in_proj_qkv", .out = tn_delta_channels(op)},
                  {"linear_attn.in_proj_z", .out = op->value_heads * op->value_size},
                  {"linear_attn.in_proj_b", .out = op->value_heads, .role = TN_ROLE_GATES},
                  {"linear_attn.in_proj_a", .out = op->value_heads, .role = TN_ROLE_GATES}},
    };
}

/* Each key head's rows lie together: its query and key, then all its values, then all their z. */
static tn_projection joined_projection(int32_t hidden, const tn_delta *op) {
    const char *qkvz = "linear_attn.in_proj_qkvz";
    const char *ba = "linear_attn.in_proj_ba";
    const int32_t heads = op->key_heads;
    const int32_t group = op->value_heads / heads;
    const int32_t key = op->key_size;
    const int32_t values = group * op->value_size;
    const int32_t stride = 2 * key + 2 * values;
    return (tn_projection){
        hidden,
        .parts = {{qkvz, heads * key, 0, key, .stride = stride},
                  {qkvz, heads * key, key, key, .stride = stride},
                  {qkvz, heads * values, 2 * key, values, .stride = stride},
                  {qkvz, heads * values, 2 * key + values, values, .stride = stride},
                  {ba, heads * group, 0, group, 2 * group, TN_ROLE_GATES},
                  {ba, heads * group, group, group, 2 * group, TN_ROLE_GATES}},
    };
}

static int32_t add_delta(tn_loader *loader, int32_t stream, tn_delta op, const variant *kind) {
    tn_builder *builder = &loader->builder;
    const int32_t hidden = loader->hidden_size;
    const bool joined = /* GGUF has them apart in every family */
        kind->joined_projections && !tn_loader_find(loader, "linear_attn.in_proj_qkv.weight");
    tn_linear in =
        tn_bind_linear(loader, (joined ? joined_projection : separate_projection)(hidden, &op));
    in.norm = tn_bind_rms_norm(loader, "input_layernorm", hidden);
    const tn_sizes by_head = {{op.value_heads}};
    op.taps = tn_bind_vector(loader, "linear_attn.conv1d.weight",
                             (tn_sizes){{tn_delta_channels(&op), 1, op.tap_count}},
                             (tn_seeded){.reach = 0.5f});
    op.log_rates =
        tn_bind_vector(loader, "linear_attn.A_log", by_head, (tn_seeded){.center = -3, .reach = 2});
    op.time_biases = tn_bind_vector(loader, "linear_attn.dt_bias", by_head, TN_SEEDED_BIAS);
    op.norm = tn_bind_norm(loader, "linear_attn.norm", TN_NORM_RMS, op.value_size);
    tn_check_store(loader, TN_STORE_STATES, tn_delta_state_width(&op));
    const int32_t mixed = tn_build_delta(builder, tn_build_linear(builder, stream, in), op);
    tn_linear out =
        tn_bind_linear(loader, (tn_projection){op.value_heads * op.value_size,
                                               .parts = {{"linear_attn.out_proj", .out = hidden}}});
    out.residual = stream;
    return tn_add_projection_out(loader, mixed, out);
}

static tn_self_attention read_attention(tn_loader *loader, const tn_layer_types *types,
                                        const variant *kind) {
    const tn_fields *config = &loader->config;
    tn_self_attention block = {tn_read_heads(loader, &kind->usual), .gated = true,
                               .head_norms = true};
    block.bias_in = block.bias_out = tn_field_boolean(config, "attention_bias", false);
    if (!tn_field_boolean(config, "attn_output_gate", true)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "attn_output_gate", "must be true in this family");
    }
    tn_place_attention(&block, loader, types, (tn_rotary_request){.part = 0.25}, 0);
    return block;
}

static void build(tn_loader *loader, const void *row) {
    const variant *kind = row;
    const tn_fields *config = &loader->config;
    tn_read_sizes(loader, &kind->usual);
    loader->norm_offset = 1;
    tn_layer_types types;
    tn_read_layer_types(&types, loader, TN_LAYER_LINEAR,
                        tn_read_size(config, "full_attention_interval", 4, INT32_MAX));
    const tn_delta delta = read_delta(config);
    const tn_self_attention attention = read_attention(loader, &types, kind);
    tn_feed_forward dense = {"post_attention_layernorm", .activation = TN_ACTIVATION_SILU};
    if (kind->usual.inner) {
        dense.inner = tn_read_size(config, "intermediate_size", kind->usual.inner, TN_MAX_WIDTH);
    }
    const tn_mixture feed_forward = tn_read_mixture(loader, &kind->mixture, dense);

    const tn_vocabulary vocabulary = tn_begin_decoder(loader, false);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(vocabulary.table));
    stream = tn_add_images(loader, stream);
    while (tn_next_layer(loader)) {
        stream = types.of[loader->layer] == TN_LAYER_LINEAR
                     ? add_delta(loader, stream, delta, kind)
                     : tn_add_self_attention(loader, stream, &attention);
        stream = tn_add_mixture(loader, stream, &feed_forward);
    }
    tn_end_decoder(loader, stream, vocabulary.head, 0);
    tn_loader_skip_all(loader, "mtp."); /* a head that drafts tokens */
    tn_loader_skip_all(loader, "model.visual.");
}

static const variant qwen3_next = {
    .joined_projections = true,
    .usual = {.vocabulary = 151936,
              .layers = 48,
              .hidden_size = 2048,
              .inner = 5632,
              .heads = 16,
              .kv_heads = 2,
              .head_size = 256,
              .context = 32768,
              .epsilon = 1e-6},
    .mixture = {.experts = 512,
                .top_k = 10,
                .inner = 512,
                .shared_inner = 512,
                .renormalises = true,
                .has_options = true},
};

static const variant qwen3_5 = {
    .usual = {.vocabulary = 248320,
              .layers = 32,
              .hidden_size = 4096,
              .inner = 12288,
              .heads = 16,
              .kv_heads = 4,
              .head_size = 256,
              .context = 32768,
              .epsilon = 1e-6},
};

static const variant qwen3_5_moe = {
    .usual = {.vocabulary = 248320,
              .layers = 40,
              .hidden_size = 2048,
              .heads = 16,
              .kv_heads = 2,
              .head_size = 256,
              .context = 32768,
              .epsilon = 1e-6},
    .mixture = {.experts = 256, .top_k = 8, .inner = 512, .shared_inner = 512},
};

const tn_family tn_qwen3_5_families[] = {
    {"qwen3_next", build, .variant = &qwen3_next},
    {"qwen3_5_text", build, &qwen3_5, .wrapper = "qwen3_5"},
    {"qwen3_5_moe_text", build, &qwen3_5_moe, .wrapper = "qwen3_5_moe"},
    {0},
};
