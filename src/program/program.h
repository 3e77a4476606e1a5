/* A model as a back end sees it: a flat list of coarse ops over numbered values.
 *
 * A value is a [rows, width] array. It has a row for each of a step's tokens or, after a linear op
 * that gathers, for each of the step's outputs. Weights, values and rotary tables are named by
 * their index, and TN_NONE is none. src/backend/ref defines exactly what each op computes.
 */
#ifndef TN_PROGRAM_H
#define TN_PROGRAM_H

#include "base/memory.h"
#include "format/weight.h"

#define TN_NONE (-1)
#define TN_MAX_HEAD_SIZE 512
#define TN_MAX_TWO_WAY_HEAD 128
#define TN_MAX_EXPERTS 1024   /* routed ones */
#define TN_MAX_ROUTES 32      /* of a token, the shared expert's included */
#define TN_MAX_DELTA_SIZE 128 /* of a key or value head */
#define TN_MAX_DELTA_TAPS 4
#define TN_MERGE_NORM_UNIT 8 /* a norm over part of a row covers a multiple of this */

#define TN_COLUMN_UNIT 8 /* an op that makes part of a value starts at a multiple of this */

/* What a sequence keeps from step to step lies in three stores, each of numbered, equal items. */
typedef enum tn_store {
    TN_STORE_PAGES,        /* KV of the attention ops that have no window */
    TN_STORE_WINDOW_PAGES, /* KV of those that have one */
    TN_STORE_STATES,       /* of the delta ops, after some number of tokens */
    TN_STORE_COUNT
} tn_store;

typedef struct tn_value {
    int32_t width;
    bool per_output; /* else per token */
    /* Must be held in float32: the residual stream, routers' scores and the logits. A back end may
     * hold the others in 16 bits. */
    bool precise;
    bool kept;      /* to be read after the step, though ops follow the one that makes it */
    int32_t buffer; /* values that are never live together share one */
} tn_value;

/* Room for values of one kind. An op's output shares a buffer with none of its inputs, except that
 * a linear op that does not gather may write over its residual, and a feed op does over its input.
 */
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
    TN_ACTIVATION_RELU,
    TN_ACTIVATION_SIGMOID,
    TN_ACTIVATION_SOFT_CAP, /* limit * tanh(x / limit) */
    /* Only with a gate: g * sigmoid(1.702 g) of g = min(x, limit), and what that multiplies is
     * first clamped to within the limit, then raised by 1. */
    TN_ACTIVATION_CLAMPED_SILU
} tn_activation;

/* output = scale * table[token] + positions[position] */
typedef struct tn_embed {
    int32_t table;
    int32_t positions; /* or TN_NONE */
    float scale;
} tn_embed;

/* y = weight * norm(input) + bias
 * output = residual + activation(y), or, if gated,
 * output = residual + activation(first half of y) * second half of y
 *
 * With an `order`, the weight's column j meets column order[j] of the normed input. */
typedef struct tn_linear {
    int32_t weight;
    int32_t bias; /* or TN_NONE */
    tn_norm norm;
    tn_activation activation;
    float limit; /* of the activation */
    bool gated;
    bool gathers;     /* output i comes from row outputs[i].row of the input and the residual */
    int32_t residual; /* a value, or TN_NONE */
    int32_t order;    /* a vector, or TN_NONE */
    /* Neighbouring ops with no gate or residual may each make some of one value's columns, from
     * left to right. Each may spoil the columns past its own. */
    int32_t first_column;
} tn_linear;

#define TN_AXES 3

/* Element i < size / 2 of a head and element i + size / 2 turn together, by the float32 product
 * of frequencies[i] and the row's place on axis axes[i], and are multiplied by `scale`. The rest of
 * the head is left alone. */
typedef struct tn_rotary {
    int32_t size;
    float scale;
    float frequencies[2][TN_MAX_HEAD_SIZE / 2]; /* by the sequence's `rotary_table` */
    uint8_t axes[TN_MAX_HEAD_SIZE / 2];
    /* Only in a two-way op: each half of the `size` elements has its pairs within itself. */
    bool halved;
} tn_rotary;

/* Pair i is this element, and the one tn_rotary_distance past it. */
TN_SHARED int32_t tn_rotary_element(const tn_rotary *rotary, int32_t pair) {
    return rotary->halved && pair >= rotary->size / 4 ? pair + rotary->size / 4 : pair;
}

