/* The product of a linear op and its epilogue on tensor cores, for any number of rows.
 *
 * A block of four warps makes one tile, over its split of the columns. Both factors pass through a
 * ring of stages in shared memory, which starts to fill with weights before the operand is ready.
 * Each warp has weight rows of its own, and decodes them in registers. Where blocks share a tile,
 * the last to end adds the parts in order. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int STEP_CHUNKS = TN_CUDA_MATMUL_STEP / CHUNK;
constexpr int FETCH_ROWS = THREADS / STEP_CHUNKS; /* at a time */

template <int TILE_ROWS>
struct Tiling {
    static constexpr int WEIGHT_ROWS = TN_CUDA_MATMUL_WEIGHT_ROWS(TILE_ROWS);
    static constexpr int WEIGHT_TILES = WEIGHT_ROWS / WARPS / 16; /* to a warp */
    static constexpr int OPERAND_TILES = TILE_ROWS / 8;
    static constexpr int SUM_PITCH = WEIGHT_ROWS + 4; /* spreads the rows over the banks */
};

/* One step's columns of some rows. Two rows are read at once, four chunks of each, so odd rows swap
 * their halves. */
template <typename Chunk, int ROWS>
struct Panel {
    Chunk chunks[ROWS][STEP_CHUNKS];

    __device__ Chunk &at(int row, int chunk) {
        return chunks[row][chunk ^ row % 2 * 4];
    }

    /* By the whole block. `rows` are this thread's, at its chunk of step 0. */
    __device__ void fetch(const Chunk *const (&rows)[ROWS / FETCH_ROWS], int step, bool inside) {
#pragma unroll
        for (int i = 0; i < ROWS / FETCH_ROWS; i++) {
            char *to =
                (char *)&at(i * FETCH_ROWS + threadIdx.x / STEP_CHUNKS, threadIdx.x % STEP_CHUNKS);
            const char *from = (const char *)(rows[i] + (inside ? step * STEP_CHUNKS : 0));
#pragma unroll
            for (size_t byte = 0; byte < sizeof(Chunk); byte += 16) {
                copy_async(to + byte, from + byte, inside ? 16 : 0);
            }
        }
    }
};

template <typename Reader, int TILE_ROWS>
struct Stage {
    Panel<typename Reader::Chunk, Tiling<TILE_ROWS>::WEIGHT_ROWS> weights;
    Panel<uint4, TILE_ROWS> operand;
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

struct Tile {
    int first_row;
    int rows;
    int first_output;
    int outputs;
};

template <int TILE_ROWS>
struct Sums {
    using T = Tiling<TILE_ROWS>;
    float tiles[T::WEIGHT_TILES][T::OPERAND_TILES][4];

    TN_DEVICE int own_row() {
        return threadIdx.x / WARP * 16 * T::WEIGHT_TILES + threadIdx.x % WARP / 4;
    }

    template <typename Reader>
    __device__ void add(Stage<Reader, TILE_ROWS> &stage) {
#pragma unroll
        for (int pass = 0; pass < STEP_CHUNKS / 4 * Reader::TERMS; pass++) {
            const int chunk = pass / Reader::TERMS * 4 + threadIdx.x % 4;
            uint4 terms[2 * T::WEIGHT_TILES];
#pragma unroll
            for (int i = 0; i < 2 * T::WEIGHT_TILES; i++) {
                terms[i] = bf16_term<Reader>(stage.weights.at(own_row() + 8 * i, chunk),
                                             pass % Reader::TERMS);
            }
#pragma unroll
            for (int n = 0; n < T::OPERAND_TILES; n++) {
                const uint4 x = stage.operand.at(8 * n + threadIdx.x % WARP / 4, chunk);
#pragma unroll
                for (int m = 0; m < T::WEIGHT_TILES; m++) {
                    multiply_chunks(tiles[m][n], terms[2 * m], terms[2 * m + 1], x);
                }
            }
        }
    }

    /* As [TILE_ROWS, SUM_PITCH]. */
    __device__ void store(float *to) const {
#pragma unroll
        for (int i = 0; i < T::WEIGHT_TILES * T::OPERAND_TILES * 4; i++) {
            const int m = i / 4 / T::OPERAND_TILES;
            const int n = i / 4 % T::OPERAND_TILES;
            const int row = 8 * n + 2 * (threadIdx.x % 4) + i % 2;
            to[row * T::SUM_PITCH + own_row() + 16 * m + 8 * (i / 2 % 2)] = tiles[m][n][i % 4];
        }
    }
};

/* Leaves the block's sums in shared memory. Rows past the tile's end repeat its last. */
template <typename Reader, int TILE_ROWS>
TN_DEVICE void multiply(const tn_cuda_matmul &job, const Tile &tile, void *shared) {
    const tn_cuda_linear &linear = job.linear;
    auto *ring = (Stage<Reader, TILE_ROWS> *)shared;
    const int chunks = linear.weight.pitch / CHUNK;
    const int all_steps = TN_DIVIDE_UP(chunks, STEP_CHUNKS);
    const int first_step = all_steps * blockIdx.z / job.splits;
    const int end_step = all_steps * (blockIdx.z + 1) / job.splits;
    const int own_chunk = threadIdx.x % STEP_CHUNKS;
    const typename Reader::Chunk *weight_rows[Tiling<TILE_ROWS>::WEIGHT_ROWS / FETCH_ROWS];
    const uint4 *operand_rows[TILE_ROWS / FETCH_ROWS];
#pragma unroll
    for (int i = 0; i < (int)TN_COUNT(weight_rows); i++) {
        const int row = i * FETCH_ROWS + threadIdx.x / STEP_CHUNKS;
        const int block_row = min(row, (tile.outputs << linear.gated) - 1);
        weight_rows[i] =
            Reader::at(linear.weight, weight_row(linear, tile.first_output, block_row), own_chunk);
        if (i < (int)TN_COUNT(operand_rows)) {
            operand_rows[i] =
                Bf16::at(job.operand, tile.first_row + min(row, tile.rows - 1), own_chunk);
        }
    }
    const auto inside = [&](int step) { return step * STEP_CHUNKS + own_chunk < chunks; };

    for (int i = 0; i < job.stages - 1 && first_step + i < end_step; i++) {
        ring[i].weights.fetch(weight_rows, first_step + i, inside(first_step + i));
    }
    wait_for_last_kernel();
    for (int i = 0; i < job.stages - 1; i++) {
        if (first_step + i < end_step) {
            ring[i].operand.fetch(operand_rows, first_step + i, inside(first_step + i));
        }
        close_copy_group();
    }
    Sums<TILE_ROWS> sums = {};
    int spent = job.stages - 1;
    for (int step = first_step; step < end_step; step++) {
        const int ahead = step + job.stages - 1;
        wait_for_stage(job.stages);
        if (ahead < end_step) {
            ring[spent].operand.fetch(operand_rows, ahead, inside(ahead));
            ring[spent].weights.fetch(weight_rows, ahead, inside(ahead));
        }
        close_copy_group();
        spent = spent + 1 == job.stages ? 0 : spent + 1;
        sums.add(ring[spent]);
    }
    __syncthreads();
    sums.store((float *)shared);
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
    const void *kernel = with_reader(linear.weight.format, [](auto reader) {
        return (const void *)matmul<decltype(reader), TILE_ROWS>;
    });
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
