/* The product of a linear op and its epilogue on tensor cores, for any number of rows.
 *
 * A block of four warps makes one tile, over its split of the columns. Each warp has weight rows of
 * its own, which go from memory straight to registers, two steps ahead, and are decoded there. The
 * operand's rows, which all the warps need, pass through a ring in shared memory. Where blocks
 * share a tile, the last to end adds the parts in order. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int AHEAD = 2;
constexpr int STAGES = AHEAD + 1;

template <int TILE_ROWS>
struct Tiling {
    static constexpr int WEIGHT_TILES = TILE_ROWS > 32 ? 2 : 1; /* of 16 rows, to a warp */
    static constexpr int WEIGHT_ROWS = WARPS * 16 * WEIGHT_TILES;
    static constexpr int OPERAND_TILES = TILE_ROWS / 8;
    static constexpr int QUADS = 4 / WEIGHT_TILES; /* runs of four chunks in a step */
    static constexpr int STEP_CHUNKS = 4 * QUADS;
    static constexpr int STAGE_CHUNKS = TILE_ROWS * STEP_CHUNKS;
    static constexpr int SUM_PITCH = WEIGHT_ROWS + 4; /* spreads the rows over the banks */
    static constexpr size_t RING_BYTES = STAGES * STAGE_CHUNKS * sizeof(uint4);
    static constexpr size_t SUM_BYTES = TILE_ROWS * SUM_PITCH * sizeof(float);

    /* Two rows are read at once, four chunks of each, so odd rows swap their quads in pairs. */
    TN_DEVICE int place(int row, int chunk) {
        return row * STEP_CHUNKS + (chunk ^ (row & 1) * 4);
    }
};

struct Tile {
    int first_row;
    int rows;
    int first_output;
    int outputs;
};

/* Leaves the block's sums in shared memory, as [TILE_ROWS, SUM_PITCH]. */
template <typename Reader, int TILE_ROWS>
TN_DEVICE void multiply(const tn_cuda_matmul &job, const Tile &tile, uint4 *shared) {
    using T = Tiling<TILE_ROWS>;
    const tn_cuda_linear &linear = job.linear;
    const int group = threadIdx.x % WARP / 4;
    const int member = threadIdx.x % 4;
    const int own_row = threadIdx.x / WARP * 16 * T::WEIGHT_TILES + group;
    const int all_steps = TN_DIVIDE_UP(linear.weight.pitch / CHUNK, T::STEP_CHUNKS);
    const int first_step = all_steps * blockIdx.z / job.splits;
    const int end_step = all_steps * (blockIdx.z + 1) / job.splits;
    const int end_chunk = min(end_step * T::STEP_CHUNKS, linear.weight.pitch / CHUNK);

    typename Reader::Chunk weights[AHEAD][T::QUADS][2 * T::WEIGHT_TILES];
    const auto load_weights = [&](auto &quad_weights, int step, int quad) {
        const int chunk = step * T::STEP_CHUNKS + quad * 4 + member;
#pragma unroll
        for (int i = 0; i < 2 * T::WEIGHT_TILES; i++) {
            const int block_row = min(own_row + 8 * i, (tile.outputs << linear.gated) - 1);
            const int row = weight_row(linear, tile.first_output, block_row);
            quad_weights[i] =
                Reader::stream(Reader::at(linear.weight, row, chunk), chunk < end_chunk);
        }
    };
    const auto fetch_operand = [&](int step) {
        uint4 *stage = shared + step % STAGES * T::STAGE_CHUNKS;
        const int chunk = step * T::STEP_CHUNKS + threadIdx.x % T::STEP_CHUNKS;
#pragma unroll
        for (int i = 0; i < T::STAGE_CHUNKS; i += THREADS) {
            const int row = (i + threadIdx.x) / T::STEP_CHUNKS;
            const bool wanted = row < tile.rows && chunk < end_chunk;
            copy_async(stage + T::place(row, threadIdx.x % T::STEP_CHUNKS),
                       wanted ? Bf16::at(job.operand, tile.first_row + row, chunk)
                              : job.operand.data,
                       wanted ? 16 : 0);
        }
        close_copy_group();
    };
#pragma unroll
    for (int i = 0; i < AHEAD * T::QUADS; i++) {
        load_weights(weights[i / T::QUADS][i % T::QUADS], first_step + i / T::QUADS, i % T::QUADS);
    }
    wait_for_last_kernel();
    for (int ahead = 0; ahead < AHEAD; ahead++) {
        fetch_operand(first_step + ahead);
    }

    float sums[T::WEIGHT_TILES][T::OPERAND_TILES][4] = {};
    const auto add_quad = [&](const auto &quad_weights, const uint4 *stage, int quad) {
#pragma unroll 1
        for (int term = 0; term < Reader::TERMS; term++) {
            uint4 terms[2 * T::WEIGHT_TILES];
#pragma unroll
            for (int i = 0; i < 2 * T::WEIGHT_TILES; i++) {
                terms[i] = bf16_term<Reader>(quad_weights[i], term);
            }
#pragma unroll
            for (int n = 0; n < T::OPERAND_TILES; n++) {
                const uint4 x = stage[T::place(8 * n + group, quad * 4 + member)];
#pragma unroll
                for (int m = 0; m < T::WEIGHT_TILES; m++) {
                    multiply_chunks(sums[m][n], terms[2 * m], terms[2 * m + 1], x);
                }
            }
        }
    };
    /* A step past the end multiplies zeros. */
    for (int round = first_step; round < end_step; round += AHEAD) {
#pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
            const int step = round + ahead;
            wait_for_copy_groups<AHEAD - 1>();
            __syncthreads();
            fetch_operand(step + AHEAD);
#pragma unroll
            for (int quad = 0; quad < T::QUADS; quad++) {
                add_quad(weights[ahead][quad], shared + step % STAGES * T::STAGE_CHUNKS, quad);
                load_weights(weights[ahead][quad], step + AHEAD, quad);
            }
        }
    }
    wait_for_copies();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < T::WEIGHT_TILES * T::OPERAND_TILES * 4; i++) {
        const int m = i / 4 / T::OPERAND_TILES;
        const int n = i / 4 % T::OPERAND_TILES;
        const int row = 8 * n + 2 * member + i % 2;
        ((float *)shared)[row * T::SUM_PITCH + own_row + 16 * m + 8 * (i / 2 % 2)] =
            sums[m][n][i % 4];
    }
    __syncthreads();
}

