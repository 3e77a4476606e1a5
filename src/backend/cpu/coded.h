/* Bands of quantised weights, which are stored alike for every instruction set.
 *
 * A band is a stream of *runs* of TN_OUTER_RUN columns, of which the last may be short. Each of a
 * run's fields has a number for each of the band's rows:
 *
 *   outer           a float32, or two fields of float16, in the first run that uses it
 *   scale, shift    for each group; 4-bit ones share a byte
 *   codes           for each block of TN_CODE_BLOCK columns, as many 32-bit words as a code has
 * bits
 *
 * A *quad* is four neighbouring columns, as the four bytes of a word, which is how integer dot
 * instructions take them. Narrow codes of several quads share those bytes, and a code of 3, 5 or 6
 * bits is cut into two fields. Codes that are floats are stored as [column][row] instead. */
#ifndef TN_CPU_CODED_H
#define TN_CPU_CODED_H

#include "backend/cpu/routines.h"

enum {
    TN_CPU_QUADS = TN_CODE_BLOCK / 4,
    TN_CPU_WORD_BYTES = 4 * TN_CPU_BAND,
    TN_CPU_CODED_GROUP_ROWS = 64,
};

/* The bits of a quad's codes that are in one word: `mask` has them, once shifted down. */
typedef struct tn_cpu_field {
    int word;
    int shift;
    uint32_t mask;
} tn_cpu_field;

static inline int tn_cpu_low_bits(int bits) {
    return bits < 4 ? 2 : bits < 8 ? 4 : 8;
}

static inline tn_cpu_field tn_cpu_field_of(int bits, int quad, bool high) {
    const int low = tn_cpu_low_bits(bits);
    const int width = high ? bits - low : low;
    return (tn_cpu_field){high * low + quad * width / 8, quad * width % 8,
                          ((1u << width) - 1) * 0x01010101};
}

static inline bool tn_cpu_has_quads(tn_format format) {
    return tn_is_quantised(format) && tn_codes_of(format) != TN_CODES_E4M3;
}

/* Of the run that starts at `column`. */
static inline bool tn_cpu_has_outer(tn_format format, int32_t column) {
    return tn_outers_in(format, column + 1) > column / TN_OUTER_RUN;
}

/* For one row. */
static inline int32_t tn_cpu_factor_bytes(tn_format format) {
    return TN_DIVIDE_UP(tn_scale_bits(format) + tn_shift_bits(format), 8);
}

size_t tn_cpu_coded_band_bytes(tn_format format, int32_t columns);

/* Stores `count` rows as the band's from `first` on. */
void tn_cpu_pack_codes(char *band, tn_format format, int32_t columns, tn_coded rows, int32_t first,
                       int32_t count);

/* Built once for each instruction set. These products hold a few columns of a band in registers
 * while all of a row group's rows go by, so a group has up to TN_CPU_CODED_GROUP_ROWS. They take
 * whole bands only, and never accumulate. */
typedef struct tn_cpu_coded_routines {
    void (*add_row)(float *out, const char *band, int32_t row, tn_format format, int32_t columns);
    tn_cpu_product products[TN_CPU_PRODUCT_KINDS]; /* the native one needs quads */
    tn_cpu_product two_terms; /* the native one, on the rounded input and on what that left over */
} tn_cpu_coded_routines;

extern const tn_cpu_coded_routines tn_cpu_portable_coded_routines;
extern const tn_cpu_coded_routines tn_cpu_avx2_coded_routines; /* the rest only on x86-64 */
extern const tn_cpu_coded_routines tn_cpu_avx2_vnni_coded_routines;
extern const tn_cpu_coded_routines tn_cpu_avx512_coded_routines;
extern const tn_cpu_coded_routines tn_cpu_avx512_vnni_coded_routines;

#endif
