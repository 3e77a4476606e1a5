/* What the products of sorted routes share: which weight rows and routes make a block's tile, and
 * the way from its sums to the output. */
#ifndef TN_CUDA_EXPERTS_TILE_CUH
#define TN_CUDA_EXPERTS_TILE_CUH

#include "backend/cuda/kernels/launch_experts.h"
#include "backend/cuda/kernels/linear.cuh"

/* If gated, 8 gate rows are followed by their 8 up rows, so that a chunk of each lie together. */
template <int WEIGHT_ROWS, int TILE_ROWS>
struct RoutedTile {
    /* Of the products in shared memory, in words. The padding spreads its rows over the banks. */
    static constexpr int PITCH = WEIGHT_ROWS / 2 + 4;
    static constexpr size_t STAGED_BYTES = TILE_ROWS * PITCH * sizeof(uint32_t);

    const tn_cuda_routed_matmul &job;
    tn_cuda_route_run run; /* what is left of it */
    int first_output;

    static __host__ __device__ int run_blocks(const tn_cuda_linear &linear) {
        return TN_DIVIDE_UP(linear.out, WEIGHT_ROWS >> linear.gated);
    }

    /* The blocks of a run are neighbours, so they find its operand in the L2 cache. */
    __device__ explicit RoutedTile(const tn_cuda_routed_matmul &job) : job(job) {
        const int blocks = run_blocks(job.product.linear);
        const int index = blockIdx.x / blocks;
        const int run_count = *job.routes.run_count;
        run = job.routes.runs[index];
        run.count = index < run_count ? run.count : 0;
        first_output = blockIdx.x % blocks * (WEIGHT_ROWS >> job.product.linear.gated);
    }

    __device__ int count() const {
        return min(run.count, TILE_ROWS);
    }
    __device__ void move_on() {
        run.first += TILE_ROWS;
        run.count -= TILE_ROWS;
    }
    __device__ int output(int row) const {
        return first_output + (job.product.linear.gated ? row / 16 * 8 + row % 8 : row);
    }
    __device__ int weight_row(int row) const {
        const tn_cuda_linear &linear = job.product.linear;
        return run.expert * job.product.expert_rows + job.product.first_row +
               min(output(row), linear.out - 1) + (linear.gated & row / 8) * linear.out;
    }
    __device__ int operand_row(int row) const {
        const int route = job.routes.lists[run.first + row];
        return job.input_by_route ? route : route / job.routes.row_routes;
    }

    /* Puts a warp's sums for the 16 weight rows from `first` on into shared memory, with their
     * biases, by route. */
    template <int TILES>
    __device__ void stage(uint32_t *staged, const float (&sums)[TILES][4], int first,
                          float gain) const {
        const tn_cuda_linear &linear = job.product.linear;
        const int group = threadIdx.x % WARP / 4;
        staged += group * PITCH + first / 2 + threadIdx.x % 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = first + 8 * half + group;
            const float bias = linear.bias ? linear.bias[weight_row(row)] : 0;
            const uint32_t kept = output(row) < linear.out ? ~0u : 0;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const float *pair = sums[tile] + 2 * half;
                staged[8 * tile * PITCH + 4 * half] =
                    transpose_tile(pack_bf16(gain * pair[0] + bias, gain * pair[1] + bias) & kept);
            }
        }
    }

    /* By the whole block. On return the shared memory is free. */
    __device__ void store(const uint32_t *staged) const {
        const tn_cuda_linear &linear = job.product.linear;
        const int row_chunks = WEIGHT_ROWS / CHUNK >> linear.gated;
        const int chunk = threadIdx.x & (row_chunks - 1);
        const int rows = first_output + chunk * CHUNK < linear.out ? count() : 0;
        const auto for_each_chunk = [&](auto make) {
#pragma unroll 2
            for (int row = threadIdx.x / row_chunks; row < rows; row += blockDim.x / row_chunks) {
                const int route = job.routes.lists[run.first + row];
                *Bf16::at(linear.output, route, first_output / CHUNK + chunk) =
                    make((const uint4 *)(staged + row * PITCH));
            }
        };
        __syncthreads();
        if (linear.gated) {
            for_each_chunk([&](const uint4 *row) {
                const Floats y = finish_numbers(linear, Bf16::decode(row[2 * chunk]),
                                                Bf16::decode(row[2 * chunk + 1]), {}, {}, {});
                return Bf16::encode(y);
            });
        } else {
            for_each_chunk([&](const uint4 *row) { return row[chunk]; });
        }
        __syncthreads();
    }
};

#endif
