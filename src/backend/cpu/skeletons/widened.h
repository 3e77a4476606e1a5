/* Quantised weights as float32: in a product with float32 input, and in an embedding's lookup. */
#ifndef TN_CPU_SKELETONS_WIDENED_H
#define TN_CPU_SKELETONS_WIDENED_H

#include "backend/cpu/skeletons/held.h"

typedef enum code_class {
    INTEGERS,
    TABLED,
    FLOATS,
} code_class;

typedef struct widener {
    code_class class;
    int bits;
    float center;
    const float *table;
    int group_shift; /* from a column of a block to its group there */
} widener;

static inline widener widener_of(tn_format format) {
    const tn_codes codes = tn_codes_of(format);
    const code_class class = codes <= TN_CODES_UINT8    ? INTEGERS
                             : tn_cpu_has_quads(format) ? TABLED
                                                        : FLOATS;
    const int bits = tn_code_bits(codes);
    return (widener){class, bits, (float)(1 << (bits - 1)),
                     class == TABLED ? tn_code_table(codes) : NULL,
                     __builtin_ctz(tn_group_of(format))};
}

/* Reads TILE_DEPTH columns of a block from `first` on, for a vector's worth of rows. The weights
 * are `out` times what is returned. */
INLINE vec widen(vec out[TILE_DEPTH], widener how, block from, int first, int row) {
    const vec scale = from.groups[first >> how.group_shift].scales[row / LANES];
    const vec offset = from.groups[first >> how.group_shift].offsets[row / LANES];
    UNROLLED for (int i = 0; i < TILE_DEPTH; i++) {
        if (how.class == FLOATS) {
            out[i] = vec_load_e4m3(from.codes + (first + i) * BAND + row);
            continue;
        }
        const vec_bits code = read_quad(from.codes, how.bits, first / 4 + i / 4, row) >> i % 4 * 8;
        out[i] = how.class == TABLED
                     ? vec_look_up(how.table, code)
                     : vec_fma(vec_from_ints((vec_ints)(code & 0xff)), scale, offset);
    }
    return how.class == INTEGERS ? vec_of(1) : how.class == TABLED ? scale : scale * E4M3_UNIT;
}

UNSANITIZED INLINE void multiply_widened_tile(widener how, const tn_cpu_operands *operands,
                                              block from, int32_t column, int first) {
    const int32_t rows = operands->rows;
    vec weights[TILE_VECTORS][TILE_DEPTH];
    vec scales[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        scales[v] = widen(weights[v], how, from, column & (BLOCK - 1), first + v * LANES);
    }
    const float *in = operands->input + word_at(rows, 0, column);
    ROLLED for (int32_t row = 0; row < rows; row++, in += CHUNK) {
        vec dots[TILE_VECTORS];
        UNROLLED for (int i = 0; i < TILE_DEPTH; i++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                dots[v] =
                    i ? vec_fma(weights[v][i], vec_of(in[i]), dots[v]) : weights[v][i] * in[i];
            }
        }
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            float *sum = operands->sums + word_at(rows, 0, first + v * LANES) + row * CHUNK;
            vec_store(sum, vec_fma(dots[v], scales[v], vec_load(sum)));
        }
    }
}

UNSANITIZED INLINE void multiply_widened_if(code_class class, widener how,
                                            const tn_cpu_operands *operands) {
    if (how.class != class) {
        return;
    }
    how.class = class;                     /* now a constant */
    const tn_cpu_operands own = *operands; /* which no store can be taken to change */
    band_reader reader = start_reading(own.band, own.format, own.words, how.center);
    run_factors factors;
    clear_sums(own.sums, own.rows);
    for (int32_t column = 0; column < own.words; column += BLOCK) {
        fetch_block(&own, column);
        const block from = next_block(&reader, factors, column);
        ROLLED for (int at = 0; at < BLOCK; at += TILE_DEPTH) {
            ROLLED for (int first = 0; first < BAND; first += TILE_VECTORS * LANES) {
                multiply_widened_tile(how, &own, from, column + at, first);
            }
        }
    }
}

UNSANITIZED static void multiply_widened(const tn_cpu_operands *operands) {
    const widener how = widener_of(operands->format);
    multiply_widened_if(INTEGERS, how, operands);
    multiply_widened_if(TABLED, how, operands);
    multiply_widened_if(FLOATS, how, operands);
}

static void add_coded_row(float *out, const char *band, int32_t row, tn_format format,
                          int32_t columns) {
    const widener how = widener_of(format);
    band_reader reader = start_reading(band, format, columns, how.center);
    run_factors factors;
    for (int32_t column = 0; column < columns; column += BLOCK) {
        const block from = next_block(&reader, factors, column);
        ROLLED for (int at = 0; at < BLOCK; at += TILE_DEPTH) {
            vec weights[TILE_DEPTH];
            const vec scale = widen(weights, how, from, at, row / LANES * LANES);
            for (int i = 0; i < TILE_DEPTH; i++) {
                out[column + at + i] += weights[i][row % LANES] * scale[row % LANES];
            }
        }
    }
}

#endif
