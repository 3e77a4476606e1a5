/* A weight as a back end receives it: a matrix to be read by rows, wherever those are stored. */
#ifndef TN_FORMAT_WEIGHT_H
#define TN_FORMAT_WEIGHT_H

#include <stdbool.h>

#include "base/random.h"
#include "format/format.h"

/* A run of a weight's rows, from one matrix of a mapped file. */
typedef struct tn_weight_part {
    const void *data; /* need not be aligned */
    tn_format format;
    int32_t rows;
    /* Its rows are those of the matrix from `first_stored` on: all of them if `run` is 0, else the
     * first `run` of every `stride`. */
    int32_t first_stored;
    int32_t run;
    int32_t stride;
    int32_t transposed_rows; /* if not 0, the matrix is stored as [columns, transposed_rows] */
    const uint8_t *scales;   /* of MXFP4, whose `data` is then the codes alone */
    int32_t first_row;       /* in the weight; the builder fills it in */
} tn_weight_part;

/* Element i, in row-major order, is tn_seeded_value(i), rounded to the weight's format. In MXFP4,
 * block i is tn_seeded_block(i). */
typedef struct tn_seeded {
    uint64_t seed;
    float center;
    float reach;
} tn_seeded;

/* How a program uses a weight, so that a back end can choose its layout. A tied embedding is both
 * a table and a matrix. */
typedef enum tn_weight_use {
    TN_USE_VECTOR = 1,   /* a norm's weight or a bias: [rows, 1] */
    TN_USE_TABLE = 2,    /* rows are looked up */
    TN_USE_MATRIX = 4,   /* [out, in] of a linear op */
    TN_USE_GATED = 8,    /* the matrix is gate rows, then as many up rows */
    TN_USE_EXPERTS = 16, /* in place of TN_USE_MATRIX: one matrix for each expert */
} tn_weight_use;

typedef struct tn_weight {
    int32_t rows;
    int32_t columns;
    tn_format format; /* holds every part exactly */
    unsigned uses;
    int32_t part_count; /* stacked by rows; 0: the weight is `seeded` */
    const tn_weight_part *parts;
    tn_seeded seeded;
    int32_t matrices; /* with TN_USE_EXPERTS: how many, equally tall, lie one below another */
    /* A float32 vector may be read as `factor` times what is stored, plus `offset`. */
    bool adjusted;
    float factor;
    float offset;
} tn_weight;

/* Uniform within `reach` of `center`. Exact for any way of fusing the arithmetic, as long as
 * `reach` is a power of two. */
static inline TN_HOST_DEVICE float tn_seeded_value(tn_seeded seeded, uint64_t index) {
    const int32_t steps = (int32_t)(tn_random(seeded.seed, index) >> 48) - 32768;
    return seeded.center + (float)steps * (seeded.reach / 32768);
}

/* Any codes, at one of two scales that give about the spread of tn_seeded_value. */
static inline TN_HOST_DEVICE tn_mxfp4_block tn_seeded_block(tn_seeded seeded, uint64_t index) {
    uint32_t reach;
    memcpy(&reach, &seeded.reach, sizeof reach);
    const uint64_t codes[] = {tn_random(seeded.seed, 3 * index),
                              tn_random(seeded.seed, 3 * index + 1)};
    tn_mxfp4_block block;
    block.scale = (uint8_t)((reach >> 23) - 2 - tn_random(seeded.seed, 3 * index + 2) % 2);
    memcpy(block.codes, codes, sizeof codes);
    return block;
}

static inline size_t tn_weight_bytes(const tn_weight *weight) {
    return tn_format_bytes(weight->format, (size_t)weight->rows * (size_t)weight->columns);
}

/* Whether it is all one number that no checkpoint holds, as for a norm that has no weight. */
static inline bool tn_weight_is_constant(const tn_weight *weight) {
    return weight->part_count == 0 && weight->seeded.reach == 0;
}

static inline tn_format tn_weight_stored_format(const tn_weight *weight) {
    return weight->adjusted ? weight->parts[0].format : weight->format;
}

/* Writes `rows` rows from `first_row` on to `out`, row-major, in `format`: the weight's own, or
 * TN_F32. Any number of threads may read at once. */
void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows);

/* Takes those rows' mapped pages out of the resident set, once they have been copied. A transposed
 * part is released with its last row. */
void tn_weight_release(const tn_weight *weight, int32_t first_row, int32_t rows);

#endif
