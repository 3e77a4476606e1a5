/* Bands of MXFP4. A step is one block of each row: four runs of codes, then the rows' scales. In a
 * run, a row has eight columns in a 32-bit lane, the even ones in its low half and the odd in its
 * high half. So one shift brings a column, or a pair of them, to where a table looks. */
#ifndef TN_CPU_LAYOUTS_MXFP4_H
#define TN_CPU_LAYOUTS_MXFP4_H

#include "backend/cpu/skeletons/pairs.h"

enum {
    MXFP4_RUN_COLUMNS = 8,
    MXFP4_RUNS = TN_MXFP4_BLOCK / MXFP4_RUN_COLUMNS,
    MXFP4_RUN_BYTES = 4 * BAND,
    MXFP4_STEP_BYTES = MXFP4_RUNS * MXFP4_RUN_BYTES + BAND,
};

/* The low halves of four bytes, side by side. */
static inline uint32_t mxfp4_squeeze(uint32_t codes) {
    codes &= 0x0f0f0f0f;
    codes = (codes | codes >> 4) & 0x00ff00ff;
    return (codes | codes >> 8) & 0xffff;
}

static void mxfp4_pack(char *band, const char *rows, int32_t columns) {
    const int32_t blocks = columns / TN_MXFP4_BLOCK;
    for (int32_t index = 0; index < blocks; index++, band += MXFP4_STEP_BYTES) {
        uint32_t lanes[MXFP4_RUNS * BAND];
        for (int row = 0; row < BAND; row++) {
            const tn_mxfp4_block *block = (const tn_mxfp4_block *)rows + row * blocks + index;
            for (int run = 0; run < MXFP4_RUNS; run++) {
                memcpy(&lanes[run * BAND + row], block->codes + 4 * run, 4);
            }
            band[sizeof lanes + row] = (char)block->scale;
        }
        for (int i = 0; i < MXFP4_RUNS * BAND; i++) {
            lanes[i] = mxfp4_squeeze(lanes[i]) | mxfp4_squeeze(lanes[i] >> 4) << 16;
        }
        memcpy(band, lanes, sizeof lanes);
    }
}

UNSANITIZED static inline vec mxfp4_read(const char *run, int word, int row) {
    return vec_from_e2m1(
        (vec)((vec_bits)vec_load(run + 4 * row) >> (word / 2 * 4 + word % 2 * 16)));
}

UNSANITIZED static inline vec mxfp4_read_scales(const char *scales, int row) {
    return vec_load_e8m0(scales + row);
}

static const tile_reader mxfp4_reader = {
    MXFP4_RUN_COLUMNS,   MXFP4_RUN_BYTES, mxfp4_read,
    multiply_add_floats, MXFP4_RUNS,      mxfp4_read_scales,
};

UNSANITIZED static void mxfp4_multiply(const tn_cpu_operands *operands) {
    multiply_with(mxfp4_reader, operands);
}

#ifdef HAS_BF16_DOT
UNSANITIZED static inline vec mxfp4_read_pairs(const char *run, int word, int row) {
    return vec_bf16_from_e2m1((vec)((vec_bits)vec_load(run + 4 * row) >> word * 4));
}

static const tile_reader mxfp4_pair_reader = {
    MXFP4_RUN_COLUMNS / 2, MXFP4_RUN_BYTES, mxfp4_read_pairs,
    multiply_add_pairs,    MXFP4_RUNS,      mxfp4_read_scales,
};

UNSANITIZED static void mxfp4_multiply_pairs(const tn_cpu_operands *operands) {
    multiply_with(mxfp4_pair_reader, operands);
}
#endif

static const tn_cpu_layout mxfp4_layout = {
    .step_columns = TN_MXFP4_BLOCK,
    .step_bytes = MXFP4_STEP_BYTES,
    .pack = mxfp4_pack,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(mxfp4_multiply),
#ifdef HAS_BF16_DOT
    .products[TN_CPU_NATIVE] = PAIRED_PRODUCT(mxfp4_multiply_pairs),
#endif
};

#endif
