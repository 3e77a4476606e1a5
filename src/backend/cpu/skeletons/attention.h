/* Paged attention with a running softmax. Queries meet the cache one page at a time, as row
 * groups, so all the heads and tokens in a group share each load of a key or a value. */
#ifndef TN_CPU_SKELETONS_ATTENTION_H
#define TN_CPU_SKELETONS_ATTENTION_H

#include <float.h>

#include "backend/cpu/layouts/f16.h"
#include "backend/cpu/skeletons/norm.h"

enum {
    PAGE_TOKENS = TN_CPU_PAGE_TOKENS,
    KV_BYTES = sizeof(uint16_t),
    LARGEST_KV = 65504,
};

/* A row group of queries on its way through the keys. Scores are in powers of two. */
typedef struct query_group {
    int32_t first; /* query */
    int32_t rows;
    float *queries;
    float *sums;    /* of values, each weighted by 2^(score - highest) */
    float *totals;  /* [rows][16]: the lanes of a row's first vector add up to those weights */
    float *highest; /* [rows] */
} query_group;

static inline int32_t heads_in_group(const tn_attention *op) {
    return op->heads / op->kv_heads;
}

static inline int32_t first_visible(const tn_attention *op, int32_t position) {
    return op->window > 0 ? TN_MAX(position - op->window + 1, 0) : 0;
}

static inline int32_t position_of(const tn_attention *op, const tn_cpu_queries *queries,
                                  int32_t query) {
    return queries->sequence->position + query / heads_in_group(op);
}

/* The bytes of one head's keys in a page, and so the distance to its values. */
static inline size_t key_bytes(const tn_attention *op) {
    return (size_t)op->head_size * PAGE_TOKENS * KV_BYTES;
}

static inline char *keys_in_page(const tn_cpu_attention *attention,
                                 const tn_step_sequence *sequence, int32_t page, int32_t kv_head) {
    return attention->cache + sequence->pages[page] * attention->page_bytes +
           2 * key_bytes(attention->op) * kv_head;
}

static void rotate(float *restrict first, float *restrict second, const float *turns,
                   int32_t half) {
    for (int32_t i = 0; i < half; i++) {
        const float x = first[i];
        const float y = second[i];
        first[i] = x * turns[i] - y * turns[half + i];
        second[i] = y * turns[i] + x * turns[half + i];
    }
}

static inline const float *input_head(const tn_cpu_attention *attention, int32_t row,
                                      int32_t head) {
    const tn_attention *op = attention->op;
    return attention->input + ((size_t)row * (op->heads + 2 * op->kv_heads) + head) * op->head_size;
}

/* Norms and rotates a query or key head. */
static void prepare_head(float *out, const tn_cpu_attention *attention, int32_t row, int32_t head) {
    const tn_attention *op = attention->op;
    normalize(out, input_head(attention, row, head), op->head_size,
              head < op->heads ? &attention->query_norm : &attention->key_norm);
    const int32_t half = attention->turn_size / 2;
    if (half > 0) {
        rotate(out, out + half, attention->turns + (size_t)row * attention->turn_size, half);
    }
}

/* Saturates, and writes whole vectors. */
static void narrow(uint16_t *out, const float *in, int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec value = vec_load_first(in + at, count - at);
        vec_store_f16(out + at, vec_min(vec_of(LARGEST_KV), vec_max(vec_of(-LARGEST_KV), value)));
    }
}

static void remember(const tn_cpu_attention *attention, const tn_step_sequence *sequence,
                     int32_t row, int32_t kv_head) {
    const tn_attention *op = attention->op;
    const int32_t size = op->head_size;
    const int32_t position = sequence->position + row - sequence->first_row;
    const int32_t token = position % PAGE_TOKENS;
    char *keys = keys_in_page(attention, sequence, position / PAGE_TOKENS, kv_head);

    float key[TN_MAX_HEAD_SIZE];
    uint16_t halves[TN_MAX_HEAD_SIZE] = {0};
    prepare_head(key, attention, row, op->heads + kv_head);
    narrow(halves, key, size);
    uint16_t *lane = (uint16_t *)keys + token / PANEL * PANEL * size + token % PANEL;
    for (int32_t i = 0; i < size; i++) {
        lane[i * PANEL] = halves[i];
    }
    narrow(halves, input_head(attention, row, op->heads + op->kv_heads + kv_head), size);
    memcpy(keys + key_bytes(op) + token * size * KV_BYTES, halves, (size_t)size * KV_BYTES);
}

static query_group group_at(const tn_attention *op, const tn_cpu_queries *queries, int32_t groups,
                            int32_t index, float *workspace) {
    const int32_t start = tn_cpu_cut(queries->count, groups, index);
    const int32_t rows = tn_cpu_cut(queries->count, groups, index + 1) - start;
    const int32_t floats = rows * TN_ROUND_UP(op->head_size, PANEL);
    float *base = workspace + start * tn_cpu_query_floats(op->head_size);
    return (query_group){
        .first = queries->first + start,
        .rows = rows,
        .queries = base,
        .sums = base + floats,
        .totals = base + 2 * floats,
        .highest = base + 2 * floats + rows * PANEL,
    };
}

