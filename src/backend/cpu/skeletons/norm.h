/* RMS and layer norms of one row. */
#ifndef TN_CPU_SKELETONS_NORM_H
#define TN_CPU_SKELETONS_NORM_H

#include <math.h>

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

static float mean_of(const float *in, int32_t width) {
    vec sum = vec_of(0);
    for (int32_t at = 0; at < width; at += LANES) {
        sum += vec_load_first(in + at, width - at);
    }
    return vec_sum(sum) / (float)width;
}

static float mean_square_about(float center, const float *in, int32_t width) {
    vec sum = vec_of(0);
    int32_t at = 0;
    for (; at + LANES <= width; at += LANES) {
        const vec distance = vec_load(in + at) - center;
        sum = vec_fma(distance, distance, sum);
    }
    if (at < width) {
        const vec distance = vec_load_part(in + at, width - at) - center;
        const vec_bits inside = (vec_bits)(vec_lane_numbers() < (float)(width - at));
        sum += vec_select(inside, distance * distance, vec_of(0));
    }
    return vec_sum(sum) / (float)width;
}

static void normalize(float *out, const float *in, int32_t width, const tn_cpu_norm *norm) {
    if (norm->kind == TN_NORM_NONE) {
        for (int32_t at = 0; at < width; at += LANES) {
            vec_store_first(out + at, vec_load_first(in + at, width - at), width - at);
        }
        return;
    }
    const float center = norm->kind == TN_NORM_LAYER ? mean_of(in, width) : 0;
    const float scale = 1 / sqrtf(mean_square_about(center, in, width) + norm->epsilon);
    for (int32_t at = 0; at < width; at += LANES) {
        const vec unit = (vec_load_first(in + at, width - at) - center) * scale;
        const vec bias = norm->bias ? vec_load(norm->bias + at) : vec_of(0);
        vec_store_first(out + at, vec_fma(unit, vec_load(norm->weight + at), bias), width - at);
    }
}

#endif
