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
    /* Of the integers in each half, then of them all. */
    int32_t sums[3];
    float float_sums[3];
} rounded_block;

_Static_assert(sizeof(rounded_block) <= TN_CPU_LINE, "a block fits a chunk");

enum {
    ENCODED_BLOCKS = 16, /* at a time */
};

/* Sizes are compared as bits, so that a NaN is the greatest, and reaches the output. */
static inline float greatest_size(const float *numbers) {
    int32_t greatest = 0;
    ROLLED for (int i = 0; i < BLOCK; i++) {
        const int32_t size = (int32_t)(tn_bits_from_float(numbers[i]) & INT32_MAX);
        greatest = TN_MAX(greatest, size);
    }
    return TN_MAX(0x1p-100f, tn_float_from_bits(greatest));
}

/* Returns the sum of the first half's integers, plus 2^16 times that of the second's. */
static inline int32_t round_block(char *out, const float *numbers, float inverse) {
    const vec rounder = vec_of(0x1.8p23f); /* a sum with it has no bits for a fraction */
    vec_bits sums = {0};
    UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
        const vec_bits integers =
            (vec_bits)(vec_load(numbers + at) * inverse + rounder) - (vec_bits)rounder;
        vec_store_bytes(out + at, integers);
        sums += integers << (at < BLOCK / 2 ? 0 : 16);
    }
    UNROLLED for (int level = 0; level < __builtin_ctz(LANES); level++) {
        sums += (vec_bits)vec_exchange((vec)sums, 1 << level);
    }
    return (int32_t)sums[0];
}

/* In passes, since a block's steps all wait for one another, and too few blocks would overlap. */
static void encode_bytes(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t first = 0; first < chunks; first += ENCODED_BLOCKS) {
        const int32_t count = TN_MIN(chunks - first, ENCODED_BLOCKS);
        float sizes[ENCODED_BLOCKS];
        float inverses[ENCODED_BLOCKS];
        int32_t sums[ENCODED_BLOCKS];
        ROLLED for (int32_t i = 0; i < count; i++) {
            sizes[i] = greatest_size(row + (first + i) * BLOCK);
        }
        ROLLED for (int32_t i = 0; i < count; i++) {
            inverses[i] = INT8_MAX / sizes[i];
        }
        ROLLED for (int32_t i = 0; i < count; i++) {
            sums[i] = round_block((char *)(out + (first + i) * stride), row + (first + i) * BLOCK,
                                  inverses[i]);
        }
        ROLLED for (int32_t i = 0; i < count; i++) {
            rounded_block *rounded = (rounded_block *)(out + (first + i) * stride);
            const int32_t low = (int16_t)sums[i];
            const int32_t high = (int32_t)(((int64_t)sums[i] - low) >> 16);
            const int32_t own[] = {low, high, low + high};
            rounded->scale = sizes[i] / INT8_MAX;
            UNROLLED for (int part = 0; part < 3; part++) {
                rounded->sums[part] = own[part];
                rounded->float_sums[part] = (float)own[part];
            }
        }
    }
}