TN_SHARED int32_t tn_rotary_distance(const tn_rotary *rotary) {
    return rotary->size / (rotary->halved ? 4 : 2);
}

/* What an attention op's input has after the query heads. Any further columns are passed over. */
typedef enum tn_kv_source {
    TN_KV_OWN,       /* the key heads, then the value heads */
    TN_KV_KEYS_ONLY, /* the key heads, which before their norm are the value heads too */
    TN_KV_SHARED     /* nothing: it reads what an earlier op wrote at the same `kv_offset` */
} tn_kv_source;

/* Each head is normed, and each query and key head then rotated. Keys and values are written to
 * the sequence's pages. Then the query at position p attends to positions up to p, and above
 * p - window if there is a window. Query head h uses KV head h / (heads / kv_heads). An output row
 * is [heads, head_size]. With `sees_ahead`, a query attends as far as its place's `ahead` past p.
 *
 * A two-way op has the same fields but keeps no KV: its sequences start at position 0 and are
 * whole. A query attends to all its sequence, or to the positions less than `window` from its own.
 * It has its own keys and values, and no sinks or soft cap, and `narrow_kv` does not concern it.
 *
 * With the program's `narrow_kv`, each query and key head is also mixed after it is rotated: every
 * run of n = tn_mixing_run(head_size) numbers x becomes y[i] = the sum of
 * (-1)^(the bits set in i & j) * x[j] / sqrt(n). That keeps the scores, and spreads the few large
 * channels that keys have over all. Each key and value head, the newest too, is then kept as a
 * scale, which is its largest magnitude / 127 as bfloat16, and the nearest multiples of that. A NaN
 * spoils its whole head. */
typedef struct tn_attention {
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;  /* even, and at most TN_MAX_HEAD_SIZE */
    int32_t window;     /* or 0 */
    float scale;        /* of the scores, */
    float soft_cap;     /* which then become soft_cap * tanh(score / soft_cap), unless this is 0 */
    tn_norm query_norm; /* RMS over each head, or none */
    tn_norm key_norm;
    tn_norm value_norm;
    int32_t rotary; /* or TN_NONE */
    int32_t sinks;  /* or TN_NONE: for each head, one more score in the softmax, with no value */
    tn_kv_source source;
    bool sees_ahead;
    int32_t kv_offset; /* the sum of tn_kv_width over the ops that write to its store before it */
} tn_attention;

/* A feed-forward that is a mixture. Each row picks the `top_k` of its first `routed` scores, and of
 * equals the earlier; whatever the scores, NaN too, it picks that many different experts. A pick
 * weighs its softmax, among the picks if `renormalises` and else among the routed, times its scale.
 * A shared expert is number `routed`: every row picks it, and it weighs the sigmoid of its score.
 *
 * y = up[expert] * norm(input) + up_bias[expert], and `inner` is y gated as in a linear op
 * output = residual + the weighted sum of (down[expert] * inner + down_bias[expert]) */
typedef struct tn_experts {
    int32_t scores; /* a precise value, routed + shared wide */
    int32_t routed; /* with `top_k`, may be 0 if there is a shared expert */
    int32_t top_k;
    int32_t shared; /* 0 or 1 */
    bool renormalises;
    int32_t scales;  /* by routed expert, or TN_NONE */
    tn_norm norm;    /* RMS */
    int32_t up;      /* [experts, 2 * inner, width] */
    int32_t down;    /* [experts, width, inner] */
    int32_t up_bias; /* both, or neither, are TN_NONE */
    int32_t down_bias;
    int32_t up_order; /* as in a linear op, for each expert; or TN_NONE */
    int32_t down_order;
    tn_activation activation;
    float limit;
    int32_t residual; /* a value, or TN_NONE */
} tn_experts;

/* Gated DeltaNet. An input row is the query heads, the key heads and the value heads, which are its
 * channels; then z, as wide as the values; then b and a, which have a number for each value head.
 *
 * A channel becomes the SiLU of the sum of taps[channel, t] * (its input at position
 * p - tap_count + 1 + t), with zeros before position 0. Each query and key head is then divided by
 * sqrt(its sum of squares + 1e-6), and a query also by sqrt(key_size). Value head h uses key head
 * h / (value_heads / key_heads), and has a [key_size, value_size] matrix S that starts at zero:
 *
 * S *= exp(-exp(log_rates[h]) * softplus(a[h] + time_biases[h]))
 * S += k * (sigmoid(b[h]) * (v - S^T k))^T
 * output head = norm(S^T q) * SiLU(z head) */
