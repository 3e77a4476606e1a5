/* Gemma 4: larger heads in the layers with full attention, and by the model's size either experts
 * beside each dense feed-forward, or an input for each layer and KV that the late layers share. */
#include <math.h>
#include <stdlib.h>

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"

static const tn_usual_sizes usual = {
    .vocabulary = 262144,
    .layers = 30,
    .hidden_size = 2304,
    .inner = 9216,
    .heads = 8,
    .kv_heads = 4,
    .head_size = 256,
    .window = 512,
    .context = 131072,
    .epsilon = 1e-6,
};

static const char *const usual_rotary[] = {
    [TN_LAYER_FULL] = "{\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25, "
                      "\"rope_theta\": 1e6}",
    [TN_LAYER_SLIDING] = "{\"rope_theta\": 1e4}",
};

typedef struct shape {
    tn_layer_types types;
    tn_self_attention attention[2]; /* by layer type */
    int32_t first_shared;           /* layers from here on read earlier ones' KV */
    tn_feed_forward dense;
    bool doubles_inner; /* in those layers */
    tn_experts experts;
    int32_t expert_inner;
    int32_t input_size; /* of each layer's own input, or 0 */
} shape;

static void override_heads(tn_attention *op, const tn_fields *fields, const char *size_key,
                           int32_t usual_size, const char *kv_key) {
    op->head_size = tn_read_size(fields, size_key, usual_size, TN_MAX_HEAD_SIZE);
    tn_check_head_size(fields, size_key, op->head_size);
    if (kv_key) {
        op->kv_heads = tn_read_kv_heads(fields, kv_key, op->kv_heads, op->heads);
    }
}

/* per_layer_config has layers' numbers for keys, perhaps with zeros in front. */
static tn_attention listed_heads(const tn_fields *listed, int32_t layer, tn_attention op) {
    for (uint32_t i = 0; i < listed->object->count; i++) {
        const char *key = listed->object->keys[i].data;
        if (strtol(key, NULL, 10) == layer) {
            const tn_fields own = tn_field_object(listed, key);
            const char *kv_key = "num_key_value_heads";
            const uint32_t known =
                tn_field_is_set(&own, "head_dim") + tn_field_is_set(&own, kv_key);
            override_heads(&op, &own, "head_dim", op.head_size, kv_key);
            if (own.object && own.object->count > known) {
                tn_field_fail(listed, TINE_UNSUPPORTED, key, "may set only head_dim and %s",
                              kv_key);
            }
            break;
        }
    }
    return op;
}

static tn_attention read_heads(const tn_loader *loader, const tn_layer_types *types,
                               tn_layer_type type) {
    const tn_fields *config = &loader->config;
    const tn_attention common = tn_read_heads(loader, &usual);
    const tn_fields listed = tn_field_object(config, "per_layer_config");
    const bool keys_only =
        type == TN_LAYER_FULL && tn_field_boolean(config, "attention_k_eq_v", false);
    tn_attention op = common;
    if (listed.object) {
        op = listed_heads(&listed, tn_first_layer(loader, types, type), common);
        for (int32_t layer = 0; layer < loader->layers; layer++) {
            const tn_attention own = listed_heads(&listed, layer, common);
            if (types->of[layer] == type &&
                (own.head_size != op.head_size || own.kv_heads != op.kv_heads)) {
                tn_field_fail(config, TINE_UNSUPPORTED, "per_layer_config",
                              "differs between layers of %s", tn_layer_type_name(type));
            }
        }
    } else if (type == TN_LAYER_FULL) {
        override_heads(&op, config, "global_head_dim", 512,
                       keys_only ? "num_global_key_value_heads" : NULL);
    }
    op.scale = 1;
    op.source = keys_only ? TN_KV_KEYS_ONLY : TN_KV_OWN;
    return op;
}

