/* A product of sorted routes on any card's tensor cores. */
#include "backend/cuda/kernels/experts_tile.cuh"
#include "backend/cuda/kernels/matmul.cuh"

template <int TILE_ROWS>
using Tile = RoutedTile<Tiling<TILE_ROWS>::WEIGHT_ROWS, TILE_ROWS>;

template <typename Reader, int TILE_ROWS>
static __global__ void __launch_bounds__(THREADS, TILE_ROWS > 64 ? 2 : 4)
    routed_matmul(const __grid_constant__ tn_cuda_routed_matmul job) {
    extern __shared__ uint4 shared[];
    let_next_kernel_start();
    wait_for_last_kernel();
    const tn_cuda_linear &linear = job.product.linear;
    const int steps = TN_DIVIDE_UP(linear.weight.pitch / CHUNK, STEP_CHUNKS);
    for (Tile<TILE_ROWS> tile(job); tile.count() > 0; tile.move_on()) {
        const auto weight_row = [&](int row) { return tile.weight_row(row); };
        const auto operand_row = [&](int row) { return tile.operand_row(row); };
        Sums<Reader, TILE_ROWS> sums = {};
        if (TILE_ROWS > 64 && tile.count() <= 64) {
            sums.template add_steps<TN_MIN(TILE_ROWS, 64)>(shared, job.stages, 0, steps, linear,
                                                           weight_row, linear.input, tile.count(),
                                                           operand_row);
        } else {
            sums.template add_steps<TILE_ROWS>(shared, job.stages, 0, steps, linear, weight_row,
                                               linear.input, tile.count(), operand_row);
        }
#pragma unroll
        for (int m = 0; m < Tiling<TILE_ROWS>::WEIGHT_TILES; m++) {
            tile.stage((uint32_t *)shared, sums.tiles[m], sums.first_row() + 16 * m, Reader::GAIN);
        }
        tile.store((const uint32_t *)shared);
    }
}

template <int TILE_ROWS>
static cudaError_t launch(tn_cuda_queue *queue, const tn_cuda_routed_matmul *job) {
    const tn_cuda_linear &linear = job->product.linear;
    const tn_cuda_grid grid = {
        {job->routes.most_runs * Tile<TILE_ROWS>::run_blocks(linear)},
        THREADS,
        TN_MAX(job->stages * tn_cuda_matmul_stage_bytes(TILE_ROWS, linear.weight.format),
               Tile<TILE_ROWS>::STAGED_BYTES)};
    const auto kernel = with_tile_reader<TILE_ROWS>(linear.weight.format, [](auto reader) {
        return (const void *)routed_matmul<decltype(reader), TILE_ROWS>;
    });
    return tn_cuda_launch(queue, kernel, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_routed_matmul(tn_cuda_queue *queue,
                                                    const tn_cuda_routed_matmul *job) {
    switch (job->tile_rows) {
    case 16:
        return launch<16>(queue, job);
    case 64:
        return launch<64>(queue, job);
    default:
        return launch<128>(queue, job);
    }
}
