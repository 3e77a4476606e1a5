/* A model as a back end sees it: a flat list of coarse ops over numbered values.
 *
 * A value is a [rows, width] array. It has a row for each of a step's tokens or, after a linear op
 * that gathers, for each of the step's outputs. Weights, values and rotary tables are named by
 * their index, and TN_NONE is none. src/backend/ref defines exactly what each op computes.
 */
#ifndef TN_PROGRAM_H
#define TN_PROGRAM_H

#include "format/weight.h"

#define TN_NONE (-1)
#define TN_MAX_HEAD_SIZE 256

typedef struct tn_value {
    int32_t width;
    bool per_output; /* else per token */
    /* Must be held in float32: the residual stream and the logits. So these, and only these, come
     * from an embed op, have or are a residual, or feed a norm or a sample op. A back end may hold
     * the others in 16 bits. */
    bool precise;
    int32_t buffer; /* values that are never live together share one */
} tn_value;

/* Room for values of one kind. An op's output shares a buffer with none of its inputs, except that
 * a linear op that does not gather may write over its residual. */
typedef struct tn_value_buffer {
    int32_t width; /* of its widest value; a narrower one's rows are packed closer */
    bool per_output;
    bool precise;
} tn_value_buffer;

typedef enum tn_norm_kind {
    TN_NORM_NONE,
    TN_NORM_RMS,  /* x / sqrt(mean(x^2) + epsilon) * weight */
    TN_NORM_LAYER /* the same on x - mean(x), plus bias */
} tn_norm_kind;

typedef struct tn_norm {
    tn_norm_kind kind;
    int32_t weight;
    int32_t bias; /* of a layer norm only */
    float epsilon;
} tn_norm;

typedef enum tn_activation {
    TN_ACTIVATION_NONE,
    TN_ACTIVATION_SILU,
    TN_ACTIVATION_GELU,
    TN_ACTIVATION_GELU_TANH,
    TN_ACTIVATION_RELU
} tn_activation;

/* output = table[token] + positions[position] */
typedef struct tn_embed {
    int32_t table;
    int32_t positions; /* or TN_NONE */
} tn_embed;

/* y = weight * norm(input) + bias
 * output = residual + activation(y), or, if gated,
 * output = residual + activation(first half of y) * second half of y */
typedef struct tn_linear {
    int32_t weight;
    int32_t bias; /* or TN_NONE */
    tn_norm norm;
    tn_activation activation;
    bool gated;
    int32_t residual; /* a value, or TN_NONE */
    bool gathers;     /* output i comes from row outputs[i].row of the input and the residual */
} tn_linear;

/* Element i < size / 2 of a head and element i + size / 2 turn together, by the float32 product
 * position * frequencies[i], and are multiplied by `scale`. The rest of the head is left alone. */
typedef struct tn_rotary {
    int32_t size;
    float scale;
    float frequencies[2][TN_MAX_HEAD_SIZE / 2]; /* by the sequence's `rotary_table` */
} tn_rotary;

/* An input row is the query heads, the key heads, then the value heads. Each query and key head is
 * normed, then rotated. Keys and values are written to the sequence's pages. Then the query at
 * position p attends to positions up to p, and above p - window if there is a window. Query head h
 * uses KV head h / (heads / kv_heads). An output row is [heads, head_size]. */
typedef struct tn_attention {
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;  /* even, and at most TN_MAX_HEAD_SIZE */
    int32_t window;     /* or 0 */
    float scale;        /* of the scores */
    tn_norm query_norm; /* RMS over each head, or none */
    tn_norm key_norm;
    int32_t rotary;    /* or TN_NONE */
    int32_t kv_offset; /* the sum of 2 * kv_heads * head_size over the attention ops before it */
} tn_attention;

typedef enum tn_op_kind {
    TN_OP_EMBED,
    TN_OP_LINEAR,
    TN_OP_ATTENTION,
    TN_OP_SAMPLE, /* picks a token from each row of logits: see backend/sampling.h */
    TN_OP_KIND_COUNT
} tn_op_kind;

typedef struct tn_op {
    tn_op_kind kind;
    int32_t input;  /* TN_NONE for embed */
    int32_t output; /* TN_NONE for sample */
    union {
        tn_embed embed;
        tn_linear linear;
        tn_attention attention;
    };
} tn_op;

typedef struct tn_program {
    tn_op *ops;
    tn_value *values;
    tn_value_buffer *buffers;
    tn_weight *weights;
    tn_rotary *rotaries;
    int32_t op_count;
    int32_t value_count;
    int32_t buffer_count;
    int32_t weight_count;
    int32_t rotary_count;
    int32_t kv_width;   /* numbers that one token keeps in the cache, over all layers */
    int32_t vocabulary; /* rows of the embedding */
    int32_t result;     /* the value made last: a language model's logits */
    /* A sequence longer than this uses rotary table 1 for all its tokens (LongRoPE); 0: never. */
    int32_t rotary_switch;
} tn_program;

void tn_program_free(tn_program *program);
const char *tn_op_kind_name(tn_op_kind kind);
const char *tn_norm_name(tn_norm_kind kind);
const char *tn_activation_name(tn_activation activation);

/* The value that the op adds its result to, or TN_NONE. */
static inline int32_t tn_op_residual(const tn_op *op) {
    return op->kind == TN_OP_LINEAR ? op->linear.residual : TN_NONE;
}

/* Whether the op runs once for each output rather than for each token. */
static inline bool tn_op_is_per_output(const tn_program *program, const tn_op *op) {
    return program->values[op->output != TN_NONE ? op->output : op->input].per_output;
}

#endif
