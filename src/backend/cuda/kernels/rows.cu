/* Kernels that make one row at a time: what goes around a matrix product. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int THREADS = 256;

/* A block to a row. */
static __global__ void make_operand(const __grid_constant__ tn_cuda_staging job) {
    extern __shared__ uint4 unordered[];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int source = source_row(linear, blockIdx.x);
    if (linear.norm.weight && blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(linear.norm.weight, linear.weight.pitch * sizeof(float));
    }
    const Floats *order = (const Floats *)job.order;
    Floats places = order && threadIdx.x * CHUNK < linear.in ? order[threadIdx.x] : Floats{};
    if (order && blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(order, linear.in * sizeof(float));
    }
    wait_for_last_kernel();
    norm_row(
        linear.norm, (const Floats *)linear.norm.weight, linear.in,
        [&](int chunk) { return load_chunk(linear.input, source, chunk); },
        [&](int chunk, const Floats &x) {
            if (order) {
                unordered[chunk] = Bf16::encode(x);
            } else {
                store_chunk(job.matrix, blockIdx.x, chunk, x);
            }
        });
    if (!order) {
        return;
    }
    __syncthreads();
    for (int chunk = threadIdx.x; chunk * CHUNK < linear.in; chunk += blockDim.x) {
        places = chunk == (int)threadIdx.x ? places : order[chunk];
        Floats x;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            x.at[i] = widen_bf16(((const uint16_t *)unordered)[(int)places.at[i]]);
        }
        *Bf16::at(job.matrix, blockIdx.x, chunk) = Bf16::encode(x);
    }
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
    if (column >= width || row >= *job.row_count * job.row_routes) {
        return;
    }
    wait_for_last_kernel();
    const float source = job.orders[job.experts[row] * width + column];
    ((uint16_t *)Bf16::at(job.output, row, 0))[column] =
        ((const uint16_t *)Bf16::at(job.input, row / job.repeats, 0))[(int)source];
}

extern "C" cudaError_t tn_cuda_launch_reorder(tn_cuda_queue *queue, const tn_cuda_reordering *job) {
    const tn_cuda_grid grid = {{job->rows, TN_DIVIDE_UP(job->output.pitch, THREADS)}, THREADS, 0};
    return tn_cuda_launch(queue, (const void *)reorder, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_operand(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    tn_cuda_grid grid = row_grid(job->linear.rows, job->linear.in);
    grid.shared_bytes = job->order ? job->linear.in * sizeof(uint16_t) : 0;
    return tn_cuda_launch(queue, (const void *)make_operand, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_finish(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const int blocks = job->linear.rows * TN_DIVIDE_UP(job->linear.out, CHUNK * THREADS);
    return tn_cuda_launch(queue, (const void *)finish_product, {{blocks}, THREADS, 0}, job);
}
