/* Rounds floats to integer codes, with the scale that fits each group best. */
#include <math.h>

#include "base/memory.h"
#include "format/quantised.h"

enum {
    LANES = 4,
    TRIALS = 8,
};

/* Adding this leaves a float with no fraction, and its integer in the low bits. */
#define ROUNDER 0x1.8p23f

static inline float clamped(float number, float middle) {
    number = number > -middle ? number : -middle; /* NaN too */
    return number < middle - 1 ? number : middle - 1;
}

/* NaN if any number is not finite, so that damage shows in the logits as it would unrounded. */
static float extreme_of(const float *numbers, int32_t count) {
    float lowest[LANES] = {0};
    float highest[LANES] = {0};
    float damage[LANES] = {0};
    for (int32_t first = 0; first < count; first += LANES) {
        for (int32_t i = 0; i < LANES; i++) {
            lowest[i] = numbers[first + i] < lowest[i] ? numbers[first + i] : lowest[i];
            highest[i] = numbers[first + i] > highest[i] ? numbers[first + i] : highest[i];
            damage[i] += numbers[first + i] * 0;
        }
    }
    float extreme = 0;
    for (int32_t i = 0; i < LANES; i++) {
        extreme = -lowest[i] > fabsf(extreme) ? lowest[i] : extreme;
        extreme = highest[i] > fabsf(extreme) ? highest[i] : extreme;
        extreme += damage[i];
    }
    return extreme;
}

/* The number of the greatest size goes near the lowest code, which has no match on the other side.
 * Each trial puts it at another place, and gets the least-squares scale for the codes that follow.
 * Trials run side by side, which a compiler turns into vectors. */
static float best_scale(const float *numbers, int32_t count, float middle) {
    static const float places[TRIALS] = {-1, -0.75f, -0.5f, -0.25f, 0, 0.25f, 0.5f, 0.75f};
    const float extreme = extreme_of(numbers, count);
    if (!(fabsf(extreme) > 1e-12f)) {
        return isnan(extreme) ? extreme : 0;
    }
    float inverses[TRIALS];
    float products[TRIALS] = {0};
    float squares[TRIALS] = {0};
    for (int32_t trial = 0; trial < TRIALS; trial++) {
        inverses[trial] = -(middle + places[trial]) / extreme;
    }
    for (int32_t i = 0; i < count; i++) {
        const float x = numbers[i];
        const float importance = fabsf(x);
#pragma GCC unroll 1
        for (int32_t trial = 0; trial < TRIALS; trial++) {
            const float code = clamped(x * inverses[trial] + ROUNDER - ROUNDER, middle);
            products[trial] += importance * code * x;
            squares[trial] += importance * code * code;
        }
    }
    float scale = 0;
    double best = 0;
    for (int32_t trial = 0; trial < TRIALS; trial++) {
        const double gain = (double)products[trial] * products[trial] / squares[trial];
        scale = gain > best ? products[trial] / squares[trial] : scale;
        best = gain > best ? gain : best;
    }
    return scale;
}

static void round_group(uint8_t *restrict codes, const float *restrict numbers, int32_t count,
                        float scale, float middle) {
    const float inverse = scale != 0 ? 1 / scale : 0;
    for (int32_t i = 0; i < count; i++) {
        codes[i] =
            (uint8_t)tn_bits_from_float(clamped(numbers[i] * inverse, middle) + (ROUNDER + middle));
    }
}

void tn_quantise_row(tn_coded out, tn_format format, const float *numbers, int32_t columns) {
    const int32_t group = tn_group_of(format);
    const float middle = (float)(1 << (tn_code_bits(tn_codes_of(format)) - 1));
    for (int32_t first = 0; first < columns; first += group) {
        const int32_t count = TN_MIN(group, columns - first);
        const uint16_t scale = tn_f16_from_float(best_scale(numbers + first, count, middle));
        *out.factors++ = (tn_factors){.scale = scale};
        round_group(out.codes + first, numbers + first, count, tn_float_from_f16(scale), middle);
    }
}
