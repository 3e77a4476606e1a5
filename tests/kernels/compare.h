/* Runs a small program on `ref`, then with every candidate kernel of another back end in turn. */
#ifndef TN_TESTS_KERNELS_COMPARE_H
#define TN_TESTS_KERNELS_COMPARE_H

#include "program/builder.h"

#define SCRIPT_SEQUENCES 40

/* How many rows each sequence adds in one step. A script ends with an empty step. */
typedef struct script_step {
    int32_t rows[SCRIPT_SEQUENCES];
} script_step;

typedef struct kernel_case {
    const char *name;
    tn_op_kind op; /* whose candidates are forced */
    const script_step *script;
    double tolerance; /* of each row's relative L2 distance */
} kernel_case;

/* Weights that keep a product's output near the size of its input. */
int32_t seeded_matrix(tn_builder *builder, int32_t rows, int32_t columns, tn_format format);
int32_t seeded_table(tn_builder *builder, int32_t rows, int32_t columns, tn_format format);
int32_t seeded_bias(tn_builder *builder, int32_t length, tn_format format);
tn_norm seeded_norm(tn_builder *builder, tn_norm_kind kind, int32_t width, tn_format format);

/* Finishes the builder, checks the program on each of the back end's targets, and returns how many
 * runs differ from `ref`, having printed each. */
int compare_with_ref(tine_device device, tn_builder *builder, const kernel_case *test);

#endif
