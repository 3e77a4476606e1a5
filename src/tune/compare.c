/* Compares rows, and ranks times. */
#include "tune/compare.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

/* Of a row's size. Sound kernels differ by a few roundings to bfloat16, each up to 0.004. */
#define TOLERANCE 0.02

bool tn_rows_agree(const float *actual, const float *expected, size_t columns) {
    double size = 0;
    double largest = 0;
    double distance = 0;
    double worst = 0;
    for (size_t i = 0; i < columns; i++) {
        const double difference = fabsf(actual[i] - expected[i]);
        const double magnitude = fabsf(expected[i]);
        size += magnitude * magnitude;
        largest = TN_MAX(largest, magnitude);
        distance += difference * difference;
        worst = TN_MAX(worst, difference);
    }
    return distance <= TOLERANCE * TOLERANCE * size && worst <= 2 * TOLERANCE * largest;
}

static int ascending(const void *left, const void *right) {
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

double tn_quantile(double *times, int32_t count, double fraction) {
    qsort(times, count, sizeof *times, ascending);
    const double place = fraction * (count - 1);
    const double below = times[(int32_t)place];
    return below + (times[(int32_t)ceil(place)] - below) * (place - floor(place));
}
