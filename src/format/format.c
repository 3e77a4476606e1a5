/* Converts runs of numbers to and from their stored formats. */
#include "format/format.h"

#include <math.h>

const char *tn_format_name(tn_format format) {
    static const char *const names[] = {
        [TN_F32] = "f32", [TN_F16] = "f16", [TN_BF16] = "bf16", [TN_MXFP4] = "mxfp4"};
    return names[format];
}

static inline uint16_t load_half(const void *stored, size_t index) {
    uint16_t half;
    memcpy(&half, (const char *)stored + index * sizeof half, sizeof half);
    return half;
}

static inline void store_half(void *stored, size_t index, uint16_t half) {
    memcpy((char *)stored + index * sizeof half, &half, sizeof half);
}

static void decode_mxfp4(float *out, const tn_mxfp4_block *block) {
    static const float numbers[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const float scale = ldexpf(1, block->scale - 127);
    for (int i = 0; i < TN_MXFP4_BLOCK; i++) {
        out[i] = numbers[block->codes[i / 2] >> i % 2 * 4 & 15] * scale;
    }
}

void tn_format_decode(float *out, const void *stored, size_t count, tn_format format) {
    if (format == TN_MXFP4) {
        for (size_t i = 0; i < count / TN_MXFP4_BLOCK; i++) {
            decode_mxfp4(out + i * TN_MXFP4_BLOCK, (const tn_mxfp4_block *)stored + i);
        }
    } else if (format == TN_BF16) {
        for (size_t i = 0; i < count; i++) {
            out[i] = tn_float_from_bf16(load_half(stored, i));
        }
    } else if (format == TN_F16) {
        for (size_t i = 0; i < count; i++) {
            out[i] = tn_float_from_f16(load_half(stored, i));
        }
    } else {
        memcpy(out, stored, count * sizeof *out);
    }
}

void tn_format_encode(void *stored, const float *in, size_t count, tn_format format) {
    if (format == TN_BF16) {
        for (size_t i = 0; i < count; i++) {
            store_half(stored, i, tn_bf16_from_float(in[i]));
        }
    } else if (format == TN_F16) {
        for (size_t i = 0; i < count; i++) {
            store_half(stored, i, tn_f16_from_float(in[i]));
        }
    } else {
        memcpy(stored, in, count * sizeof *in);
    }
}
