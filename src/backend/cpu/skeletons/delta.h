/* The gated delta rule, a block of tokens at a time. With S the matrix before the block, and d(i,
 * j) the product of the decays after token j up to token i, token i makes
 *
 *   u[i] = strength[i] * (v[i] - d(i, -1) S^T k[i] - the sum over j < i of d(i, j) k[i].k[j] u[j])
 *   o[i] = d(i, -1) S^T q[i] + the sum over j <= i of d(i, j) q[i].k[j] u[j]
 *
 * and S becomes d(last, -1) S + the sum of d(last, j) k[j] u[j]^T. So a block reads and writes S
 * once. A block of one token is the plain recurrence. Blocks are as long as the registers allow:
 * longer ones would add to the sums over j and save nothing. */
#ifndef TN_CPU_SKELETONS_DELTA_H
#define TN_CPU_SKELETONS_DELTA_H

#include "backend/cpu/layouts/f32.h"
#include "backend/cpu/skeletons/norm.h"
#include "backend/cpu/skeletons/rows.h"

enum {
    BLOCK_TOKENS = GROUP_ROWS >= 8 ? 8 : GROUP_ROWS >= 4 ? 4 : 2,
    STRIP_VECTORS = 2,
    DELTA_SIZE = TN_MAX_DELTA_SIZE,
};

/* One key head of one sequence. */
typedef struct recurrence {
    const tn_cpu_delta *delta;
    const tn_step_sequence *sequence;
    int32_t key_head;
    const float *start; /* the state before the step */
    float *end;
} recurrence;

/* Some consecutive tokens of it. Heads are padded with zeros to whole vectors. */
typedef struct token_block {
    _Alignas(TN_CPU_LINE) float queries[BLOCK_TOKENS][DELTA_SIZE];
    float keys[BLOCK_TOKENS][DELTA_SIZE];
    float query_group[BLOCK_TOKENS * DELTA_SIZE];
    float key_group[BLOCK_TOKENS * DELTA_SIZE];
    float values[BLOCK_TOKENS][DELTA_SIZE];       /* of one head, whose outputs then replace them */
    float query_dots[BLOCK_TOKENS][BLOCK_TOKENS]; /* with the keys */
    float key_dots[BLOCK_TOKENS][BLOCK_TOKENS];
    float decays[BLOCK_TOKENS][BLOCK_TOKENS + 1]; /* d(i, j) is at [i][j + 1] */
    float strengths[BLOCK_TOKENS];
    int32_t first; /* among the sequence's rows in the step */
    int32_t count;
} token_block;

static inline float *state_at(const tn_cpu_delta *delta, int32_t state) {
    return (float *)(delta->states + state * delta->state_bytes);
}

static inline int32_t value_heads_each(const tn_delta *op) {
    return op->value_heads / op->key_heads;
}

static inline size_t matrix_at(const tn_delta *op, int32_t head) {
    return (size_t)head * op->key_size * op->value_size;
}

/* Of the convolution's earlier inputs, `rank` 0 being the oldest. */
static inline size_t remembered_at(const tn_delta *op, int32_t rank) {
    return matrix_at(op, op->value_heads) + (size_t)rank * tn_delta_channels(op);
}

/* One of the sequence's rows in the step. Before the first, only the channels are there. */
static inline const float *input_at(const recurrence *run, int32_t offset) {
    const tn_cpu_delta *delta = run->delta;
    return offset < 0
               ? run->start + remembered_at(delta->op, delta->op->tap_count - 1 + offset)
               : delta->input + (size_t)(run->sequence->first_row + offset) * delta->input_width;
}

typedef struct channel_run {
    int32_t first;
    int32_t count;
} channel_run;

enum {
    QUERY_CHANNELS,
    KEY_CHANNELS,
    VALUE_CHANNELS,
    CHANNEL_KINDS,
};

