/* The state of the reference back end, shared by its entry points and its ops. */
#ifndef TN_BACKEND_REF_H
#define TN_BACKEND_REF_H

#include "backend/backend.h"
#include "backend/host_sampler.h"
#include "base/memory.h"

/* Small, so that short tests cross pages. */
#define TN_REF_PAGE_TOKENS 16

typedef struct tn_ref {
    const tn_listener *listener;
    const tn_program *program;
    const tn_step *step;
    tn_arena arena;
    float **buffers;
    float *scratch;
    void *room;                    /* for reading a row of any weight, and for reordering one */
    float *stores[TN_STORE_COUNT]; /* a page is [token in page][the store's width] */
    size_t store_bytes[TN_STORE_COUNT];
    tn_host_sampler *sampler;
    tn_sample *samples;
} tn_ref;

extern const tn_kernel *const tn_ref_kernels[];

static inline float *tn_ref_row(const tn_ref *ref, int32_t index, int32_t row) {
    const tn_value *value = &ref->program->values[index];
    return ref->buffers[value->buffer] + (size_t)row * (size_t)value->width;
}

/* The inner loop of the reference's products. */
float tn_ref_dot(const float *a, const float *b, int32_t count);

void tn_ref_weight_row(float *out, const tn_ref *ref, int32_t weight, int32_t row);

/* Element `index` of a vector; 0 if there is no vector. */
float tn_ref_element(const tn_ref *ref, int32_t vector, int32_t index);
void tn_ref_norm(float *x, int32_t width, const tn_ref *ref, const tn_norm *norm);

/* Puts x in the order that starts at element `first` of a vector, if there is one. */
void tn_ref_reorder(float *x, int32_t width, const tn_ref *ref, int32_t order, int32_t first);
float tn_ref_activate(float x, tn_activation activation, float limit);
float tn_ref_gate(float gate, float up, tn_activation activation, float limit);

static inline int32_t tn_ref_rows(const tn_ref *ref, const tn_op *op) {
    return tn_op_is_per_output(ref->program, op) ? ref->step->output_count : ref->step->token_count;
}

extern const tn_kernel tn_ref_attention_kernel;
extern const tn_kernel tn_ref_two_way_kernel;
extern const tn_kernel tn_ref_experts_kernel;
extern const tn_kernel tn_ref_delta_kernel;

#endif