typedef struct tn_delta {
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_size; /* both are even, and at most TN_MAX_DELTA_SIZE */
    int32_t value_size;
    int32_t tap_count;
    int32_t taps; /* these three are vectors */
    int32_t log_rates;
    int32_t time_biases;
    tn_norm norm;         /* RMS over each head */
    int32_t state_offset; /* the sum of tn_delta_state_width over the delta ops before it */
} tn_delta;

/* y = norm(input), or, if there is an `other`, y = sum_norm(norm(input) + other_norm(other))
 * output = scale * (residual + y)
 *
 * Norms are RMS or none, and each takes every run of `norm_width` columns by itself; `norm` may be
 * a layer norm of the whole row if there is no `other`. If the input is per output and the residual
 * per token, the residual's rows are gathered. */
typedef struct tn_merge {
    tn_norm norm;
    int32_t norm_width;
    int32_t other; /* a value, or TN_NONE */
    tn_norm other_norm;
    tn_norm sum_norm;
    int32_t residual; /* a value, or TN_NONE */
    float scale;
} tn_merge;

/* output[i] = input[i] * activation(gates[first_column + i]). If the input is per output and the
 * gates per token, their rows are gathered. */
typedef struct tn_gate {
    int32_t gates; /* a value */
    int32_t first_column;
    tn_activation activation; /* one with no limit */
} tn_gate;

/* Takes in numbers from the host: x is the step's given[row] + first_column.
 * output = x, or input + x if it `adds`; or, in a row that is given nothing, the input or zeros.
 *
 * No later op reads the input, so a plan for steps that give nothing leaves out an op with one. */
typedef struct tn_feed {
    int32_t first_column;
    bool adds;
} tn_feed;

/* output = input + the sum of weights[i] * table[rows[i]] over the row's entry in the step's
 * `lookups`. The input may be TN_NONE. */
typedef struct tn_lookup {
    int32_t table;
} tn_lookup;

/* Makes a row for each output, from the rows that end at outputs[i].row: the mean of its `span` of
 * them, or `joins` of them side by side. Rows before the step's first stand for that. */
typedef struct tn_pooling {
    int32_t joins; /* or 0 */
} tn_pooling;

/* output[i] = (input[i] - shifts[i]) * scales[i], raised to lows[i] and lowered to highs[i].
 * All four are vectors. */
typedef struct tn_adjust {
    int32_t shifts;
    int32_t scales;
    int32_t lows; /* either pair may be TN_NONE */
    int32_t highs;
} tn_adjust;

typedef enum tn_op_kind {
    TN_OP_EMBED,
    TN_OP_LINEAR,
    TN_OP_ATTENTION,
    TN_OP_EXPERTS,
    TN_OP_DELTA,
    TN_OP_MERGE,
    TN_OP_GATE,
    TN_OP_TWO_WAY, /* its fields are `attention` */
    TN_OP_FEED,
    TN_OP_LOOKUP,
    TN_OP_POOL,
    TN_OP_ADJUST,
    TN_OP_SAMPLE, /* picks a token from each row of logits: see backend/sampling.h */
    TN_OP_KIND_COUNT
} tn_op_kind;

typedef struct tn_op {
    tn_op_kind kind;
    int32_t input;  /* TN_NONE for embed, and maybe for feed and lookup */
    int32_t output; /* TN_NONE for sample */
    union {
        tn_embed embed;
        tn_linear linear;
        tn_attention attention;
        tn_experts experts;
        tn_delta delta;
        tn_merge merge;
        tn_gate gate;
        tn_feed feed;
        tn_lookup lookup;
        tn_pooling pool;
        tn_adjust adjust;
    };
} tn_op;

typedef struct tn_value_list {
    const int32_t *values;
    int32_t count;
} tn_value_list;

/* In one part of a program that was cut: ops that run with none of the other part's in between. */
typedef struct tn_segment {
    int32_t first_op;
    int32_t op_count;
    tn_value_list takes; /* from the other part, before it runs */
    tn_value_list gives; /* to the other part, afterwards */
} tn_segment;

