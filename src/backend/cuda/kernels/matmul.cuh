/* A tile of a matrix product, by a block of four warps. Both factors pass through a ring of stages
 * in shared memory, whose first weights need not wait for the last kernel. Each warp has
 * weight rows of its own, and decodes them in registers. */
#ifndef TN_CUDA_MATMUL_CUH
#define TN_CUDA_MATMUL_CUH

#include "backend/cuda/kernels/linear.cuh"
#include "backend/cuda/kernels/panel.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

template <int TILE_ROWS>
struct Tiling {
    static constexpr int WEIGHT_ROWS = TN_CUDA_MATMUL_WEIGHT_ROWS(TILE_ROWS);
    static constexpr int WEIGHT_TILES = WEIGHT_ROWS / WARPS / 16; /* to a warp */
    static constexpr int OPERAND_TILES = TILE_ROWS / 8;
    static constexpr int SUM_PITCH = WEIGHT_ROWS + 4; /* spreads the rows over the banks */
};

/* The tallest tiles are built for the float formats alone. */
template <int TILE_ROWS, typename Use>
static auto with_tile_reader(tn_format format, Use use) {
    if constexpr (TILE_ROWS > 64) {
        return with_reader(format, use);
    } else {
        return with_weight_reader(format, use);
    }
}

/* Waits for the oldest of the stages that are being filled. */
TN_DEVICE void wait_for_stage(int stages) {
    if (stages == 8) {
        wait_for_copy_groups<6>();
    } else if (stages == 4) {
        wait_for_copy_groups<2>();
    } else if (stages == 3) {
        wait_for_copy_groups<1>();
    } else {
        wait_for_copy_groups<0>();
    }
    __syncthreads();
}

template <typename Reader, int TILE_ROWS>
struct Sums {
    using T = Tiling<TILE_ROWS>;
    using Own = Weights<Reader, T::WEIGHT_ROWS, THREADS, T::WEIGHT_TILES, false>;

    struct Stage {
        typename Own::Stage weights;
        Panel<uint4, TILE_ROWS, Reader::CODED> operand;
    };

    float tiles[T::WEIGHT_TILES][T::OPERAND_TILES][4];

    TN_DEVICE int first_row() {
        return threadIdx.x / WARP * 16 * T::WEIGHT_TILES;
    }

    template <int USED_ROWS>
    __device__ void add(Stage &stage, const Own &weights, const tn_cuda_linear &linear) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int pass = 0; pass < STEP_CHUNKS / 4 * Reader::TERMS; pass++) {
            const int half = pass / Reader::TERMS;
            const int chunk = half * 4 + lane % 4;
            uint4 terms[2 * T::WEIGHT_TILES];
#pragma unroll
            for (int i = 0; i < 2 * T::WEIGHT_TILES; i++) {
                terms[i] = weights.term(stage.weights, linear, first_row(), i / 2, i % 2, half,
                                        pass % Reader::TERMS);
            }
#pragma unroll
            for (int n = 0; n < USED_ROWS / 8; n++) {
                const uint4 x =
                    Reader::CODED
                        ? load_tiles(&stage.operand.at(8 * n + lane % 8, half * 4 + lane / 8))
                        : stage.operand.at(8 * n + lane / 4, chunk);
#pragma unroll
                for (int m = 0; m < T::WEIGHT_TILES; m++) {
                    multiply_chunks(tiles[m][n], terms[2 * m], terms[2 * m + 1], x);
                }
            }
        }
    }

    /* The two functions give the row of a matrix for one of the tile's. The operand has `count`, at
     * most USED_ROWS. On return the shared memory is free. */
    template <int USED_ROWS, typename WeightRow, typename OperandRow>
    __device__ void add_steps(void *shared, int stages, int first_step, int end_step,
                              const tn_cuda_linear &linear, WeightRow weight_row,
                              const tn_cuda_matrix &operand, int count, OperandRow operand_row) {
        Stage *ring = (Stage *)shared;
        Own weights(linear, first_row(), first_step, weight_row);
        for (int i = 0; i < stages - 1 && first_step + i < end_step; i++) {
            weights.fetch(ring[i].weights, linear, first_step + i);
        }
        const Fetcher<Bf16, USED_ROWS, THREADS> rows(operand, count, operand_row);
        wait_for_last_kernel();
        for (int i = 0; i < stages - 1; i++) {
            if (first_step + i < end_step) {
                rows.fetch(ring[i].operand, first_step + i);
            }
            close_copy_group();
        }
        int spent = stages - 1;
        for (int step = first_step; step < end_step; step++) {
            const int ahead = step + stages - 1;
            wait_for_stage(stages);
            if (ahead < end_step) {
                rows.fetch(ring[spent].operand, ahead);
                weights.fetch(ring[spent].weights, linear, ahead);
            }
            close_copy_group();
            spent = spent + 1 == stages ? 0 : spent + 1;
            weights.begin(linear, step);
            add<USED_ROWS>(ring[spent], weights, linear);
        }
        __syncthreads();
    }
};

#endif
