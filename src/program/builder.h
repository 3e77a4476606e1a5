/* Puts a program together, op by op, and checks that the pieces fit. */
#ifndef TN_PROGRAM_BUILDER_H
#define TN_PROGRAM_BUILDER_H

#include "base/error.h"
#include "program/program.h"

#define TN_MAX_STORE_WIDTH (1 << 28)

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

static inline tn_embed tn_embed_of(int32_t table) {
    return (tn_embed){.table = table, .positions = TN_NONE, .scale = 1};
}

/* With scores scaled by 1 / sqrt(head_size). */
tn_attention tn_attention_of(int32_t heads, int32_t kv_heads, int32_t head_size);

/* With no `other`. A `norm_width` of 0 stands for the whole row. */
static inline tn_merge tn_merge_of(tn_norm norm, int32_t residual) {
    return (tn_merge){.norm = norm, .other = TN_NONE, .residual = residual, .scale = 1};
}

/* Each gives the index of what it adds. A weight's parts are copied. */
int32_t tn_build_weight(tn_builder *builder, tn_weight weight);
int32_t tn_build_rotary(tn_builder *builder, const tn_rotary *rotary);

/* Each adds an op and gives the value that it makes. The builder fills in orders and first
 * columns, and makes several ops of a product whose weight's parts are not alike. */
int32_t tn_build_embed(tn_builder *builder, tn_embed embed);
int32_t tn_build_linear(tn_builder *builder, int32_t input, tn_linear linear);
int32_t tn_build_scores(tn_builder *builder, int32_t input, tn_linear linear); /* precise */
int32_t tn_build_experts(tn_builder *builder, int32_t input, tn_experts experts);
int32_t tn_build_delta(tn_builder *builder, int32_t input, tn_delta delta);
int32_t tn_build_merge(tn_builder *builder, int32_t input, tn_merge merge);
int32_t tn_build_gate(tn_builder *builder, int32_t input, tn_gate gate);
int32_t tn_build_two_way(tn_builder *builder, int32_t input, tn_attention attention);
int32_t tn_build_pool(tn_builder *builder, int32_t input, tn_pooling pool);
int32_t tn_build_adjust(tn_builder *builder, int32_t input, tn_adjust adjust); /* as precise */

/* For these two, the input may be TN_NONE. */
int32_t tn_build_feed(tn_builder *builder, int32_t input, int32_t width, tn_feed feed);
int32_t tn_build_lookup(tn_builder *builder, int32_t input, tn_lookup lookup);

/* Lets a value be read after the step, and returns it. */
int32_t tn_build_keep(tn_builder *builder, int32_t value);

/* With TN_KV_SHARED, it reads the KV of the last op that wrote some with the same window. */
int32_t tn_build_attention(tn_builder *builder, int32_t input, tn_attention attention);

/* Adds the linear op that makes the logits, and the sample op. */
void tn_build_head(tn_builder *builder, int32_t input, tn_linear linear);

/* Plans the values' memory and hands the program over. The builder is spent, even on failure. */
tine_status tn_build_finish(tn_program *out, tn_builder *builder, tine_error *error);

#endif
