/* What the server counts of each model, beyond the library's statistics. */
#ifndef TN_SERVER_METRICS_H
#define TN_SERVER_METRICS_H

#include <stdint.h>

enum {
    TN_HISTOGRAM_BOUNDS = 18
};

/* Of seconds. Start from {0}. */
typedef struct tn_histogram {
    int64_t counts[TN_HISTOGRAM_BOUNDS + 1];
    double sum;
} tn_histogram;

void tn_histogram_add(tn_histogram *histogram, double seconds);

typedef enum tn_ending {
    TN_ENDING_STOP,
    TN_ENDING_LENGTH,
    TN_ENDING_CANCELLED,
    TN_ENDING_ERROR,
    TN_ENDING_COUNT
} tn_ending;

typedef struct tn_model_metrics {
    int64_t endings[TN_ENDING_COUNT];
    tn_histogram first_token;
    tn_histogram between_tokens;
    tn_histogram duration;
} tn_model_metrics;

#endif
