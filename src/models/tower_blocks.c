/* A tower's patches, positions and rotary table. */
#include "models/tower_blocks.h"

#include <math.h>

tn_fields tn_text_fields_for(tn_loader *loader) {
    return tn_checkpoint_text_fields(loader->checkpoint, &loader->builder.failure);
}

int32_t tn_read_axial_rotary(tn_loader *loader, tn_axial_rotary request) {
    const tn_fields parameters = tn_field_object(&loader->config, "rope_parameters");
    const char *type = tn_field_string(&parameters, "rope_type", "axial");
    if (strcmp(type, "axial") != 0 && strcmp(type, "default") != 0) {
        tn_field_fail(&parameters, TINE_UNSUPPORTED, "rope_type",
                      "\"%.100s\" is not supported in a tower", type);
    }
    if (request.head_size % 4 != 0 || request.head_size > TN_MAX_TWO_WAY_HEAD) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, request.key,
                      "gives heads of size %d; supported are multiples of 4 up to %d",
                      request.head_size, TN_MAX_TWO_WAY_HEAD);
    }
    const float theta = (float)tn_field_real(&parameters, "rope_theta", request.theta, 1.001, 1e15);
    if (tn_builder_failed(&loader->builder)) {
        return TN_NONE;
    }
    const int32_t each = request.head_size / 4;
    tn_rotary rotary = {request.head_size, .scale = 1, .halved = request.halved};
    for (int32_t pair = 0; pair < 2 * each; pair++) {
        rotary.frequencies[0][pair] = 1 / powf(theta, (float)(pair % each) / (float)each);
        rotary.axes[pair] = (pair < each) == request.x_first ? 2 : 1;
    }
    return tn_build_rotary(&loader->builder, &rotary);
}

tn_linear tn_bind_convolution(tn_tower *tower, tn_loader *loader, const char *module,
                              bool has_time) {
    const int32_t out = loader->hidden_size;
    const int32_t side = tower->patch;
    const tn_name name = tn_name_of("%s.weight", module);
    const tn_tensor *stored = tn_loader_find(loader, name.text);
    tower->channels_last = stored && stored->rank > 3 && stored->shape[1] != 3; /* MLX's */
    tn_sizes sizes = {{out}};
    int64_t *next = sizes.of + 1;
    if (!tower->channels_last) {
        *next++ = 3;
    }
    if (has_time) {
        *next++ = tower->frames;
    }
    next[0] = next[1] = side;
    if (tower->channels_last) {
        next[2] = 3;
    }
    const int32_t columns = 3 * tower->frames * side * side;
    tn_weight_part part = tn_claim(loader, name.text, sizes, TN_ROLE_PATCHES);
    part.rows = out;
    const int32_t weight =
        tn_add_weight(loader, (tn_weight){out, columns, .part_count = 1, .parts = &part,
                                          .seeded = tn_seeded_matrix(columns)});
    return tn_linear_of(weight, tn_bind_vector(loader, tn_name_of("%s.bias", module).text,
                                               (tn_sizes){{out}}, TN_SEEDED_BIAS));
}

int32_t tn_add_patches(tn_loader *loader, int32_t pixels, tn_linear product, const char *name,
                       tn_sizes sizes) {
    tn_builder *builder = &loader->builder;
    const tn_weight_part part = tn_claim(loader, name, sizes, TN_ROLE_POSITIONS);
    const tn_weight table = {
        part.rows,       loader->hidden_size, tn_is_quantised(part.format) ? TN_F32 : part.format,
        .part_count = 1, .parts = &part,      .seeded = TN_SEEDED_BIAS};
    product.residual =
        tn_build_lookup(builder, TN_NONE, (tn_lookup){tn_build_weight(builder, table)});
    return tn_build_linear(builder, pixels, product);
}

tn_two_way_layer tn_read_tower_layer(const tn_loader *loader, const char *heads_key,
                                     int32_t usual_heads, int32_t usual_inner) {
    tn_two_way_layer layer = {tn_read_two_way_heads(loader, heads_key, usual_heads),
                              .attention_bias = true, .up_bias = true, .down_bias = true,
                              .norm_bias = true};
    layer.inner = tn_read_size(&loader->config, "intermediate_size", usual_inner, TN_MAX_WIDTH);
    layer.activation = tn_read_activation(&loader->config, "hidden_act", "gelu_pytorch_tanh");
    return layer;
}
