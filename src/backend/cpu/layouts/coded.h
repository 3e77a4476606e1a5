/* Reads a band of quantised weights, run by run. */
#ifndef TN_CPU_LAYOUTS_CODED_H
#define TN_CPU_LAYOUTS_CODED_H

#include "backend/cpu/coded.h"
#include "backend/cpu/skeletons/product.h"
#include "backend/cpu/vector/bytes.h"

enum {
    BLOCK = TN_CODE_BLOCK,
    QUADS = TN_CPU_QUADS,
    RUN = TN_OUTER_RUN,
    MOST_BLOCK_GROUPS = BLOCK / TN_SMALLEST_GROUP,
};

/* weight = scale * the code's value + offset */
typedef struct group_factors {
    vec scales[BAND_VECTORS];
    vec offsets[BAND_VECTORS];
} group_factors;

typedef struct band_reader {
    tn_format format;
    int32_t columns;
    int group_shift;
    int block_bytes;
    float center; /* the value that stands for 0, if the format has no shift */
    const char *next;
    const char *outer;
} band_reader;

typedef struct block {
    const char *codes;
    const group_factors *groups; /* those that it has columns of */
} block;

typedef group_factors run_factors[RUN / TN_SMALLEST_GROUP];

static inline band_reader start_reading(const char *band, tn_format format, int32_t columns,
                                        float center) {
    const int block_bytes = tn_code_bits(tn_codes_of(format)) * TN_CPU_WORD_BYTES;
    return (band_reader){format, columns, __builtin_ctz(tn_group_of(format)), block_bytes, center,
                         band,   band};
}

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
        return vec_load_int8(field + row);
    default:
        return vec_from_ints((vec_ints)(vec_load_uint8(field + row) & 15));
    }
}

/* `kind` is the format's, as a constant. */
INLINE void read_groups(group_factors *out, tn_scales kind, band_reader reader, int groups) {
    const tn_shift shift = tn_shift_of(reader.format);
    const int scale_bytes = tn_scale_bits(TN_QUANTISED(0, kind, 0, BLOCK)) / 8;
    const size_t group_bytes = BAND * tn_cpu_factor_bytes(reader.format);
    ROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        const int row = v * LANES;
        const bool integer = kind > TN_SCALES_E4M3;
        const vec outer = integer                  ? read_factor(TN_SCALES_F16, reader.outer, row)
                          : kind == TN_SCALES_E4M3 ? read_factor(TN_SCALES_F32, reader.outer, row)
                                                   : vec_of(1);
        const vec shift_unit =
            integer ? -read_factor(TN_SCALES_F16, reader.outer + 2 * BAND, row) : outer;
        ROLLED for (int group = 0; group < groups; group++) {
            const char *scales = reader.next + group * group_bytes;
            const char *shifts = scales + BAND * scale_bytes;
            const vec scale = read_factor(kind, scales, row) * outer;
            out[group].scales[v] = scale;
            if (shift == TN_SHIFT_NONE) {
                out[group].offsets[v] = scale * -reader.center;
            } else if (integer || shift == TN_SHIFT_ZERO) {
                const vec_bits stored = vec_load_uint8(shifts + row) >> (scale_bytes ? 0 : 4);
                out[group].offsets[v] =
                    (integer ? shift_unit : -scale) * vec_from_ints((vec_ints)stored);
            } else {
                out[group].offsets[v] = read_factor(kind, shifts, row);
            }
        }
    }
}

/* All that knows of kinds of factors, so no inner loop has a copy. */
__attribute__((noinline)) static void read_run(run_factors out, band_reader *reader,
                                               int32_t column) {
    const int groups = ((TN_MIN(RUN, reader->columns - column) - 1) >> reader->group_shift) + 1;
    if (tn_cpu_has_outer(reader->format, column)) {
        reader->outer = reader->next;
        reader->next += TN_CPU_WORD_BYTES;
    }
    switch (tn_scales_of(reader->format)) {
    case TN_SCALES_F16:
        read_groups(out, TN_SCALES_F16, *reader, groups);
        break;
    case TN_SCALES_BF16:
        read_groups(out, TN_SCALES_BF16, *reader, groups);
        break;
    case TN_SCALES_F32:
        read_groups(out, TN_SCALES_F32, *reader, groups);
        break;
    case TN_SCALES_E8M0:
        read_groups(out, TN_SCALES_E8M0, *reader, groups);
        break;
    case TN_SCALES_E4M3:
        read_groups(out, TN_SCALES_E4M3, *reader, groups);
        break;
    case TN_SCALES_INT8:
        read_groups(out, TN_SCALES_INT8, *reader, groups);
        break;
    default:
        read_groups(out, TN_SCALES_UINT4, *reader, groups);
        break;
    }
    reader->next += groups * BAND * tn_cpu_factor_bytes(reader->format);
}

/* Blocks are taken in order, with the same `factors`. */
INLINE block next_block(band_reader *reader, run_factors factors, int32_t column) {
    const uint32_t in_run = (uint32_t)column % RUN;
    if (__builtin_expect(in_run == 0, 0)) {
        read_run(factors, reader, column);
    }
    const block taken = {reader->next, factors + (in_run >> reader->group_shift)};
    reader->next += reader->block_bytes;
    return taken;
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
