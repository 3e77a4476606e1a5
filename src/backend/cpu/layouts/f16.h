/* Bands of float16: a step is one column. */
#ifndef TN_CPU_LAYOUTS_F16_H
#define TN_CPU_LAYOUTS_F16_H

#include "backend/cpu/skeletons/band.h"

enum {
    F16_STEP_BYTES = 2 * BAND,
};

static void f16_pack(char *band, const char *rows, int32_t columns) {
    interleave_rows(band, rows, tn_format_bytes(TN_F16, columns), 2, in_order);
}

UNSANITIZED static inline vec f16_read(const char *step, int word, int row) {
    (void)word;
    return vec_load_f16(step + 2 * row);
}

static const tile_reader f16_reader = {1, F16_STEP_BYTES, f16_read,
                                       .multiply_add = multiply_add_floats};

static void f16_add_row(float *out, const char *band, int32_t row, int32_t columns) {
    add_row_with(f16_reader, out, band, row, columns);
}

/* Attention calls it directly, and should not get copies of it. */
__attribute__((noinline)) UNSANITIZED static void f16_multiply(const tn_cpu_operands *operands) {
    multiply_with(f16_reader, operands);
}

static const tn_cpu_layout f16_layout = {
    .step_columns = 1,
    .step_bytes = F16_STEP_BYTES,
    .pack = f16_pack,
    .add_row = f16_add_row,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(f16_multiply),
};

#endif
