/* What the lanes of a warp, the threads of a block and the blocks of a grid work out together.
 * Each goes in a fixed order, so sums come out the same every time. */
#ifndef TN_CUDA_TOGETHER_CUH
#define TN_CUDA_TOGETHER_CUH

#include "backend/cuda/kernels/launch.h"
#include "backend/cuda/kernels/ptx.cuh"

struct Sum {
    template <typename Number>
    TN_DEVICE Number of(Number a, Number b) {
        return a + b;
    }
};

struct Highest {
    template <typename Number>
    TN_DEVICE Number of(Number a, Number b) {
        return max(a, b);
    }
};

/* Over the lanes whose numbers differ only in the bits from FIRST_BIT up to, but not, END_BIT. */
template <typename Rule, int FIRST_BIT = 1, int END_BIT = WARP, typename Number>
TN_DEVICE Number warp_reduce(Number number) {
#pragma unroll
    for (int bit = FIRST_BIT; bit < END_BIT; bit *= 2) {
        number = Rule::of(number, __shfl_xor_sync(ALL_LANES, number, bit));
    }
    return number;
}

/* Of this lane's number and those of the lanes below it. */
template <typename Number>
TN_DEVICE Number warp_prefix_sum(Number number) {
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const Number below = __shfl_up_sync(ALL_LANES, number, distance);
        number += threadIdx.x % WARP >= distance ? below : 0;
    }
    return number;
}

/* Over the four lanes that hold one row of a tensor-core tile. */
template <typename Rule>
TN_DEVICE float row_reduce(float number) {
    return warp_reduce<Rule, 1, 4>(number);
}

/* Every thread gets the result. `neutral` changes nothing under the rule. */
template <typename Rule, typename Number>
TN_DEVICE Number block_reduce(Number number, Number neutral) {
    __shared__ Number by_warp[WARP];
    const unsigned lane = threadIdx.x % WARP;
    number = warp_reduce<Rule>(number);
    if (lane == 0) {
        by_warp[threadIdx.x / WARP] = number;
    }
    __syncthreads();
    number = lane < blockDim.x / WARP ? by_warp[lane] : neutral;
    __syncthreads();
    return warp_reduce<Rule>(number);
}

/* True in the last of `blocks` blocks to get here, which then sees all that the others wrote if it
 * reads past its L1 cache (__ldcg). */
TN_DEVICE bool is_last_block(uint32_t *counter, int blocks) {
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        last = count_in(counter, blocks - 1) == (uint32_t)blocks - 1;
    }
    return __syncthreads_or(last);
}

TN_DEVICE const tn_cuda_sequence &sequence_of_row(const tn_cuda_step &step, int row) {
    int first = 0;
    for (int count = step.header->sequence_count; count > 1; count -= count / 2) {
        if (step.sequences[first + count / 2].first_row <= row) {
            first += count / 2;
        }
    }
    return step.sequences[first];
}

#endif
