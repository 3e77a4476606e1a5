/* Two-way attention, all in float32, with a running softmax.
 *
 * A *panel* is a few vectors' worth of one head's queries, each in a lane of its own. Its scores
 * are [key][query] and its sums [element][query], so the softmax needs no sums across lanes, and
 * keys and values are used as they lie, a number at a time, whatever a head's size or a sequence's
 * length. A task prepares a *batch* of keys and values at a time, which all its panels then meet.
 */
#ifndef TN_CPU_SKELETONS_TWO_WAY_H
#define TN_CPU_SKELETONS_TWO_WAY_H

#include <float.h>

#include "backend/cpu/skeletons/heads.h"

enum {
    PANEL_VECTORS = 3,
    PANEL = PANEL_VECTORS * LANES,
    PANEL_TILE_ROWS = REGISTERS / 4,
    BATCH = TN_CPU_TWO_WAY_BATCH,
};

_Static_assert(PANEL_TILE_ROWS <= (int)CHUNK, "a tile ends within a padded head or batch");

/* Its arrays have rows of PANEL floats. Scores are in powers of two. */
typedef struct panel {
    int32_t head;
    int32_t first; /* position */
    int32_t count;
    float *queries; /* by element, as the sums are */
    float *sums;    /* of values, each weighted by 2^(score - highest) */
    float *totals;  /* of those weights */
    float *highest;
} panel;

/* out[row] = factors * out[row] + the sum over steps of numbers[row, step] * lanes[step] */
typedef struct panel_product {
    float *out;
    const float *factors; /* NULL: 0 */
    const float *numbers;
    size_t row_stride;
    size_t step_stride;
    const float *lanes;
    int32_t rows; /* it makes whole tiles */
    int32_t steps;
} panel_product;

UNSANITIZED INLINE void multiply_panel_tile(const panel_product *product, int32_t first,
                                            int vectors) {
    float *out = product->out + (size_t)first * PANEL;
    vec sums[PANEL_TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int row = 0; row < PANEL_TILE_ROWS; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = product->factors ? vec_load(out + row * PANEL + v * LANES) *
                                                  vec_load(product->factors + v * LANES)
                                            : vec_of(0);
        }
    }
    const float *numbers = product->numbers + first * product->row_stride;
    const float *end = product->lanes + (size_t)product->steps * PANEL;
    ROLLED for (const float *step = product->lanes; step < end; step += PANEL) {
        vec lanes[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            lanes[v] = vec_load(step + v * LANES);
        }
        UNROLLED for (int row = 0; row < PANEL_TILE_ROWS; row++) {
            const vec number = vec_of(numbers[row * product->row_stride]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[row][v] = vec_fma(lanes[v], number, sums[row][v]);
            }
        }
        numbers += product->step_stride;
    }
    UNROLLED for (int row = 0; row < PANEL_TILE_ROWS; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec_store(out + row * PANEL + v * LANES, sums[row][v]);
        }
    }
}

__attribute__((noinline)) UNSANITIZED static void multiply_panel(panel_product product,
                                                                 int32_t queries) {
    for (int32_t first = 0; first < product.rows; first += PANEL_TILE_ROWS) {
        if (queries > 2 * LANES) {
            multiply_panel_tile(&product, first, PANEL_VECTORS);
        } else if (queries > LANES) {
            multiply_panel_tile(&product, first, 2);
        } else {
            multiply_panel_tile(&product, first, 1);
        }
    }
}

/* Swaps the rows and columns of a square of LANES by LANES. */
__attribute__((noinline)) UNSANITIZED static void transpose(float *out, size_t out_stride,
                                                            const float *in, size_t in_stride) {
    vec rows[LANES];
    UNROLLED for (int row = 0; row < LANES; row++) {
        rows[row] = vec_load(in + row * in_stride);
    }
    UNROLLED for (int level = 0; level < __builtin_ctz(LANES); level++) {
        const int bit = 1 << level;
        const vec_bits low = (vec_bits)(vec_exchange(vec_lane_numbers(), bit) > vec_lane_numbers());
        UNROLLED for (int row = 0; row < LANES; row++) {
            if (!(row & bit)) {
                const vec first = rows[row];
                rows[row] = vec_select(low, first, vec_exchange(rows[row | bit], bit));
                rows[row | bit] = vec_select(low, vec_exchange(first, bit), rows[row | bit]);
            }
        }
    }
    UNROLLED for (int row = 0; row < LANES; row++) {
        vec_store(out + row * out_stride, rows[row]);
    }
}

