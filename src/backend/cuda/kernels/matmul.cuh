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
    using Terms = Decoder<Reader, 2 * T::WEIGHT_TILES>;

    struct Stage {
        Panel<typename Reader::Chunk, T::WEIGHT_ROWS, false> weights;
        Panel<uint4, TILE_ROWS, Reader::SCATTERED> operand;
    };

    float tiles[T::WEIGHT_TILES][T::OPERAND_TILES][4];

    TN_DEVICE int own_row() {
        return threadIdx.x / WARP * 16 * T::WEIGHT_TILES + threadIdx.x % WARP / 4;
    }

    template <int USED_ROWS>
    __device__ void add(Stage &stage, const Terms &decoder) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int pass = 0; pass < STEP_CHUNKS / 4 * Reader::TERMS; pass++) {
            const int half = pass / Reader::TERMS;
            const int chunk = half * 4 + lane % 4;
            uint4 terms[2 * T::WEIGHT_TILES];
#pragma unroll
            for (int i = 0; i < 2 * T::WEIGHT_TILES; i++) {
                terms[i] = decoder.term(stage.weights.at(own_row() + 8 * i, chunk), i, half,
                                        pass % Reader::TERMS);
            }
#pragma unroll
            for (int n = 0; n < USED_ROWS / 8; n++) {
                const uint4 x =
                    Reader::SCATTERED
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
                              const tn_cuda_matrix &weight, WeightRow weight_row,
                              const tn_cuda_matrix &operand, int count, OperandRow operand_row) {
        Stage *ring = (Stage *)shared;
        const Fetcher<Reader, T::WEIGHT_ROWS, THREADS> weights(weight, T::WEIGHT_ROWS, weight_row);
        for (int i = 0; i < stages - 1 && first_step + i < end_step; i++) {
            weights.fetch(ring[i].weights, first_step + i);
        }
        Terms decoder(weight, own_row(), weight_row);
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
                weights.fetch(ring[spent].weights, ahead);
            }
            close_copy_group();
            spent = spent + 1 == stages ? 0 : spent + 1;
            decoder.begin(step, end_step);
            add<USED_ROWS>(ring[spent], decoder);
        }
        __syncthreads();
    }
};

#endif
