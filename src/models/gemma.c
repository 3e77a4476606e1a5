/* Gemma 2 and 3: a norm before and after each block, and windows in most layers. */
#include <math.h>

#include "models/blocks.h"
#include "models/family.h"

typedef struct variant {
    bool head_norms;
    double attention_cap; /* by default; 0: the family has none */
    double final_cap;     /* by default */
    int32_t period;       /* of layers with full attention */
    const char *period_key;
    tn_rotary_request rotary[2]; /* by layer type */
    tn_usual_sizes usual;
} variant;

static tn_self_attention read_attention(const tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    tn_self_attention block = {tn_read_heads(loader, &kind->usual), .head_norms = kind->head_norms,
                               .post_norm = true};
    block.bias_in = block.bias_out = tn_field_boolean(config, "attention_bias", false);
    block.op.scale = (float)(1 / sqrt(tn_field_real(config, "query_pre_attn_scalar", 256, 1, 1e6)));
    if (kind->attention_cap != 0) {
        block.op.soft_cap = tn_read_soft_cap(config, "attn_logit_softcapping", kind->attention_cap);
    }
    if (tn_field_boolean(config, "use_bidirectional_attention", false)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "use_bidirectional_attention",
                      "is true, but a decoder that attends both ways is not supported");
    }
    return block;
}

static void build(tn_loader *loader, const void *row) {
    const variant *kind = row;
    const tn_fields *config = &loader->config;
    tn_read_sizes(loader, &kind->usual);
    loader->norm_offset = 1;
    tn_layer_types types;
    tn_read_layer_types(&types, loader, TN_LAYER_SLIDING,
                        kind->period_key
                            ? tn_read_size(config, kind->period_key, kind->period, INT32_MAX)
                            : kind->period);
    tn_self_attention attention[2];
    for (tn_layer_type type = TN_LAYER_FULL; type <= TN_LAYER_SLIDING; type++) {
        attention[type] = read_attention(loader, kind);
        tn_place_attention(&attention[type], loader, &types, kind->rotary[type],
                           tn_read_window(config, &kind->usual));
    }
    tn_feed_forward dense = {"pre_feedforward_layernorm", .no_residual = true};
    dense.inner = tn_read_size(config, "intermediate_size", kind->usual.inner, TN_MAX_WIDTH);
    dense.activation = tn_read_activation(config, "hidden_activation", "gelu_pytorch_tanh");

    const tn_vocabulary vocabulary = tn_begin_decoder(loader, true);
    const tn_embed embed = {vocabulary.table, TN_NONE, sqrtf((float)loader->hidden_size)};
    int32_t stream = tn_build_embed(&loader->builder, embed);
    stream = tn_add_images(loader, stream);
    attention[TN_LAYER_FULL].op.sees_ahead = tn_images_see_ahead(loader);
    attention[TN_LAYER_SLIDING].op.sees_ahead = tn_images_see_ahead(loader);
    while (tn_next_layer(loader)) {
        stream = tn_add_self_attention(loader, stream, &attention[types.of[loader->layer]]);
        const int32_t fed = tn_add_feed_forward(loader, stream, dense);
        stream = tn_build_merge(&loader->builder, fed,
                                tn_bind_post_norm(loader, "post_feedforward_layernorm", stream));
    }
    /* In transformers, a wrapper of these has a head of its own, with no cap. */
    const float cap = tn_read_soft_cap(config, "final_logit_softcapping", kind->final_cap);
    tn_end_decoder(loader, stream, vocabulary.head, loader->wrapped ? 0 : cap);
}

static const variant gemma2 = {
    .attention_cap = 50,
    .final_cap = 30,
    .period = 2,
    .rotary = {{.layer_type = TN_LAYER_FULL}, {.layer_type = TN_LAYER_SLIDING}},
    .usual = {.vocabulary = 256000,
              .layers = 26,
              .hidden_size = 2304,
              .inner = 9216,
              .heads = 8,
              .kv_heads = 4,
              .head_size = 256,
              .window = 4096,
              .context = 8192,
              .epsilon = 1e-6},
};

static const variant gemma3 = {
    .head_norms = true,
    .period = 6,
    .period_key = "sliding_window_pattern",
    .rotary = {{TN_LAYER_FULL, .theta = 1e6}, {TN_LAYER_SLIDING, .is_local = true}},
    .usual = {.vocabulary = 262208,
              .layers = 26,
              .hidden_size = 2304,
              .inner = 9216,
              .heads = 8,
              .kv_heads = 4,
              .head_size = 256,
              .window = 4096,
              .context = 131072,
              .epsilon = 1e-6},
};

const tn_family tn_gemma_families[] = {
    {"gemma2", build, .variant = &gemma2},
    {"gemma3_text", build, &gemma3, .wrapper = "gemma3"},
    {0},
};
