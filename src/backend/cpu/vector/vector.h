/* Vectors of floats, as wide as the instruction set that this is compiled for.
 *
 * Arithmetic and comparisons are the compiler's own operators. An instruction set adds:
 *
 *   LANES, REGISTERS       floats in a vector, and vector registers
 *   GROUP_ROWS             the most rows in a row group
 *   MULTIPLY_ADDS_A_CYCLE  for estimates
 *   vec                    the type
 *   vec_fma(a, b, c)       a * b + c
 *   vec_max, vec_min       the second argument if either is NaN
 *   vec_any_above(a, b)    whether a > b in some lane
 *   vec_exchange(a, bit)   lane i gets a[i ^ bit]
 *   vec_load_int8          a signed byte for each lane
 *   vec_load_f16, vec_store_f16
 *
 * With HAS_PARTS it adds vec_load_part and vec_store_part, for fewer floats than a vector, and with
 * HAS_BF16_DOT, vec_dot_bf16 and vec_round_bf16. No pointer needs to be aligned.
 */
#ifndef TN_CPU_VECTOR_H
#define TN_CPU_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Unrolled tiles take minutes to compile with these sanitizers' checks, so they go without. INLINE
 * code still gets the address checks of the function that it is compiled into.
 *
 * INLINE code with a local array, or a local whose address is taken, must be UNSANITIZED too if its
 * caller is. Otherwise GCC marks that local as out of scope, the caller never clears the mark, and
 * whatever next uses that stack is reported. */
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))
#define INLINE static inline __attribute__((always_inline, no_sanitize("undefined")))
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

#if defined(TN_CPU_AVX512)
#include "backend/cpu/vector/avx512.h"
#elif defined(TN_CPU_AVX2)
#include "backend/cpu/vector/avx2.h"
#else
#include "backend/cpu/vector/portable.h"
#endif

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

INLINE vec vec_of(float value) {
    return value - (vec){0};
}

INLINE vec vec_load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vec_store(void *to, vec value) {
    memcpy(to, &value, sizeof value);
}

#ifndef HAS_PARTS
INLINE vec vec_load_part(const float *from, int32_t count) {
    float lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)count * sizeof(float));
    return vec_load(lanes);
}

INLINE void vec_store_part(float *to, vec value, int32_t count) {
    float lanes[LANES];
    vec_store(lanes, value);
    memcpy(to, lanes, (size_t)count * sizeof(float));
}
#endif

/* Touches only the first `count` floats, which may be more than a vector. The rest are 0. */
INLINE vec vec_load_first(const float *from, int32_t count) {
    return __builtin_expect(count >= LANES, 1) ? vec_load(from) : vec_load_part(from, count);
}

INLINE void vec_store_first(float *to, vec value, int32_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        vec_store(to, value);
    } else {
        vec_store_part(to, value, count);
    }
}

/* `mask` is the result of a comparison. */
INLINE vec vec_select(vec_bits mask, vec chosen, vec otherwise) {
    return (vec)((mask & (vec_bits)chosen) | (~mask & (vec_bits)otherwise));
}

/* 0, 1, 2, ... */
INLINE vec vec_lane_numbers(void) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(numbers);
}

INLINE float vec_sum(vec value) {
    UNROLLED for (int level = 0; level < __builtin_ctz(LANES); level++) {
        value += vec_exchange(value, 1 << level);
    }
    return value[0];
}

INLINE float vec_highest(vec value) {
    float highest = value[0];
    for (int lane = 1; lane < LANES; lane++) {
        highest = value[lane] > highest ? value[lane] : highest;
    }
    return highest;
}

/* 2^x to 2 parts in 10^7, for x up to 127. It is 0 below -126.5, and NaN for NaN. */
INLINE vec vec_exp2(vec x) {
    x = vec_max(vec_of(-127), x);
    /* This sum has no bits for a fraction, so its lowest are the nearest integer's exponent. */
    const float rounder = 0x1.8p23f + 127;
    const vec shifted = x + rounder;
    const vec fraction = x - (shifted - rounder);
    vec series = vec_of(1.5403530e-4f); /* Taylor's: ln(2)^n / n! */
    series = vec_fma(series, fraction, vec_of(1.3333558e-3f));
    series = vec_fma(series, fraction, vec_of(9.6181291e-3f));
    series = vec_fma(series, fraction, vec_of(5.5504109e-2f));
    series = vec_fma(series, fraction, vec_of(2.4022651e-1f));
    series = vec_fma(series, fraction, vec_of(6.9314718e-1f));
    series = vec_fma(series, fraction, vec_of(1));
    return series * (vec)((vec_bits)shifted << 23);
}

#endif
