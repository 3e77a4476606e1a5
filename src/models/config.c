/* Reads the config fields that families spell alike, and refuses what the ops cannot do. */
#include "models/config.h"

int32_t tn_read_size(const tn_fields *config, const char *key, int32_t usual, int32_t most) {
    return tn_field_integer(config, key, usual ? usual : TN_REQUIRED, 1, most);
}

void tn_read_sizes(tn_loader *loader, const tn_usual_sizes *usual) {
    const tn_fields *config = &loader->config;
    loader->layers = tn_read_size(config, "num_hidden_layers", usual->layers, TN_MAX_LAYERS);
    loader->hidden_size = tn_read_size(config, "hidden_size", usual->hidden_size, TN_MAX_WIDTH);
    loader->vocabulary = tn_read_size(config, "vocab_size", usual->vocabulary, TN_MAX_VOCABULARY);
    loader->context = tn_read_context(config, "max_position_embeddings", usual->context);
    loader->epsilon = tn_read_epsilon(config, "rms_norm_eps", usual->epsilon);
}

int32_t tn_read_kv_heads(const tn_fields *config, const char *key, int32_t usual, int32_t heads) {
    const int32_t kv_heads = tn_read_size(config, key, usual, TN_MAX_HEADS);
    if (heads % kv_heads != 0) {
        tn_field_fail(config, TINE_BAD_FILE, key, "is %d, which does not divide %d heads", kv_heads,
                      heads);
    }
    return kv_heads;
}

void tn_check_head_size(const tn_fields *config, const char *key, int32_t head_size) {
    if (head_size < 2 || head_size % 2 != 0 || head_size > TN_MAX_HEAD_SIZE) {
        tn_field_fail(config, TINE_UNSUPPORTED, key,
                      "gives heads of size %d; supported are even sizes from 2 to %d", head_size,
                      TN_MAX_HEAD_SIZE);
    }
}

tn_attention tn_read_heads(const tn_loader *loader, const tn_usual_sizes *usual) {
    const tn_fields *config = &loader->config;
    const int32_t heads = tn_read_size(config, "num_attention_heads", usual->heads, TN_MAX_HEADS);
    const char *key = "num_key_value_heads";
    const bool has_usual = usual->kv_heads && !tn_field_is_null(config, key);
    const int32_t kv_heads =
        tn_read_kv_heads(config, key, has_usual ? usual->kv_heads : heads, heads);
    const int32_t usual_size = usual->head_size ? usual->head_size : loader->hidden_size / heads;
    const int32_t size = tn_field_integer(config, "head_dim", usual_size, 1, TN_MAX_WIDTH);
    tn_check_head_size(config, tn_field_is_set(config, "head_dim") ? "head_dim" : "hidden_size",
                       size);
    return tn_attention_of(heads, kv_heads, size);
}

int32_t tn_read_window(const tn_fields *config, const tn_usual_sizes *usual) {
    const char *key = "sliding_window";
    return tn_field_integer(config, key, tn_field_is_null(config, key) ? 0 : usual->window, 1,
                            1 << 30);
}

float tn_read_soft_cap(const tn_fields *config, const char *key, double usual) {
    return (float)tn_field_real(config, key, tn_field_is_null(config, key) ? 0 : usual, 1e-3, 1e6);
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

const char *tn_layer_type_name(tn_layer_type type) {
    static const char *const names[] = {
        [TN_LAYER_FULL] = "full_attention",
        [TN_LAYER_SLIDING] = "sliding_attention",
        [TN_LAYER_LINEAR] = "linear_attention",
    };
    return names[type];
}

void tn_read_layer_types(tn_layer_types *out, const tn_loader *loader, tn_layer_type other,
                         int32_t period) {
    const tn_fields *config = &loader->config;
    const tn_json *listed = tn_field_array(config, "layer_types", TN_JSON_STRING);
    if (listed && listed->count != (uint32_t)loader->layers) {
        tn_field_fail(config, TINE_BAD_FILE, "layer_types", "has %u items for %d layers",
                      listed->count, loader->layers);
        listed = NULL;
    }
    for (int32_t layer = 0; layer < loader->layers; layer++) {
        const tn_layer_type usual = (layer + 1) % period == 0 ? TN_LAYER_FULL : other;
        const char *name = listed ? listed->items[layer].string.data : tn_layer_type_name(usual);
        out->of[layer] = strcmp(name, tn_layer_type_name(other)) == 0 ? other : TN_LAYER_FULL;
        if (strcmp(name, tn_layer_type_name(out->of[layer])) != 0) {
            tn_field_fail(config, TINE_UNSUPPORTED, "layer_types",
                          "has \"%.100s\", which is not a type of layer in this family", name);
        }
    }
}

int32_t tn_first_layer(const tn_loader *loader, const tn_layer_types *types, tn_layer_type type) {
    for (int32_t layer = 0; layer < loader->layers; layer++) {
        if (types->of[layer] == type) {
            return layer;
        }
    }
    return TN_NONE;
}
