/* A row group times panels, in register tiles: the one loop under matrix-vector products,
 * matrix-matrix products and attention. Each layout compiles it with its own reader. */
#ifndef TN_CPU_SKELETONS_PRODUCT_H
#define TN_CPU_SKELETONS_PRODUCT_H

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

enum {
    PANEL = TN_CPU_PANEL,
    PANEL_VECTORS = PANEL / LANES,
    MAX_TILE_PANELS = 4,
    MAX_TILE_VECTORS = MAX_TILE_PANELS * PANEL_VECTORS,
    EXERCISED_SUMS = REGISTERS * 3 / 4,
};

_Static_assert((int)GROUP_ROWS <= (int)TN_CPU_MAX_GROUP_ROWS, "buffers hold a whole row group");

typedef struct tile_reader {
    int step_words; /* of the input, that meet one step of a panel; it divides a chunk */
    /* What meets the step's word `word`, for a vector's worth of the panel's rows from `row` on. */
    vec (*read)(const char *step, int word, int row);
    vec (*multiply_add)(vec weights, vec input, vec sum);
} tile_reader;

/* The sizes are constants wherever this is compiled, so its arrays are registers. */
INLINE void multiply_tile(tile_reader reader, const tn_cpu_operands *operands, int32_t first_panel,
                          int rows, int panels) {
    const int vectors = panels * PANEL_VECTORS;
    const size_t panel_stride = operands->panel_stride;
    const size_t step_stride = operands->step_stride;
    const size_t ahead_stride = operands->ahead_stride;
    const char *step = operands->panels + first_panel * panel_stride;
    const char *ahead = operands->ahead + first_panel * panel_stride;
    float *out = operands->sums + first_panel * rows * PANEL;

    vec sums[GROUP_ROWS * MAX_TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        sums[i] = operands->accumulate ? vec_load(out + i * LANES) : vec_of(0);
    }
    const float *chunk = operands->input;
    for (int32_t left = operands->words; left > 0; left -= PANEL, chunk += rows * PANEL) {
        const float *end = chunk + TN_MIN(left, PANEL);
        _Pragma("GCC unroll 1") for (const float *in = chunk; in < end; in += reader.step_words) {
            UNROLLED for (int panel = 0; panel < panels; panel++) {
                __builtin_prefetch(ahead + panel * panel_stride, 0, 2);
            }
            UNROLLED for (int word = 0; word < reader.step_words; word++) {
                vec weights[MAX_TILE_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    weights[v] = reader.read(step + v / PANEL_VECTORS * panel_stride, word,
                                             v % PANEL_VECTORS * LANES);
                }
                UNROLLED for (int row = 0; row < rows; row++) {
                    const vec input = vec_of(in[row * PANEL + word]);
                    UNROLLED for (int v = 0; v < vectors; v++) {
                        const int i =
                            (v / PANEL_VECTORS * rows + row) * PANEL_VECTORS + v % PANEL_VECTORS;
                        sums[i] = reader.multiply_add(weights[v], input, sums[i]);
                    }
                }
                /* Reading a step again is cheaper than the registers to keep it in. */
                __asm__("" : "+r"(step));
            }
            step += step_stride;
            ahead += ahead_stride;
        }
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        vec_store(out + i * LANES, sums[i]);
    }
}

/* Covers as many of the panels from `*done` on as tiles of this size can, if the size is good. */
INLINE void multiply_tiles(tile_reader reader, const tn_cpu_operands *operands, int32_t *done,
                           int rows, int panels) {
    const int vectors = panels * PANEL_VECTORS;
    const int registers = rows * vectors + (rows > 1 ? vectors : 1) + 2;
    if (registers <= REGISTERS || panels == 1) {
        for (; *done + panels <= operands->panel_count; *done += panels) {
            multiply_tile(reader, operands, *done, rows, panels);
        }
    }
}

INLINE void multiply_if_rows(tile_reader reader, const tn_cpu_operands *operands, int rows) {
    if (rows <= GROUP_ROWS && rows == operands->rows) {
        int32_t done = 0;
        multiply_tiles(reader, operands, &done, rows, MAX_TILE_PANELS);
        multiply_tiles(reader, operands, &done, rows, 2);
        multiply_tiles(reader, operands, &done, rows, 1);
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
INLINE double exercise_with(tile_reader reader, int32_t rounds) {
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

static inline vec multiply_add_floats(vec weights, vec input, vec sum) {
    return vec_fma(weights, input, sum);
}

static void encode_floats(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t chunk = 0; chunk < chunks; chunk++) {
        memcpy(out + chunk * stride, row + chunk * PANEL, PANEL * sizeof(float));
    }
}

static double exercise_floats(int32_t rounds) {
    return exercise_with((tile_reader){.multiply_add = multiply_add_floats}, rounds);
}

#define WIDENED_PRODUCT(multiply_function)                                                         \
    {                                                                                              \
        .word_columns = 1, .multiply_adds_a_cycle = MULTIPLY_ADDS_A_CYCLE,                         \
        .encode = encode_floats, .multiply = (multiply_function), .exercise = exercise_floats,     \
    }

#endif
