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
    float *cache; /* [page][token in page][kv_width] */
    size_t cache_bytes;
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

#endif
