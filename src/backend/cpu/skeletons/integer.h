/* The product of quantised weights by integer dot products, with the input rounded to 8 bits.
 *
 * A code stands for an unsigned integer, its *level*. Levels that are too high for the dot product
 * are cut into two *planes* of bits, which are multiplied in turn. Offsets and zero points meet the
 * sum of the input's numbers, outside the dot product. */
#ifndef TN_CPU_SKELETONS_INTEGER_H
#define TN_CPU_SKELETONS_INTEGER_H

#include <math.h>

#include "backend/cpu/skeletons/held.h"

/* A block of one row of the input, which takes a chunk. */
typedef struct __attribute__((may_alias)) rounded_block {
    uint32_t quads[QUADS];
    float scale;
    float sum; /* of the integers */
    float half_sums[2];
} rounded_block;

_Static_assert(sizeof(rounded_block) <= TN_CPU_LINE, "a block fits a chunk");

/* Sizes are compared as bits, so that a NaN is the greatest, and reaches the output. */
static void encode_bytes(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t chunk = 0; chunk < chunks; chunk++, row += BLOCK, out += stride) {
        int32_t greatest = 0;
        ROLLED for (int i = 0; i < BLOCK; i++) {
            const int32_t size = (int32_t)(tn_bits_from_float(row[i]) & INT32_MAX);
            greatest = TN_MAX(greatest, size);
        }
        const float size = TN_MAX(0x1p-100f, tn_float_from_bits(greatest));
        const float inverse = INT8_MAX / size;
        int8_t integers[BLOCK];
        ROLLED for (int i = 0; i < BLOCK; i++) {
            /* This sum has no bits for a fraction, so its lowest are the nearest integer. */
            integers[i] = (int8_t)tn_bits_from_float(row[i] * inverse + 0x1.8p23f);
        }
        int32_t sums[2] = {0, 0};
        UNROLLED for (int half = 0; half < 2; half++) {
            ROLLED for (int i = 0; i < BLOCK / 2; i++) {
                sums[half] += (uint8_t)(integers[half * BLOCK / 2 + i] ^ 0x80);
            }
            sums[half] -= 0x80 * BLOCK / 2;
        }
        rounded_block *block = (rounded_block *)out;
        memcpy(block->quads, integers, sizeof integers);
        block->scale = size / INT8_MAX;
        block->sum = (float)(sums[0] + sums[1]);
        block->half_sums[0] = (float)sums[0];
        block->half_sums[1] = (float)sums[1];
    }
}

/* level = value * steps + middle. These are constants wherever a product is compiled. */
typedef struct levels {
    int bits;  /* of a code */
    int steps; /* 0 if a code is its own level */
    int middle;
    int highest;
} levels;

#define OWN_LEVELS(bits) ((levels){bits, 0, 1 << ((bits)-1), (1 << (bits)) - 1})

typedef struct plane_tables {
    uint8_t levels[2][16];
} plane_tables;

/* 0 if there is only one plane. */
INLINE int plane_bits(levels kind) {
    return kind.highest <= HIGHEST_DOT_CODE ? 0 : kind.highest > UINT8_MAX ? 7 : 4;
}

INLINE plane_tables tables_of(levels kind, tn_codes codes) {
    plane_tables out = {0};
    const float *values = kind.steps ? tn_code_table(codes) : NULL;
    const int bits = plane_bits(kind);
    for (int code = 0; kind.steps && code < 16; code++) {
        const int level = (int)(values[code] * (float)kind.steps + ((float)kind.middle + 0.5f));
        out.levels[0][code] = (uint8_t)(bits ? level & ((1 << bits) - 1) : level);
        out.levels[1][code] = (uint8_t)(level >> bits);
    }
    return out;
}

typedef struct integer_tile {
    vec_bits quads[TILE_VECTORS][QUADS];
    vec scales[TILE_VECTORS][MOST_BLOCK_GROUPS];
    vec offsets[TILE_VECTORS][MOST_BLOCK_GROUPS];
} integer_tile;

