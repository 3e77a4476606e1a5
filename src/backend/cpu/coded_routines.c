/* Gives each kind of code its inner loop. It is compiled once for each instruction set, with
 * TN_CPU_ROUTINES as the name of the result. */
#include "backend/cpu/skeletons/integer.h"
#include "backend/cpu/skeletons/widened.h"

#define INTEGER_PRODUCT(name, kind)                                                                \
    UNSANITIZED static void name(const tn_cpu_operands *operands) {                                \
        multiply_levels(kind, operands);                                                           \
    }

INTEGER_PRODUCT(multiply_uint2, OWN_LEVELS(2))
INTEGER_PRODUCT(multiply_uint3, OWN_LEVELS(3))
INTEGER_PRODUCT(multiply_uint4, OWN_LEVELS(4))
INTEGER_PRODUCT(multiply_uint5, OWN_LEVELS(5))
INTEGER_PRODUCT(multiply_uint6, OWN_LEVELS(6))
INTEGER_PRODUCT(multiply_uint8, OWN_LEVELS(8))
INTEGER_PRODUCT(multiply_e2m1, ((levels){4, 2, 12, 24}))
INTEGER_PRODUCT(multiply_iq4, ((levels){4, 1, 128, 255}))
/* Values within 1, in 14 bits. FP4's are multiples of 1/192, so they stay exact, and NF4's are off
 * by less than float16 would make the greater ones. */
INTEGER_PRODUCT(multiply_fractions, ((levels){4, 42 * 192, 8192, 16383}))

static void multiply_integers(const tn_cpu_operands *operands) {
    static void (*const by_codes[TN_CODES_COUNT])(const tn_cpu_operands *) = {
        [TN_CODES_UINT2] = multiply_uint2,   [TN_CODES_UINT3] = multiply_uint3,
        [TN_CODES_UINT4] = multiply_uint4,   [TN_CODES_UINT5] = multiply_uint5,
        [TN_CODES_UINT6] = multiply_uint6,   [TN_CODES_UINT8] = multiply_uint8,
        [TN_CODES_E2M1] = multiply_e2m1,     [TN_CODES_IQ4] = multiply_iq4,
        [TN_CODES_NF4] = multiply_fractions, [TN_CODES_FP4] = multiply_fractions,
    };
    by_codes[tn_codes_of(operands->format)](operands);
}

/* As they are stored, the terms are a group of twice the rows, so the band is unpacked once. */
static void multiply_two_terms(const tn_cpu_operands *operands) {
    _Alignas(TN_CPU_LINE) float sums[2 * TN_CPU_CODED_GROUP_ROWS * BAND];
    tn_cpu_operands terms = *operands;
    terms.sums = sums;
    terms.rows *= 2;
    terms.words /= 2;
    multiply_integers(&terms);
    const size_t count = (size_t)operands->rows * CHUNK;
    for (size_t half = 0; half < BAND / CHUNK; half++) {
        const float *first = sums + 2 * half * count;
        for (size_t at = 0; at < count; at += LANES) {
            vec_store(operands->sums + half * count + at,
                      vec_load(first + at) + vec_load(first + count + at));
        }
    }
}

const tn_cpu_coded_routines TN_CPU_ROUTINES = {
    .add_row = add_coded_row,
    .products[TN_CPU_WIDENED] = WIDENED_PRODUCT(multiply_widened),
    .products[TN_CPU_NATIVE] =
        {
            .word_columns = BLOCK / CHUNK,
            .multiply_adds_a_cycle = BYTE_DOT_GAIN * MULTIPLY_ADDS_A_CYCLE,
            .encode = encode_bytes,
            .multiply = multiply_integers,
            .exercise = exercise_bytes,
        },
    .two_terms =
        {
            .word_columns = BLOCK / CHUNK / 2,
            /* More than half the speed, since the terms share the unpacking. */
            .multiply_adds_a_cycle = BYTE_DOT_GAIN * MULTIPLY_ADDS_A_CYCLE * 2 / 3,
            .encode = encode_two_terms,
            .multiply = multiply_two_terms,
        },
};
