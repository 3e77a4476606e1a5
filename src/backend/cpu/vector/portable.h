/* The vector layer for any processor: the compiler maps it to whatever 128-bit vectors it has. */
#ifndef TN_CPU_VECTOR_PORTABLE_H
#define TN_CPU_VECTOR_PORTABLE_H

#include "format/format.h"

enum {
    LANES = 4,
#ifdef __aarch64__
    REGISTERS = 32,
    GROUP_ROWS = 5,
#else
    REGISTERS = 16,
    GROUP_ROWS = 3,
#endif
    MULTIPLY_ADDS_A_CYCLE = 4,
};

typedef float vec __attribute__((vector_size(16)));
typedef int32_t vec_integers __attribute__((vector_size(16)));
typedef int16_t vec_halves __attribute__((vector_size(8)));

INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

INLINE vec vec_max(vec a, vec b) {
    const vec_integers first = a > b;
    return (vec)((first & (vec_integers)a) | (~first & (vec_integers)b));
}

INLINE vec vec_min(vec a, vec b) {
    return -vec_max(-a, -b);
}

INLINE bool vec_any_above(vec a, vec b) {
    const vec_integers above = a > b;
    return (above[0] | above[1] | above[2] | above[3]) != 0;
}

INLINE vec vec_exchange(vec a, int bit) {
    return (vec){a[bit], a[1 ^ bit], a[2 ^ bit], a[3 ^ bit]};
}

INLINE vec vec_load_int8(const void *from) {
    const int8_t *bytes = from;
    return __builtin_convertvector((vec_integers){bytes[0], bytes[1], bytes[2], bytes[3]}, vec);
}

/* The same cases as tn_float_from_f16, without branches. */
INLINE vec vec_load_f16(const void *from) {
    vec_halves stored;
    memcpy(&stored, from, sizeof stored);
    const vec_integers halves = __builtin_convertvector(stored, vec_integers);
    const vec_integers magnitude = halves & 0x7fff;
    const vec_integers tiny = magnitude < 0x400;
    const vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    const vec_integers normal =
        ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    return (vec)((halves & INT32_MIN) | (tiny & (vec_integers)subnormal) | (~tiny & normal));
}

INLINE void vec_store_f16(void *to, vec value) {
    uint16_t halves[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        halves[lane] = tn_f16_from_float(value[lane]);
    }
    memcpy(to, halves, sizeof halves);
}

#endif
