/* Bias, activation, gate and residual, applied to sums while they are still in the cache. */
#ifndef TN_CPU_SKELETONS_EPILOGUE_H
#define TN_CPU_SKELETONS_EPILOGUE_H

#include "backend/cpu/skeletons/activation.h"
#include "backend/cpu/skeletons/product.h"

/* Finishes one vector's worth of columns in every row. */
INLINE void finish_columns(const tn_cpu_epilogue *epilogue, const float *sums, int32_t first_row,
                           int32_t rows, int32_t column) {
    const size_t stride = (size_t)epilogue->stride;
    const int32_t count = epilogue->width - column;
    const float *bias = epilogue->bias;
    const vec first_bias = bias ? vec_load(bias + column) : vec_of(0);
    const vec up_bias =
        bias && epilogue->gated ? vec_load(bias + epilogue->width + column) : vec_of(0);
    for (int32_t row = first_row; row < first_row + rows; row++, sums += CHUNK) {
        vec value = vec_load(sums) + first_bias;
        value = epilogue->gated ? gate_by(value, vec_load(sums + rows * CHUNK) + up_bias,
                                          epilogue->activation, epilogue->limit)
                                : activate(value, epilogue->activation, epilogue->limit);
        if (epilogue->residual) {
            const int32_t source = epilogue->gather ? epilogue->gather[row].row : row;
            value += vec_load_first(epilogue->residual + source * stride + column, count);
        }
        vec_store_first(epilogue->output + row * stride + column, value, count);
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
