/* The product of a linear op and its epilogue on tensor cores, for any number of rows.
 *
 * A block of four warps makes one tile, over its split of the columns. Where blocks share a tile,
 * the last to end adds the parts in order. */
#include "backend/cuda/kernels/matmul.cuh"

struct Tile {
    int first_row;
    int rows;
    int first_output;
    int outputs;
};

/* Leaves the block's sums in shared memory, as [TILE_ROWS, SUM_PITCH]. */
template <typename Reader, int TILE_ROWS>
TN_DEVICE void multiply(const tn_cuda_matmul &job, const Tile &tile, void *shared) {
    using T = Tiling<TILE_ROWS>;
    const tn_cuda_linear &linear = job.linear;
    const int all_steps = TN_DIVIDE_UP(linear.weight.pitch / CHUNK, STEP_CHUNKS);
    Sums<Reader, TILE_ROWS> sums = {};
    sums.template add_steps<TILE_ROWS>(
        shared, job.stages, all_steps * blockIdx.z / job.splits,
        all_steps * (blockIdx.z + 1) / job.splits, linear,
        [&](int row) {
            return weight_row(linear, tile.first_output,
                              min(row, (tile.outputs << linear.gated) - 1));
        },
        job.operand, tile.rows, [&](int row) { return tile.first_row + row; });
#pragma unroll
    for (int i = 0; i < T::WEIGHT_TILES * T::OPERAND_TILES * 4; i++) {
        const int m = i / 4 / T::OPERAND_TILES;
        const int n = i / 4 % T::OPERAND_TILES;
        const int row = 8 * n + 2 * (threadIdx.x % 4) + i % 2;
        ((float *)shared)[row * T::SUM_PITCH + sums.first_row() + threadIdx.x % WARP / 4 + 16 * m +
                          8 * (i / 2 % 2)] = sums.tiles[m][n][i % 4] * Reader::GAIN;
    }
    __syncthreads();
}

/* Hands in this block's sums. True in the last block of the tile, whose sums become the totals. */
template <int TILE_ROWS>
TN_DEVICE bool join_splits(const tn_cuda_matmul &job, int rows, float4 *sums) {
    using T = Tiling<TILE_ROWS>;
    constexpr int ROW_QUADS = T::WEIGHT_ROWS / 4;
    constexpr int TILE_QUADS = TILE_ROWS * ROW_QUADS;
    constexpr int BATCH = TILE_ROWS == 16 ? 2 : 4;
    constexpr int LOADS = 24; /* on their way at once */
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4 *parts = (float4 *)job.partials + (size_t)tile * job.splits * TILE_QUADS;
    const auto sum_at = [&](int i) -> float4 & {
        return sums[i / ROW_QUADS * (T::SUM_PITCH / 4) + i % ROW_QUADS];
    };
    for (int i = threadIdx.x; i < rows * ROW_QUADS; i += THREADS) {
        parts[blockIdx.z * TILE_QUADS + i] = sum_at(i);
    }
    if (!is_last_block(job.counters + tile, job.splits)) {
        return false;
    }
    for (int first = threadIdx.x; first < rows * ROW_QUADS; first += BATCH * THREADS) {
        float4 totals[BATCH] = {};
#pragma unroll 1
        for (int first_split = 0; first_split < job.splits; first_split += LOADS / BATCH) {
#pragma unroll
            for (int load = 0; load < LOADS; load++) {
                const int split = first_split + load / BATCH;
                const int i = first + load % BATCH * THREADS;
                const bool wanted = split < job.splits && i < rows * ROW_QUADS;
                const float4 part = wanted ? __ldcg(parts + split * TILE_QUADS + i) : float4{};
                float4 &total = totals[load % BATCH];
                total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            sum_at(first + i * THREADS) = totals[i];
        }
    }
    __syncthreads();
    return true;
}

/* A thread to a chunk of an output row. */
template <int TILE_ROWS>
TN_DEVICE void finish_tile(const tn_cuda_linear &linear, const Tile &tile, const float *sums) {
    using T = Tiling<TILE_ROWS>;
    const int row_chunks = T::WEIGHT_ROWS / CHUNK >> linear.gated;
    const int chunk = threadIdx.x & (row_chunks - 1);
    for (int row = threadIdx.x / row_chunks; row < tile.rows && chunk * CHUNK < tile.outputs;
         row += THREADS / row_chunks) {
        const Floats *own = (const Floats *)(sums + row * T::SUM_PITCH) + (chunk << linear.gated);
        Floats product = own[0];
        Floats up = {};
        if (linear.gated) {
            const Floats halves[2] = {own[0], own[1]};
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                product.at[i] = halves[i / 4].at[i % 4 * 2];
                up.at[i] = halves[i / 4].at[i % 4 * 2 + 1];
            }
        }
        finish_chunk(linear, tile.first_row + row, tile.first_output / CHUNK + chunk, product, up);
    }
}

template <typename Reader, int TILE_ROWS>
static __global__ void __launch_bounds__(THREADS, TILE_ROWS > 64 ? 2 : 3)
    matmul(const __grid_constant__ tn_cuda_matmul job) {
    extern __shared__ uint4 shared[];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int width = Tiling<TILE_ROWS>::WEIGHT_ROWS >> linear.gated;
    const int first_row = blockIdx.x * TILE_ROWS;
    const int first_output = blockIdx.y * width;
    const Tile tile = {first_row, min(TILE_ROWS, linear.rows - first_row), first_output,
                       min(width, linear.out - first_output)};
    multiply<Reader, TILE_ROWS>(job, tile, shared);
    if (job.splits == 1 || join_splits<TILE_ROWS>(job, tile.rows, (float4 *)shared)) {
        finish_tile<TILE_ROWS>(linear, tile, (const float *)shared);
    }
}

template <int TILE_ROWS>
static cudaError_t launch(tn_cuda_queue *queue, const tn_cuda_matmul *job) {
    using T = Tiling<TILE_ROWS>;
    const tn_cuda_linear &linear = job->linear;
    const tn_cuda_grid grid = {
        {TN_DIVIDE_UP(linear.rows, TILE_ROWS),
         TN_DIVIDE_UP(linear.out << linear.gated, T::WEIGHT_ROWS), job->splits},
        THREADS,
        TN_MAX(job->stages * tn_cuda_matmul_stage_bytes(TILE_ROWS, linear.weight.format),
               TILE_ROWS * T::SUM_PITCH * sizeof(float))};
    const auto kernel_for = [](auto reader) {
        return (const void *)matmul<decltype(reader), TILE_ROWS>;
    };
    const void *kernel = with_tile_reader<TILE_ROWS>(linear.weight.format, kernel_for);
    return tn_cuda_launch(queue, kernel, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_matmul(tn_cuda_queue *queue, const tn_cuda_matmul *job) {
    switch (job->tile_rows) {
    case 16:
        return launch<16>(queue, job);
    case 32:
        return launch<32>(queue, job);
    case 64:
        return launch<64>(queue, job);
    default:
        return launch<128>(queue, job);
    }
}
