/* The arguments and launchers of the delta op's kernels. */
#ifndef TN_CUDA_LAUNCH_DELTA_H
#define TN_CUDA_LAUNCH_DELTA_H

#include "backend/cuda/kernels/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Of scratch, for each row and value head of a chunked launch. */
#define TN_CUDA_DELTA_RECORD_BYTES 912

/* Chunks end at multiples of this, and so at pages' ends. */
#define TN_CUDA_DELTA_TOKENS 32

/* A sequence of one row has none. */
static inline TN_HOST_DEVICE int32_t tn_cuda_delta_chunks(int32_t position, int32_t rows) {
    const int32_t span = position % TN_CUDA_DELTA_TOKENS + rows;
    return rows > 1 ? TN_DIVIDE_UP(span, TN_CUDA_DELTA_TOKENS) : 0;
}

/* The op's share of a state is each head's matrix as [value_size, key_size], and then the channels'
 * inputs as [tap_count, channels], with position p in row p % tap_count. */
typedef struct tn_cuda_delta {
    tn_cuda_step step;
    tn_cuda_matrix input;
    tn_cuda_matrix output;
    float *states;        /* the op's share of state 0 */
    size_t state_numbers; /* from one state to the next */
    const float *taps;
    const float *log_rates;
    const float *time_biases;
    tn_cuda_norm norm;
    int32_t rows;
    int32_t sequences;
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_size;
    int32_t value_size;
    int32_t tap_count;
    int32_t channels;
    void *scratch;
} tn_cuda_delta;

/* Takes the step's sequences of one row. */
cudaError_t tn_cuda_launch_recurrent(tn_cuda_queue *queue, const tn_cuda_delta *job);

/* Takes the others, which have so many chunks in all. */
cudaError_t tn_cuda_launch_chunked(tn_cuda_queue *queue, const tn_cuda_delta *job, int32_t chunks);

#ifdef __cplusplus
}
#endif

#endif
