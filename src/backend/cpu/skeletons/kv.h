/* How cached keys and values are written and read: as float16, or narrow, as int8 with a scale for
 * each head. */
#ifndef TN_CPU_SKELETONS_KV_H
#define TN_CPU_SKELETONS_KV_H

#include "backend/cpu/layouts/f16.h"

enum {
    LARGEST_F16 = 65504,
};

/* Saturates, and writes whole vectors. */
static void round_to_halves(uint16_t *out, const float *in, int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec value = vec_load_first(in + at, count - at);
        vec_store_f16(out + at, vec_min(vec_of(LARGEST_F16), vec_max(vec_of(-LARGEST_F16), value)));
    }
}

/* Returns the scale. It goes by bits, among which NaN is the largest, and which make some code of
 * anything: any will do under a scale of 0 or NaN. */
static uint16_t round_to_codes(int8_t *out, const float *restrict in, int32_t count) {
    uint32_t largest = 0;
    for (int32_t i = 0; i < count; i++) {
        largest = TN_MAX(tn_bits_from_float(in[i]) & INT32_MAX, largest);
    }
    const uint16_t stored = tn_narrow_scale(tn_float_from_bits(largest));
    const float scale = tn_float_from_bf16(stored);
    const float rounder = 0x1.8p23f; /* a sum with it has no bits for a fraction */
    for (int32_t i = 0; i < count; i++) {
        out[i] = (int8_t)tn_bits_from_float(in[i] / scale + rounder);
    }
    return stored;
}

/* The mixing of a query or key head that program.h defines. */
static void mix_head(float *head, int32_t size) {
    const int32_t run = tn_mixing_run(size);
    const float factor = 1 / sqrtf((float)run);
    for (int32_t at = 0; at < size; at += LANES) {
        vec numbers = vec_load_first(head + at, size - at) * factor;
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
            const vec signs = vec_exchange(vec_lane_numbers(), bit) - vec_lane_numbers();
            const vec mixed = vec_fma(numbers, signs / (float)bit, vec_exchange(numbers, bit));
            numbers = bit < run ? mixed : numbers;
        }
        vec_store_first(head + at, numbers, size - at);
    }
    for (int32_t bit = LANES; bit < run; bit *= 2) {
        for (int32_t at = 0; at < size; at = (at + bit + LANES) & ~bit) {
            const vec first = vec_load(head + at);
            const vec second = vec_load(head + at + bit);
            vec_store(head + at, first + second);
            vec_store(head + at + bit, first - second);
        }
    }
}

UNSANITIZED static inline vec codes_read(const char *step, int word, int row) {
    (void)word;
    return vec_load_int8(step + row);
}

__attribute__((noinline)) UNSANITIZED static void codes_multiply(const tn_cpu_operands *operands) {
    multiply_with((tile_reader){1, BAND, codes_read, .multiply_add = multiply_add_floats},
                  operands);
}

/* Multiplies each of `count` columns of a row group by its scale. */
static void scale_columns(float *group, int32_t rows, int32_t count, const uint16_t *scales) {
    for (int32_t at = 0; at < count; at += CHUNK) {
        float factors[CHUNK];
        ROLLED for (int i = 0; i < CHUNK; i++) {
            factors[i] = tn_float_from_bf16(scales[at + i]);
        }
        for (int32_t row = 0; row < rows; row++, group += CHUNK) {
            UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
                vec_store(group + i, vec_load(group + i) * vec_load(factors + i));
            }
        }
    }
}

#endif
