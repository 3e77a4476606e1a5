/* What the delta op's kernels share: where a head's numbers are in an input row and in a state.
 * They are built for heads of SIZE numbers and TAPS taps, and pad with zeros. */
#ifndef TN_CUDA_DELTA_CUH
#define TN_CUDA_DELTA_CUH

#include "backend/cuda/kernels/launch_delta.h"
#include "backend/cuda/kernels/linear.cuh"

constexpr int SIZE = TN_MAX_DELTA_SIZE;
constexpr int TAPS = TN_MAX_DELTA_TAPS;
constexpr float LENGTH_EPSILON = 1e-6f;

enum Kind {
    QUERY,
    KEY,
    VALUE,
    KINDS
};

/* The first value head of those that share a key head, which writes what they have in common. */
TN_DEVICE int leader_of(const tn_cuda_delta &job, int head) {
    return head - head % (job.value_heads / job.key_heads);
}

/* Of element i of a value head's query, key or value; -1 past its size. */
TN_DEVICE int channel_of(const tn_cuda_delta &job, int head, int kind, int i) {
    if (kind >= KINDS || i >= (kind == VALUE ? job.value_size : job.key_size)) {
        return -1;
    }
    const int key_head = head / (job.value_heads / job.key_heads);
    return kind * job.key_heads * job.key_size + i +
           (kind == VALUE ? head * job.value_size : key_head * job.key_size);
}

TN_DEVICE const uint16_t *input_row(const tn_cuda_delta &job, int row) {
    return (const uint16_t *)Bf16::at(job.input, row, 0);
}

TN_DEVICE float *matrix_in(const tn_cuda_delta &job, int state, int head) {
    return job.states + state * job.state_numbers + head * job.value_size * job.key_size;
}

TN_DEVICE float &recent_in(const tn_cuda_delta &job, int state, int position, int channel) {
    return matrix_in(job, state,
                     job.value_heads)[position % job.tap_count * job.channels + channel];
}

/* The tap that takes the input of `back` positions ago. */
TN_DEVICE float tap_for(const tn_cuda_delta &job, int channel, int back) {
    return channel >= 0 && back < job.tap_count ? job.taps[(channel + 1) * job.tap_count - 1 - back]
                                                : 0;
}

/* The input that the tap takes at `position`, whether from this step or an earlier one. */
TN_DEVICE float input_for(const tn_cuda_delta &job, const tn_cuda_sequence &sequence, int channel,
                          int position, int back) {
    position -= back;
    if (channel < 0 || back >= job.tap_count || position < 0) {
        return 0;
    }
    const int offset = position - sequence.position;
    return offset < 0 ? recent_in(job, sequence.state_from, position, channel)
                      : widen_bf16(input_row(job, sequence.first_row + offset)[channel]);
}

/* The state that takes a copy after `position`, or -1. */
TN_DEVICE int snapshot_after(const tn_cuda_delta &job, const tn_cuda_sequence &sequence,
                             int position) {
    const bool ends_page = (position + 1) % TN_CUDA_PAGE_TOKENS == 0;
    return ends_page ? job.step.pages[sequence.first_page + position / TN_CUDA_PAGE_TOKENS] : -1;
}

/* How much of the matrix a token keeps, as a logarithm, and how strongly it writes. */
struct Gates {
    float rate;
    float time_bias;
    float log_decay;
    float strength;

    __device__ Gates(const tn_cuda_delta &job, int head)
        : rate(expf(job.log_rates[head])), time_bias(job.time_biases[head]), log_decay(0),
          strength(0) {
    }

    __device__ void read(const tn_cuda_delta &job, int row, int head) {
        const uint16_t *b = input_row(job, row) + job.channels + job.value_heads * job.value_size;
        const float time = widen_bf16(b[job.value_heads + head]) + time_bias;
        strength = times_sigmoid(1, widen_bf16(b[head]));
        log_decay = -rate * (fmaxf(time, 0) + log1pf(__expf(-fabsf(time))));
    }
};

/* A lane's share of one row of a matrix, as tensor cores have it: the pairs from 2 * member on,
 * 8 apart. `pair(i)` is the address of the lane's own two numbers. */
template <typename Pair>
TN_DEVICE void load_matrix_row(const tn_cuda_delta &job, const tn_cuda_sequence &sequence, int head,
                               int row, Pair pair) {
    const int first = 2 * (threadIdx.x % 4);
    const int columns = sequence.position > 0 && row < job.value_size ? job.key_size - first : 0;
    const float *from = matrix_in(job, sequence.state_from, head) + row * job.key_size + first;
#pragma unroll
    for (int i = 0; i < SIZE / 8; i++) {
        const float2 loaded = 8 * i < columns ? __ldcg((const float2 *)(from + 8 * i)) : float2{};
        pair(i)[0] = loaded.x;
        pair(i)[1] = loaded.y;
    }
}

template <typename Pair>
TN_DEVICE void store_matrix_row(const tn_cuda_delta &job, int state, int head, int row, Pair pair) {
    const int first = 2 * (threadIdx.x % 4);
    const int columns = row < job.value_size ? job.key_size - first : 0;
    float *to = matrix_in(job, state, head) + row * job.key_size + first;
#pragma unroll
    for (int i = 0; i < SIZE / 8; i++) {
        if (8 * i < columns) {
            *(float2 *)(to + 8 * i) = {pair(i)[0], pair(i)[1]};
        }
    }
}

#endif
