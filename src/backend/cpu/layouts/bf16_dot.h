/* Bands of bfloat16 for a processor with a dot instruction. A step is two columns, and each row's
 * pair is one 32-bit lane, as that instruction takes them. */
#ifndef TN_CPU_LAYOUTS_BF16_DOT_H
#define TN_CPU_LAYOUTS_BF16_DOT_H

#include "backend/cpu/skeletons/band.h"
#include "backend/cpu/skeletons/pairs.h"

enum {
    BF16_STEP_BYTES = 4 * BAND,
};

static void bf16_pack(char *band, const char *rows, int32_t columns) {
    interleave_rows(band, rows, tn_format_bytes(TN_BF16, columns), 4, in_order);
}

UNSANITIZED static inline vec bf16_read(const char *step, int word, int row) {
    const vec_bits pairs = (vec_bits)vec_load(step + 4 * row);
    return (vec)(word == 0 ? pairs << 16 : pairs & 0xffff0000);
}

static const tile_reader bf16_reader = {2, BF16_STEP_BYTES, bf16_read,
                                        .multiply_add = multiply_add_floats};

static void bf16_add_row(float *out, const char *band, int32_t row, int32_t columns) {
    add_row_with(bf16_reader, out, band, row, columns);
}

UNSANITIZED static void bf16_multiply(const tn_cpu_operands *operands) {
    multiply_with(bf16_reader, operands);
}

UNSANITIZED static inline vec bf16_read_pairs(const char *step, int word, int row) {
    (void)word;
    return vec_load(step + 4 * row);
}

static const tile_reader bf16_pair_reader = {1, BF16_STEP_BYTES, bf16_read_pairs,
                                             .multiply_add = multiply_add_pairs};

UNSANITIZED static void bf16_multiply_pairs(const tn_cpu_operands *operands) {
    multiply_with(bf16_pair_reader, operands);
}

static const tn_cpu_layout bf16_layout = {
    .step_columns = 2,
    .step_bytes = BF16_STEP_BYTES,
    .pack = bf16_pack,
    .add_row = bf16_add_row,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(bf16_multiply),
    .products[TN_CPU_NATIVE] = PAIRED_PRODUCT(bf16_multiply_pairs),
};

#endif
