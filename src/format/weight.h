/* A weight as a back end receives it: a matrix to be read by rows, wherever those are stored. */
#ifndef TN_FORMAT_WEIGHT_H
#define TN_FORMAT_WEIGHT_H

#include <stdbool.h>

#include "base/random.h"
#include "format/format.h"

#define TN_MAX_WEIGHT_PARTS 3

/* A run of a weight's rows: one tensor of a mapped file. */
typedef struct tn_weight_part {
    const void *data; /* need not be aligned */
    tn_format format;
    int32_t rows;
    bool transposed; /* stored as [columns, rows] */
} tn_weight_part;

/* Element i, in row-major order, is tn_seeded_value(i), rounded to the weight's format. */
typedef struct tn_seeded {
    uint64_t seed;
    float center;
    float reach;
} tn_seeded;

/* How a program uses a weight, so that a back end can choose its layout. A tied embedding is both
 * a table and a matrix. */
typedef enum tn_weight_use {
    TN_USE_VECTOR = 1, /* a norm's weight or a bias: [rows, 1] */
    TN_USE_TABLE = 2,  /* rows are looked up */
    TN_USE_MATRIX = 4, /* [out, in] of a linear op */
    TN_USE_GATED = 8,  /* the matrix is gate rows, then as many up rows */
} tn_weight_use;

typedef struct tn_weight {
    int32_t rows;
    int32_t columns;
    tn_format format; /* holds every part exactly */
    unsigned uses;
    int32_t part_count; /* stacked by rows; 0: the weight is `seeded` */
    tn_weight_part parts[TN_MAX_WEIGHT_PARTS];
    tn_seeded seeded;
} tn_weight;

/* Uniform within `reach` of `center`. Exact for any way of fusing the arithmetic, as long as
 * `reach` is a power of two. */
static inline TN_HOST_DEVICE float tn_seeded_value(tn_seeded seeded, uint64_t index) {
    const int32_t steps = (int32_t)(tn_random(seeded.seed, index) >> 48) - 32768;
    return seeded.center + (float)steps * (seeded.reach / 32768);
}

static inline size_t tn_weight_bytes(const tn_weight *weight) {
    return tn_format_bytes(weight->format, (size_t)weight->rows * (size_t)weight->columns);
}

/* Writes `rows` rows from `first_row` on to `out`, row-major, in `format`: the weight's own, or
 * TN_F32. Any number of threads may read at once. */
void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows);

/* Takes those rows' mapped pages out of the resident set, once they have been copied. A transposed
 * part is released with its last row. */
void tn_weight_release(const tn_weight *weight, int32_t first_row, int32_t rows);

#endif
