/* A weight as a back end receives it: a matrix to be read by rows, wherever those are stored. */
#ifndef TN_FORMAT_WEIGHT_H
#define TN_FORMAT_WEIGHT_H

#include "format/seeded.h"

/* The rows of a stored matrix that is not plain floats, as its container's importer reads them. An
 * importer puts this first in a struct of its own. Any number of threads may read at once. What a
 * family binds as a vector has a row for each number. */
typedef struct tn_source {
    /* In a quantised format it has the first, and in a float format the second. */
    void (*read_codes)(tn_coded out, const struct tn_source *source, size_t first_row, size_t rows);
    void (*read_floats)(void *out, const struct tn_source *source, size_t first_row, size_t rows);
    /* Takes what only those rows and earlier ones need out of the resident set. May be NULL. */
    void (*release)(const struct tn_source *source, size_t first_row, size_t rows);
    /* NULL, or for each column that `read_codes` gives, the matrix's own number for it. So columns
     * that share factors can be neighbours. */
    const int32_t *order;
} tn_source;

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
    const tn_source *source; /* in place of `data`, if it is not NULL */
    bool is_copy;            /* `data` is in no mapped file, and must not be released */
    int32_t first_row;       /* in the weight; the builder fills it in */
    tn_format rounded;       /* if this is a quantised format, its floats are wanted in it */
} tn_weight_part;

static inline tn_format tn_wanted_format(const tn_weight_part *part) {
    return tn_is_quantised(part->rounded) ? part->rounded : part->format;
}

/* The one that all are wanted in, or else that all are stored in, or else TN_F32. */
tn_format tn_common_format(const tn_weight_part *parts, int32_t count);

bool tn_have_same_order(const tn_weight_part *a, const tn_weight_part *b, int32_t columns);

/* How a program uses a weight, so that a back end can choose its layout. A tied embedding is both
 * a table and a matrix. */
typedef enum tn_weight_use {
    TN_USE_VECTOR = 1,   /* a norm's weight or a bias: [rows, 1] */
    TN_USE_TABLE = 2,    /* rows are looked up */
    TN_USE_MATRIX = 4,   /* [out, in] of a linear op */
    TN_USE_GATED = 8,    /* the matrix is gate rows, then as many up rows */
    TN_USE_EXPERTS = 16, /* in place of TN_USE_MATRIX: one matrix for each expert */
    TN_USE_ORDER = 32,   /* with TN_USE_VECTOR: numbers of columns, which are no parameters */
} tn_weight_use;

typedef struct tn_weight {
    int32_t rows;
    int32_t columns;
    /* That of all its parts; or TN_F32, which holds any; or, over floats, one that tn_quantise_row
     * makes of them as they are read. */
    tn_format format;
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

static inline size_t tn_weight_bytes(const tn_weight *weight) {
    return (size_t)weight->rows * tn_format_bytes(weight->format, (size_t)weight->columns);
}

/* Whether it is all one number that no checkpoint holds, as for a norm that has no weight. */
static inline bool tn_weight_is_constant(const tn_weight *weight) {
    return weight->part_count == 0 && weight->seeded.reach == 0;
}

static inline tn_format tn_weight_stored_format(const tn_weight *weight) {
    return weight->adjusted ? weight->parts[0].format : weight->format;
}

/* Writes `rows` rows from `first_row` on to `out`, row-major, in a float format: the weight's own,
 * or TN_F32. A quantised weight's columns are in its source's order, here as in its codes. Any
 * number of threads may read at once. `room` has tn_weight_room bytes, and is aligned for floats.
 */
void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows, void *room);

/* The same for a quantised weight. */
void tn_weight_read_codes(tn_coded out, const tn_weight *weight, int32_t first_row, int32_t rows,
                          void *room);

/* A vector needs none. */
static inline size_t tn_weight_room(int32_t columns) {
    return (size_t)columns * 8 + 16;
}

/* Takes those rows' mapped pages out of the resident set, once they have been copied. A transposed
 * part is released with its last row. */
void tn_weight_release(const tn_weight *weight, int32_t first_row, int32_t rows);

#endif
