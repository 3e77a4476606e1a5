/* What every product by the bfloat16 dot instruction shares: a word of its input is two columns. */
#ifndef TN_CPU_SKELETONS_PAIRS_H
#define TN_CPU_SKELETONS_PAIRS_H

#include "backend/cpu/skeletons/product.h"

#ifdef HAS_BF16_DOT
UNSANITIZED static inline vec multiply_add_pairs(vec weights, vec input, vec sum) {
    return vec_dot_bf16(weights, input, sum);
}

static void encode_pairs(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t chunk = 0; chunk < chunks; chunk++) {
        for (int word = 0; word < CHUNK; word += LANES) {
            const float *in = row + 2 * (chunk * CHUNK + word);
            vec_store(out + chunk * stride + word,
                      vec_round_bf16(vec_load(in), vec_load(in + LANES)));
        }
    }
}

UNSANITIZED static double exercise_pairs(int32_t rounds) {
    return 2 * exercise_with((tile_reader){.multiply_add = multiply_add_pairs}, rounds);
}

#define PAIRED_PRODUCT(multiply_function)                                                          \
    {                                                                                              \
        .word_columns = 2, .multiply_adds_a_cycle = 2 * MULTIPLY_ADDS_A_CYCLE,                     \
        .encode = encode_pairs, .multiply = (multiply_function), .exercise = exercise_pairs,       \
    }
#endif

#endif
