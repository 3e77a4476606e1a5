/* A product of sorted routes on Hopper's warpgroup products. It is built for sm_90a alone.
 *
 * A block is four warpgroups, each with 64 rows of the weight as the left factor, in registers, and
 * all with the tile's routes as the right one. While the products of half a step run, a warpgroup
 * decodes the next half's weights. So two stages of the ring are in use, and the rest are being
 * filled. */
#include "backend/cuda/kernels/experts_tile.cuh"
#include "backend/cuda/kernels/panel.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

constexpr int THREADS = 4 * WARPGROUP;
constexpr int WEIGHT_ROWS = THREADS / WARP * 16;
constexpr int TILE_ROWS = 128;

using Tile = RoutedTile<WEIGHT_ROWS, TILE_ROWS>;

template <typename Reader>
using Own = Weights<Reader, WEIGHT_ROWS, THREADS, 1, true>;

template <typename Reader>
struct Ring {
    struct Stage {
        Panel<uint4, TILE_ROWS, true> operand;
        typename Own<Reader>::Stage weights;
    };
    static constexpr int STAGES = TN_MIN((200 << 10) / sizeof(Stage), 8);

    Stage stages[STAGES];
    static_assert(sizeof(Stage) % STRIP_ALIGNMENT == 0 && sizeof stages >= Tile::STAGED_BYTES);
};

/* A warp's 16 rows of half a step, as left factors. */
template <typename Reader>
TN_DEVICE void decode(uint4 (&factors)[2], typename Own<Reader>::Stage &stage,
                      const Own<Reader> &weights, const tn_cuda_linear &linear, int half) {
    const unsigned first = threadIdx.x / WARP * 16;
    const unsigned lane = threadIdx.x % WARP;
    if constexpr (Reader::CODED) {
        const uint4 upper = weights.term(stage, linear, first, 0, 0, half, 0);
        const uint4 lower = weights.term(stage, linear, first, 0, 1, half, 0);
        factors[0] = {upper.x, lower.x, upper.y, lower.y};
        factors[1] = {upper.z, lower.z, upper.w, lower.w};
    } else {
        factors[0] = load_tiles(&stage.at(first + lane % 16, 4 * half + lane / 16));
        factors[1] = load_tiles(&stage.at(first + lane % 16, 4 * half + 2 + lane / 16));
    }
    pin(factors[0]);
    pin(factors[1]);
}

template <typename Reader, int USED_ROWS>
TN_DEVICE void multiply(Ring<Reader> &ring, const Tile &tile) {
    constexpr int STAGES = Ring<Reader>::STAGES;
    constexpr int LEAD = STAGES - 2;
    const tn_cuda_linear &linear = tile.job.product.linear;
    const int steps = TN_DIVIDE_UP(linear.weight.pitch / CHUNK, STEP_CHUNKS);
    const auto weight_row = [&](int row) { return tile.weight_row(row); };
    Own<Reader> weights(linear, threadIdx.x / WARP * 16, 0, weight_row);
#pragma unroll
    for (int step = 0; step < LEAD; step++) {
        weights.fetch(ring.stages[step].weights, linear, step);
    }
    const Fetcher<Bf16, USED_ROWS, THREADS> rows(linear.input, tile.count(),
                                                 [&](int row) { return tile.operand_row(row); });
#pragma unroll
    for (int step = 0; step < LEAD; step++) {
        rows.fetch(ring.stages[step].operand, step);
        close_copy_group();
    }
    float sums[USED_ROWS / 8][4] = {};
    uint4 factors[2][2];
    pin(sums);
#pragma unroll 1
    for (unsigned step = 0; step < (unsigned)steps; step++) {
        auto &stage = ring.stages[step % STAGES];
        weights.begin(linear, step);
        wait_for_copy_groups<LEAD - 1>();
        show_writes_to_products();
        __syncthreads();
        const uint64_t right = describe_strips(&stage.operand, 0);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            decode<Reader>(factors[half], stage.weights, weights, linear, half);
            show_registers_to_products();
            start_product_by_rows(sums, factors[half][0], right + 4 * half);
            start_product_by_rows(sums, factors[half][1], right + 4 * half + 2);
            close_products();
            if (half == 0) {
                auto &spent = ring.stages[(step + LEAD) % STAGES];
                weights.fetch(spent.weights, linear, step + LEAD);
                rows.fetch(spent.operand, step + LEAD);
                close_copy_group();
            }
            wait_for_products<1>();
        }
    }
    wait_for_products();
    pin(sums);
    wait_for_copies();
    __syncthreads();
    tile.stage((uint32_t *)&ring, sums, threadIdx.x / WARP * 16, Reader::GAIN);
}

template <typename Reader>
static __global__ void __launch_bounds__(THREADS, 1)
    routed_hopper(const __grid_constant__ tn_cuda_routed_matmul job) {
    extern __shared__ char memory[];
    auto &ring = *(Ring<Reader> *)(memory + (-shared_address(memory) & (STRIP_ALIGNMENT - 1)));
    let_next_kernel_start();
    wait_for_last_kernel();
    for (Tile tile(job); __shfl_sync(ALL_LANES, tile.count(), 0) > 0; tile.move_on()) {
        if (__shfl_sync(ALL_LANES, tile.count(), 0) <= TILE_ROWS / 2) {
            multiply<Reader, TILE_ROWS / 2>(ring, tile);
        } else {
            multiply<Reader, TILE_ROWS>(ring, tile);
        }
        tile.store((const uint32_t *)&ring);
    }
}

template <typename Reader>
static cudaError_t launch(tn_cuda_queue *queue, const tn_cuda_routed_matmul *job) {
    const tn_cuda_grid grid = {{job->routes.most_runs * Tile::run_blocks(job->product.linear)},
                               THREADS,
                               sizeof(Ring<Reader>) + STRIP_ALIGNMENT};
    return tn_cuda_launch(queue, (const void *)routed_hopper<Reader>, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_routed_hopper(tn_cuda_queue *queue,
                                                    const tn_cuda_routed_matmul *job) {
    const tn_format format = job->product.linear.weight.format;
    const auto launch_for = [&](auto reader) { return launch<decltype(reader)>(queue, job); };
    return tn_is_quantised(format) ? with_coded_reader(format, launch_for) : launch_for(Bf16{});
}
