/* ModernBERT: an encoder with a norm before each block, rotary positions, a gated feed-forward, and
 * windows in most layers. */
#include "models/ending.h"
#include "models/family.h"
#include "models/rotary.h"
#include "models/two_way.h"

static const tn_usual_sizes usual = {
    .vocabulary = 50368, .layers = 22, .hidden_size = 768, .context = 8192};

static tn_two_way_layer read_layer(const tn_loader *loader) {
    const tn_fields *config = &loader->config;
    tn_two_way_layer layer = {
        .op = tn_read_two_way_heads(loader, "num_attention_heads", 12),
        .heads = {"attn.Wqkv"},
        .attention_out = "attn.Wo",
        .up = "mlp.Wi",
        .down = "mlp.Wo",
        .feed_norm = "mlp_norm",
        .gated = true,
    };
    layer.inner = tn_read_size(config, "intermediate_size", 1152, TN_MAX_WIDTH);
    layer.activation = tn_read_activation(config, "hidden_activation", "gelu");
    layer.attention_bias = tn_field_boolean(config, "attention_bias", false);
    layer.up_bias = layer.down_bias = tn_field_boolean(config, "mlp_bias", false);
    layer.norm_bias = tn_field_boolean(config, "norm_bias", false);
    return layer;
}

/* Unless they are listed, the first layer of every few has full attention. */
static void read_layer_types(tn_layer_types *types, const tn_loader *loader) {
    const tn_fields *config = &loader->config;
    const int32_t period = tn_read_size(config, "global_attn_every_n_layers", 3, INT32_MAX);
    tn_read_layer_types(types, loader, TN_LAYER_SLIDING, 1);
    for (int32_t i = 0; !tn_field_is_set(config, "layer_types") && i < loader->layers; i++) {
        types->of[i] = i % period ? TN_LAYER_SLIDING : TN_LAYER_FULL;
    }
}

static tn_attention place_attention(tn_loader *loader, tn_attention op, tn_layer_type type) {
    const tn_fields *config = &loader->config;
    const bool slides = type == TN_LAYER_SLIDING;
    const bool has_own_theta = slides && !tn_field_is_null(config, "local_rope_theta");
    const tn_rotary_request request = {type, op.head_size, has_own_theta ? 10000 : 160000,
                                       .theta_key = has_own_theta ? "local_rope_theta"
                                                                  : "global_rope_theta"};
    op.rotary = tn_read_rotary(loader, request);
    op.window = slides ? tn_read_size(config, "local_attention", 128, TN_MAX_CONTEXT) / 2 + 1 : 0;
    return op;
}

static tn_pooled_rows read_classifier_pooling(const tn_fields *config) {
    const char *name = tn_field_string(config, "classifier_pooling", "cls");
    if (strcmp(name, "cls") != 0 && strcmp(name, "mean") != 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, "classifier_pooling",
                      "\"%.100s\" is not supported; those that are: cls and mean", name);
    }
    return strcmp(name, "mean") == 0 ? TN_POOL_MEAN : TN_POOL_FIRST;
}

static void add_classifier(tn_loader *loader, int32_t pooled, bool norm_bias) {
    const tn_fields *config = &loader->config;
    const int32_t hidden = loader->hidden_size;
    tn_loader_enter(loader, "head.");
    tn_linear dense = tn_bind_final_linear(loader, "dense", hidden, hidden,
                                           tn_field_boolean(config, "classifier_bias", false));
    dense.activation = tn_read_activation(config, "classifier_activation", "gelu");
    const int32_t features = tn_build_scores(&loader->builder, pooled, dense);
    tn_add_classifier(loader, tn_add_layer_norm(loader, features, "norm", norm_bias), "classifier",
                      true);
}

static void build(tn_loader *loader, const void *variant) {
    (void)variant;
    tn_read_sizes(loader, &usual);
    loader->epsilon = tn_read_epsilon(&loader->config, "norm_eps", 1e-5);
    tn_two_way_layer layer = read_layer(loader);
    tn_layer_types types;
    read_layer_types(&types, loader);
    tn_attention attention[2] = {layer.op, layer.op};
    for (tn_layer_type type = TN_LAYER_FULL; type <= TN_LAYER_SLIDING; type++) {
        if (tn_first_layer(loader, &types, type) != TN_NONE) {
            attention[type] = place_attention(loader, layer.op, type);
        }
    }
    if (loader->ending == TN_ENDING_CLASSIFIER) {
        loader->task.pooled = read_classifier_pooling(&loader->config);
    }

    tn_loader_find_root(loader, (const char *[]){"model.", "", NULL}, "layers.");
    const int32_t table = tn_bind_table(loader, "embeddings.tok_embeddings", loader->vocabulary,
                                        loader->hidden_size, TN_ROLE_TABLE);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(table));
    stream = tn_add_layer_norm(loader, stream, "embeddings.norm", layer.norm_bias);
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "layers", index);
        layer.op = attention[types.of[index]];
        layer.attention_norm = index > 0 ? "attn_norm" : NULL;
        layer.gathers = tn_layer_gathers(loader);
        stream = tn_add_two_way_layer(loader, stream, &layer);
    }
    tn_loader_enter_root(loader);
    const int32_t pooled =
        tn_add_pooling(loader, tn_add_layer_norm(loader, stream, "final_norm", layer.norm_bias));
    if (loader->ending == TN_ENDING_CLASSIFIER) {
        add_classifier(loader, pooled, layer.norm_bias);
    }
    tn_skip_other_heads(loader);
}

const tn_family tn_modernbert_families[] = {{"modernbert", build, .is_encoder = true}, {0}};
