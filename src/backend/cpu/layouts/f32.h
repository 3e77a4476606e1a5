/* Bands of float32: a step is one column. */
#ifndef TN_CPU_LAYOUTS_F32_H
#define TN_CPU_LAYOUTS_F32_H

#include "backend/cpu/skeletons/band.h"

enum {
    F32_STEP_BYTES = 4 * BAND,
};

static void f32_pack(char *band, const char *rows, int32_t columns) {
    interleave_rows(band, rows, tn_format_bytes(TN_F32, columns), 4, in_order);
}

UNSANITIZED static inline vec f32_read(const char *step, int word, int row) {
    (void)word;
    return vec_load(step + 4 * row);
}

static const tile_reader f32_reader = {1, F32_STEP_BYTES, f32_read,
                                       .multiply_add = multiply_add_floats};

static void f32_add_row(float *out, const char *band, int32_t row, int32_t columns) {
    add_row_with(f32_reader, out, band, row, columns);
}

/* The delta rule calls it directly, and should not get copies of it. */
__attribute__((noinline)) UNSANITIZED static void f32_multiply(const tn_cpu_operands *operands) {
    multiply_with(f32_reader, operands);
}

static const tn_cpu_layout f32_layout = {
    .step_columns = 1,
    .step_bytes = F32_STEP_BYTES,
    .pack = f32_pack,
    .add_row = f32_add_row,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(f32_multiply),
};

#endif
