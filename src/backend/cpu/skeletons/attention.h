/* Paged attention with a running softmax. Queries meet the cache one page at a time, as row
 * groups, so all the heads and tokens in a group share each load of a key or a value. */
#ifndef TN_CPU_SKELETONS_ATTENTION_H
#define TN_CPU_SKELETONS_ATTENTION_H

#include <float.h>

#include "backend/cpu/skeletons/activation.h"
#include "backend/cpu/skeletons/heads.h"

enum {
    PAGE_TOKENS = TN_CPU_PAGE_TOKENS,
    SCALES_BYTES = 2 * PAGE_TOKENS * sizeof(uint16_t), /* of a narrow KV head, in a page */
    STREAMING_ROWS = 2,
    /* A score may pass the "highest" by this much before the sums are scaled again. */
    HEADROOM = 12,
};

/* A row group of queries on its way through the keys. Scores are in powers of two. */
typedef struct query_group {
    const tn_step_sequence *sequence;
    int32_t kv_head;
    int32_t first; /* query */
    int32_t rows;
    float *queries;
    float *sums;    /* of values, each weighted by 2^(score - highest) */
    float *totals;  /* [rows][16]: the lanes of a row's first vector add up to those weights */
    float *highest; /* [rows] */
} query_group;

static inline int32_t first_visible(const tn_attention *op, int32_t position) {
    return op->window > 0 ? TN_MAX(position - op->window + 1, 0) : 0;
}

static inline int32_t position_of(const tn_attention *op, const tn_step_sequence *sequence,
                                  int32_t query) {
    return sequence->position + query / heads_in_group(op);
}

static inline int32_t last_visible(const tn_cpu_attention *attention,
                                   const tn_step_sequence *sequence, int32_t query) {
    const int32_t offset = query / heads_in_group(attention->op);
    const tn_row_place *places = attention->places;
    return sequence->position + offset + (places ? places[sequence->first_row + offset].ahead : 0);
}

/* The last position that any of a run of queries sees. */
static inline int32_t furthest_visible(const tn_cpu_attention *attention,
                                       const tn_step_sequence *sequence, int32_t first,
                                       int32_t count) {
    int32_t furthest = last_visible(attention, sequence, first + count - 1);
    for (int32_t query = first; attention->places && query < first + count; query++) {
        furthest = TN_MAX(last_visible(attention, sequence, query), furthest);
    }
    return furthest;
}

static inline size_t number_bytes(const tn_cpu_attention *attention) {
    return attention->narrow ? sizeof(int8_t) : sizeof(uint16_t);
}

/* Of one KV head's keys in a page, or its values. */
static inline size_t bands_bytes(const tn_cpu_attention *attention) {
    return number_bytes(attention) * attention->op->head_size * PAGE_TOKENS;
}

static inline char *keys_in_page(const tn_cpu_attention *attention,
                                 const tn_step_sequence *sequence, int32_t page, int32_t kv_head) {
    const size_t head_bytes = 2 * bands_bytes(attention) + (attention->narrow ? SCALES_BYTES : 0);
    return attention->cache +
           tn_pages_in(sequence, tn_attention_store(attention->op))[page] * attention->page_bytes +
           kv_head * head_bytes;
}

static inline uint16_t *scales_after(const tn_cpu_attention *attention, const char *keys) {
    return (uint16_t *)(keys + 2 * bands_bytes(attention));
}

/* The rows in the band of values that starts at element `at` of a head. */
static inline int32_t value_rows(const tn_attention *op, int32_t at) {
    return TN_MIN(op->head_size - at, BAND);
}

/* `bytes` are a number's, and a constant wherever this is compiled. */
INLINE void write_bands(char *keys, const tn_attention *op, int32_t token, const char *key,
                        const char *value, size_t bytes) {
    const int32_t size = op->head_size;
    char *lane = keys + (token / BAND * BAND * size + token % BAND) * bytes;
    for (int32_t i = 0; i < size; i++) {
        memcpy(lane + i * bytes * BAND, key + i * bytes, bytes);
    }
    for (int32_t at = 0; at < size; at += BAND) {
        const size_t rows = value_rows(op, at);
        memcpy(keys + ((size + at) * PAGE_TOKENS + token * rows) * bytes, value + at * bytes,
               rows * bytes);
    }
}