/* A block takes two chunks, and the second has what rounding left over of the first. */
static void encode_two_terms(float *out, size_t stride, const float *row, int32_t chunks) {
    for (int32_t chunk = 0; chunk < chunks; chunk += 2, row += BLOCK, out += 2 * stride) {
        encode_bytes(out, stride, row, 1);
        const rounded_block *rounded = (const rounded_block *)out;
        const int8_t *integers = (const int8_t *)rounded->quads;
        float rest[BLOCK];
        ROLLED for (int i = 0; i < BLOCK; i++) {
            rest[i] = row[i] - (float)integers[i] * rounded->scale;
        }
        encode_bytes(out + stride, stride, rest, 1);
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

INLINE int planes_of(levels kind) {
    return plane_bits(kind) ? 2 : 1;
}

UNSANITIZED INLINE plane_tables tables_of(levels kind, tn_codes codes) {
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

/* A block's levels in one plane, for a vector's worth of the band's rows from `row` on. */
INLINE void read_plane(vec_bits out[QUADS], levels kind, const plane_tables *tables, int plane,
                       const char *codes, int row) {
    const int bits = plane_bits(kind);
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        const vec_bits four = read_quad(codes, kind.bits, quad, row);
        out[quad] = kind.steps ? vec_look_up_bytes(tables->levels[plane], four)
                    : bits     ? four >> plane * bits & 0x0f0f0f0f
                               : four;
    }
}

INLINE int sum_index(int group, int groups) {
    return groups > 1 ? group : 2;
}

/* Over one of the `groups` equal parts of a block, with `zero` taken from each level. */
INLINE vec_ints dot_plane(levels kind, const vec_bits quads[QUADS], int zero,
                          const rounded_block *in, int group, int groups) {
    const int count = QUADS / groups;
    const int highest = plane_bits(kind) ? (1 << plane_bits(kind)) - 1 : kind.highest;
    const vec_ints start = -zero * in->sums[sum_index(group, groups)] + (vec_ints){0};
    return vec_dot_bytes(start, quads + group * count, in->quads + group * count, count, highest);
}

INLINE vec input_sum(const rounded_block *in, int group, int groups) {
    return vec_of(in->float_sums[sum_index(group, groups)]);
}

INLINE float level_size(levels kind) {
    return 1 / (float)TN_MAX(kind.steps, 1);
}

/* A lone row has nothing to hold a tile for, so it takes a vector's planes together. */
UNSANITIZED INLINE void multiply_lone_vector(float *sums, levels kind, const plane_tables *tables,
                                             int groups, block from, const rounded_block *in,
                                             int v) {
    const int planes = planes_of(kind);
    vec_ints dots[MOST_BLOCK_GROUPS] = {0};
    UNROLLED for (int plane = 0; plane < planes; plane++) {
        vec_bits quads[QUADS];
        read_plane(quads, kind, tables, plane, from.codes, v * LANES);
        UNROLLED for (int group = 0; group < groups; group++) {
            dots[group] +=
                dot_plane(kind, quads, 0, in, group, groups) * (1 << plane * plane_bits(kind));
        }
    }
    vec total = vec_of(0);
    UNROLLED for (int group = 0; group < groups; group++) {
        const vec offset = from.groups[group].offsets[v];
        const vec sum = input_sum(in, group, groups);
        total = vec_fma(vec_from_ints(dots[group]), from.groups[group].scales[v] * level_size(kind),
                        group ? vec_fma(offset, sum, total) : offset * sum);
    }
    vec_store(sums + v * LANES, vec_fma(total, vec_of(in->scale), vec_load(sums + v * LANES)));
}

/* If the format is `centred`, having no shift, the integer sums start from what its offsets would
 * add, which saves a multiplication. */
UNSANITIZED INLINE void multiply_plane(levels kind, const plane_tables *tables, int plane,
                                       int groups, bool centred, const tn_cpu_operands *operands,
                                       block from, const float *input, int first) {
    const float unit = (float)(1 << plane * plane_bits(kind)) * level_size(kind);
    const int zero = centred && plane == 0 ? kind.middle : 0;
    vec_bits quads[TILE_VECTORS][QUADS];
    vec scales[TILE_VECTORS][MOST_BLOCK_GROUPS];
    vec offsets[TILE_VECTORS][MOST_BLOCK_GROUPS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        read_plane(quads[v], kind, tables, plane, from.codes, first + v * LANES);
        UNROLLED for (int group = 0; group < groups; group++) {
            scales[v][group] = from.groups[group].scales[first / LANES + v] * unit;
            offsets[v][group] = from.groups[group].offsets[first / LANES + v];
        }
    }
    const int32_t rows = operands->rows;
    float *sums = operands->sums + word_at(rows, 0, first);
    ROLLED for (int32_t row = 0; row < rows; row++, input += CHUNK, sums += CHUNK) {
        const rounded_block *in = (const rounded_block *)input;
        vec totals[TILE_VECTORS];
        UNROLLED for (int group = 0; group < groups; group++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                const vec dot = vec_from_ints(dot_plane(kind, quads[v], zero, in, group, groups));
                const vec scale = scales[v][group];
                totals[v] = group ? vec_fma(dot, scale, totals[v]) : dot * scale;
                if (plane == 0 && !centred) {
                    totals[v] = vec_fma(offsets[v][group], input_sum(in, group, groups), totals[v]);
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

UNSANITIZED INLINE void multiply_blocks(levels kind, int groups, const tn_cpu_operands *operands) {
    const tn_cpu_operands own = *operands; /* which no store can be taken to change */
    const plane_tables tables = tables_of(kind, tn_codes_of(own.format));
    const int planes = planes_of(kind);
    const int32_t columns = own.words * (BLOCK / CHUNK);
    const bool centred = kind.steps || tn_shift_of(own.format) == TN_SHIFT_NONE;
    const float *input = own.input;
    band_reader reader =
        start_reading(own.band, own.format, columns, (float)kind.middle * level_size(kind));
    run_factors factors;
    clear_sums(own.sums, own.rows);
    for (int32_t column = 0; column < columns; column += BLOCK, input += own.rows * CHUNK) {
        fetch_block(&own, column);
        const block from = next_block(&reader, factors, column);
        if (own.rows == 1) {
            ROLLED for (int v = 0; v < BAND_VECTORS; v++) {
                multiply_lone_vector(own.sums, kind, &tables, groups, from,
                                     (const rounded_block *)input, v);
            }
            continue;
        }
        ROLLED for (int first = 0; first < BAND; first += TILE_VECTORS * LANES) {
            UNROLLED for (int plane = 0; plane < planes; plane++) {
                if (centred) {
                    multiply_plane(kind, &tables, plane, groups, true, &own, from, input, first);
                } else {
                    multiply_plane(kind, &tables, plane, groups, false, &own, from, input, first);
                }
            }
        }
    }
}

INLINE void multiply_levels(levels kind, const tn_cpu_operands *operands) {
    if (tn_group_of(operands->format) < BLOCK) {
        multiply_blocks(kind, MOST_BLOCK_GROUPS, operands);
    } else {
        multiply_blocks(kind, 1, operands);
    }
}

UNSANITIZED static double exercise_bytes(int32_t rounds) {
    volatile uint32_t unknown = 0;
    vec_bits codes[QUADS];
    uint32_t input[QUADS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        codes[quad] = unknown + (vec_bits){0};
    }
    vec_ints seen = {0};
    for (int32_t round = 0; round < rounds; round++) {
        UNROLLED for (int quad = 0; quad < QUADS; quad++) {
            input[quad] = (uint32_t)round;
        }
        seen ^= vec_dot_bytes((vec_ints){0}, codes, input, QUADS, 15);
    }
    unknown = (uint32_t)vec_sum(vec_from_ints(seen));
    return (double)rounds * BLOCK * LANES;
}

#endif
