/* Kernels that only fill, copy or read memory. None lets the next kernel start early. */
#include "backend/cuda/kernels/formats.cuh"

constexpr int THREADS = 256;
constexpr int READS = 8; /* by each thread */

TN_DEVICE size_t thread_index() {
    return (size_t)blockIdx.x * THREADS + threadIdx.x;
}

/* A thread to a chunk. */
static __global__ void seed(const __grid_constant__ tn_cuda_seed job) {
    wait_for_last_kernel();
    const int chunks = job.matrix.pitch / CHUNK;
    const size_t row = thread_index() / chunks;
    const int chunk = thread_index() % chunks;
    if (row >= (size_t)job.rows) {
        return;
    }
    Floats x;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const int column = chunk * CHUNK + i;
        x.at[i] =
            column < job.columns ? tn_seeded_value(job.seeded, row * job.columns + column) : 0;
    }
    x = with_reader(job.rounding, [&](auto reader) { return reader.decode(reader.encode(x)); });
    store_chunk(job.matrix, row, chunk, x);
}

/* A thread to a block of codes. */
static __global__ void seed_codes(const __grid_constant__ tn_cuda_seed job) {
    wait_for_last_kernel();
    const tn_format format = job.matrix.format;
    const size_t row = thread_index() / (job.columns / TN_CODE_BLOCK);
    const int block = thread_index() % (job.columns / TN_CODE_BLOCK);
    if (row >= (size_t)job.rows) {
        return;
    }
    char *start = (char *)job.matrix.data + row * job.coding.row_bytes;
    uint64_t codes[TN_CODE_BLOCK / 8];
    for (size_t i = 0; i < TN_COUNT(codes); i++) {
        codes[i] =
            tn_seeded_codes(job.seeded, tn_codes_of(format), thread_index() * TN_COUNT(codes) + i);
    }
    tn_cuda_pack_codes(start, tn_codes_of(format), block, (const uint8_t *)codes);
    for (int group = tn_groups_in(format, block * TN_CODE_BLOCK);
         group < tn_groups_in(format, (block + 1) * TN_CODE_BLOCK); group++) {
        tn_cuda_pack_factors(start, format, &job.coding, group,
                             tn_seeded_factors(job.seeded, format, row, group));
    }
}

static __global__ void copy(const __grid_constant__ tn_cuda_copy job) {
    wait_for_last_kernel();
    if (thread_index() * sizeof(uint4) < job.bytes) {
        ((uint4 *)job.to)[thread_index()] = __ldcv((const uint4 *)job.from + thread_index());
    }
}

static __global__ void read_all(const __grid_constant__ tn_cuda_copy job) {
    wait_for_last_kernel();
    uint32_t digest = 0;
#pragma unroll
    for (int i = 0; i < READS; i++) {
        const size_t index = ((size_t)blockIdx.x * READS + i) * THREADS + threadIdx.x;
        const uint4 bits =
            load_streaming((const uint4 *)job.from + index, index < job.bytes / sizeof(uint4));
        digest ^= bits.x ^ bits.y ^ bits.z ^ bits.w;
    }
    /* Seldom true, but it keeps the loads from being optimised away. */
    if (digest == 0x9e3779b9u) {
        *(uint32_t *)job.to = digest;
    }
}

static tn_cuda_grid grid_for(size_t threads) {
    return {{(int32_t)TN_DIVIDE_UP(threads, THREADS)}, THREADS, 0};
}

extern "C" cudaError_t tn_cuda_launch_seed(tn_cuda_queue *queue, const tn_cuda_seed *job) {
    if (tn_is_quantised(job->matrix.format)) {
        const size_t blocks = (size_t)job->rows * (job->columns / TN_CODE_BLOCK);
        return tn_cuda_launch(queue, (const void *)seed_codes, grid_for(blocks), job);
    }
    const size_t chunks = (size_t)job->rows * (job->matrix.pitch / CHUNK);
    return tn_cuda_launch(queue, (const void *)seed, grid_for(chunks), job);
}

extern "C" cudaError_t tn_cuda_launch_copy(tn_cuda_queue *queue, const tn_cuda_copy *job) {
    const size_t threads = TN_DIVIDE_UP(job->bytes, sizeof(uint4));
    return tn_cuda_launch(queue, (const void *)copy, grid_for(threads), job);
}

extern "C" cudaError_t tn_cuda_launch_read(tn_cuda_queue *queue, const tn_cuda_copy *job) {
    const size_t threads = TN_DIVIDE_UP(job->bytes, READS * sizeof(uint4));
    return tn_cuda_launch(queue, (const void *)read_all, grid_for(threads), job);
}

extern "C" cudaError_t tn_cuda_built_capability(int *out) {
    cudaFuncAttributes attributes = {};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, (const void *)copy);
    *out = attributes.ptxVersion;
    return status;
}