typedef struct tn_program {
    tn_op *ops;
    tn_value *values;
    tn_value_buffer *buffers;
    tn_weight *weights;
    tn_rotary *rotaries;
    tn_arena arena; /* holds the weights' parts */
    int32_t op_count;
    int32_t value_count;
    int32_t buffer_count;
    int32_t weight_count;
    int32_t rotary_count;
    /* Over all ops: the numbers that one token keeps in a page of each kind, and the float32
     * numbers in a state. Any of them may be 0. */
    int32_t store_widths[TN_STORE_COUNT];
    int32_t window;      /* the longest of any op, or 0 */
    bool narrow_kv;      /* keys and values are kept in 8 bits */
    int32_t vocabulary;  /* rows of the embedding, or 0 if there is none */
    int32_t given_width; /* the numbers of a given row that its feed ops read, or 0 */
    int32_t result;      /* the value made last: a language model's logits */
    /* A sequence longer than this uses rotary table 1 for all its tokens (LongRoPE); 0: never. */
    int32_t rotary_switch;
    /* Only in a part: see program/cut.h. */
    const struct tn_program *whole;
    tn_segment *segments;
    int32_t segment_count;
} tn_program;

void tn_program_free(tn_program *program);
const char *tn_op_kind_name(tn_op_kind kind);
const char *tn_norm_name(tn_norm_kind kind);
const char *tn_activation_name(tn_activation activation);

/* The columns that a linear op makes. */
static inline int32_t tn_linear_width(const tn_program *program, const tn_linear *linear) {
    return program->weights[linear->weight].rows >> linear->gated;
}

/* The value that the op adds its result to, or TN_NONE. */
static inline int32_t tn_op_residual(const tn_op *op) {
    return op->kind == TN_OP_LINEAR    ? op->linear.residual
           : op->kind == TN_OP_EXPERTS ? op->experts.residual
           : op->kind == TN_OP_MERGE   ? op->merge.residual
                                       : TN_NONE;
}

/* The value that the op reads besides its input and its residual, or TN_NONE. */
static inline int32_t tn_op_second_input(const tn_op *op) {
    return op->kind == TN_OP_EXPERTS ? op->experts.scores
           : op->kind == TN_OP_MERGE ? op->merge.other
           : op->kind == TN_OP_GATE  ? op->gate.gates
                                     : TN_NONE;
}

/* Whether the op's row i reads row outputs[i].row of one of its values, which may be TN_NONE. */
static inline bool tn_op_gathers(const tn_program *program, const tn_op *op, int32_t value) {
    return value != TN_NONE && program->values[op->output].per_output &&
           !program->values[value].per_output;
}

static inline tn_store tn_attention_store(const tn_attention *attention) {
    return attention->window ? TN_STORE_WINDOW_PAGES : TN_STORE_PAGES;
}

static inline int32_t tn_kv_width(const tn_attention *attention) {
    return 2 * attention->kv_heads * attention->head_size;
}

/* The largest power of two that divides the size. */
TN_SHARED int32_t tn_mixing_run(int32_t head_size) {
    return head_size & -head_size;
}

/* What the codes of a narrow head are multiples of. None is then above 127.5 before rounding. */
TN_SHARED uint16_t tn_narrow_scale(float largest) {
    const float scale = largest / 127;
    return scale < 0x1p-126f ? 0 : tn_bf16_from_float(scale);
}

/* Of any attention op, or TN_MAX_HEAD_SIZE. */
static inline int32_t tn_smallest_head(const tn_program *program) {
    int32_t size = TN_MAX_HEAD_SIZE;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        size = op->kind == TN_OP_ATTENTION ? TN_MIN(op->attention.head_size, size) : size;
    }
    return size;
}

static inline int32_t tn_delta_channels(const tn_delta *delta) {
    return 2 * delta->key_heads * delta->key_size + delta->value_heads * delta->value_size;
}

/* Room for each head's matrix and `tap_count` inputs of each channel, in a back end's own order,
 * and in whole runs of 64 numbers. */
static inline int32_t tn_delta_state_width(const tn_delta *delta) {
    const int32_t matrices = delta->value_heads * delta->key_size * delta->value_size;
    return TN_ROUND_UP(matrices + delta->tap_count * tn_delta_channels(delta), 64);
}

/* Whether the op changes nothing in a step that gives no rows. */
static inline bool tn_needs_given_rows(const tn_op *op) {
    return op->kind == TN_OP_FEED && op->input != TN_NONE;
}

/* Whether the op runs once for each output rather than for each token. */
static inline bool tn_op_is_per_output(const tn_program *program, const tn_op *op) {
    return program->values[op->output != TN_NONE ? op->output : op->input].per_output;
}

#endif
