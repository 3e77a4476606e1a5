/* Runs a small program on `ref`, then with every candidate kernel of another back end in turn. */
#ifndef TN_TESTS_KERNELS_COMPARE_H
#define TN_TESTS_KERNELS_COMPARE_H

#include "kernels/script.h"
#include "kernels/seeded.h"

/* Takes the place of a case's tolerance in a run whose kernels round their inputs to 8 bits, which
 * is off by 1/254 of a block's greatest number. twin.c holds those to a far closer bound. */
#define QUANTISING_TOLERANCE 0.04

typedef struct kernel_case {
    const char *name;
    tn_op_kind op; /* whose candidates are forced */
    const script_step *script;
    double tolerance; /* of each row's relative L2 distance */
    bool has_nans;    /* some rows are NaN on `ref`, and those may be anything */
} kernel_case;

/* Finishes the builder, checks the program on each of the back end's targets, and returns how many
 * runs differ from `ref`, having printed each. */
int compare_with_ref(tine_device device, tn_builder *builder, const kernel_case *test);

#endif