static void read_attention(shape *out, tn_loader *loader) {
    const tn_fields *config = &loader->config;
    tn_read_layer_types(&out->types, loader, TN_LAYER_SLIDING, 6);
    out->types.of[loader->layers - 1] = TN_LAYER_FULL; /* whatever the config says */
    const char *key = "num_kv_shared_layers";
    out->first_shared = loader->layers - tn_field_integer(config, key, 0, 0, loader->layers);
    for (tn_layer_type type = TN_LAYER_FULL; type <= TN_LAYER_SLIDING; type++) {
        tn_self_attention *block = &out->attention[type];
        *block = (tn_self_attention){read_heads(loader, &out->types, type), .head_norms = true,
                                     .value_norm = true, .post_norm = true};
        block->bias_in = block->bias_out = tn_field_boolean(config, "attention_bias", false);
        tn_place_attention(block, loader, &out->types,
                           (tn_rotary_request){type, .usual_parameters = usual_rotary[type]},
                           tn_read_window(config, &usual));
        if (tn_first_layer(loader, &out->types, type) >= out->first_shared) {
            tn_field_fail(config, TINE_BAD_FILE, key, "leaves no layer of %s to share its KV",
                          tn_layer_type_name(type));
        }
    }
    if (strcmp(tn_field_string(config, "use_bidirectional_attention", "vision"), "vision") != 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, "use_bidirectional_attention",
                      "covers text, so the model does not generate it");
    }
}

static void read_feed_forward(shape *out, tn_loader *loader) {
    const tn_fields *config = &loader->config;
    out->dense = (tn_feed_forward){"pre_feedforward_layernorm", .no_residual = true};
    out->doubles_inner = tn_field_boolean(config, "use_double_wide_mlp", false);
    out->dense.inner =
        tn_read_size(config, "intermediate_size", usual.inner, TN_MAX_WIDTH >> out->doubles_inner);
    out->dense.activation = tn_read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
    loader->routed = tn_field_boolean(config, "enable_moe_block", false);
    if (loader->routed) {
        const int32_t experts = tn_read_size(config, "num_experts", 0, TN_MAX_EXPERTS);
        out->experts = tn_read_routing(config, "top_k_experts", 0, experts, 0);
        out->experts.activation = out->dense.activation;
        out->expert_inner = tn_read_size(config, "moe_intermediate_size", 0, TN_MAX_WIDTH);
    }
    const char *key = "hidden_size_per_layer_input";
    out->input_size = tn_field_integer(config, key, 256, 0, TN_MAX_WIDTH / loader->layers);
    if (out->input_size % TN_MERGE_NORM_UNIT != 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, key, "is %d; it must be a multiple of %d",
                      out->input_size, TN_MERGE_NORM_UNIT);
    }
}

/* Gives every layer's own input, side by side. */
static int32_t add_layer_inputs(tn_loader *loader, int32_t embedded, int32_t size) {
    tn_builder *builder = &loader->builder;
    const char *key = "vocab_size_per_layer_input";
    const int32_t rows = tn_read_size(&loader->config, key, 262144, TN_MAX_VOCABULARY);
    if (rows < loader->vocabulary) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, key, "is %d, fewer than vocab_size", rows);
    }
    const int32_t width = loader->layers * size;
    const int32_t table =
        tn_bind_table(loader, "embed_tokens_per_layer", rows, width, TN_ROLE_TABLE);
    const int32_t looked_up =
        tn_build_embed(builder, (tn_embed){table, TN_NONE, sqrtf((float)size)});
    const tn_projection projection = {loader->hidden_size,
                                      .parts = {{"per_layer_model_projection", .out = width}}};
    const int32_t projected =
        tn_build_linear(builder, embedded, tn_bind_linear(loader, projection));
    tn_merge merge =
        tn_merge_of(tn_bind_rms_norm(loader, "per_layer_projection_norm", size), looked_up);
    /* The same as dividing the norm's input by sqrt(hidden_size). */
    merge.norm.epsilon *= (float)loader->hidden_size;
    merge.norm_width = size;
    merge.scale = (float)M_SQRT1_2;
    return tn_build_merge(builder, projected, merge);
}

static int32_t add_attention(tn_loader *loader, int32_t stream, const shape *sizes) {
    tn_self_attention block = sizes->attention[sizes->types.of[loader->layer]];
    if (loader->layer >= sizes->first_shared) {
        block.op.source = TN_KV_SHARED;
        /* Published checkpoints hold these all the same. */
        tn_loader_skip_all(loader, tn_name_of("%sself_attn.k_", loader->scope).text);
        tn_loader_skip_all(loader, tn_name_of("%sself_attn.v_", loader->scope).text);
    }
    return tn_add_self_attention(loader, stream, &block);
}