static void start_group(const query_group *group, const tn_cpu_attention *attention,
                        const tn_cpu_queries *queries) {
    const tn_attention *op = attention->op;
    const int32_t heads = heads_in_group(op);
    const float scale = op->scale * (float)M_LOG2E;
    float head[TN_MAX_HEAD_SIZE] = {0};
    for (int32_t row = 0; row < group->rows; row++) {
        const int32_t query = group->first + row;
        prepare_head(head, attention, queries->sequence->first_row + query / heads,
                     queries->kv_head * heads + query % heads);
        for (int32_t i = 0; i < op->head_size; i++) {
            head[i] *= scale;
        }
        encode_floats(group->queries + row * PANEL, (size_t)group->rows * PANEL, head,
                      TN_DIVIDE_UP(op->head_size, PANEL));
        group->highest[row] = -FLT_MAX;
    }
    memset(group->sums, 0, (size_t)(group->highest - group->sums) * sizeof(float));
}

/* Where word `at` of a row is, in a row group. */
INLINE float *word_of(float *group, int32_t rows, int32_t row, int32_t at) {
    return group + ((uint32_t)at / PANEL * rows + row) * PANEL + (uint32_t)at % PANEL;
}

/* Hides all of a row's `count` scores but those from `start` to before `end`. */
static void mask_scores(float *scores, int32_t rows, int32_t row, int32_t count, int32_t start,
                        int32_t end) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec token = vec_lane_numbers() + (float)at;
        const vec_bits visible = (vec_bits)((token >= (float)start) & (token < (float)end));
        float *score = word_of(scores, rows, row, at);
        vec_store(score, vec_select(visible, vec_load(score), vec_of(-INFINITY)));
    }
}

static void raise_highest(const query_group *group, int32_t row, int32_t head_size, float highest) {
    const vec factor = vec_exp2(vec_of(group->highest[row] - highest));
    for (int32_t at = 0; at < head_size; at += LANES) {
        float *sum = word_of(group->sums, group->rows, row, at);
        vec_store(sum, vec_load(sum) * factor);
    }
    float *total = group->totals + row * PANEL;
    vec_store(total, vec_load(total) * factor);
    group->highest[row] = highest;
}

/* Turns a row's scores into weights. */
INLINE void weigh_scores(const query_group *group, int32_t row, int32_t head_size, float *scores,
                         int32_t count) {
    const int32_t rows = group->rows;
    vec highest = vec_of(group->highest[row]);
    for (int32_t at = 0; at < count; at += LANES) {
        highest = vec_max(vec_load(word_of(scores, rows, row, at)), highest);
    }
    if (vec_any_above(highest, vec_of(group->highest[row]))) {
        raise_highest(group, row, head_size, vec_highest(highest));
    }
    highest = vec_of(group->highest[row]);
    vec total = vec_load(group->totals + row * PANEL);
    for (int32_t at = 0; at < count; at += LANES) {
        float *score = word_of(scores, rows, row, at);
        const vec weight = vec_exp2(vec_load(score) - highest);
        vec_store(score, weight);
        total += weight;
    }
    vec_store(group->totals + row * PANEL, total);
}

/* `ahead` is the keys that will be wanted next. */
static void attend_to_page(const query_group *group, const tn_cpu_attention *attention,
                           const tn_cpu_queries *queries, int32_t page, const char *ahead) {
    const tn_attention *op = attention->op;
    const int32_t size = op->head_size;
    const int32_t first_position = position_of(op, queries, group->first);
    const int32_t last_position = position_of(op, queries, group->first + group->rows - 1);
    /* The group sees this page's tokens from `start`, which is at a panel, to before `end`. */
    const int32_t origin = page * PAGE_TOKENS;
    const int32_t start = TN_MAX(first_visible(op, first_position) - origin, 0) / PANEL * PANEL;
    const int32_t end = TN_MIN(last_position + 1 - origin, PAGE_TOKENS);
    if (start >= end) {
        return;
    }
    const size_t skipped = (size_t)start * size * KV_BYTES;
    const char *keys = keys_in_page(attention, queries->sequence, page, queries->kv_head) + skipped;
    const int32_t count = TN_ROUND_UP(end - start, PANEL);

    _Alignas(TN_CPU_LINE) float scores[GROUP_ROWS * PAGE_TOKENS];
    f16_multiply(&(tn_cpu_operands){
        .sums = scores,
        .input = group->queries,
        .panels = keys,
        .panel_stride = (size_t)size * F16_STEP_BYTES,
        .step_stride = F16_STEP_BYTES,
        .rows = group->rows,
        .panel_count = count / PANEL,
        .words = size,
        .ahead = keys + key_bytes(op),
        .ahead_stride = F16_STEP_BYTES,
    });
    const int32_t base = origin + start;
    if (base < first_visible(op, last_position) || base + count > first_position + 1) {
        for (int32_t row = 0; row < group->rows; row++) {
            const int32_t position = position_of(op, queries, group->first + row);
            mask_scores(scores, group->rows, row, count, first_visible(op, position) - base,
                        position + 1 - base);
        }
    }
    for (int32_t row = 0; row < group->rows; row++) {
        weigh_scores(group, row, size, scores, count);
    }
    /* A last, partial panel reads on into the next token's values, for sums that nobody uses. */
    f16_multiply(&(tn_cpu_operands){
        .sums = group->sums,
        .input = scores,
        .panels = keys + key_bytes(op),
        .panel_stride = F16_STEP_BYTES,
        .step_stride = (size_t)size * KV_BYTES,
        .rows = group->rows,
        .panel_count = TN_DIVIDE_UP(size, PANEL),
        .words = end - start,
        .accumulate = true,
        .ahead = ahead,
        .ahead_stride = (size_t)size * KV_BYTES,
    });
}

