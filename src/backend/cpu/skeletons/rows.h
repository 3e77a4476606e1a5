/* Arithmetic on rows, number by number. The output may be one of them. */
#ifndef TN_CPU_SKELETONS_ROWS_H
#define TN_CPU_SKELETONS_ROWS_H

#include "backend/cpu/skeletons/activation.h"
#include "backend/cpu/vector/bytes.h"

static void blend(float *out, const float *a, float a_weight, const float *b, float b_weight,
                  int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec first = vec_load_first(a + at, count - at) * a_weight;
        const vec sum = vec_fma(vec_load_first(b + at, count - at), vec_of(b_weight), first);
        vec_store_first(out + at, sum, count - at);
    }
}

/* It may read a vector past the row's end. */
static void add_plain_row(float *out, const char *row, tn_format format, int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec numbers = format == TN_F32   ? vec_load(row + 4 * at)
                            : format == TN_F16 ? vec_load_f16(row + 2 * at)
                                               : (vec)(vec_load_uint16(row + 2 * at) << 16);
        vec_store_first(out + at, vec_load_first(out + at, count - at) + numbers, count - at);
    }
}

static void gate_row(float *out, const float *in, const float *gates, tn_activation activation,
                     int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        const vec gate = activate(vec_load_first(gates + at, count - at), activation, 0);
        vec_store_first(out + at, vec_load_first(in + at, count - at) * gate, count - at);
    }
}

static void adjust(float *out, const float *in, const tn_cpu_adjustment *by, int32_t count) {
    for (int32_t at = 0; at < count; at += LANES) {
        vec value = vec_load_first(in + at, count - at);
        if (by->shifts) {
            value = (value - vec_load(by->shifts + at)) * vec_load(by->scales + at);
        }
        if (by->lows) {
            value = vec_max(vec_load(by->lows + at), vec_min(vec_load(by->highs + at), value));
        }
        vec_store_first(out + at, value, count - at);
    }
}

#endif
