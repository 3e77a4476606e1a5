/* Kernels that make one row at a time: the embedding, and what goes around a matrix product. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int THREADS = 256;

/* A block to a row. */
static __global__ void embed(const __grid_constant__ tn_cuda_embed job) {
    let_next_kernel_start();
    wait_for_last_kernel();
    const int row = blockIdx.x;
    if (row >= job.step.header->token_count) {
        return;
    }
    const tn_cuda_sequence &sequence = sequence_of_row(job.step, row);
    const int given = job.step.tokens[row];
    const int token = given == TN_TOKEN_SAMPLED ? job.slots[sequence.slot].token : given;
    const int position = sequence.position + row - sequence.first_row;
    for (int chunk = threadIdx.x; chunk * CHUNK < job.width; chunk += blockDim.x) {
        Floats x = load_chunk(job.table, token, chunk);
        const Floats added =
            job.positions.data ? load_chunk(job.positions, position, chunk) : Floats{};
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            x.at[i] = job.scale * x.at[i] + added.at[i];
        }
        store_chunk(job.output, row, chunk, x);
    }
}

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

extern "C" cudaError_t tn_cuda_launch_embed(tn_cuda_queue *queue, const tn_cuda_embed *job) {
    return tn_cuda_launch(queue, (const void *)embed, row_grid(job->rows, job->width), job);
}

extern "C" cudaError_t tn_cuda_launch_operand(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const tn_cuda_grid grid = row_grid(job->linear.rows, job->linear.in);
    return tn_cuda_launch(queue, (const void *)make_operand, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_finish(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const int blocks = job->linear.rows * TN_DIVIDE_UP(job->linear.out, CHUNK * THREADS);
    return tn_cuda_launch(queue, (const void *)finish_product, {{blocks}, THREADS, 0}, job);
}
