/* Makes seeded weights, and small ops over them. */
#include "kernels/seeded.h"

#include <math.h>

static int32_t seeded(tn_builder *builder, tn_weight weight, float center, float reach) {
    if (weight.columns == 1 && tn_is_quantised(weight.format)) {
        weight.format = TN_BF16; /* the norms and biases of quantised matrices */
    }
    weight.seeded = (tn_seeded){tn_random(7, builder->program.weight_count), center, reach};
    return tn_build_weight(builder, weight);
}

float product_reach(int32_t columns) {
    return exp2f(roundf(log2f(sqrtf(3.0f / (float)columns))));
}

int32_t seeded_matrix(tn_builder *builder, int32_t rows, int32_t columns, tn_format format) {
    return seeded(builder, (tn_weight){.rows = rows, .columns = columns, .format = format}, 0,
                  product_reach(columns));
}

int32_t seeded_table(tn_builder *builder, int32_t rows, int32_t columns, tn_format format) {
    return seeded(builder, (tn_weight){.rows = rows, .columns = columns, .format = format}, 0.25f,
                  1);
}

int32_t seeded_bias(tn_builder *builder, int32_t length, tn_format format) {
    return seeded(builder, (tn_weight){.rows = length, .columns = 1, .format = format}, 0, 0.5f);
}

int32_t seeded_vector(tn_builder *builder, int32_t length, float center, float reach) {
    return seeded(builder, (tn_weight){.rows = length, .columns = 1, .format = TN_F32}, center,
                  reach);
}

tn_norm seeded_norm(tn_builder *builder, tn_norm_kind kind, int32_t width, tn_format format) {
    /* The epsilon is large enough that leaving it out shows. */
    tn_norm norm = {.kind = kind, .epsilon = 0.1f};
    if (kind != TN_NORM_NONE) {
        const tn_weight vector = {.rows = width, .columns = 1, .format = format};
        norm.weight = seeded(builder, vector, 1, 0.5f);
        norm.bias = kind == TN_NORM_LAYER ? seeded_bias(builder, width, format) : TN_NONE;
    }
    return norm;
}

int32_t seeded_rotary(tn_builder *builder, int32_t size, bool halved) {
    tn_rotary rotary = {.size = size, .scale = 1.1f, .halved = halved};
    for (int32_t i = 0; i < size / 2; i++) {
        rotary.frequencies[0][i] = powf(1000, -2.0f * (float)i / (float)size);
        rotary.frequencies[1][i] = rotary.frequencies[0][i] / 3;
        rotary.axes[i] = (uint8_t)((i + i / 7) % TN_AXES);
    }
    return size ? tn_build_rotary(builder, &rotary) : TN_NONE;
}

int32_t embed_tokens(tn_builder *builder, int32_t width, tn_format format) {
    return tn_build_embed(builder, tn_embed_of(seeded_table(builder, VOCABULARY, width, format)));
}

tn_linear normed_linear(tn_builder *builder, tn_norm_kind norm, int32_t in, int32_t rows,
                        tn_format format, bool bias) {
    const int32_t weight = seeded_matrix(builder, rows, in, format);
    tn_linear linear = tn_linear_of(weight, bias ? seeded_bias(builder, rows, format) : TN_NONE);
    linear.norm = seeded_norm(builder, norm, in, format);
    return linear;
}

int32_t gather_exactly(tn_builder *builder, int32_t value) {
    const int32_t width = builder->program.values[value].width;
    const int32_t source = embed_tokens(builder, 8, TN_BF16);
    const tn_weight zeros = {.rows = width, .columns = 8, .format = TN_BF16};
    tn_linear linear = tn_linear_of(seeded(builder, zeros, 0, 0), TN_NONE);
    linear.norm = seeded_norm(builder, TN_NORM_RMS, 8, TN_BF16);
    linear.residual = value;
    linear.gathers = true;
    return tn_build_linear(builder, source, linear);
}