/* One task. Its keys and values are rows of `pitch` floats. */
typedef struct two_way_work {
    const tn_cpu_attention *attention;
    const tn_cpu_queries *queries;
    int32_t pitch;
    int32_t head_panels;
    float *scores;
    float *keys; /* also where heads wait on their way into a panel, or out */
    float *values;
    float *panels;
} two_way_work;

static inline panel panel_at(const two_way_work *work, int32_t index) {
    const int32_t offset = index % work->head_panels * PANEL;
    const size_t floats = (size_t)work->pitch * PANEL;
    float *start = work->panels + index * (2 * floats + 2 * PANEL);
    return (panel){
        .head = work->queries->first_kv_head * heads_in_group(work->attention->op) +
                index / work->head_panels,
        .first = work->queries->first + offset,
        .count = TN_MIN(work->queries->count - offset, PANEL),
        .queries = start,
        .sums = start + floats,
        .totals = start + 2 * floats,
        .highest = start + 2 * floats + PANEL,
    };
}

static void start_panel(const two_way_work *work, const panel *own) {
    const int32_t first_row = work->queries->sequence->first_row + own->first;
    const int32_t size = work->attention->op->head_size;
    for (int32_t at = 0; at < own->count; at += LANES) {
        for (int32_t lane = 0; lane < LANES; lane++) {
            const int32_t row = first_row + TN_MIN(at + lane, own->count - 1);
            prepare_head(work->keys + lane * work->pitch, work->attention, row, own->head);
        }
        for (int32_t element = 0; element < size; element += LANES) {
            transpose(own->queries + element * PANEL + at, PANEL, work->keys + element,
                      work->pitch);
        }
        for (int32_t element = 0; element < work->pitch; element++) {
            vec_store(own->sums + element * PANEL + at, vec_of(0));
        }
        vec_store(own->totals + at, vec_of(0));
        vec_store(own->highest + at, vec_of(-FLT_MAX));
    }
}

static void end_panel(const two_way_work *work, const panel *own) {
    const int32_t first_row = work->queries->sequence->first_row + own->first;
    const int32_t size = work->attention->op->head_size;
    for (int32_t at = 0; at < own->count; at += LANES) {
        vec_store(own->totals + at, 1 / vec_load(own->totals + at));
        for (int32_t element = 0; element < size; element += LANES) {
            transpose(work->keys + element, work->pitch, own->sums + element * PANEL + at, PANEL);
        }
        for (int32_t query = at; query < TN_MIN(at + LANES, own->count); query++) {
            float *out = output_head(work->attention, first_row + query, own->head);
            for (int32_t element = 0; element < size; element += LANES) {
                const vec sum = vec_load(work->keys + (query - at) * work->pitch + element);
                vec_store_first(out + element, sum * own->totals[query], size - element);
            }
        }
    }
}

/* The positions from `start` to before `end`. */
typedef struct key_range {
    int32_t start;
    int32_t end;
} key_range;

/* Those of `keys` that any of `count` queries from position `first` on sees. */
static inline key_range seen_among(key_range keys, const tn_attention *op, int32_t first,
                                   int32_t count) {
    const int32_t reach = TN_MIN(op->window, keys.end + first) - 1;
    return op->window ? (key_range){TN_MAX(first - reach, keys.start),
                                    TN_MIN(first + count + reach, keys.end)}
                      : keys;
}

static void prepare_batch(const two_way_work *work, key_range batch) {
    const tn_cpu_attention *attention = work->attention;
    const tn_attention *op = attention->op;
    const tn_step_sequence *sequence = work->queries->sequence;
    const int32_t key_head = op->heads + work->queries->first_kv_head;
    for (int32_t key = batch.start; key < batch.end; key++) {
        const int32_t row = sequence->first_row + key;
        const size_t at = (size_t)(key - batch.start) * work->pitch;
        prepare_head(work->keys + at, attention, row, key_head);
        normalize(work->values + at, input_head(attention, row, key_head + op->kv_heads),
                  op->head_size, &attention->value_norm);
    }
}

static void fetch_keys(const two_way_work *work, key_range keys) {
    const tn_attention *op = work->attention->op;
    for (int32_t key = keys.start; key < keys.end; key++) {
        const float *head = input_head(work->attention, work->queries->sequence->first_row + key,
                                       op->heads + work->queries->first_kv_head);
        tn_cpu_fetch(head, op->head_size);
        tn_cpu_fetch(head + op->kv_heads * op->head_size, op->head_size);
    }
}

