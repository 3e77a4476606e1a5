/* The definition of the experts op. */
#include "backend/ref/ref.h"

typedef struct route {
    int32_t expert;
    float weight;
} route;

static void pick(route *out, const tn_ref *ref, const tn_experts *experts, const float *scores) {
    bool taken[TN_MAX_EXPERTS] = {0};
    for (int32_t k = 0; k < experts->top_k; k++) {
        int32_t best = 0;
        for (int32_t i = 0; i < experts->routed; i++) {
            best = !taken[i] && (taken[best] || scores[i] > scores[best]) ? i : best;
        }
        taken[best] = true;
        out[k].expert = best;
    }
    for (int32_t k = 0; k < experts->top_k; k++) {
        const int32_t expert = out[k].expert;
        double total = 0;
        for (int32_t i = 0; i < experts->routed; i++) {
            total +=
                taken[i] || !experts->renormalises ? exp((double)scores[i] - scores[expert]) : 0;
        }
        const bool scaled = experts->scales != TN_NONE;
        out[k].weight =
            (float)((scaled ? tn_ref_element(ref, experts->scales, expert) : 1) / total);
    }
    if (experts->shared) {
        out[experts->top_k] = (route){
            experts->routed, tn_ref_activate(scores[experts->routed], TN_ACTIVATION_SIGMOID, 0)};
    }
}

/* The normed input and an expert's copy of it, its inner row, and a row of either weight. */
static size_t experts_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    return 3 * (size_t)(choice->problem.in + choice->problem.inner) * sizeof(float);
}

static void add_expert(float *out, const tn_ref *ref, const tn_experts *experts,
                       const tn_problem *problem, route taken) {
    const int32_t width = problem->in;
    float *x = memcpy(ref->scratch + width, ref->scratch, width * sizeof *x);
    tn_ref_reorder(x, width, ref, experts->up_order, taken.expert * width);
    float *inner = x + width;
    float *weights = inner + problem->inner;
    for (int32_t i = 0; i < problem->inner; i++) {
        float y[2];
        for (int32_t half = 0; half < 2; half++) {
            const int32_t row = (2 * taken.expert + half) * problem->inner + i;
            tn_ref_weight_row(weights, ref, experts->up, row);
            y[half] = tn_ref_dot(weights, x, width) + tn_ref_element(ref, experts->up_bias, row);
        }
        inner[i] = tn_ref_gate(y[0], y[1], experts->activation, experts->limit);
    }
    tn_ref_reorder(inner, problem->inner, ref, experts->down_order, taken.expert * problem->inner);
    for (int32_t i = 0; i < width; i++) {
        const int32_t row = taken.expert * width + i;
        tn_ref_weight_row(weights, ref, experts->down, row);
        out[i] += taken.weight * (tn_ref_dot(weights, inner, problem->inner) +
                                  tn_ref_element(ref, experts->down_bias, row));
    }
}

static tine_status mix(void *device, const tn_op *op, const tn_choice *choice, tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const tn_experts *experts = &op->experts;
    const int32_t width = choice->problem.in;
    for (int32_t row = 0; row < tn_ref_rows(ref, op); row++) {
        route routes[TN_MAX_ROUTES];
        pick(routes, ref, experts, tn_ref_row(ref, experts->scores, row));
        memcpy(ref->scratch, tn_ref_row(ref, op->input, row), width * sizeof(float));
        tn_ref_norm(ref->scratch, width, ref, &experts->norm);
        float *out = tn_ref_row(ref, op->output, row);
        for (int32_t i = 0; i < width; i++) {
            out[i] = experts->residual != TN_NONE ? tn_ref_row(ref, experts->residual, row)[i] : 0;
        }
        for (int32_t k = 0; k < experts->top_k + experts->shared; k++) {
            add_expert(out, ref, experts, &choice->problem, routes[k]);
        }
    }
    return TINE_OK;
}

const tn_kernel tn_ref_experts_kernel = {"experts", TN_OP_EXPERTS, .scratch = experts_scratch,
                                         .launch = mix};
