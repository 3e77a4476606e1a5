/* A row group times a band, in register tiles: the one loop under the products of float weights,
 * of any number of rows, and attention. Each layout compiles it with its own reader. */
#ifndef TN_CPU_SKELETONS_PRODUCT_H
#define TN_CPU_SKELETONS_PRODUCT_H

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

enum {
    BAND = TN_CPU_BAND,
    CHUNK = TN_CPU_CHUNK,
    BAND_VECTORS = BAND / LANES,
    /* Registers hold the sums, a step's weights, an input and a reader's constant. */
    ONE_PASS_ROWS = TN_MAX((REGISTERS - 2) / BAND_VECTORS - 1, 1),
    EXERCISED_SUMS = REGISTERS * 3 / 4,
};

_Static_assert((int)GROUP_ROWS <= (int)TN_CPU_MAX_GROUP_ROWS, "buffers hold a whole row group");

typedef struct tile_reader {
    int step_words; /* of the input, that meet one step of a band; it divides a chunk */
    int step_bytes;
    /* What meets the step's word `word`, for a vector's worth of the band's rows from `row` on. */
    vec (*read)(const char *step, int word, int row);
    vec (*multiply_add)(vec weights, vec input, vec sum);
} tile_reader;

/* Where word `at` of a row is, in a row group. */
INLINE size_t word_at(int32_t rows, int32_t row, int32_t at) {
    return ((size_t)at / CHUNK * rows + row) * CHUNK + (size_t)at % CHUNK;
}

/* A tile is `vectors` vectors' worth of the band's rows from `first` on. Its sizes are constants
 * wherever this is compiled, so the arrays are registers. */
UNSANITIZED INLINE void multiply_step(tile_reader reader, vec sums[][BAND_VECTORS],
                                      const char *step, const float *in, int first, int rows,
                                      int vectors) {
    UNROLLED for (int word = 0; word < reader.step_words; word++) {
        vec weights[BAND_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            weights[v] = reader.read(step, word, first + v * LANES);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            const vec input = vec_of(in[row * CHUNK + word]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[row][v] = reader.multiply_add(weights[v], input, sums[row][v]);
            }
        }
    }
}

UNSANITIZED INLINE void multiply_tile(tile_reader reader, const tn_cpu_operands *operands,
                                      int first, int rows, int vectors) {
    const int tiles = BAND_VECTORS / vectors; /* each fetches a share of what is ahead */
    const size_t step_stride = operands->step_stride;
    const size_t ahead_stride = operands->ahead_stride / tiles;
    const char *step = operands->band;
    const char *ahead = operands->ahead + operands->ahead_stride *
                                              (operands->words / reader.step_words) * first / BAND;
    float *out = operands->sums + word_at(rows, 0, first);

    vec sums[GROUP_ROWS][BAND_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] =
                operands->accumulate ? vec_load(out + word_at(rows, row, v * LANES)) : vec_of(0);
        }
    }
    const float *chunk = operands->input;
    for (int32_t left = operands->words; left > 0; left -= CHUNK, chunk += rows * CHUNK) {
        const float *end = chunk + TN_MIN(left, CHUNK);
        ROLLED for (const float *in = chunk; in < end; in += reader.step_words) {
            UNROLLED for (int at = 0; at < reader.step_bytes / tiles; at += TN_CPU_LINE) {
                __builtin_prefetch(ahead + at, 0, 2);
            }
            multiply_step(reader, sums, step, in, first, rows, vectors);
            step += step_stride;
            ahead += ahead_stride;
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec_store(out + word_at(rows, row, v * LANES), sums[row][v]);
        }
    }
}

/* Takes the whole band at once if the registers allow, or else a chunk's width of it. */
INLINE void multiply_if_rows(tile_reader reader, const tn_cpu_operands *operands, int rows) {
    if (rows > GROUP_ROWS || rows != operands->rows) {
        return;
    }
    if (rows <= ONE_PASS_ROWS && operands->part == TN_CPU_WHOLE_BAND) {
        multiply_tile(reader, operands, 0, rows, BAND_VECTORS);
        return;
    }
    const int start = operands->part == TN_CPU_SECOND_HALF ? CHUNK : 0;
    const int end = operands->part == TN_CPU_FIRST_HALF ? CHUNK : BAND;
    ROLLED for (int first = start; first < end; first += CHUNK) {
        multiply_tile(reader, operands, first, rows, CHUNK / LANES);
    }
}

INLINE void multiply_with(tile_reader reader, const tn_cpu_operands *operands) {
    multiply_if_rows(reader, operands, 1);
    multiply_if_rows(reader, operands, 2);
    multiply_if_rows(reader, operands, 3);
    multiply_if_rows(reader, operands, 4);
    multiply_if_rows(reader, operands, 5);
    multiply_if_rows(reader, operands, 6);
    multiply_if_rows(reader, operands, 7);
    multiply_if_rows(reader, operands, 8);
    multiply_if_rows(reader, operands, 9);
    multiply_if_rows(reader, operands, 10);
    multiply_if_rows(reader, operands, 11);
    multiply_if_rows(reader, operands, TN_CPU_MAX_GROUP_ROWS);
}

/* Returns how many words were multiplied. */
UNSANITIZED INLINE double exercise_with(tile_reader reader, int32_t rounds) {
    volatile float unknown = 1;
    const vec factor = vec_of(unknown);
    vec sums[EXERCISED_SUMS];
    UNROLLED for (int i = 0; i < EXERCISED_SUMS; i++) {
        sums[i] = vec_of(unknown);
    }
    for (int32_t round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < EXERCISED_SUMS; i++) {
            sums[i] = reader.multiply_add(sums[i], factor, sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < EXERCISED_SUMS; i++) {
        unknown = vec_sum(sums[i]);
    }
    return (double)rounds * EXERCISED_SUMS * LANES;
}

/* What every widened product shares: its input stays float32. */

UNSANITIZED static inline vec multiply_add_floats(vec weights, vec input, vec sum) {
    return vec_fma(weights, input, sum);
}

static void encode_floats(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t chunk = 0; chunk < chunks; chunk++) {
        memcpy(out + chunk * stride, row + chunk * CHUNK, CHUNK * sizeof(float));
    }
}

UNSANITIZED static double exercise_floats(int32_t rounds) {
    return exercise_with((tile_reader){.multiply_add = multiply_add_floats}, rounds);
}

#define WIDENED_PRODUCT(multiply_function)                                                         \
    {                                                                                              \
        .word_columns = 1, .multiply_adds_a_cycle = MULTIPLY_ADDS_A_CYCLE,                         \
        .encode = encode_floats, .multiply = (multiply_function), .exercise = exercise_floats,     \
    }

#endif
