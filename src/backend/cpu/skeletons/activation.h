/* The activation functions, on vectors. */
#ifndef TN_CPU_SKELETONS_ACTIVATION_H
#define TN_CPU_SKELETONS_ACTIVATION_H

#include <math.h>

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

INLINE vec times_sigmoid(vec x, vec argument) {
    return x / (1 + vec_exp2(vec_min(vec_of(100), argument * (float)-M_LOG2E)));
}

/* The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8. */
INLINE vec gelu(vec x) {
    const vec t = 1 / (1 + 0.2316419f * vec_max(x, -x));
    vec series = vec_of(1.330274429f);
    series = vec_fma(series, t, vec_of(-1.821255978f));
    series = vec_fma(series, t, vec_of(1.781477937f));
    series = vec_fma(series, t, vec_of(-0.356563782f));
    series = vec_fma(series, t, vec_of(0.319381530f));
    const vec density = 0.39894228f * vec_exp2(x * x * (float)(-M_LOG2E / 2));
    const vec tail = density * series * t;
    return x * vec_select((vec_bits)(x > 0), 1 - tail, tail);
}

/* tanh(u) is 2 sigmoid(2u) - 1. */
INLINE vec soft_cap(vec x, float limit) {
    return times_sigmoid(vec_of(2 * limit), x * (2 / limit)) - limit;
}

INLINE vec activate(vec x, tn_activation activation, float limit) {
    switch (activation) {
    case TN_ACTIVATION_SILU:
        return times_sigmoid(x, x);
    case TN_ACTIVATION_GELU:
        return gelu(x);
    case TN_ACTIVATION_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return times_sigmoid(x, (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case TN_ACTIVATION_RELU:
        return vec_max(vec_of(0), x);
    case TN_ACTIVATION_SIGMOID:
        return times_sigmoid(vec_of(1), x);
    case TN_ACTIVATION_SOFT_CAP:
        return soft_cap(x, limit);
    case TN_ACTIVATION_CLAMPED_SILU:
        x = vec_min(vec_of(limit), x);
        return times_sigmoid(x, 1.702f * x);
    default:
        break;
    }
    return x;
}

INLINE vec gate_by(vec gate, vec up, tn_activation activation, float limit) {
    if (activation == TN_ACTIVATION_CLAMPED_SILU) {
        up = vec_max(vec_of(-limit), vec_min(vec_of(limit), up)) + 1;
    }
    return activate(gate, activation, limit) * up;
}

#endif