static int32_t add_experts(tn_loader *loader, int32_t stream, const shape *sizes) {
    const int32_t hidden = loader->hidden_size;
    tn_experts op = sizes->experts;
    tn_linear router =
        tn_bind_linear(loader, (tn_projection){hidden, .parts = {{"router.proj", .out = op.routed,
                                                                  .role = TN_ROLE_ROUTER}}});
    router.norm = tn_bind_scaled_norm(loader, "router.scale", hidden, 1 / sqrtf((float)hidden));
    op.scores = tn_build_scores(&loader->builder, stream, router);
    op.scales = tn_bind_vector(loader, "router.per_expert_scale", (tn_sizes){{op.routed}},
                               (tn_seeded){.center = 1, .reach = 0.125f});
    op.norm = tn_bind_rms_norm(loader, "pre_feedforward_layernorm_2", hidden);
    tn_bind_experts(&op, loader, (tn_expert_modules){"experts", .inner = sizes->expert_inner});
    return tn_build_experts(&loader->builder, stream, op);
}

static int32_t add_feed_forward(tn_loader *loader, int32_t stream, const shape *sizes,
                                float scale) {
    const int32_t hidden = loader->hidden_size;
    tn_feed_forward dense = sizes->dense;
    dense.inner *= sizes->doubles_inner && loader->layer >= sizes->first_shared ? 2 : 1;
    const int32_t fed = tn_add_feed_forward(loader, stream, dense);
    tn_merge merge = tn_bind_post_norm(loader, "post_feedforward_layernorm", stream);
    merge.scale = scale;
    if (loader->routed) {
        merge.other = add_experts(loader, stream, sizes);
        merge.sum_norm = merge.norm;
        merge.norm = tn_bind_rms_norm(loader, "post_feedforward_layernorm_1", hidden);
        merge.other_norm = tn_bind_rms_norm(loader, "post_feedforward_layernorm_2", hidden);
    }
    return tn_build_merge(&loader->builder, fed, merge);
}

static int32_t add_own_input(tn_loader *loader, int32_t stream, int32_t inputs, const shape *sizes,
                             float scale) {
    tn_builder *builder = &loader->builder;
    const int32_t hidden = loader->hidden_size;
    const int32_t size = sizes->input_size;
    tn_linear in = tn_bind_linear(
        loader, (tn_projection){hidden, .parts = {{"per_layer_input_gate", .out = size}}});
    in.activation = sizes->dense.activation;
    const int32_t gated = tn_build_gate(builder, tn_build_linear(builder, stream, in),
                                        (tn_gate){inputs, .first_column = loader->layer * size});
    const tn_linear out = tn_bind_linear(
        loader, (tn_projection){size, .parts = {{"per_layer_projection", .out = hidden}}});
    tn_merge merge = tn_bind_post_norm(loader, "post_per_layer_input_norm", stream);
    merge.scale = scale;
    return tn_build_merge(builder, tn_build_linear(builder, gated, out), merge);
}

static void build(tn_loader *loader, const void *variant) {
    (void)variant;
    shape sizes = {0};
    tn_read_sizes(loader, &usual);
    read_attention(&sizes, loader);
    read_feed_forward(&sizes, loader);

    const tn_vocabulary vocabulary = tn_begin_decoder(loader, true);
    const tn_embed embed = {vocabulary.table, TN_NONE, sqrtf((float)loader->hidden_size)};
    int32_t stream = tn_build_embed(&loader->builder, embed);
    stream = tn_add_images(loader, stream);
    sizes.attention[TN_LAYER_SLIDING].op.sees_ahead = tn_images_see_ahead(loader);
    const int32_t inputs =
        sizes.input_size ? add_layer_inputs(loader, stream, sizes.input_size) : TN_NONE;
    while (tn_next_layer(loader)) {
        const float scale = tn_read_factor(loader, "layer_scalar"); /* of the layer's output */
        stream = add_attention(loader, stream, &sizes);
        stream = add_feed_forward(loader, stream, &sizes, sizes.input_size ? 1 : scale);
        if (sizes.input_size) {
            stream = add_own_input(loader, stream, inputs, &sizes, scale);
        }
    }
    tn_end_decoder(loader, stream, vocabulary.head,
                   tn_read_soft_cap(&loader->config, "final_logit_softcapping", 0));
}

const tn_family tn_gemma4_families[] = {{"gemma4_text", build, .wrapper = "gemma4"}, {0}};