static void remember(const tn_cpu_attention *attention, const tn_step_sequence *sequence,
                     int32_t row, int32_t kv_head) {
    const tn_attention *op = attention->op;
    const int32_t size = op->head_size;
    const int32_t position = sequence->position + row - sequence->first_row;
    const int32_t token = position % PAGE_TOKENS;
    char *keys = keys_in_page(attention, sequence, position / PAGE_TOKENS, kv_head);
    const int32_t value_head = op->heads + (op->source == TN_KV_OWN ? op->kv_heads : 0) + kv_head;

    if (row + 2 < sequence->first_row + sequence->row_count) {
        tn_cpu_fetch(input_head(attention, row + 2, op->heads + kv_head), size);
        tn_cpu_fetch(input_head(attention, row + 2, value_head), size);
    }
    float key[TN_MAX_HEAD_SIZE];
    float value[TN_MAX_HEAD_SIZE];
    prepare_head(key, attention, row, op->heads + kv_head);
    normalize(value, input_head(attention, row, value_head), size, &attention->value_norm);
    if (attention->narrow) {
        int8_t codes[2][TN_MAX_HEAD_SIZE];
        uint16_t *scales = scales_after(attention, keys) + token;
        scales[0] = round_to_codes(codes[0], key, size);
        scales[PAGE_TOKENS] = round_to_codes(codes[1], value, size);
        write_bands(keys, op, token, (char *)codes[0], (char *)codes[1], sizeof **codes);
    } else {
        uint16_t halves[2][TN_MAX_HEAD_SIZE];
        round_to_halves(halves[0], key, size);
        round_to_halves(halves[1], value, size);
        write_bands(keys, op, token, (char *)halves[0], (char *)halves[1], sizeof **halves);
    }
}

/* Cuts the queries into row groups, one KV head after another, and returns how many. */
static int32_t list_groups(query_group *out, const tn_attention *op, const tn_cpu_queries *queries,
                           float *workspace) {
    const int32_t parts = TN_DIVIDE_UP(queries->count, GROUP_ROWS);
    for (int32_t i = 0; i < queries->kv_heads * parts; i++) {
        const int32_t start = tn_cpu_cut(queries->count, parts, i % parts);
        const int32_t rows = tn_cpu_cut(queries->count, parts, i % parts + 1) - start;
        const int32_t floats = rows * TN_ROUND_UP(op->head_size, BAND);
        out[i] = (query_group){
            .sequence = queries->sequence,
            .kv_head = queries->first_kv_head + i / parts,
            .first = queries->first + start,
            .rows = rows,
            .queries = workspace,
            .sums = workspace + floats,
            .totals = workspace + 2 * floats,
            .highest = workspace + 2 * floats + rows * CHUNK,
        };
        workspace += rows * tn_cpu_query_floats(op->head_size);
    }
    return queries->kv_heads * parts;
}

/* Which of the step's rows a query is in, and which of that row's heads it is. */
typedef struct query_place {
    int32_t row;
    int32_t head;
} query_place;

static inline query_place place_of(const tn_attention *op, const query_group *group, int32_t row) {
    const int32_t heads = heads_in_group(op);
    const int32_t query = group->first + row;
    return (query_place){group->sequence->first_row + query / heads,
                         group->kv_head * heads + query % heads};
}

static void fetch_group(const query_group *group, const tn_cpu_attention *attention) {
    const tn_attention *op = attention->op;
    for (int32_t row = 0; row < group->rows; row++) {
        const query_place place = place_of(op, group, row);
        tn_cpu_fetch(input_head(attention, place.row, place.head), op->head_size);
        tn_cpu_fetch(output_head(attention, place.row, place.head), op->head_size);
    }
}

static void start_group(const query_group *group, const tn_cpu_attention *attention) {
    const tn_attention *op = attention->op;
    const float scale = op->scale * (float)M_LOG2E;
    float head[TN_MAX_HEAD_SIZE] = {0};
    for (int32_t row = 0; row < group->rows; row++) {
        const query_place place = place_of(op, group, row);
        prepare_head(head, attention, place.row, place.head);
        for (int32_t i = 0; i < op->head_size; i++) {
            head[i] *= scale;
        }
        encode_floats(group->queries + row * CHUNK, (size_t)group->rows * CHUNK, head,
                      TN_DIVIDE_UP(op->head_size, CHUNK));
        group->highest[row] = -FLT_MAX;
    }
    memset(group->sums, 0, (size_t)(group->highest - group->sums) * sizeof(float));
}

/* A sink is the first score that a query meets. */
static void add_sinks(const query_group *group, const tn_cpu_attention *attention) {
    for (int32_t row = 0; row < group->rows; row++) {
        const float sink = attention->sinks[place_of(attention->op, group, row).head];
        group->highest[row] = TN_MAX(sink * (float)M_LOG2E, -FLT_MAX);
        group->totals[row * CHUNK] = 1;
    }
}

static void cap_scores(float *scores, int32_t count, float cap) {
    for (int32_t at = 0; at < count; at += LANES) {
        vec_store(scores + at, soft_cap(vec_load(scores + at), cap * (float)M_LOG2E));
    }
}

