/* What the matrix-vector kernels share: a block's operand and its outputs. */
#ifndef TN_CUDA_MATVEC_CUH
#define TN_CUDA_MATVEC_CUH

#include "backend/cuda/kernels/piece.cuh"

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;
static_assert(THREADS == TABLE_THREADS);

/* The threads that read one row of the input, and make that row of the output. */
template <int ROWS>
struct Team {
    static constexpr int SIZE = THREADS / ROWS;

    TN_DEVICE int row() {
        return ROWS == 1 ? 0 : threadIdx.x / SIZE;
    }
    TN_DEVICE int rank() {
        return ROWS == 1 ? threadIdx.x : threadIdx.x % SIZE;
    }
};

/* Fetches the norm's weight, and clears the padding of the team's row. */
template <int ROWS>
TN_DEVICE void await_input(uint4 *operand, int padded_width, Floats *norm_weight,
                           const tn_cuda_linear &linear) {
    for (int chunk = Team<ROWS>::rank(); chunk * CHUNK < padded_width; chunk += Team<ROWS>::SIZE) {
        if (chunk * CHUNK >= linear.in) {
            operand[chunk] = {};
        } else if (linear.norm.weight && Team<ROWS>::row() == 0) {
            copy_async(norm_weight[chunk].at, linear.norm.weight + chunk * CHUNK, 16);
            copy_async(norm_weight[chunk].at + 4, linear.norm.weight + chunk * CHUNK + 4, 16);
        }
    }
    wait_for_copies();
    if (ROWS > 1) {
        __syncthreads();
    }
    wait_for_last_kernel();
}

/* The team's row, with an RMS norm or none. Returns what its products must be multiplied by: the
 * norm's scale waits until then, so that the block has to meet only once. */
template <int ROWS>
TN_DEVICE float make_operand(uint4 *operand, const Floats *norm_weight,
                             const tn_cuda_linear &linear, int source) {
    using Own = Team<ROWS>;
    __shared__ float warp_squares[ROWS][WARPS / ROWS];
    if (linear.input.format == TN_F32) {
        const bool norms = linear.norm.kind == TN_NORM_RMS;
        float squares = 0;
#pragma unroll 1
        for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
            Floats x = *F32::at(linear.input, source, chunk);
            const Floats factors = norms ? norm_weight[chunk] : Floats{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] = chunk * CHUNK + i < linear.in ? x.at[i] : 0;
                squares += x.at[i] * x.at[i];
                x.at[i] *= factors.at[i];
            }
            operand[chunk] = Bf16::encode(x);
        }
        squares = warp_reduce<Sum>(squares);
        if (threadIdx.x % WARP == 0) {
            warp_squares[Own::row()][Own::rank() / WARP] = squares;
        }
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS / ROWS; warp++) {
            squares += warp_squares[Own::row()][warp];
        }
        return norms ? rsqrtf(__fdividef(squares, (float)linear.in) + linear.norm.epsilon) : 1;
    }
#pragma unroll 1
    for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
        copy_async(operand + chunk, Bf16::at(linear.input, source, chunk),
                   min(linear.in - chunk * CHUNK, CHUNK) * sizeof(uint16_t));
    }
    wait_for_copies();
    __syncthreads();
    return 1;
}

TN_DEVICE void store_output(const tn_cuda_matrix &output, int row, int column, float number) {
    if (output.format == TN_F32) {
        ((float *)F32::at(output, row, 0))[column] = number;
    } else {
        ((uint16_t *)Bf16::at(output, row, 0))[column] = narrow_bf16(number);
    }
}

#endif
