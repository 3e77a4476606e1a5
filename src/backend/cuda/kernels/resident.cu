/* All the layers of a step of one row, in one kernel with a block on each multiprocessor.
 *
 * Between kernels, memory idles while each waits for the last one's result. Here one warp streams
 * the block's share of every weight into a ring, whatever the others are waiting for. Seven warps
 * multiply, and eight attend. They hand on rows by mail, and the blocks never meet otherwise. */
#include "backend/cuda/kernels/resident_attention.cuh"
#include "backend/cuda/kernels/resident_products.cuh"

constexpr int CLEARING_THREADS = 256;

static __global__ void __launch_bounds__(ALL_THREADS, 1)
    resident(const __grid_constant__ tn_cuda_resident job) {
    desk().indexes[threadIdx.x / WARP] = -1;
    if (threadIdx.x < WARP) {
        desk().ring.set_up();
        if (threadIdx.x == 0) {
            desk().routed.open_for(1);
            desk().begun = 0;
            desk().job = job;
        }
        show_gates_to_copies();
    }
    __syncthreads();
    if (threadIdx.x < ATTENDERS) {
        run_attentions();
    } else if (threadIdx.x < ATTENDERS + MULTIPLIERS) {
        run_products();
    } else {
        fetch_products();
    }
}

/* Clears the last step's mail, and posts the stream. */
static __global__ void open_mail(const __grid_constant__ tn_cuda_resident job) {
    wait_for_last_kernel();
    const int word = blockIdx.x * CLEARING_THREADS + threadIdx.x;
    if (word < job.mail_words) {
        job.mail[word] = word < job.stream_width ? tagged(job.stream[word], 1) : 0;
    }
}

extern "C" int32_t tn_cuda_slab_columns(tn_format format) {
    return slab_columns(format);
}

extern "C" int32_t tn_cuda_resident_attention_bytes(const tn_attention *attention, bool narrow) {
    return with_small_heads(attention->head_size, narrow, [&](auto size, auto cache) {
        return Shared<size.HEAD, decltype(cache)>::bytes(attention->heads / attention->kv_heads);
    });
}

extern "C" int32_t tn_cuda_resident_fixed_bytes(tn_cuda_resident_room room) {
    return sizeof(Desk) + room.attention + room.operand + room.sums + STAGED_OVERRUN;
}

extern "C" cudaError_t tn_cuda_launch_resident(tn_cuda_queue *queue, const tn_cuda_resident *job) {
    const tn_cuda_grid clearing = {{TN_DIVIDE_UP(job->mail_words, CLEARING_THREADS)},
                                   CLEARING_THREADS};
    const tn_cuda_grid grid = {{job->blocks},
                               ALL_THREADS,
                               (size_t)tn_cuda_resident_fixed_bytes(job->room) + job->ring_bytes,
                               true};
    const cudaError_t cleared = tn_cuda_launch(queue, (const void *)open_mail, clearing, job);
    return cleared != cudaSuccess ? cleared
                                  : tn_cuda_launch(queue, (const void *)resident, grid, job);
}
