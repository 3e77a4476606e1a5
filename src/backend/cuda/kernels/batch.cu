/* Restates a step as a vendor's attention kernel wants it: arrays for a batch of a fixed size. */
#include "backend/cuda/kernels/attention.cuh"

constexpr int THREADS = 128;

/* The vendor's kernel multiplies whole pages, and a weight of 0 does not silence a stale NaN. */
TN_DEVICE void clear_from(const tn_cuda_attention &job, int page, int head, int position) {
    uint4 *chunks = (uint4 *)cached_head<WideCache>(job, page, head, position);
    const int count = (PAGE - position % PAGE) % PAGE * job.head_pitch / CHUNK;
    for (int i = threadIdx.x; i < count; i += THREADS) {
        chunks[i] = {};
    }
}

/* A block to each key or value head of each of the batch's places. */
static __global__ void restate(const __grid_constant__ tn_cuda_batch batch) {
    const tn_cuda_attention &job = batch.attention;
    const int place = blockIdx.x;
    const int head = blockIdx.y;
    const int last = job.step.header->sequence_count - 1;
    const bool taken = place <= last;
    const tn_cuda_sequence sequence = job.step.sequences[min(place, last)];
    const int length = sequence.position + sequence.row_count;
    const int page_count = TN_DIVIDE_UP(length, PAGE);
    const int32_t *pages = job.step.pages + sequence.first_page;
    wait_for_last_kernel();
    if (head == 0 && threadIdx.x == 0) {
        batch.starts[0] = 0;
        batch.starts[place + 1] =
            (sequence.first_row + sequence.row_count) * job.heads * job.head_size;
        batch.row_counts[place] = taken ? sequence.row_count : 0;
        batch.lengths[place] = taken ? length : 0;
    }
    if (!taken) {
        return;
    }
    clear_from(job, pages[page_count - 1], head, length);
    /* A tile of keys may reach past either end, so the table goes on with the page at that end. */
    const int first_page = max(0, sequence.position + 1 - job.window) / PAGE;
    for (int i = head * THREADS + threadIdx.x; i < batch.table_pitch; i += gridDim.y * THREADS) {
        batch.tables[place * batch.table_pitch + i] =
            pages[min(max(i, first_page), page_count - 1)] * batch.page_blocks;
    }
}

extern "C" cudaError_t tn_cuda_launch_batch(tn_cuda_queue *queue, const tn_cuda_batch *batch) {
    const tn_cuda_grid grid = {{batch->sequences, 2 * batch->attention.kv_heads}, THREADS, 0};
    return tn_cuda_launch(queue, (const void *)restate, grid, batch);
}
