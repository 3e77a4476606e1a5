/* Binds and adds a layer with two-way attention. */
#include "models/two_way.h"

tn_attention tn_read_two_way_heads(const tn_loader *loader, const char *key, int32_t usual) {
    const int32_t heads = tn_read_size(&loader->config, key, usual, TN_MAX_HEADS);
    const int32_t size = loader->hidden_size / heads;
    if (loader->hidden_size % heads != 0) {
        tn_field_fail(&loader->config, TINE_BAD_FILE, key,
                      "is %d, which does not divide the hidden size, %d", heads,
                      loader->hidden_size);
    } else if (size % 2 != 0 || size > TN_MAX_TWO_WAY_HEAD) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, key,
                      "gives heads of size %d; supported are even sizes from 2 to %d", size,
                      TN_MAX_TWO_WAY_HEAD);
    }
    return tn_attention_of(heads, heads, size);
}

static int32_t bind_norm_vector(tn_loader *loader, const char *module, const char *name,
                                const char *old_name, tn_seeded stand_in) {
    const tn_name old = tn_name_of("%s.%s", module, old_name);
    const tn_name own = tn_loader_find(loader, old.text) ? old : tn_name_of("%s.%s", module, name);
    return tn_bind_vector(loader, own.text, (tn_sizes){{loader->hidden_size}}, stand_in);
}

tn_norm tn_bind_layer_norm(tn_loader *loader, const char *module, bool has_bias) {
    const tn_weight zeros = {loader->hidden_size, 1, .format = TN_F32};
    tn_norm norm = {TN_NORM_LAYER, .epsilon = loader->epsilon};
    norm.weight = bind_norm_vector(loader, module, "weight", "gamma", TN_SEEDED_NORM);
    norm.bias = has_bias ? bind_norm_vector(loader, module, "bias", "beta", TN_SEEDED_BIAS)
                         : tn_build_weight(&loader->builder, zeros);
    return norm;
}

int32_t tn_add_layer_norm(tn_loader *loader, int32_t stream, const char *module, bool has_bias) {
    const tn_norm norm = tn_bind_layer_norm(loader, module, has_bias);
    return tn_build_merge(&loader->builder, stream, tn_merge_of(norm, TN_NONE));
}

static int32_t open_block(tn_loader *loader, int32_t stream, const tn_two_way_layer *layer,
                          tn_linear in, const char *norm) {
    if (norm && !layer->post_norm) {
        in.norm = tn_bind_layer_norm(loader, norm, layer->norm_bias);
    }
    return tn_build_linear(&loader->builder, stream, in);
}

static int32_t close_block(tn_loader *loader, int32_t inner, const tn_two_way_layer *layer,
                           tn_linear out, const char *norm) {
    const int32_t sum = tn_build_linear(&loader->builder, inner, out);
    return norm && layer->post_norm ? tn_add_layer_norm(loader, sum, norm, layer->norm_bias) : sum;
}

static int32_t add_attention(tn_loader *loader, int32_t stream, const tn_two_way_layer *layer) {
    const int32_t hidden = loader->hidden_size;
    tn_projection in = {hidden, .bias = layer->attention_bias};
    for (size_t i = 0; i < TN_COUNT(layer->heads); i++) {
        in.parts[i] = (tn_slice){layer->heads[i], .out = layer->heads[1] ? hidden : 3 * hidden};
    }
    const int32_t heads =
        open_block(loader, stream, layer, tn_bind_linear(loader, in), layer->attention_norm);
    const int32_t attended = tn_build_two_way(&loader->builder, heads, layer->op);
    tn_linear out = tn_bind_linear(
        loader, (tn_projection){hidden, {{layer->attention_out, .out = hidden}}, .bias = in.bias});
    out.residual = stream;
    out.gathers = layer->gathers;
    return close_block(loader, attended, layer, out, layer->attention_norm);
}

static int32_t add_feed_forward(tn_loader *loader, int32_t stream, const tn_two_way_layer *layer) {
    const int32_t hidden = loader->hidden_size;
    const int32_t inner = layer->inner;
    tn_projection in = {
        hidden, {{layer->up, .out = inner << layer->gated}}, .bias = layer->up_bias};
    if (layer->gate_last) {
        in.parts[0] = (tn_slice){layer->up, inner, inner, inner, .stride = 2 * inner};
        in.parts[1] = (tn_slice){layer->up, inner, 0, inner, .stride = 2 * inner};
    }
    tn_linear up = tn_bind_linear(loader, in);
    up.activation = layer->activation;
    up.gated = layer->gated;
    const int32_t widened = open_block(loader, stream, layer, up, layer->feed_norm);
    tn_linear down = tn_bind_linear(
        loader, (tn_projection){inner, {{layer->down, .out = hidden}}, .bias = layer->down_bias});
    down.residual = stream;
    return close_block(loader, widened, layer, down, layer->feed_norm);
}

int32_t tn_add_two_way_layer(tn_loader *loader, int32_t stream, const tn_two_way_layer *layer) {
    return add_feed_forward(loader, add_attention(loader, stream, layer), layer);
}