static void hide_far_keys(float *scores, const panel *own, key_range seen, int32_t window) {
    for (int32_t key = seen.start; key < seen.end; key++, scores += PANEL) {
        for (int32_t at = 0; at < own->count; at += LANES) {
            const vec distance = vec_lane_numbers() + (float)(own->first + at - key);
            const vec_bits near = (vec_bits)(vec_max(distance, -distance) < (float)window);
            vec_store(scores + at, vec_select(near, vec_load(scores + at), vec_of(-INFINITY)));
        }
    }
}

/* Turns a vector of queries' scores into weights, and returns the factor for their earlier sums. */
static inline vec weigh_lanes(float *scores, const panel *own, int32_t at, int32_t keys,
                              float scale) {
    const vec before = vec_load(own->highest + at);
    vec even = before;
    vec odd = vec_load(scores + (keys - 1) * PANEL) * scale;
    for (int32_t key = 0; key + 1 < keys; key += 2) {
        even = vec_max(vec_load(scores + key * PANEL) * scale, even);
        odd = vec_max(vec_load(scores + (key + 1) * PANEL) * scale, odd);
    }
    const vec highest = vec_max(even, odd);
    const vec factor = vec_exp2(before - highest);
    vec total = vec_of(0);
    for (int32_t key = 0; key < keys; key++) {
        const vec weight =
            vec_exp2(vec_fma(vec_load(scores + key * PANEL), vec_of(scale), -highest));
        vec_store(scores + key * PANEL, weight);
        total += weight;
    }
    vec_store(own->totals + at, vec_fma(vec_load(own->totals + at), factor, total));
    vec_store(own->highest + at, highest);
    return factor;
}

static void meet_batch(const two_way_work *work, const panel *own, key_range batch) {
    const tn_attention *op = work->attention->op;
    const key_range seen = seen_among(batch, op, own->first, own->count);
    const int32_t keys = seen.end - seen.start;
    if (keys <= 0) {
        return;
    }
    const size_t skipped = (size_t)(seen.start - batch.start) * work->pitch;
    multiply_panel((panel_product){.out = work->scores,
                                   .numbers = work->keys + skipped,
                                   .row_stride = work->pitch,
                                   .step_stride = 1,
                                   .lanes = own->queries,
                                   .rows = keys,
                                   .steps = op->head_size},
                   own->count);
    if (op->window) {
        hide_far_keys(work->scores, own, seen, op->window);
    }
    float factors[PANEL];
    for (int32_t at = 0; at < own->count; at += LANES) {
        vec_store(factors + at,
                  weigh_lanes(work->scores + at, own, at, keys, op->scale * (float)M_LOG2E));
    }
    multiply_panel((panel_product){.out = own->sums,
                                   .factors = factors,
                                   .numbers = work->values + skipped,
                                   .row_stride = 1,
                                   .step_stride = work->pitch,
                                   .lanes = work->scores,
                                   .rows = op->head_size,
                                   .steps = keys},
                   own->count);
}

static void attend_two_way(const tn_cpu_attention *attention, const tn_cpu_queries *queries,
                           float *workspace) {
    const tn_attention *op = attention->op;
    two_way_work work = {
        .attention = attention,
        .queries = queries,
        .pitch = TN_ROUND_UP(op->head_size, CHUNK),
        .head_panels = TN_DIVIDE_UP(queries->count, PANEL),
        .scores = workspace,
        .keys = workspace + BATCH * PANEL,
    };
    work.values = work.keys + BATCH * work.pitch;
    work.panels = work.values + BATCH * work.pitch;
    /* Tiles read past a head's end and a batch's, where tiny stale numbers would be slow. */
    memset(work.keys, 0, (size_t)(work.panels - work.keys) * sizeof(float));

    const int32_t panels = work.head_panels * heads_in_group(op);
    for (int32_t i = 0; i < panels; i++) {
        const panel own = panel_at(&work, i);
        start_panel(&work, &own);
    }
    const key_range all = {0, queries->sequence->row_count};
    const key_range seen = seen_among(all, op, queries->first, queries->count);
    for (int32_t start = seen.start; start < seen.end; start += BATCH) {
        const key_range batch = {start, TN_MIN(start + BATCH, seen.end)};
        prepare_batch(&work, batch);
        const int32_t next = TN_MIN(seen.end - batch.end, BATCH);
        for (int32_t i = 0; i < panels; i++) {
            /* A share of the next batch: all at once would stall as long as the reading takes. */
            fetch_keys(&work, (key_range){batch.end + tn_cpu_cut(next, panels, i),
                                          batch.end + tn_cpu_cut(next, panels, i + 1)});
            const panel own = panel_at(&work, i);
            meet_batch(&work, &own, batch);
        }
    }
    for (int32_t i = 0; i < panels; i++) {
        const panel own = panel_at(&work, i);
        end_panel(&work, &own);
    }
}

#endif
