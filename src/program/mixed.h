/* Weights whose parts are not alike: in their quantised formats, or in the order of their columns.
 */
#ifndef TN_PROGRAM_MIXED_H
#define TN_PROGRAM_MIXED_H

#include "program/builder.h"

#define TN_MAX_SEGMENTS 8

/* Cuts a linear op's weight and bias into runs of like parts, and gives an op for each, with its
 * `first_column` and `order`. An op that needs no cut, or cannot take one, comes back alone. */
int32_t tn_cut_linear(tn_linear out[TN_MAX_SEGMENTS], tn_builder *builder, tn_linear linear);

/* Adds the orders of a weight's matrices as one vector. TN_NONE if none has any. The parts of one
 * matrix must have the same order. */
int32_t tn_build_orders(tn_builder *builder, int32_t index, int32_t matrices);

#endif
