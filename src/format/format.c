/* Converts runs of numbers to and from their stored formats. */
#include "format/format.h"

#include <stdio.h>

#include "base/memory.h"
#include "format/quantised.h"

tn_format_text tn_format_name(tn_format format) {
    static const char *const floats[] = {"f32", "f16", "bf16"};
    static const char *const codes[] = {"uint2", "uint3", "uint4", "uint5", "uint6", "uint8",
                                        "e2m1",  "nf4",   "fp4",   "iq4",   "e4m3"};
    static const char *const scales[] = {"f16", "bf16", "f32", "e8m0", "e4m3", "int8", "uint4"};
    static const char *const shifts[] = {"", "_offset", "_zero"};
    tn_format_text name;
    if (!tn_is_quantised(format) || format == TN_MXFP4) {
        snprintf(name.text, sizeof name.text, "%s", format == TN_MXFP4 ? "mxfp4" : floats[format]);
    } else {
        snprintf(name.text, sizeof name.text, "%s_g%d_%s%s", codes[tn_codes_of(format)],
                 tn_group_of(format), scales[tn_scales_of(format)], shifts[tn_shift_of(format)]);
    }
    return name;
}

size_t tn_format_bytes(tn_format format, size_t columns) {
    if (!tn_is_quantised(format)) {
        return columns * (format == TN_F32 ? 4 : 2);
    }
    const size_t factor_bits = (size_t)tn_groups_in(format, (int32_t)columns) *
                               (tn_scale_bits(format) + tn_shift_bits(format));
    return columns / 8 * tn_code_bits(tn_codes_of(format)) + TN_DIVIDE_UP(factor_bits, 8) +
           tn_outers_in(format, (int32_t)columns) * sizeof(uint32_t);
}

static inline uint16_t load_half(const void *stored, size_t index) {
    uint16_t half;
    memcpy(&half, (const char *)stored + index * sizeof half, sizeof half);
    return half;
}

static inline void store_half(void *stored, size_t index, uint16_t half) {
    memcpy((char *)stored + index * sizeof half, &half, sizeof half);
}

void tn_format_decode(float *out, const void *stored, size_t count, tn_format format) {
    if (format == TN_BF16) {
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