/* Hands in this block's sums. True in the last block of the tile, whose sums become the totals. */
template <int TILE_ROWS>
TN_DEVICE bool join_splits(const tn_cuda_matmul &job, int rows, float4 *sums) {
    using T = Tiling<TILE_ROWS>;
    constexpr int ROW_QUADS = T::WEIGHT_ROWS / 4;
    constexpr int TILE_QUADS = TILE_ROWS * ROW_QUADS;
    constexpr int BATCH = 8;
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
    for (int i = threadIdx.x; i < rows * ROW_QUADS; i += THREADS) {
        float4 total = {};
        for (int first = 0; first < job.splits; first += BATCH) {
#pragma unroll
            for (int split = first; split < first + BATCH; split++) {
                const float4 part =
                    split < job.splits ? __ldcg(parts + split * TILE_QUADS + i) : float4{};
                total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
            }
        }
        sum_at(i) = total;
    }
    __syncthreads();
    return true;
}

/* A thread keeps to one output, and loads for several rows before it stores, since the residual
 * may be the output. */
template <int TILE_ROWS>
TN_DEVICE void finish_tile(const tn_cuda_linear &linear, const Tile &tile, const float *sums) {
    using T = Tiling<TILE_ROWS>;
    constexpr int BATCH = 8;
    const int width = T::WEIGHT_ROWS >> linear.gated;
    const int stride = THREADS / width;
    const int output = threadIdx.x % width;
    const int column = tile.first_output + output;
    if (output >= tile.outputs) {
        return;
    }
    for (int first = threadIdx.x / width; first < tile.rows; first += BATCH * stride) {
        Addends addends[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = tile.first_row + first + i * stride;
            addends[i] = first + i * stride < tile.rows
                             ? load_addends(linear, source_row(linear, row), column)
                             : Addends{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = first + i * stride;
            if (row < tile.rows) {
                const float *own = sums + row * T::SUM_PITCH + (output << linear.gated);
                store_output(linear, tile.first_row + row, column,
                             finish(linear, own[0], own[1], addends[i]));
            }
        }
    }
}

template <typename Reader, int TILE_ROWS>
static __global__ void
__launch_bounds__(THREADS, TILE_ROWS > 32 || sizeof(typename Reader::Chunk) > 16 ? 2 : 4)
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
    const tn_cuda_grid grid = {{TN_DIVIDE_UP(linear.rows, TILE_ROWS),
                                TN_DIVIDE_UP(linear.out << linear.gated, T::WEIGHT_ROWS),
                                job->splits},
                               THREADS,
                               TN_MAX(T::RING_BYTES, T::SUM_BYTES)};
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
    default:
        return launch<128>(queue, job);
    }
}