INLINE void unpack_tile(integer_tile *out, levels kind, const plane_tables *tables, int plane,
                        int groups, const char *codes, const block_factors *factors, int first) {
    const int bits = plane_bits(kind);
    const float unit = (float)(1 << plane * bits) / (float)TN_MAX(kind.steps, 1);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        UNROLLED for (int quad = 0; quad < QUADS; quad++) {
            const vec_bits four = read_quad(codes, kind.bits, quad, first + v * LANES);
            out->quads[v][quad] = kind.steps ? vec_look_up_bytes(tables->levels[plane], four)
                                  : bits     ? four >> plane * bits & 0x0f0f0f0f
                                             : four;
        }
        UNROLLED for (int group = 0; group < groups; group++) {
            out->scales[v][group] = factors->scales[group][first / LANES + v] * unit;
            out->offsets[v][group] = factors->offsets[group][first / LANES + v];
        }
    }
}

INLINE void multiply_integer_tile(const integer_tile *tile, int highest, int groups, bool offsets,
                                  float *sums, const float *input, int32_t rows) {
    const int quads = QUADS / groups;
    ROLLED for (int32_t row = 0; row < rows; row++, input += CHUNK, sums += CHUNK) {
        const rounded_block *in = (const rounded_block *)input;
        vec totals[TILE_VECTORS];
        UNROLLED for (int group = 0; group < groups; group++) {
            const float sum = groups > 1 ? in->half_sums[group] : in->sum;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                const vec dot = vec_from_ints(vec_dot_bytes(
                    tile->quads[v] + group * quads, in->quads + group * quads, quads, highest));
                const vec scale = tile->scales[v][group];
                totals[v] = group ? vec_fma(dot, scale, totals[v]) : dot * scale;
                if (offsets) {
                    totals[v] = vec_fma(tile->offsets[v][group], vec_of(sum), totals[v]);
                }
            }
        }
        const vec scale = vec_of(in->scale);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            float *sum = sums + word_at(rows, 0, v * LANES);
            vec_store(sum, vec_fma(totals[v], scale, vec_load(sum)));
        }
    }
}

INLINE void multiply_integer_block(levels kind, const plane_tables *tables, int groups,
                                   const tn_cpu_operands *operands, const char *codes,
                                   const block_factors *factors, int32_t column) {
    const int bits = plane_bits(kind);
    const int planes = bits ? 2 : 1;
    const float *input = operands->input + (size_t)column / BLOCK * operands->rows * CHUNK;
    ROLLED for (int first = 0; first < BAND; first += TILE_VECTORS * LANES) {
        UNROLLED for (int plane = 0; plane < planes; plane++) {
            integer_tile tile;
            unpack_tile(&tile, kind, tables, plane, groups, codes, factors, first);
            multiply_integer_tile(&tile, bits ? (1 << bits) - 1 : kind.highest, groups, plane == 0,
                                  operands->sums + word_at(operands->rows, 0, first), input,
                                  operands->rows);
        }
    }
}

INLINE void multiply_levels(levels kind, const tn_cpu_operands *operands) {
    const tn_cpu_operands own = *operands; /* which no store can be taken to change */
    const plane_tables tables = tables_of(kind, tn_codes_of(own.format));
    const float center = (float)kind.middle / (float)TN_MAX(kind.steps, 1);
    block_reader reader = {own.format, own.band, own.band, NULL};
    block_factors factors;
    clear_sums(own.sums, own.rows);
    for (int32_t column = 0; column < own.words * (BLOCK / CHUNK); column += BLOCK) {
        fetch_block(&own, column);
        read_block(&reader, &factors, column, kind.bits, center);
        if (tn_group_of(own.format) < BLOCK) {
            multiply_integer_block(kind, &tables, 2, &own, reader.codes, &factors, column);
        } else {
            multiply_integer_block(kind, &tables, 1, &own, reader.codes, &factors, column);
        }
    }
}

UNSANITIZED static double exercise_bytes(int32_t rounds) {
    volatile uint32_t unknown[QUADS] = {0};
    vec_bits codes[QUADS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        codes[quad] = unknown[quad] + (vec_bits){0};
    }
    vec_ints sum = {0};
    for (int32_t round = 0; round < rounds; round++) {
        const uint32_t word = unknown[0];
        const uint32_t input[QUADS] = {word, word, word, word, word, word, word, word};
        sum ^= vec_dot_bytes(codes, input, QUADS, 15);
    }
    unknown[0] = (uint32_t)vec_sum(vec_from_ints(sum));
    return (double)rounds * BLOCK * LANES;
}

#endif
