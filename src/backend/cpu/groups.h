/* Rows as the row groups that a product takes, and how those meet a weight's bands. */
#ifndef TN_CPU_GROUPS_H
#define TN_CPU_GROUPS_H

#include "backend/cpu/device.h"

/* Rows in nearly equal groups, one after another. */
typedef struct tn_cpu_groups {
    const tn_cpu_routines *routines;
    const tn_cpu_product *product;
    float *words;
    int32_t columns;
    int32_t chunks; /* in a row */
    int32_t rows;
    int32_t count;
    bool one_pass; /* over a band, for them all */
} tn_cpu_groups;

/* What is done to a row of the input before it is encoded. */
typedef struct tn_cpu_prologue {
    tn_cpu_norm norm;
    const float *order; /* or NULL */
} tn_cpu_prologue;

enum {
    TN_CPU_MOST_SUMS =
        TN_CPU_BAND * TN_MAX((int)TN_CPU_MAX_GROUP_ROWS, (int)TN_CPU_CODED_GROUP_ROWS),
};

static inline int32_t tn_cpu_group_rows(const tn_cpu_device *device, tn_format format) {
    return tn_is_quantised(format) ? TN_CPU_CODED_GROUP_ROWS : device->routines->group_rows;
}

static inline int32_t tn_cpu_one_pass_rows(const tn_cpu_device *device, tn_format format) {
    return tn_is_quantised(format) ? TN_CPU_CODED_GROUP_ROWS : device->routines->one_pass_rows;
}

static inline int32_t tn_cpu_row_chunks(const tn_cpu_product *product, int32_t columns) {
    return TN_DIVIDE_UP(columns, product->word_columns * TN_CPU_CHUNK);
}

static inline size_t tn_cpu_row_words(const tn_cpu_product *product, int32_t columns) {
    return (size_t)tn_cpu_row_chunks(product, columns) * TN_CPU_CHUNK;
}

/* The floats of a row that is about to be encoded, and of its copy before it is put in order. */
static inline size_t tn_cpu_padded_floats(const tn_cpu_product *product, int32_t columns) {
    return 2 * tn_cpu_row_words(product, columns) * product->word_columns;
}

static inline tn_cpu_groups tn_cpu_groups_of(const tn_cpu_device *device,
                                             const tn_cpu_product *product, tn_format format,
                                             float *words, int32_t rows, int32_t columns) {
    return (tn_cpu_groups){
        .routines = device->routines,
        .product = product,
        .words = words,
        .columns = columns,
        .chunks = tn_cpu_row_chunks(product, columns),
        .rows = rows,
        .count = TN_DIVIDE_UP(rows, tn_cpu_group_rows(device, format)),
        .one_pass = rows <= tn_cpu_one_pass_rows(device, format),
    };
}

static inline int32_t tn_cpu_group_start(const tn_cpu_groups *groups, int32_t group) {
    return tn_cpu_cut(groups->rows, groups->count, group);
}

/* Prepares a row by way of `padded`, if it needs that, and stores it in the group that has the rows
 * from `first` to before `end`. */
static inline void tn_cpu_encode_row(const tn_cpu_groups *groups, int32_t first, int32_t end,
                                     int32_t row, const float *in, const tn_cpu_prologue *prologue,
                                     float *padded) {
    const size_t words = (size_t)groups->chunks * TN_CPU_CHUNK;
    const size_t floats = words * groups->product->word_columns;
    if (prologue->norm.kind != TN_NORM_NONE || prologue->order ||
        floats > (size_t)groups->columns) {
        float *normed = prologue->order ? padded + floats : padded;
        groups->routines->normalize(normed, in, groups->columns, &prologue->norm);
        for (int32_t i = 0; prologue->order && i < groups->columns; i++) {
            padded[i] = normed[(int32_t)prologue->order[i]];
        }
        memset(padded + groups->columns, 0, (floats - groups->columns) * sizeof(float));
        in = padded;
    }
    groups->product->encode(groups->words + first * words + (row - first) * TN_CPU_CHUNK,
                            (size_t)(end - first) * TN_CPU_CHUNK, in, groups->chunks);
}

/* For the group that has the rows from `first` to before `end`. They fetch nothing ahead. */
static inline tn_cpu_operands tn_cpu_operands_of(float *sums, const tn_cpu_groups *groups,
                                                 int32_t first, int32_t end,
                                                 const tn_cpu_weight *weight, int32_t band) {
    return (tn_cpu_operands){
        .sums = sums,
        .input = groups->words + (size_t)first * groups->chunks * TN_CPU_CHUNK,
        .band = weight->data + band * weight->band_bytes,
        .step_stride = weight->step_bytes,
        .rows = end - first,
        .words = TN_DIVIDE_UP(groups->columns, groups->product->word_columns),
        .ahead = weight->data + band * weight->band_bytes,
        .format = weight->format,
    };
}

/* A lone pass over a band fetches just ahead of itself. Several share the next band among them. */
static inline void tn_cpu_look_ahead(tn_cpu_operands *operands, const tn_cpu_groups *groups,
                                     const tn_cpu_weight *weight, int32_t pass, int32_t passes) {
    const size_t near = 8 << 10; /* any nearer, and prefetches get in the way of the hardware's */
    const size_t next = weight->band_bytes + weight->band_bytes * pass / passes;
    operands->ahead = operands->band + (groups->one_pass ? near : next);
    operands->ahead_stride = TN_DIVIDE_UP(operands->step_stride, passes);
}

/* What `finish` will touch. A residual is usually in the output's place. */
static inline void tn_cpu_fetch_epilogue(const tn_cpu_epilogue *epilogue, int32_t first_row,
                                         int32_t rows, int32_t band) {
    const int32_t columns = epilogue->gated ? TN_CPU_BAND / 2 : TN_CPU_BAND;
    for (size_t row = first_row; row < (size_t)first_row + rows; row++) {
        tn_cpu_fetch(epilogue->output + row * epilogue->stride + band * columns, columns);
    }
    for (int32_t half = 0; epilogue->bias && half <= epilogue->gated; half++) {
        tn_cpu_fetch(epilogue->bias + half * epilogue->width + band * columns, columns);
    }
}

#endif
