/* Reads a band of quantised weights, block by block. */
#ifndef TN_CPU_LAYOUTS_CODED_H
#define TN_CPU_LAYOUTS_CODED_H

#include "backend/cpu/coded.h"
#include "backend/cpu/skeletons/product.h"
#include "backend/cpu/vector/bytes.h"

enum {
    BLOCK = TN_CODE_BLOCK,
    QUADS = TN_CPU_QUADS,
    MOST_BLOCK_GROUPS = BLOCK / TN_SMALLEST_GROUP,
};

typedef struct block_reader {
    tn_format format;
    const char *next;
    const char *outer;
    const char *codes;
} block_reader;

/* weight = scale * the code's value + offset, for each group that a block has columns of. */
typedef struct block_factors {
    vec scales[MOST_BLOCK_GROUPS][BAND_VECTORS];
    vec offsets[MOST_BLOCK_GROUPS][BAND_VECTORS];
} block_factors;

INLINE vec read_factor(tn_scales kind, const char *field, int row) {
    switch (kind) {
    case TN_SCALES_F16:
        return vec_load_f16(field + 2 * row);
    case TN_SCALES_BF16:
        return (vec)(vec_load_uint16(field + 2 * row) << 16);
    case TN_SCALES_F32:
        return vec_load(field + 4 * row);
    case TN_SCALES_E8M0:
        return vec_max((vec)(vec_load_uint8(field + row) << 23), vec_of(0x1p-127f));
    case TN_SCALES_E4M3:
        return vec_load_e4m3(field + row) * E4M3_UNIT;
    case TN_SCALES_INT8:
        return vec_from_ints((vec_ints)(vec_load_uint8(field + row) << 24) >> 24);
    default:
        return vec_from_ints((vec_ints)(vec_load_uint8(field + row) & 15));
    }
}

/* `kind` is the format's, as a constant. Gives the end of the group's fields. */
INLINE const char *read_group_of(tn_scales kind, vec *scales, vec *offsets,
                                 const block_reader *reader, float center) {
    const tn_shift shift = tn_shift_of(reader->format);
    const int scale_bytes = tn_scale_bits(TN_QUANTISED(0, kind, 0, BLOCK)) / 8;
    const char *shifts = reader->next + BAND * scale_bytes;
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        const int row = v * LANES;
        vec scale = read_factor(kind, reader->next, row);
        if (kind >= TN_SCALES_E4M3) {
            scale *= read_factor(kind == TN_SCALES_E4M3 ? TN_SCALES_F32 : TN_SCALES_F16,
                                 reader->outer, row);
        }
        scales[v] = scale;
        if (shift == TN_SHIFT_NONE) {
            offsets[v] = scale * -center;
        } else if (kind > TN_SCALES_E4M3) {
            const vec_bits stored = vec_load_uint8(shifts + row) >> (scale_bytes ? 0 : 4);
            offsets[v] = -read_factor(TN_SCALES_F16, reader->outer + 2 * BAND, row) *
                         vec_from_ints((vec_ints)stored);
        } else if (shift == TN_SHIFT_ZERO) {
            offsets[v] = -scale * vec_from_ints((vec_ints)vec_load_uint8(shifts + row));
        } else {
            offsets[v] = read_factor(kind, shifts, row);
        }
    }
    return reader->next + BAND * tn_cpu_factor_bytes(TN_QUANTISED(0, kind, shift, BLOCK));
}

INLINE const char *read_group(vec *scales, vec *offsets, const block_reader *reader, float center) {
    switch (tn_scales_of(reader->format)) {
    case TN_SCALES_F16:
        return read_group_of(TN_SCALES_F16, scales, offsets, reader, center);
    case TN_SCALES_BF16:
        return read_group_of(TN_SCALES_BF16, scales, offsets, reader, center);
    case TN_SCALES_F32:
        return read_group_of(TN_SCALES_F32, scales, offsets, reader, center);
    case TN_SCALES_E8M0:
        return read_group_of(TN_SCALES_E8M0, scales, offsets, reader, center);
    case TN_SCALES_E4M3:
        return read_group_of(TN_SCALES_E4M3, scales, offsets, reader, center);
    case TN_SCALES_INT8:
        return read_group_of(TN_SCALES_INT8, scales, offsets, reader, center);
    default:
        return read_group_of(TN_SCALES_UINT4, scales, offsets, reader, center);
    }
}

/* Moves on to the block at `column`. Factors that it shares with the last are left as they are.
 * `center` is the value that stands for 0 if the format has no shift. */
INLINE void read_block(block_reader *reader, block_factors *factors, int32_t column, int bits,
                       float center) {
    if (tn_cpu_starts_outer(reader->format, column)) {
        reader->outer = reader->next;
        reader->next += TN_CPU_WORD_BYTES;
    }
    const int groups = tn_cpu_groups_starting(reader->format, column);
    ROLLED for (int group = 0; group < groups; group++) {
        reader->next = read_group(factors->scales[group], factors->offsets[group], reader, center);
    }
    reader->codes = reader->next;
    reader->next += bits * TN_CPU_WORD_BYTES;
}

INLINE vec_bits read_field(const char *codes, tn_cpu_field field, int row) {
    const vec_bits word = (vec_bits)vec_load(codes + field.word * TN_CPU_WORD_BYTES + 4 * row);
    return word >> field.shift & field.mask;
}

/* For a vector's worth of the band's rows from `row` on. */
INLINE vec_bits read_quad(const char *codes, int bits, int quad, int row) {
    const vec_bits low = read_field(codes, tn_cpu_field_of(bits, quad, false), row);
    const int low_bits = tn_cpu_low_bits(bits);
    return bits == low_bits
               ? low
               : low | read_field(codes, tn_cpu_field_of(bits, quad, true), row) << low_bits;
}

#endif
