/* How both kinds of attention take a head from their input. */
#ifndef TN_CPU_SKELETONS_HEADS_H
#define TN_CPU_SKELETONS_HEADS_H

#include "backend/cpu/skeletons/kv.h"
#include "backend/cpu/skeletons/norm.h"

static inline int32_t heads_in_group(const tn_attention *op) {
    return op->heads / op->kv_heads;
}

static inline const float *input_head(const tn_cpu_attention *attention, int32_t row,
                                      int32_t head) {
    return attention->input + (size_t)row * attention->input_width +
           head * attention->op->head_size;
}

static inline float *output_head(const tn_cpu_attention *attention, int32_t row, int32_t head) {
    const tn_attention *op = attention->op;
    return attention->output + ((size_t)row * op->heads + head) * op->head_size;
}

static void rotate(float *head, const tn_rotary *rotary, const float *turns) {
    const int32_t pairs = rotary->size / 2;
    const int32_t distance = tn_rotary_distance(rotary);
    for (int32_t pair = 0; pair < pairs; pair += distance) {
        float *first = head + tn_rotary_element(rotary, pair);
        for (int32_t at = 0; at < distance; at += LANES) {
            const int32_t count = distance - at;
            const vec x = vec_load_first(first + at, count);
            const vec y = vec_load_first(first + distance + at, count);
            const vec cosine = vec_load_first(turns + pair + at, count);
            const vec sine = vec_load_first(turns + pairs + pair + at, count);
            vec_store_first(first + at, x * cosine - y * sine, count);
            vec_store_first(first + distance + at, y * cosine + x * sine, count);
        }
    }
}

/* Norms, rotates and mixes a query or key head. */
static void prepare_head(float *out, const tn_cpu_attention *attention, int32_t row, int32_t head) {
    const tn_attention *op = attention->op;
    normalize(out, input_head(attention, row, head), op->head_size,
              head < op->heads ? &attention->query_norm : &attention->key_norm);
    if (attention->rotary) {
        rotate(out, attention->rotary, attention->turns + (size_t)row * attention->rotary->size);
    }
    if (attention->narrow) {
        mix_head(out, op->head_size);
    }
}

#endif
