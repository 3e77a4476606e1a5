/* Shared blocks, and the config fields that families spell alike. */
#include "models/blocks.h"

int32_t tn_add_decoder_layer(tn_loader *loader, int32_t stream, int32_t index,
                             tn_decoder_layer layer) {
    tn_builder *builder = &loader->builder;
    const int32_t heads = tn_build_linear(builder, stream, layer.project_in);
    const int32_t attended = tn_build_attention(builder, heads, layer.attention);
    layer.project_out.residual = stream;
    layer.project_out.gathers = index == loader->layers - 1;
    layer.down.residual = tn_build_linear(builder, attended, layer.project_out);
    const int32_t inner = tn_build_linear(builder, layer.down.residual, layer.up);
    return tn_build_linear(builder, inner, layer.down);
}

void tn_add_language_head(tn_loader *loader, int32_t stream, tn_norm norm, int32_t weight) {
    tn_linear head = tn_linear_of(weight, TN_NONE);
    head.norm = norm;
    tn_build_head(&loader->builder, stream, head);
}

tn_activation tn_read_activation(const tn_fields *config, const char *key, const char *fallback) {
    static const struct {
        const char *name;
        tn_activation activation;
    } known[] = {
        {"silu", TN_ACTIVATION_SILU},           {"swish", TN_ACTIVATION_SILU},
        {"gelu", TN_ACTIVATION_GELU},           {"gelu_new", TN_ACTIVATION_GELU_TANH},
        {"gelu_fast", TN_ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", TN_ACTIVATION_GELU_TANH},
        {"relu", TN_ACTIVATION_RELU},
    };
    const char *name = tn_field_string(config, key, fallback);
    for (size_t i = 0; i < TN_COUNT(known); i++) {
        if (strcmp(name, known[i].name) == 0) {
            return known[i].activation;
        }
    }
    tn_field_fail(config, TINE_UNSUPPORTED, key, "\"%.100s\" is not a supported activation", name);
    return TN_ACTIVATION_NONE;
}

float tn_read_epsilon(const tn_fields *config, const char *key, double fallback) {
    return (float)tn_field_real(config, key, fallback, 0, 1);
}

int32_t tn_read_context(const tn_fields *config, const char *key, int32_t fallback) {
    return tn_field_integer(config, key, fallback, 2, TN_MAX_CONTEXT);
}

void tn_check_head_size(const tn_fields *config, const char *key, int32_t head_size) {
    if (head_size < 2 || head_size % 2 != 0 || head_size > TN_MAX_HEAD_SIZE) {
        tn_field_fail(config, TINE_UNSUPPORTED, key,
                      "gives heads of size %d; supported are even sizes from 2 to %d", head_size,
                      TN_MAX_HEAD_SIZE);
    }
}
