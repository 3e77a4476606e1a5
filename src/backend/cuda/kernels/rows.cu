/* Kernels that make one row at a time: what goes around a matrix product. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int THREADS = 256;

/* A block to a row. */
static __global__ void make_operand(const __grid_constant__ tn_cuda_staging job) {
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int source = source_row(linear, blockIdx.x);
    if (linear.norm.weight && blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(linear.norm.weight, linear.weight.pitch * sizeof(float));
    }
    wait_for_last_kernel();
    norm_row(
        linear.norm, (const Floats *)linear.norm.weight, linear.in,
        [&](int chunk) { return load_chunk(linear.input, source, chunk); },
        [&](int chunk, const Floats &x) { store_chunk(job.matrix, blockIdx.x, chunk, x); });
}

/* A thread to a chunk. */
static __global__ void finish_product(const __grid_constant__ tn_cuda_staging job) {
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int chunks = TN_DIVIDE_UP(linear.out, CHUNK);
    const int row_blocks = TN_DIVIDE_UP(chunks, THREADS);
    const int row = blockIdx.x / row_blocks;
    const int chunk = blockIdx.x % row_blocks * THREADS + threadIdx.x;
    wait_for_last_kernel();
    if (chunk >= chunks) {
        return;
    }
    const Floats product = load_chunk(job.matrix, row, chunk);
    const Floats up = linear.gated ? load_chunk(job.matrix, row, chunks + chunk) : Floats{};
    finish_chunk(linear, row, chunk, product, up);
}

/* The grid is [rows, runs of a row]. A thread to a number. */
static __global__ void reorder(const __grid_constant__ tn_cuda_reordering job) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    const int column = blockIdx.y * THREADS + threadIdx.x;
    const int width = job.output.pitch;
    if (column >= width || (job.experts && row >= *job.row_count * job.row_routes)) {
        return;
    }
    float source = job.orders[column];
    wait_for_last_kernel();
    if (job.experts) {
        source = job.orders[job.experts[row] * width + column];
    }
    ((uint16_t *)Bf16::at(job.output, row, 0))[column] =
        ((const uint16_t *)Bf16::at(job.input, row / job.repeats, 0))[(int)source];
}

extern "C" cudaError_t tn_cuda_launch_reorder(tn_cuda_queue *queue, const tn_cuda_reordering *job) {
    const tn_cuda_grid grid = {{job->rows, TN_DIVIDE_UP(job->output.pitch, THREADS)}, THREADS, 0};
    return tn_cuda_launch(queue, (const void *)reorder, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_operand(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const tn_cuda_grid grid = row_grid(job->linear.rows, job->linear.in);
    return tn_cuda_launch(queue, (const void *)make_operand, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_finish(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const int blocks = job->linear.rows * TN_DIVIDE_UP(job->linear.out, CHUNK * THREADS);
    return tn_cuda_launch(queue, (const void *)finish_product, {{blocks}, THREADS, 0}, job);
}
