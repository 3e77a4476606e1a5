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

#define HAS_PARTS

INLINE __m256i lanes_below(int32_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec vec_load_part(const float *from, int32_t count) {
    return _mm256_maskload_ps(from, lanes_below(count));
}

INLINE void vec_store_part(float *to, vec value, int32_t count) {
    _mm256_maskstore_ps(to, lanes_below(count), value);
}

#endif
