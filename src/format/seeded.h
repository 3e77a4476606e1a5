/* Made-up weights, as pure functions of a seed and a place, the same on the host and on a GPU. */
#ifndef TN_FORMAT_SEEDED_H
#define TN_FORMAT_SEEDED_H

#include "format/quantised.h"

typedef struct tn_seeded {
    uint64_t seed;
    float center; /* in float formats only */
    float reach;
} tn_seeded;

/* Uniform within `reach` of `center`. Exact for any way of fusing the arithmetic, as long as
 * `reach` is a power of two. */
TN_SHARED float tn_seeded_value(tn_seeded seeded, uint64_t index) {
    const int32_t steps = (int32_t)(tn_random(seeded.seed, index) >> 48) - 32768;
    return seeded.center + (float)steps * (seeded.reach / 32768);
}

/* Any codes, for the eight numbers from 8 * `index` on; of E4M3, any below 2. */
TN_SHARED uint64_t tn_seeded_codes(tn_seeded seeded, tn_codes codes, uint64_t index) {
    const uint64_t kept = codes == TN_CODES_E4M3 ? 0xbf : (1u << tn_code_bits(codes)) - 1;
    return tn_random(seeded.seed, index) & kept * 0x0101010101010101u;
}

TN_SHARED uint32_t tn_float_factor(tn_scales scales, float number) {
    return scales == TN_SCALES_F16    ? tn_f16_from_float(number)
           : scales == TN_SCALES_BF16 ? tn_bf16_from_float(number)
                                      : tn_bits_from_float(number);
}

/* Factors that differ from group to group, and give about the spread of tn_seeded_value. */
TN_SHARED tn_factors tn_seeded_factors(tn_seeded seeded, tn_format format, uint64_t row,
                                       int32_t group) {
    const tn_codes codes = tn_codes_of(format);
    const tn_scales scales = tn_scales_of(format);
    const uint32_t middle = codes <= TN_CODES_UINT8 ? 1u << (tn_code_bits(codes) - 1) : 1;
    const float step = seeded.reach / (float)(codes == TN_CODES_E2M1  ? 4
                                              : codes == TN_CODES_IQ4 ? 128
                                                                      : middle);
    const uint64_t stream = tn_random(~seeded.seed, row);
    const uint32_t bits = (uint32_t)tn_random(stream, 2 * (uint64_t)group);
    const uint32_t sixteenths = 8 + bits % 8;
    const uint32_t nudge = bits >> 3 & 1;
    const bool negative = tn_shift_of(format) == TN_SHIFT_NONE && (bits & 16);
    tn_factors out = {0, 0, 0};
    if (scales == TN_SCALES_E8M0) {
        out.scale = (tn_bits_from_float(step) >> 23) - nudge;
    } else if (scales == TN_SCALES_E4M3) {
        out.scale = 0x30 + bits % 8;
        out.outer = tn_bits_from_float(step * (float)(8 + tn_random(stream, 1) % 4) / 8);
    } else if (scales > TN_SCALES_E4M3) {
        const uint64_t run = (uint64_t)group * tn_group_of(format) / TN_OUTER_RUN;
        const float unit = step * (float)(8 + tn_random(stream, 2 * run + 1) % 4) / 128;
        out.scale = negative && scales == TN_SCALES_INT8 ? 256 - sixteenths : sixteenths;
        out.shift = tn_shift_of(format) ? sixteenths - nudge : 0;
        out.outer = tn_f16_from_float(unit) | (uint32_t)tn_f16_from_float(unit * (float)middle)
                                                  << 16;
    } else {
        const float scale = step * (float)sixteenths / (negative ? -16 : 16);
        out.scale = tn_float_factor(scales, scale);
        out.shift = tn_shift_of(format) == TN_SHIFT_OFFSET
                        ? tn_float_factor(scales, -scale * (float)(middle - nudge))
                        : (tn_shift_of(format) == TN_SHIFT_ZERO) * (middle - nudge);
    }
    return out;
}

#endif
