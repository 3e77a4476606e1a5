/* Times prefill and decode through the same streams as any request. */
#ifndef TN_CLI_TIMING_H
#define TN_CLI_TIMING_H

#include "base/error.h"

#define TN_USUAL_REPEATS 3
#define TN_MOST_REPEATS 100

/* Sorts the values. NAN if there are none. */
double tn_median(double *values, size_t count);

typedef struct tn_workload {
    tine_model *model;
    tine_request sampling;
    int32_t vocabulary_size;
    uint64_t random; /* the state that prompts are drawn from */
} tn_workload;

typedef struct tn_timing {
    double tokens_per_second;
    int64_t kv_tokens; /* in all the sequences, at the end */
} tn_timing;

/* From opening a stream with a fresh prompt to its first token. */
tine_status tn_time_prefill(tn_timing *out, tn_workload *workload, int32_t prompt,
                            tine_error *error);

typedef struct tn_decode_case {
    int32_t batch;
    int32_t depth; /* at least 1 */
    int32_t generate;
    int32_t companion_tokens; /* the most that each sequence before the last may generate */
} tn_decode_case;

/* Times `generate` steps that all of the batch takes part in. */
tine_status tn_time_decode(tn_timing *out, tn_workload *workload, tn_decode_case decode,
                           tine_error *error);

#endif
