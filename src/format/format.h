/* The numeric formats of weights. Each one's scalar decoder is its specification. */
#ifndef TN_FORMAT_H
#define TN_FORMAT_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum tn_format {
    TN_F32,
    TN_F16,
    TN_BF16,
    TN_MXFP4, /* as tn_mxfp4_block */
    TN_FORMAT_COUNT
} tn_format;

/* The formats before this one store each number by itself. */
#define TN_FLOAT_FORMAT_COUNT TN_MXFP4

#define TN_MXFP4_BLOCK 32

/* Number i is the E2M1 code in the low (i even) or high half of codes[i / 2], times
 * 2^(scale - 127). */
typedef struct tn_mxfp4_block {
    uint8_t scale;
    uint8_t codes[TN_MXFP4_BLOCK / 2];
} tn_mxfp4_block;

const char *tn_format_name(tn_format format);

/* Here and below, `count` is a whole number of the format's blocks. */
static inline size_t tn_format_bytes(tn_format format, size_t count) {
    return format == TN_MXFP4 ? count / TN_MXFP4_BLOCK * sizeof(tn_mxfp4_block)
                              : count * (format == TN_F32 ? 4 : 2);
}

/* Neither needs its stored side to be aligned. Encoding is for the float formats, and rounds to
 * nearest, ties to even. */
void tn_format_decode(float *out, const void *stored, size_t count, tn_format format);
void tn_format_encode(void *stored, const float *in, size_t count, tn_format format);

static inline float tn_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t tn_bits_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float tn_float_from_bf16(uint16_t stored) {
    return tn_float_from_bits((uint32_t)stored << 16);
}

static inline uint16_t tn_bf16_from_float(float value) {
    const uint32_t bits = tn_bits_from_float(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : rounded >> 16);
}

static inline float tn_float_from_f16(uint16_t stored) {
    const uint32_t sign = (uint32_t)(stored & 0x8000) << 16;
    const uint32_t magnitude = stored & 0x7fff;
    if (magnitude < 0x400) { /* subnormal: a count of 2^-24 */
        return tn_float_from_bits(sign | tn_bits_from_float((float)magnitude * 0x1p-24f));
    }
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return tn_float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t tn_f16_from_float(float value) {
    const uint32_t sign = tn_bits_from_float(value) >> 16 & 0x8000;
    const uint32_t magnitude = tn_bits_from_float(value) & 0x7fffffff;
    if (magnitude >= (127 + 16) << 23) {
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    }
    if (magnitude < (127 - 14) << 23) { /* adding 0.5 rounds to a multiple of 2^-24 */
        const float sum = tn_float_from_bits(magnitude) + 0.5f;
        return (uint16_t)(sign | (tn_bits_from_float(sum) - tn_bits_from_float(0.5f)));
    }
    const uint32_t rounded = magnitude + 0xfff + (magnitude >> 13 & 1);
    return (uint16_t)(sign | (rounded - ((127 - 15) << 23)) >> 13);
}

#endif