static inline channel_run channels_of(const recurrence *run, int kind) {
    const tn_delta *op = run->delta->op;
    const int32_t count =
        kind == VALUE_CHANNELS ? value_heads_each(op) * op->value_size : op->key_size;
    return (channel_run){kind * op->key_heads * op->key_size + run->key_head * count, count};
}

/* Writes the key head's part of the state after `rows` rows, or zeros if that is none. */
static void keep_state(float *state, const recurrence *run, int32_t rows) {
    const tn_delta *op = run->delta->op;
    const size_t matrices = matrix_at(op, run->key_head * value_heads_each(op));
    const size_t bytes = matrix_at(op, value_heads_each(op)) * sizeof(float);
    if (rows == 0) {
        memset(state + matrices, 0, bytes);
    } else if (state != run->end) {
        memcpy(state + matrices, run->end + matrices, bytes);
    }
    for (int32_t rank = 0; rank < op->tap_count - 1; rank++) {
        for (int kind = 0; kind < CHANNEL_KINDS; kind++) {
            const channel_run own = channels_of(run, kind);
            float *out = state + remembered_at(op, rank) + own.first;
            if (rows == 0) {
                memset(out, 0, own.count * sizeof(float));
            } else {
                memcpy(out, input_at(run, rows - (op->tap_count - 1) + rank) + own.first,
                       own.count * sizeof(float));
            }
        }
    }
}

/* One head of one token. */
static void convolve(float *out, const recurrence *run, int32_t offset, channel_run head) {
    const tn_delta *op = run->delta->op;
    const size_t channels = tn_delta_channels(op);
    const int32_t tap_count = op->tap_count;
    const float *taps = run->delta->taps + head.first;
    const float *inputs[TN_MAX_DELTA_TAPS];
    for (int32_t tap = 0; tap < tap_count; tap++) {
        inputs[tap] = input_at(run, offset - (tap_count - 1) + tap) + head.first;
    }
    if (offset + BLOCK_TOKENS < run->sequence->row_count) {
        tn_cpu_fetch(input_at(run, offset + BLOCK_TOKENS) + head.first, head.count);
    }
    for (int32_t at = 0; at < head.count; at += LANES) {
        vec sum = vec_of(0);
        for (int32_t tap = 0; tap < tap_count; tap++) {
            sum = vec_fma(vec_load_first(inputs[tap] + at, head.count - at),
                          vec_load_first(taps + tap * channels + at, head.count - at), sum);
        }
        vec_store(out + at, times_sigmoid(sum, sum));
    }
}

INLINE float dot_heads(const float *a, const float *b, int32_t size) {
    vec sum = vec_of(0);
    for (int32_t at = 0; at < size; at += LANES) {
        sum = vec_fma(vec_load(a + at), vec_load(b + at), sum);
    }
    return vec_sum(sum);
}

/* Scales a query or key head to `length`, and copies it to row `row` of a group. */
static void scale_head(float *head, float *group, const token_block *block, int32_t row,
                       int32_t size, float length) {
    const float scale = length / sqrtf(dot_heads(head, head, size) + 1e-6f);
    for (int32_t at = 0; at < size; at += LANES) {
        const vec scaled = vec_load(head + at) * scale;
        vec_store(head + at, scaled);
        vec_store(group + word_at(block->count, row, at), scaled);
    }
}

static void prepare_keys(token_block *block, const recurrence *run) {
    const int32_t size = run->delta->op->key_size;
    for (int32_t i = 0; i < block->count; i++) {
        convolve(block->queries[i], run, block->first + i, channels_of(run, QUERY_CHANNELS));
        convolve(block->keys[i], run, block->first + i, channels_of(run, KEY_CHANNELS));
        scale_head(block->queries[i], block->query_group, block, i, size, 1 / sqrtf((float)size));
        scale_head(block->keys[i], block->key_group, block, i, size, 1);
        for (int32_t j = 0; j < i; j++) {
            block->query_dots[i][j] = dot_heads(block->queries[i], block->keys[j], size);
            block->key_dots[i][j] = dot_heads(block->keys[i], block->keys[j], size);
        }
        block->query_dots[i][i] = dot_heads(block->queries[i], block->keys[i], size);
    }
}

