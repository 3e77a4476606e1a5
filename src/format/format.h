/* The numeric formats of weights. Each one's scalar decoder is its specification. */
#ifndef TN_FORMAT_H
#define TN_FORMAT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/random.h"

/* For what kernels on a GPU call too. */
#define TN_SHARED static inline TN_HOST_DEVICE

/* One of these, or what TN_QUANTISED makes. */
typedef int32_t tn_format;

enum {
    TN_NO_FORMAT = -1,
    TN_F32,
    TN_F16,
    TN_BF16,
    TN_FLOAT_FORMAT_COUNT
};

typedef struct tn_format_text {
    char text[32];
} tn_format_text;

/* Such as "bf16", or "uint4_g64_bf16_offset". */
tn_format_text tn_format_name(tn_format format);

/* The least that a row of so many numbers takes, in whole bytes for its codes and for its factors.
 */
size_t tn_format_bytes(tn_format format, size_t columns);

/* For the float formats. Neither needs its stored side to be aligned. Encoding rounds to nearest,
 * ties to even. */
void tn_format_decode(float *out, const void *stored, size_t count, tn_format format);
void tn_format_encode(void *stored, const float *in, size_t count, tn_format format);

TN_SHARED float tn_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TN_SHARED uint32_t tn_bits_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

TN_SHARED float tn_float_from_bf16(uint16_t stored) {
    return tn_float_from_bits((uint32_t)stored << 16);
}

TN_SHARED uint16_t tn_bf16_from_float(float value) {
    const uint32_t bits = tn_bits_from_float(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : rounded >> 16);
}

TN_SHARED float tn_float_from_f16(uint16_t stored) {
#ifdef __CUDA_ARCH__
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(stored));
    return number;
#else
    const uint32_t sign = (uint32_t)(stored & 0x8000) << 16;
    const uint32_t magnitude = stored & 0x7fff;
    if (magnitude < 0x400) { /* subnormal: a count of 2^-24 */
        return tn_float_from_bits(sign | tn_bits_from_float((float)magnitude * 0x1p-24f));
    }
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return tn_float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
#endif
}

TN_SHARED uint16_t tn_f16_from_float(float value) {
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
