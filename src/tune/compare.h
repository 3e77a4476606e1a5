/* The arithmetic of comparing candidates: their outputs, and their times. */
#ifndef TN_TUNE_COMPARE_H
#define TN_TUNE_COMPARE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether two rows differ by no more than two sound kernels' do. NaN agrees with nothing. */
bool tn_rows_agree(const float *actual, const float *expected, size_t columns);

/* Sorts the times, and gives the one that is `fraction` of the way up. */
double tn_quantile(double *times, int32_t count, double fraction);

#endif
