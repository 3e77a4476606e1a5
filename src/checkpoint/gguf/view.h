/* A stored tensor, or a part of one, with what llama.cpp's converter did to it undone. */
#ifndef TN_GGUF_VIEW_H
#define TN_GGUF_VIEW_H

#include "checkpoint/gguf/header.h"

/* From `start` on, runs of `unit` that are wanted in the order [outer, inner] are stored in the
 * order [inner, outer], again and again. With no `unit`, nothing has moved. */
typedef struct tn_gguf_swap {
    int64_t outer;
    int64_t inner;
    int64_t unit;
    int64_t start;
} tn_gguf_swap;

typedef enum tn_gguf_change {
    TN_GGUF_SAME,
    TN_GGUF_PLUS_ONE,
    TN_GGUF_MINUS_EXP,
} tn_gguf_change;

typedef struct tn_gguf_view {
    bool is_vector;    /* each number is a row */
    int64_t first_row; /* added to the number of each stored row */
    tn_gguf_swap rows;
    tn_gguf_swap columns;
    tn_gguf_change change; /* of a vector in F32 */
} tn_gguf_view;

/* The caller has checked that the view lies within the tensor. NULL if memory is short. */
const tn_source *tn_gguf_source(const tn_gguf_tensor *stored, tn_gguf_view view, tn_arena *arena);

#endif
