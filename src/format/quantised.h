/* The quantised formats. A row is cut into groups of columns, and each number is a code that its
 * group's factors turn into a weight. tn_decode_code is the specification of them all.
 *
 * A format is a choice of codes, scales, shift and group. Back ends write an inner loop for each
 * kind of code, and meet the factors outside it. */
#ifndef TN_FORMAT_QUANTISED_H
#define TN_FORMAT_QUANTISED_H

#include "base/random.h"
#include "format/format.h"

/* A row has a multiple of this many columns. Its last group, or run, may be short. */
#define TN_CODE_BLOCK 32
#define TN_SMALLEST_GROUP 16
#define TN_OUTER_RUN 256

typedef enum tn_codes {
    TN_CODES_UINT2,
    TN_CODES_UINT3,
    TN_CODES_UINT4,
    TN_CODES_UINT5,
    TN_CODES_UINT6,
    TN_CODES_UINT8,
    TN_CODES_E2M1, /* these four have 4 bits, and a table */
    TN_CODES_NF4,
    TN_CODES_FP4, /* bitsandbytes' own */
    TN_CODES_IQ4, /* GGUF's non-linear integers */
    TN_CODES_E4M3,
    TN_CODES_COUNT
} tn_codes;

typedef enum tn_scales {
    TN_SCALES_F16,
    TN_SCALES_BF16,
    TN_SCALES_F32,
    TN_SCALES_E8M0,  /* 2^(scale - 127); no shift */
    TN_SCALES_E4M3,  /* times `outer`, a float32 for the whole row; no shift */
    TN_SCALES_INT8,  /* times the float16 in the low half of `outer`, one for each TN_OUTER_RUN */
    TN_SCALES_UINT4, /* likewise */
    TN_SCALES_COUNT
} tn_scales;

/* Only integer codes have one. With none, they are centred on 2^(bits - 1). */
typedef enum tn_shift {
    TN_SHIFT_NONE,
    /* scale * code + offset. It has the scale's type; an integer is unsigned, and is multiplied by
     * minus the float16 in the high half of `outer`. */
    TN_SHIFT_OFFSET,
    TN_SHIFT_ZERO /* scale * (code - zero), with a zero point of 8 bits and a float scale */
} tn_shift;

/* `group` is 16, 32, 64 or 128 columns. */
#define TN_QUANTISED(codes, scales, shift, group)                                                  \
    ((tn_format)((group) << 12 | (shift) << 8 | (scales) << 4 | (codes)))

#define TN_MXFP4 TN_QUANTISED(TN_CODES_E2M1, TN_SCALES_E8M0, TN_SHIFT_NONE, 32)

TN_SHARED bool tn_is_quantised(tn_format format) {
    return format >= TN_FLOAT_FORMAT_COUNT;
}

TN_SHARED tn_codes tn_codes_of(tn_format format) {
    return (tn_codes)(format & 15);
}

TN_SHARED tn_scales tn_scales_of(tn_format format) {
    return (tn_scales)(format >> 4 & 15);
}

TN_SHARED tn_shift tn_shift_of(tn_format format) {
    return (tn_shift)(format >> 8 & 15);
}

TN_SHARED int32_t tn_group_of(tn_format format) {
    return format >> 12;
}

TN_SHARED int32_t tn_groups_in(tn_format format, int32_t columns) {
    return (columns + tn_group_of(format) - 1) / tn_group_of(format);
}

TN_SHARED int32_t tn_code_bits(tn_codes codes) {
    if (codes == TN_CODES_UINT8 || codes == TN_CODES_E4M3) {
        return 8;
    }
    return codes < TN_CODES_UINT8 ? 2 + (int32_t)codes : 4;
}

TN_SHARED int32_t tn_scale_bits(tn_format format) {
    const tn_scales scales = tn_scales_of(format);
    return scales == TN_SCALES_F32     ? 32
           : scales < TN_SCALES_F32    ? 16
           : scales == TN_SCALES_UINT4 ? 4
                                       : 8;
}

TN_SHARED int32_t tn_shift_bits(tn_format format) {
    const tn_shift shift = tn_shift_of(format);
    return shift == TN_SHIFT_NONE ? 0 : shift == TN_SHIFT_ZERO ? 8 : tn_scale_bits(format);
}

/* How many different values of `outer` a row has. */
TN_SHARED int32_t tn_outers_in(tn_format format, int32_t columns) {
    const tn_scales scales = tn_scales_of(format);
    return scales > TN_SCALES_E4M3 ? (columns + TN_OUTER_RUN - 1) / TN_OUTER_RUN
                                   : scales == TN_SCALES_E4M3;
}

/* One group's, each as the bits that are stored, with zeros above. `outer` is repeated in all the
 * groups that share it. */
typedef struct tn_factors {
    uint32_t scale;
    uint32_t shift;
    uint32_t outer;
} tn_factors;

/* weight = scale * (the code's value - zero) + offset */
typedef struct tn_affine {
    float scale;
    float zero;
    float offset;
} tn_affine;

TN_SHARED float tn_float_from_e4m3(uint32_t code) {
    const float number = tn_float_from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7));
    return (code & 0x7f) == 0x7f ? tn_float_from_bits(0x7fc00000) : 256 * number;
}

TN_SHARED float tn_stored_factor(tn_scales scales, uint32_t bits) {
    switch (scales) {
    case TN_SCALES_F16:
        return tn_float_from_f16((uint16_t)bits);
    case TN_SCALES_BF16:
        return tn_float_from_bf16((uint16_t)bits);
    case TN_SCALES_F32:
        return tn_float_from_bits(bits);
    case TN_SCALES_E8M0:
        return tn_float_from_bits(bits ? bits << 23 : 1u << 22);
    case TN_SCALES_E4M3:
        return tn_float_from_e4m3(bits);
    default:
        return (float)(int8_t)bits;
    }
}

TN_SHARED tn_affine tn_affine_of(tn_format format, tn_factors factors) {
    const tn_scales scales = tn_scales_of(format);
    const tn_codes codes = tn_codes_of(format);
    tn_affine out = {tn_stored_factor(scales, factors.scale), 0, 0};
    if (scales >= TN_SCALES_E4M3) {
        out.scale *= scales == TN_SCALES_E4M3 ? tn_float_from_bits(factors.outer)
                                              : tn_float_from_f16((uint16_t)factors.outer);
    }
    if (tn_shift_of(format) == TN_SHIFT_ZERO) {
        out.zero = (float)factors.shift;
    } else if (tn_shift_of(format) == TN_SHIFT_OFFSET) {
        out.offset = scales > TN_SCALES_E4M3 ? -tn_float_from_f16((uint16_t)(factors.outer >> 16)) *
                                                   (float)factors.shift
                                             : tn_stored_factor(scales, factors.shift);
    } else if (codes <= TN_CODES_UINT8) {
        out.zero = (float)(1 << (tn_code_bits(codes) - 1));
    }
    return out;
}

/* The 16 values of codes that have a table. */
const float *tn_code_table(tn_codes codes);

float tn_decode_code(tn_codes codes, uint8_t code, tn_affine affine);

/* A row, or several, with a byte for each code. Rows lie one after another in both arrays. */
typedef struct tn_coded {
    uint8_t *codes;
    tn_factors *factors;
} tn_coded;

void tn_decode_row(float *out, tn_format format, tn_coded row, int32_t columns);

/* Rounds a row to 4-, 6- or 8-bit integer codes with float16 scales and no shift. */
void tn_quantise_row(tn_coded out, tn_format format, const float *numbers, int32_t columns);

#endif
