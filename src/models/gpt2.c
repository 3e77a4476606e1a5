/* GPT-2: layer norms, learnt positions, and weights stored as [in, out]. */
#include <math.h>

#include "models/blocks.h"
#include "models/ending.h"
#include "models/family.h"

typedef struct shape {
    int32_t heads;
    int32_t inner;
    tn_activation activation;
    bool scales_by_size;
    bool scales_by_layer;
} shape;

/* transformers takes the usual name of a field in place of GPT-2's own. */
static shape read_shape(tn_loader *loader) {
    const tn_fields *config = &loader->config;
    const char *width_key = tn_field_spelling(config, "n_embd", "hidden_size");
    const char *heads_key = tn_field_spelling(config, "n_head", "num_attention_heads");
    loader->layers =
        tn_field_integer(config, tn_field_spelling(config, "n_layer", "num_hidden_layers"),
                         TN_REQUIRED, 1, TN_MAX_LAYERS);
    loader->hidden_size = tn_field_integer(config, width_key, TN_REQUIRED, 1, TN_MAX_WIDTH / 4);
    loader->context = tn_read_context(
        config, tn_field_spelling(config, "n_positions", "max_position_embeddings"), 1024);
    loader->vocabulary = tn_read_size(config, "vocab_size", 0, TN_MAX_VOCABULARY);
    shape sizes = {0};
    sizes.heads = tn_field_integer(config, heads_key, TN_REQUIRED, 1, TN_MAX_HEADS);
    sizes.inner = tn_field_integer(config, "n_inner", 4 * loader->hidden_size, 1, TN_MAX_WIDTH);
    loader->epsilon = tn_read_epsilon(config, "layer_norm_epsilon", 1e-5);
    sizes.activation = tn_read_activation(config, "activation_function", "gelu_new");
    sizes.scales_by_size = tn_field_boolean(config, "scale_attn_weights", true);
    sizes.scales_by_layer = tn_field_boolean(config, "scale_attn_by_inverse_layer_idx", false);
    if (loader->hidden_size % sizes.heads != 0) {
        tn_field_fail(config, TINE_BAD_FILE, heads_key, "is %d, which does not divide %s, %d",
                      sizes.heads, width_key, loader->hidden_size);
    }
    tn_check_head_size(config, width_key, loader->hidden_size / sizes.heads);
    if (tn_field_boolean(config, "add_cross_attention", false)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "add_cross_attention", "is not supported");
    }
    return sizes;
}

/* MLX has the root "model.", and stores these as linear layers. */
static tn_linear bind_conv1d(tn_loader *loader, const char *module, int32_t in, int32_t out) {
    const bool transposed = strcmp(loader->root, "model.") != 0;
    return tn_bind_linear(
        loader,
        (tn_projection){in, {{module, .out = out}}, .bias = true, .transposed = transposed});
}

static int32_t add_attention(tn_loader *loader, int32_t stream, const shape *sizes) {
    tn_builder *builder = &loader->builder;
    const int32_t hidden = loader->hidden_size;
    tn_attention op = tn_attention_of(sizes->heads, sizes->heads, hidden / sizes->heads);
    op.scale = (float)((sizes->scales_by_size ? 1 / sqrt(op.head_size) : 1) /
                       (sizes->scales_by_layer ? loader->layer + 1 : 1));
    tn_linear in = bind_conv1d(loader, "attn.c_attn", hidden, 3 * hidden);
    in.norm = tn_bind_norm(loader, "ln_1", TN_NORM_LAYER, hidden);
    const int32_t attended = tn_build_attention(builder, tn_build_linear(builder, stream, in), op);
    tn_linear out = bind_conv1d(loader, "attn.c_proj", hidden, hidden);
    out.residual = stream;
    tn_loader_skip(loader, "attn.bias"); /* these two are the causal mask */
    tn_loader_skip(loader, "attn.masked_bias");
    return tn_add_projection_out(loader, attended, out);
}

static int32_t add_feed_forward(tn_loader *loader, int32_t stream, const shape *sizes) {
    const int32_t hidden = loader->hidden_size;
    tn_linear up = bind_conv1d(loader, "mlp.c_fc", hidden, sizes->inner);
    up.norm = tn_bind_norm(loader, "ln_2", TN_NORM_LAYER, hidden);
    up.activation = sizes->activation;
    tn_linear down = bind_conv1d(loader, "mlp.c_proj", sizes->inner, hidden);
    down.residual = stream;
    return tn_build_linear(&loader->builder, tn_build_linear(&loader->builder, stream, up), down);
}

static void build(tn_loader *loader, const void *variant) {
    static const char *const roots[] = {"transformer.", "model.", "", NULL};
    (void)variant;
    const shape sizes = read_shape(loader);
    tn_loader_find_root(loader, roots, "h.");
    const tn_vocabulary vocabulary = tn_bind_vocabulary(loader, "wte", true);
    const int32_t positions =
        tn_bind_table(loader, "wpe", loader->context, loader->hidden_size, TN_ROLE_POSITIONS);
    int32_t stream =
        tn_build_embed(&loader->builder, (tn_embed){vocabulary.table, positions, .scale = 1});
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "h", index);
        stream = add_attention(loader, stream, &sizes);
        stream = add_feed_forward(loader, stream, &sizes);
    }
    tn_loader_enter_root(loader);
    tn_linear head = tn_linear_of(vocabulary.head, TN_NONE);
    head.norm = tn_bind_norm(loader, "ln_f", TN_NORM_LAYER, loader->hidden_size);
    tn_add_decoder_ending(loader, stream, head);
}

const tn_family tn_gpt2_families[] = {{"gpt2", .build = build}, {0}};