/* Hides all of a row's `count` scores but those from `start` to before `end`. */
static void mask_scores(float *scores, int32_t rows, int32_t row, int32_t count, int32_t start,
                        int32_t end) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec token = vec_lane_numbers() + (float)at;
        const vec_bits visible = (vec_bits)((token >= (float)start) & (token < (float)end));
        float *score = scores + word_at(rows, row, at);
        vec_store(score, vec_select(visible, vec_load(score), vec_of(-INFINITY)));
    }
}

static void raise_highest(const query_group *group, int32_t row, int32_t head_size, float highest) {
    const vec factor = vec_exp2(vec_of(group->highest[row] - highest));
    for (int32_t at = 0; at < head_size; at += LANES) {
        float *sum = group->sums + word_at(group->rows, row, at);
        vec_store(sum, vec_load(sum) * factor);
    }
    float *total = group->totals + row * CHUNK;
    vec_store(total, vec_load(total) * factor);
    group->highest[row] = highest;
}

/* Turns a row's scores into weights. */
INLINE void weigh_scores(const query_group *group, int32_t row, int32_t head_size, float *scores,
                         int32_t count) {
    const int32_t rows = group->rows;
    vec highest = vec_of(group->highest[row]);
    for (int32_t at = 0; at < count; at += LANES) {
        highest = vec_max(vec_load(scores + word_at(rows, row, at)), highest);
    }
    if (vec_any_above(highest, vec_of(group->highest[row] + HEADROOM))) {
        raise_highest(group, row, head_size, vec_highest(highest));
    }
    highest = vec_of(group->highest[row]);
    vec total = vec_load(group->totals + row * CHUNK);
    for (int32_t at = 0; at < count; at += LANES) {
        float *score = scores + word_at(rows, row, at);
        const vec weight = vec_exp2(vec_load(score) - highest);
        vec_store(score, weight);
        total += weight;
    }
    vec_store(group->totals + row * CHUNK, total);
}

/* A group's visit to one page, of which it sees the tokens from `start` to before `end`. */
typedef struct visit {
    const char *keys;
    size_t number_bytes;
    void (*multiply)(const tn_cpu_operands *operands);
    int32_t start; /* at a band */
    int32_t end;
    const char *ahead; /* the keys that are wanted next, and their values after them */
    size_t ahead_stride;
} visit;

static void score_keys(float *scores, const query_group *group, int32_t size, const visit *page) {
    for (int32_t token = page->start; token < page->end; token += BAND) {
        const size_t offset = page->number_bytes * token * size;
        page->multiply(&(tn_cpu_operands){
            .sums = scores + (token - page->start) * group->rows,
            .input = group->queries,
            .band = page->keys + offset,
            .step_stride = page->number_bytes * BAND,
            .rows = group->rows,
            .words = size,
            .ahead = page->ahead + offset,
            .ahead_stride = page->ahead_stride,
        });
    }
}

/* A short band's steps overlap, and its extra sums are never used. */
static void add_values(const query_group *group, const tn_attention *op, const float *weights,
                       const visit *page) {
    for (int32_t at = 0; at < op->head_size; at += BAND) {
        const size_t step_bytes = page->number_bytes * value_rows(op, at);
        const size_t offset =
            page->number_bytes * (op->head_size + at) * PAGE_TOKENS + page->start * step_bytes;
        page->multiply(&(tn_cpu_operands){
            .sums = group->sums + at * group->rows,
            .input = weights,
            .band = page->keys + offset,
            .step_stride = step_bytes,
            .rows = group->rows,
            .words = page->end - page->start,
            .accumulate = true,
            .ahead = page->ahead + offset,
            .ahead_stride = page->ahead_stride,
        });
    }
}

