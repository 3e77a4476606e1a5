/* Weights made of parts, which are read as an importer's would be. */
#ifndef TN_TESTS_KERNELS_SOURCES_H
#define TN_TESTS_KERNELS_SOURCES_H

#include "program/builder.h"

/* A list of them ends with one that has no rows. */
typedef struct part_case {
    tn_format format;
    int32_t rows;
    int32_t order; /* 0, or the seed of a shuffle of its columns */
} part_case;

int32_t matrix_of_parts(tn_builder *builder, const part_case *parts, int32_t columns);
int32_t bias_of_parts(tn_builder *builder, const part_case *parts);

#endif