static void prepare_values(token_block *block, const recurrence *run, int32_t head) {
    const tn_cpu_delta *delta = run->delta;
    const tn_delta *op = delta->op;
    const channel_run own = {2 * op->key_heads * op->key_size + head * op->value_size,
                             op->value_size};
    const float rate = expf(delta->log_rates[head]);
    for (int32_t i = 0; i < block->count; i++) {
        convolve(block->values[i], run, block->first + i, own);
        const float *z = input_at(run, block->first + i) + tn_delta_channels(op);
        const float *b = z + op->value_heads * op->value_size + head;
        tn_cpu_fetch(z + head * op->value_size, op->value_size);
        const float time = b[op->value_heads] + delta->time_biases[head];
        const float decay = expf(-rate * (TN_MAX(time, 0) + log1pf(expf(-fabsf(time)))));
        block->strengths[i] = 1 / (1 + expf(-*b));
        for (int32_t j = 0; j <= i; j++) {
            const float product = i > 0 ? decay * block->decays[i - 1][j] : decay;
            block->decays[i][j] = product < 1e-15f ? 0 : product; /* subnormals are slow */
        }
        block->decays[i][i + 1] = 1;
    }
}

/* One band of a head's matrix, which holds the values' elements from `first` on. */
typedef struct matrix_band {
    const float *before;
    float *after;
    int32_t first;
    int32_t key_size;
} matrix_band;

/* Gives each token's u, decayed to the block's end, and puts its o in place of its v. `tokens` is
 * the block's count, or a constant above that. */
INLINE void solve_vector(vec *changes, token_block *block, const float *by_keys,
                         const float *by_queries, int32_t element, int tokens) {
    const int32_t count = block->count;
    UNROLLED for (int i = 0; i < tokens; i++) {
        changes[i] = vec_of(0);
        if (i < count) {
            const float *decays = block->decays[i];
            vec change =
                vec_load(block->values[i] + element) - decays[0] * vec_load(by_keys + i * CHUNK);
            vec out = decays[0] * vec_load(by_queries + i * CHUNK);
            UNROLLED for (int j = 0; j < i; j++) {
                change -= decays[j + 1] * block->key_dots[i][j] * changes[j];
                out += decays[j + 1] * block->query_dots[i][j] * changes[j];
            }
            changes[i] = change * block->strengths[i];
            vec_store(block->values[i] + element, out + block->query_dots[i][i] * changes[i]);
        }
    }
    UNROLLED for (int i = 0; i < tokens; i++) {
        changes[i] *= i < count ? block->decays[count - 1][i + 1] : 0;
    }
}

INLINE void update_strip(matrix_band band, const token_block *block,
                         vec changes[STRIP_VECTORS][BLOCK_TOKENS], int32_t at, int tokens) {
    const vec decay = vec_of(block->decays[block->count - 1][0]);
    for (int32_t key = 0; key < band.key_size; key++) {
        vec sums[STRIP_VECTORS];
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            sums[v] = vec_load(band.before + key * BAND + at + v * LANES) * decay;
            UNROLLED for (int i = 0; i < tokens; i++) {
                sums[v] = vec_fma(changes[v][i], vec_of(block->keys[i][key]), sums[v]);
            }
        }
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            vec_store(band.after + key * BAND + at + v * LANES, sums[v]);
        }
    }
}

