/* The attention op where each sequence has one row, in one kernel. The last block of the splits to
 * end joins their parts. */
#include "backend/cuda/kernels/decode.cuh"

struct FromLastKernel {
    TN_DEVICE void await(const tn_cuda_attention &, const Block &) {
        wait_for_last_kernel();
    }
    TN_DEVICE const uint16_t *head(const tn_cuda_attention &job, const Block &block, int i) {
        return input_head(job, blockIdx.z, block.head_number(job, i));
    }
};

template <int HEAD, typename Cache>
TN_DEVICE void join_and_store(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job,
                              const Block &block) {
    constexpr int PAIRS = HEAD / 2;
    const auto splits_of = [&](int head) {
        const size_t row = (size_t)blockIdx.z * job.heads + block.first_head + head;
        return (float2 *)job.scratch + row * gridDim.x * (PAIRS + 1);
    };
    const auto store = [&](int head, int pair, const Part &part) {
        const float2 result = part.result(job, block.first_head + head);
        *output_pair(job, blockIdx.z, block.first_head + head, 2 * pair) =
            pack_bf16(result.x, result.y);
    };
    join_warps(shared, job, block, [&](int head, int pair, const Part &part) {
        if (block.splits == 1) {
            store(head, pair, part);
            return;
        }
        float2 *own = splits_of(head) + blockIdx.x * (PAIRS + 1);
        own[pair] = part.sums;
        if (pair == 0) {
            own[PAIRS] = {part.softmax.highest, part.softmax.sum};
        }
    });
    if (block.splits == 1 ||
        !is_last_block(job.counters + blockIdx.z * gridDim.y + blockIdx.y, block.splits)) {
        return;
    }
    for_each_pair<HEAD>(job, block, [&](int head, int pair) {
        const float2 *splits = splits_of(head);
        store(head, pair, join<20>(block.splits, [&](int i) {
                  const float2 softmax = __ldcg(splits + i * (PAIRS + 1) + PAIRS);
                  return Part{{softmax.x, softmax.y}, __ldcg(splits + i * (PAIRS + 1) + pair)};
              }));
    });
}

/* The grid is [splits, KV heads * blocks to a group of query heads, sequences]. */
template <int HEAD, typename Cache>
static __global__ void __launch_bounds__(THREADS, HEAD > 128 ? 1 : 2)
    decode(const __grid_constant__ tn_cuda_attention job) {
    extern __shared__ uint4 memory[];
    Shared<HEAD, Cache> &shared = *(Shared<HEAD, Cache> *)memory;
    let_next_kernel_start();
    if ((int)blockIdx.z >= job.step.header->sequence_count) {
        return;
    }
    const tn_cuda_sequence sequence = job.step.sequences[blockIdx.z];
    Block block(job, sequence, blockIdx.y, blockIdx.x);
    block.splits = min(block.spans(Team<HEAD>::SPAN), (int)gridDim.x);
    if (block.split < block.splits) {
        attend_split(shared, job, sequence, block, FromLastKernel{});
        join_and_store(shared, job, block);
    }
}

extern "C" cudaError_t tn_cuda_launch_decode(tn_cuda_queue *queue, const tn_cuda_attention *job,
                                             int32_t splits) {
    return with_heads(job, [&](auto size, auto cache) {
        const tn_cuda_grid grid = {
            {splits, tn_cuda_decode_units(job->heads, job->kv_heads), job->sequences},
            THREADS,
            Shared<size.HEAD, decltype(cache)>::bytes(job->heads / job->kv_heads)};
        return tn_cuda_launch(queue, (const void *)decode<size.HEAD, decltype(cache)>, grid, job);
    });
}
