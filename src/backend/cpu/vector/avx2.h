/* The vector layer for AVX2 with FMA and F16C. */
#ifndef TN_CPU_VECTOR_AVX2_H
#define TN_CPU_VECTOR_AVX2_H

#include <immintrin.h>

enum {
    LANES = 8,
    REGISTERS = 16,
    GROUP_ROWS = 6,
    MULTIPLY_ADDS_A_CYCLE = 16,
};

typedef float vec __attribute__((vector_size(32)));

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

INLINE bool vec_any_above(vec a, vec b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}

INLINE vec vec_exchange(vec a, int bit) {
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_permutevar8x32_ps(a, lanes ^ _mm256_set1_epi32(bit));
}

INLINE vec vec_load_int8(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

INLINE vec vec_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void vec_store_f16(void *to, vec value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vec vec_load_e8m0(const void *from) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)), 23);
}

/* The table has no room for the sign. Flipping the top four bits by the whole code brings it in
 * with no mask, and the table is flipped beforehand by the other three. */
INLINE vec vec_from_e2m1(vec codes) {
    const __m256i sizes = (__m256i)_mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6);
    const __m256i table = sizes ^ _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
    return (vec)(_mm256_permutevar8x32_epi32(table, (__m256i)codes) ^
                 _mm256_slli_epi32((__m256i)codes, 28));
}

#endif
