/* Bands of bfloat16 for a processor that must widen them. A step is one column. A 32-bit lane holds
 * two rows that are a vector apart, so that one load, a shift and a mask make two vectors. */
#ifndef TN_CPU_LAYOUTS_BF16_H
#define TN_CPU_LAYOUTS_BF16_H

#include "backend/cpu/skeletons/band.h"

enum {
    BF16_STEP_BYTES = 2 * BAND,
};

static inline int bf16_place(int row) {
    return row / (2 * LANES) * 2 * LANES + row % LANES * 2 + row / LANES % 2;
}

static void bf16_pack(char *band, const char *rows, int32_t columns) {
    interleave_rows(band, rows, tn_format_bytes(TN_BF16, columns), 2, bf16_place);
}

UNSANITIZED static inline vec bf16_read(const char *step, int word, int row) {
    (void)word;
    const vec_bits pairs = (vec_bits)vec_load(step + row / (2 * LANES) * sizeof(vec));
    return (vec)(row / LANES % 2 == 0 ? pairs << 16 : pairs & 0xffff0000);
}

static const tile_reader bf16_reader = {1, BF16_STEP_BYTES, bf16_read,
                                        .multiply_add = multiply_add_floats};

static void bf16_add_row(float *out, const char *band, int32_t row, int32_t columns) {
    add_row_with(bf16_reader, out, band, row, columns);
}

UNSANITIZED static void bf16_multiply(const tn_cpu_operands *operands) {
    multiply_with(bf16_reader, operands);
}

static const tn_cpu_layout bf16_layout = {
    .step_columns = 1,
    .step_bytes = BF16_STEP_BYTES,
    .pack = bf16_pack,
    .add_row = bf16_add_row,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(bf16_multiply),
};

#endif