/* `ahead` is the keys to fetch meanwhile, or NULL. */
static void attend_to_page(const query_group *group, const tn_cpu_attention *attention,
                           int32_t index, const char *ahead) {
    const tn_attention *op = attention->op;
    const int32_t first_position = position_of(op, group->sequence, group->first);
    const int32_t last_position = position_of(op, group->sequence, group->first + group->rows - 1);
    const int32_t furthest =
        furthest_visible(attention, group->sequence, group->first, group->rows);
    const int32_t origin = index * PAGE_TOKENS;
    const char *keys = keys_in_page(attention, group->sequence, index, group->kv_head);

    const visit page = {
        .keys = keys,
        .number_bytes = number_bytes(attention),
        .multiply = attention->narrow ? codes_multiply : f16_multiply,
        .start = TN_MAX(first_visible(op, first_position) - origin, 0) / BAND * BAND,
        .end = TN_MIN(furthest + 1 - origin, PAGE_TOKENS),
        .ahead = ahead ? ahead : keys,
        .ahead_stride = ahead ? number_bytes(attention) * BAND : 0,
    };
    if (page.start >= page.end) {
        return;
    }
    _Alignas(TN_CPU_LINE) float scores[GROUP_ROWS * PAGE_TOKENS];
    score_keys(scores, group, op->head_size, &page);
    const int32_t base = origin + page.start;
    const int32_t count = TN_ROUND_UP(page.end - page.start, CHUNK);
    /* Scales past the end may be stale NaNs. Their scores are masked, and their weights unused. */
    const uint16_t *scales = attention->narrow ? scales_after(attention, keys) + page.start : NULL;
    if (scales) {
        tn_cpu_fetch((const float *)scales_after(attention, page.ahead),
                     SCALES_BYTES / sizeof(float));
        scale_columns(scores, group->rows, count, scales);
    }
    if (op->soft_cap != 0) {
        cap_scores(scores, count * group->rows, op->soft_cap);
    }
    if (base < first_visible(op, last_position) || base + count > first_position + 1) {
        for (int32_t row = 0; row < group->rows; row++) {
            const int32_t position = position_of(op, group->sequence, group->first + row);
            mask_scores(scores, group->rows, row, count, first_visible(op, position) - base,
                        last_visible(attention, group->sequence, group->first + row) + 1 - base);
        }
    }
    for (int32_t row = 0; row < group->rows; row++) {
        if (count == PAGE_TOKENS) { /* the usual case, compiled without loops */
            weigh_scores(group, row, op->head_size, scores, PAGE_TOKENS);
        } else {
            weigh_scores(group, row, op->head_size, scores, count);
        }
    }
    if (scales) {
        scale_columns(scores, group->rows, count, scales + PAGE_TOKENS);
    }
    add_values(group, op, scores, &page);
}

/* A partial is the weighted sum of values, then the total of the weights, then the highest score.
 */
static inline float *partial_at(const tn_cpu_attention *attention, size_t head, int32_t split) {
    return attention->partials +
           (head * attention->splits + split) * (attention->op->head_size + 2);
}

static void end_group(const query_group *group, const tn_cpu_attention *attention, int32_t split) {
    const tn_attention *op = attention->op;
    const int32_t size = op->head_size;
    for (int32_t row = 0; row < group->rows; row++) {
        const query_place place = place_of(op, group, row);
        const size_t head = (size_t)place.row * op->heads + place.head;
        const float total = vec_sum(vec_load(group->totals + row * CHUNK));
        float *out = attention->output + head * size;
        float scale = 1 / total;
        if (attention->splits > 1) {
            out = partial_at(attention, head, split);
            out[size] = total;
            out[size + 1] = group->highest[row];
            scale = 1;
        }
        for (int32_t at = 0; at < size; at += LANES) {
            const vec sum = vec_load(group->sums + word_at(group->rows, row, at));
            vec_store_first(out + at, sum * scale, size - at);
        }
    }
}

static void attend(const tn_cpu_attention *attention, const tn_cpu_queries *queries, int32_t split,
                   float *workspace) {
    const tn_attention *op = attention->op;
    const tn_step_sequence *sequence = queries->sequence;
    const int32_t first =
        first_visible(op, position_of(op, sequence, queries->first)) / PAGE_TOKENS;
    const int32_t last =
        furthest_visible(attention, sequence, queries->first, queries->count) / PAGE_TOKENS;
    const int32_t start = first + tn_cpu_cut(last + 1 - first, attention->splits, split);
    const int32_t end = first + tn_cpu_cut(last + 1 - first, attention->splits, split + 1);
    query_group groups[TN_CPU_MAX_BLOCK_GROUPS];
    const int32_t count = list_groups(groups, op, queries, workspace);
    for (int32_t i = 0; i < count; i++) {
        fetch_group(&groups[i], attention);
        start_group(&groups[i], attention);
        if (attention->sinks && split == 0) {
            add_sinks(&groups[i], attention);
        }
    }
    for (int32_t page = start; page < end; page++) {
        for (int32_t i = 0; i < count; i++) {
            const query_group *group = &groups[i];
            const query_group *next = &groups[(i + 1) % count];
            /* The last group to use some keys fetches the next. But if those adjoin and it has
             * little arithmetic to do for each byte, the hardware's own prefetcher does better. */
            const char *ahead = NULL;
            if (i + 1 == count && page + 1 < end) {
                ahead = keys_in_page(attention, sequence, page + 1, next->kv_head);
            } else if (next->kv_head > group->kv_head &&
                       (attention->narrow || group->rows > STREAMING_ROWS)) {
                ahead = keys_in_page(attention, sequence, page, next->kv_head);
            }
            attend_to_page(group, attention, page, ahead);
        }
    }
    for (int32_t i = 0; i < count; i++) {
        end_group(&groups[i], attention, split);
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
