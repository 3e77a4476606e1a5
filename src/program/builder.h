/* Puts a program together, op by op, and checks that the pieces fit. */
#ifndef TN_PROGRAM_BUILDER_H
#define TN_PROGRAM_BUILDER_H

#include "base/error.h"
#include "program/program.h"

/* Start from {0}. The first failure is kept in `failure`, and from then on every call does nothing
 * and gives TN_NONE, so that a model's description needs no checks of its own. */
typedef struct tn_builder {
    tn_program program;
    tine_error failure;
    size_t op_capacity;
    size_t value_capacity;
    size_t weight_capacity;
    size_t rotary_capacity;
} tn_builder;

static inline bool tn_builder_failed(const tn_builder *builder) {
    return builder->failure.status != TINE_OK;
}

/* A plain product, to which a caller adds what is fused into it. */
static inline tn_linear tn_linear_of(int32_t weight, int32_t bias) {
    return (tn_linear){.weight = weight, .bias = bias, .residual = TN_NONE};
}

/* Each gives the index of what it adds. */
int32_t tn_build_weight(tn_builder *builder, tn_weight weight);
int32_t tn_build_rotary(tn_builder *builder, const tn_rotary *rotary);

/* Each adds an op and gives the value that it makes. */
int32_t tn_build_embed(tn_builder *builder, tn_embed embed);
int32_t tn_build_linear(tn_builder *builder, int32_t input, tn_linear linear);
int32_t tn_build_attention(tn_builder *builder, int32_t input, tn_attention attention);

/* Adds the linear op that makes the logits, and the sample op. */
void tn_build_head(tn_builder *builder, int32_t input, tn_linear linear);

/* Plans the values' memory and hands the program over. The builder is spent, even on failure. */
tine_status tn_build_finish(tn_program *out, tn_builder *builder, tine_error *error);

#endif