INLINE void advance_tokens(matrix_band band, token_block *block, int tokens) {
    _Alignas(TN_CPU_LINE) float by_keys[BLOCK_TOKENS * BAND];
    _Alignas(TN_CPU_LINE) float by_queries[BLOCK_TOKENS * BAND];
    tn_cpu_operands operands = {
        .sums = by_keys,
        .input = block->key_group,
        .band = (const char *)band.before,
        .step_stride = F32_STEP_BYTES,
        .rows = block->count,
        .words = band.key_size,
        .ahead = (const char *)band.before,
    };
    f32_multiply(&operands);
    operands.sums = by_queries;
    operands.input = block->query_group;
    operands.ahead += band.key_size * operands.step_stride;
    operands.ahead_stride = operands.step_stride;
    f32_multiply(&operands);
    for (int32_t at = 0; at < BAND; at += STRIP_VECTORS * LANES) {
        vec changes[STRIP_VECTORS][BLOCK_TOKENS];
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const size_t sums = word_at(block->count, 0, at + v * LANES);
            solve_vector(changes[v], block, by_keys + sums, by_queries + sums,
                         band.first + at + v * LANES, tokens);
        }
        update_strip(band, block, changes, at, tokens);
    }
}

static void advance_band(matrix_band band, token_block *block) {
    if (block->count == 1) {
        advance_tokens(band, block, 1);
    } else {
        advance_tokens(band, block, BLOCK_TOKENS);
    }
}

/* By way of a whole band, since what lies beyond a narrow one may be another task's. */
static void advance_narrow_band(matrix_band band, token_block *block, int32_t rows) {
    _Alignas(TN_CPU_LINE) float whole[DELTA_SIZE * BAND] = {0};
    for (int32_t key = 0; key < band.key_size; key++) {
        memcpy(whole + key * BAND, band.before + key * rows, rows * sizeof(float));
    }
    advance_band((matrix_band){whole, whole, band.first, band.key_size}, block);
    for (int32_t key = 0; key < band.key_size; key++) {
        memcpy(band.after + key * rows, whole + key * BAND, rows * sizeof(float));
    }
}

static void advance_head(token_block *block, const recurrence *run, int32_t head) {
    const tn_cpu_delta *delta = run->delta;
    const tn_delta *op = delta->op;
    const int32_t size = op->value_size;
    prepare_values(block, run, head);
    for (int32_t first = 0; first < size; first += BAND) {
        const size_t at = matrix_at(op, head) + (size_t)first * op->key_size;
        const matrix_band band = {(block->first == 0 ? run->start : run->end) + at, run->end + at,
                                  first, op->key_size};
        if (size - first >= BAND) {
            advance_band(band, block);
        } else {
            advance_narrow_band(band, block, size - first);
        }
    }
    for (int32_t i = 0; i < block->count; i++) {
        const size_t row = run->sequence->first_row + block->first + i;
        const float *z = input_at(run, block->first + i) + tn_delta_channels(op) + head * size;
        normalize(block->values[i], block->values[i], size, &delta->norm);
        gate_row(delta->output + (row * op->value_heads + head) * size, block->values[i], z,
                 TN_ACTIVATION_SILU, size);
    }
}

static void recur(const tn_cpu_delta *delta, const tn_step_sequence *sequence, int32_t key_head) {
    const int32_t heads = value_heads_each(delta->op);
    const bool is_new = sequence->position == 0;
    const recurrence run = {delta, sequence, key_head,
                            state_at(delta, is_new ? sequence->state_to : sequence->state_from),
                            state_at(delta, sequence->state_to)};
    if (is_new) {
        keep_state(run.end, &run, 0);
    }
    token_block block = {0}; /* a short block multiplies the keys past its end by 0 */
    for (; block.first < sequence->row_count; block.first += block.count) {
        const int32_t position = sequence->position + block.first;
        /* A block ends where a page does, since that is where snapshots fall. */
        const int32_t most = delta->chunked ? BLOCK_TOKENS - position % BLOCK_TOKENS : 1;
        block.count = TN_MIN(sequence->row_count - block.first, most);
        prepare_keys(&block, &run);
        for (int32_t head = key_head * heads; head < (key_head + 1) * heads; head++) {
            advance_head(&block, &run, head);
        }
        const int32_t snapshot =
            tn_snapshot_after(sequence, position + block.count - 1, TN_CPU_PAGE_TOKENS);
        if (snapshot >= 0) {
            keep_state(state_at(delta, snapshot), &run, block.first + block.count);
        }
    }
    keep_state(run.end, &run, sequence->row_count);
}

#endif