/* A partial is the weighted sum of values, then the total of the weights, then the highest score.
 */
static inline float *partial_at(const tn_cpu_attention *attention, size_t head, int32_t split) {
    return attention->partials +
           (head * attention->splits + split) * (attention->op->head_size + 2);
}

static void end_group(const query_group *group, const tn_cpu_attention *attention,
                      const tn_cpu_queries *queries, int32_t split) {
    const tn_attention *op = attention->op;
    const int32_t size = op->head_size;
    const int32_t heads = heads_in_group(op);
    for (int32_t row = 0; row < group->rows; row++) {
        const int32_t query = group->first + row;
        const size_t head = (size_t)(queries->sequence->first_row + query / heads) * op->heads +
                            queries->kv_head * heads + query % heads;
        const float total = vec_sum(vec_load(group->totals + row * PANEL));
        float *out = attention->output + head * size;
        float scale = 1 / total;
        if (attention->splits > 1) {
            out = partial_at(attention, head, split);
            out[size] = total;
            out[size + 1] = group->highest[row];
            scale = 1;
        }
        for (int32_t at = 0; at < size; at += LANES) {
            const vec sum = vec_load(word_of(group->sums, group->rows, row, at));
            vec_store_first(out + at, sum * scale, size - at);
        }
    }
}

static void attend(const tn_cpu_attention *attention, const tn_cpu_queries *queries, int32_t split,
                   float *workspace) {
    const tn_attention *op = attention->op;
    const int32_t first = first_visible(op, position_of(op, queries, queries->first)) / PAGE_TOKENS;
    const int32_t last =
        position_of(op, queries, queries->first + queries->count - 1) / PAGE_TOKENS;
    const int32_t start = first + tn_cpu_cut(last + 1 - first, attention->splits, split);
    const int32_t end = first + tn_cpu_cut(last + 1 - first, attention->splits, split + 1);
    const int32_t groups = TN_DIVIDE_UP(queries->count, GROUP_ROWS);
    for (int32_t i = 0; i < groups; i++) {
        const query_group group = group_at(op, queries, groups, i, workspace);
        start_group(&group, attention, queries);
    }
    for (int32_t page = start; page < end; page++) {
        const char *ahead =
            keys_in_page(attention, queries->sequence, TN_MIN(page + 1, last), queries->kv_head);
        for (int32_t i = 0; i < groups; i++) {
            const query_group group = group_at(op, queries, groups, i, workspace);
            attend_to_page(&group, attention, queries, page, ahead);
        }
    }
    for (int32_t i = 0; i < groups; i++) {
        const query_group group = group_at(op, queries, groups, i, workspace);
        end_group(&group, attention, queries, split);
    }
}

static void merge_head(const tn_cpu_attention *attention, size_t head) {
    const int32_t size = attention->op->head_size;
    float highest = -FLT_MAX;
    for (int32_t split = 0; split < attention->splits; split++) {
        highest = TN_MAX(partial_at(attention, head, split)[size + 1], highest);
    }
    float *out = attention->output + head * size;
    memset(out, 0, (size_t)size * sizeof(float));
    float total = 0;
    for (int32_t split = 0; split < attention->splits; split++) {
        const float *partial = partial_at(attention, head, split);
        const float weight = vec_exp2(vec_of(partial[size + 1] - highest))[0];
        total += weight * partial[size];
        for (int32_t i = 0; i < size; i++) {
            out[i] += weight * partial[i];
        }
    }
    for (int32_t i = 0; i < size; i++) {
        out[i] /= total;
    }
}

static void merge(const tn_cpu_attention *attention, int32_t row) {
    for (int32_t head = 0; head < attention->op->heads; head++) {
        merge_head(attention, (size_t)row * attention->op->heads + head);
    }
}

#endif
