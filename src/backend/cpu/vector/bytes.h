/* What quantised weights need of vectors: integers, tables and integer dot products.
 *
 * An instruction set adds:
 *
 *   vec_load_uint8, vec_load_uint16    a number for each lane
 *   vec_store_bytes                    each lane, which is within a signed byte's range, as one
 *   vec_load_e4m3                      a code for each lane, as its value over E4M3_UNIT
 *   vec_look_up(table, codes)          one of 16 floats, by each lane's lowest four bits
 *   vec_look_up_bytes(table, codes)    one of 16 bytes, by each byte, which is below 16
 *
 * and vec_dot_quads with HAS_BYTE_DOT, or else vec_multiply_bytes and vec_add_shorts. */
#ifndef TN_CPU_VECTOR_BYTES_H
#define TN_CPU_VECTOR_BYTES_H

#include "backend/cpu/vector/vector.h"

typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));
typedef int16_t vec_shorts __attribute__((vector_size(sizeof(vec))));

/* An E4M3 code is read as the float16 that has the same fields. */
#define E4M3_UNIT 256.0f

#if defined(TN_CPU_AVX512)

INLINE vec_bits vec_load_uint8(const void *from) {
    return (vec_bits)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE vec_bits vec_load_uint16(const void *from) {
    return (vec_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE void vec_store_bytes(void *to, vec_bits value) {
    _mm_storeu_si128(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)value));
}

INLINE vec vec_load_e4m3(const void *from) {
    const __m256i codes = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(codes & _mm256_set1_epi16(~0x4000));
}

INLINE vec vec_look_up(const float *table, vec_bits codes) {
    return _mm512_permutexvar_ps((__m512i)codes, vec_load(table));
}

INLINE vec_bits vec_look_up_bytes(const void *table, vec_bits codes) {
    return (vec_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)),
                                         (__m512i)codes);
}

#ifdef __AVX512VNNI__
#define HAS_BYTE_DOT
/* Adds to each lane the four products of its unsigned `codes` and its signed `input`. */
INLINE vec_ints vec_dot_quads(vec_bits codes, vec_bits input, vec_ints sum) {
    return (vec_ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)input);
}
#else
/* The sums of neighbouring products of unsigned `codes` and signed `input`. They must fit. */
INLINE vec_shorts vec_multiply_bytes(vec_bits codes, vec_bits input) {
    return (vec_shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)input);
}

/* The sum of each lane's two. */
INLINE vec_ints vec_add_shorts(vec_shorts pairs) {
    return (vec_ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
#endif

#elif defined(TN_CPU_AVX2)

INLINE vec_bits vec_load_uint8(const void *from) {
    return (vec_bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE vec_bits vec_load_uint16(const void *from) {
    return (vec_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE void vec_store_bytes(void *to, vec_bits value) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                           _mm256_extracti128_si256((__m256i)value, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE vec vec_load_e4m3(const void *from) {
    const __m128i codes = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(codes & _mm_set1_epi16(~0x4000));
}

INLINE vec vec_look_up(const float *table, vec_bits codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vec_load(table), (__m256i)codes),
                            _mm256_permutevar8x32_ps(vec_load(table + LANES), (__m256i)codes),
                            (vec)(codes << 28));
}

INLINE vec_bits vec_look_up_bytes(const void *table, vec_bits codes) {
    return (vec_bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)),
                                         (__m256i)codes);
}

#ifdef __AVXVNNI__
#define HAS_BYTE_DOT
INLINE vec_ints vec_dot_quads(vec_bits codes, vec_bits input, vec_ints sum) {
    return (vec_ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)input);
}
#else
INLINE vec_shorts vec_multiply_bytes(vec_bits codes, vec_bits input) {
    return (vec_shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)input);
}

INLINE vec_ints vec_add_shorts(vec_shorts pairs) {
    return (vec_ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#endif

#else

INLINE vec_bits vec_load_uint8(const void *from) {
    const uint8_t *bytes = from;
    return (vec_bits){bytes[0], bytes[1], bytes[2], bytes[3]};
}

UNSANITIZED INLINE vec_bits vec_load_uint16(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    return (vec_bits){halves[0], halves[1], halves[2], halves[3]};
}

INLINE void vec_store_bytes(void *to, vec_bits value) {
    for (int lane = 0; lane < LANES; lane++) {
        ((uint8_t *)to)[lane] = (uint8_t)value[lane];
    }
}

UNSANITIZED INLINE vec vec_load_e4m3(const void *from) {
    const vec_bits codes = vec_load_uint8(from);
    const vec_halves halves =
        __builtin_convertvector((codes & 0x80) << 8 | (codes & 0x7f) << 7, vec_halves);
    return vec_load_f16(&halves);
}

INLINE vec vec_look_up(const float *table, vec_bits codes) {
    codes &= 15;
    return (vec){table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
}

__attribute__((noinline, unused)) static vec_bits vec_look_up_bytes(const void *table,
                                                                    vec_bits codes) {
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = ((const uint8_t *)table)[bytes[i]];
    }
    return (vec_bits)vec_load(bytes);
}

INLINE vec_shorts vec_multiply_bytes(vec_bits codes, vec_bits input) {
    return ((vec_shorts)codes & 0xff) * ((vec_shorts)(input << 8) >> 8) +
           ((vec_shorts)codes >> 8) * ((vec_shorts)input >> 8);
}

INLINE vec_ints vec_add_shorts(vec_shorts pairs) {
    return ((vec_ints)((vec_bits)pairs << 16) >> 16) + ((vec_ints)pairs >> 16);
}

#endif

INLINE vec vec_from_ints(vec_ints value) {
    return __builtin_convertvector(value, vec);
}

#ifdef HAS_BYTE_DOT
enum {
    HIGHEST_DOT_CODE = 255,
    BYTE_DOT_GAIN = 3, /* over float32, for estimates */
};
#else
enum {
    HIGHEST_DOT_CODE = 127, /* past this, a pair of products overflows 16 bits */
    BYTE_DOT_GAIN = LANES > 4 ? 2 : 1,
};
#endif

/* Adds to each lane the dot product of its bytes in `count` vectors, none above `highest`, with the
 * same 4 * `count` signed bytes of `input`, none of which is -128. */
INLINE vec_ints vec_dot_bytes(vec_ints sum, const vec_bits *codes, const uint32_t *input, int count,
                              int highest) {
#ifdef HAS_BYTE_DOT
    (void)highest;
    UNROLLED for (int i = 0; i < count; i++) {
        sum = vec_dot_quads(codes[i], input[i] + (vec_bits){0}, sum);
    }
#else
    const int run = INT16_MAX / (2 * INT8_MAX * highest);
    vec_shorts pairs = {0};
    UNROLLED for (int i = 0; i < count; i++) {
        pairs += vec_multiply_bytes(codes[i], input[i] + (vec_bits){0});
        if ((i + 1) % run == 0 || i + 1 == count) {
            sum += vec_add_shorts(pairs);
#ifdef __AVX2__
            __asm__("" : "+v"(sum)); /* or GCC makes all the products first, and spills them */
#endif
            pairs = (vec_shorts){0};
        }
    }
#endif
    return sum;
}

#endif
