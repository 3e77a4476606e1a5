/* Bias, activation, gate and residual, applied to sums while they are still in the cache. */
#ifndef TN_CPU_SKELETONS_EPILOGUE_H
#define TN_CPU_SKELETONS_EPILOGUE_H

#include <math.h>

#include "backend/cpu/skeletons/product.h"

INLINE vec times_sigmoid(vec x, vec argument) {
    return x / (1 + vec_exp2(vec_min(vec_of(100), argument * (float)-M_LOG2E)));
}

/* The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8. */
INLINE vec gelu(vec x) {
    const vec t = 1 / (1 + 0.2316419f * vec_max(x, -x));
    vec series = vec_of(1.330274429f);
    series = vec_fma(series, t, vec_of(-1.821255978f));
    series = vec_fma(series, t, vec_of(1.781477937f));
    series = vec_fma(series, t, vec_of(-0.356563782f));
    series = vec_fma(series, t, vec_of(0.319381530f));
    const vec density = 0.39894228f * vec_exp2(x * x * (float)(-M_LOG2E / 2));
    const vec tail = density * series * t;
    return x * vec_select((vec_bits)(x > 0), 1 - tail, tail);
}

INLINE vec activate(vec x, tn_activation activation) {
    switch (activation) {
    case TN_ACTIVATION_SILU:
        return times_sigmoid(x, x);
    case TN_ACTIVATION_GELU:
        return gelu(x);
    case TN_ACTIVATION_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return times_sigmoid(x, (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case TN_ACTIVATION_RELU:
        return vec_max(vec_of(0), x);
    default:
        break;
    }
    return x;
}

/* Finishes one vector's worth of columns in every row. */
INLINE void finish_columns(const tn_cpu_epilogue *epilogue, const float *sums, int32_t first_row,
                           int32_t rows, int32_t column) {
    const size_t width = (size_t)epilogue->width;
    const int32_t count = epilogue->width - column;
    const float *bias = epilogue->bias;
    const vec first_bias = bias ? vec_load(bias + column) : vec_of(0);
    const vec up_bias = bias && epilogue->gated ? vec_load(bias + width + column) : vec_of(0);
    for (int32_t row = first_row; row < first_row + rows; row++, sums += CHUNK) {
        vec value = activate(vec_load(sums) + first_bias, epilogue->activation);
        if (epilogue->gated) {
            value *= vec_load(sums + rows * CHUNK) + up_bias;
        }
        if (epilogue->residual) {
            const int32_t source = epilogue->gather ? epilogue->gather[row].row : row;
            value += vec_load_first(epilogue->residual + source * width + column, count);
        }
        vec_store_first(epilogue->output + row * width + column, value, count);
    }
}

static void finish(const tn_cpu_epilogue *epilogue, const float *sums, int32_t first_row,
                   int32_t rows, int32_t band) {
    const tn_cpu_epilogue own = *epilogue; /* which no store can be taken to change */
    const int32_t columns = own.gated ? CHUNK : BAND;
    for (int32_t at = 0; at < columns && band * columns + at < own.width; at += LANES) {
        finish_columns(&own, sums + word_at(rows, 0, at), first_row, rows, band * columns + at);
    }
}

#endif
