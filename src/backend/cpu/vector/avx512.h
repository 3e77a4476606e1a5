/* The vector layer for AVX-512, with or without its bfloat16 instructions. */
#ifndef TN_CPU_VECTOR_AVX512_H
#define TN_CPU_VECTOR_AVX512_H

#include <immintrin.h>

enum {
    LANES = 16,
    REGISTERS = 32,
    GROUP_ROWS = 12,
    MULTIPLY_ADDS_A_CYCLE = 16,
};

typedef float vec __attribute__((vector_size(64)));

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

INLINE bool vec_any_above(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
}

INLINE vec vec_exchange(vec a, int bit) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_permutexvar_ps(lanes ^ _mm512_set1_epi32(bit), a);
}

INLINE vec vec_load_int8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

INLINE vec vec_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vec_store_f16(void *to, vec value) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}

#define HAS_PARTS

INLINE vec vec_load_part(const float *from, int32_t count) {
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
}

INLINE void vec_store_part(float *to, vec value, int32_t count) {
    _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), value);
}

#ifdef __AVX512BF16__
#define HAS_BF16_DOT

/* Each lane of `a` and `b` is a pair of bfloat16. Adds both products to that lane of `sum`. */
INLINE vec vec_dot_bf16(vec a, vec b, vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* The numbers of `first`, then those of `second`, as bfloat16. */
INLINE vec vec_round_bf16(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}
#endif

#endif
