/* The pieces that the kernel tests build their programs from. */
#ifndef TN_TESTS_KERNELS_SEEDED_H
#define TN_TESTS_KERNELS_SEEDED_H

#include "program/builder.h"

#define VOCABULARY 211

/* Weights that keep a product's output near the size of its input. */
float product_reach(int32_t columns);
int32_t seeded_matrix(tn_builder *builder, int32_t rows, int32_t columns, tn_format format);
int32_t seeded_table(tn_builder *builder, int32_t rows, int32_t columns, tn_format format);
int32_t seeded_bias(tn_builder *builder, int32_t length, tn_format format);
int32_t seeded_vector(tn_builder *builder, int32_t length, float center, float reach);
tn_norm seeded_norm(tn_builder *builder, tn_norm_kind kind, int32_t width, tn_format format);

/* Its pairs take turns among the axes. TN_NONE for a size of 0. */
int32_t seeded_rotary(tn_builder *builder, int32_t size, bool halved);

tn_linear normed_linear(tn_builder *builder, tn_norm_kind norm, int32_t in, int32_t rows,
                        tn_format format, bool bias);

/* Each adds ops, and gives a precise value. */
int32_t embed_tokens(tn_builder *builder, int32_t width, tn_format format);
int32_t gather_exactly(tn_builder *builder, int32_t value); /* the outputs' rows of a precise one */

#endif
