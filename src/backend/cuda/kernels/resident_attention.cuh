/* The resident kernel's attention. Its warps have nothing else to do, so they hold their first keys
 * and values in registers by the time that the queries come. */
#ifndef TN_CUDA_RESIDENT_ATTENTION_CUH
#define TN_CUDA_RESIDENT_ATTENTION_CUH

#include "backend/cuda/kernels/resident.cuh"

/* The first keys and values are asked for this many products early, by one warp after another. All
 * at once, their loads would fill the queue that the mail and shared memory go through too. */
constexpr int LEAD_PRODUCTS = 3;
constexpr int STAGGER_CYCLES = 600;

/* One warp looks out for all, since each that does takes turns from the multipliers. */
TN_DEVICE void await_products(int count) {
    if (threadIdx.x / WARP == WARPS - 1) {
        desk().await_begun(count);
    }
    meet_attenders();
}

template <int HEAD>
struct FromMail {
    __device__ void await(const tn_cuda_attention &own, const Block &block) {
        constexpr int QUADS = HEAD / 4;
        constexpr int EACH = TN_DIVIDE_UP((BLOCK_HEADS + 2) * QUADS, ATTENDERS);
        const auto head = [&](int i) { return (i * ATTENDERS + (int)threadIdx.x) / QUADS; };
        const int element = threadIdx.x % QUADS * 4;
        const auto wanted = [&](int i) {
            return head(i) < block.heads + 2 * block.has_fresh() && element < own.head_size;
        };
        if (own.sinks) {
            prefetch_to_l1(own.sinks + block.first_head);
        }
        await_products(desk().attending.products_before);
        float4 numbers[EACH];
        receive(
            numbers, desk().attending.input,
            [&](int i) { return block.head_number(own, head(i)) * own.head_size + element; },
            wanted);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const float4 x = numbers[i];
            if (wanted(i)) {
                *(uint2 *)&desk().heads[head(i)][element] = {pack_bf16(x.x, x.y),
                                                             pack_bf16(x.z, x.w)};
            }
        }
        meet_attenders();
    }
    TN_DEVICE const uint16_t *head(const tn_cuda_attention &, const Block &, int i) {
        return desk().heads[i];
    }
};

TN_DEVICE int part_word(int head, int split) {
    return (head * TN_RESIDENT_SPLITS + split) * TN_RESIDENT_PART_WORDS;
}

/* The tag takes bits that the highest score cannot spare, so those go in a word of their own. */
TN_DEVICE void post_part(const tn_cuda_mail &mail, int first, int pair, const Part &part) {
    post(mail, first + 2 * pair, part.sums);
    if (pair == 0) {
        const float most = untagged(__float_as_uint(part.softmax.highest));
        post(mail, first + TN_RESIDENT_HEAD,
             float4{most, part.softmax.highest - most, part.softmax.sum, 0});
    }
}

/* Each split joins some of the heads' numbers, four to a team of lanes that have two parts each. */
TN_DEVICE void join_splits(const tn_cuda_resident_attention &own, const Block &block) {
    const tn_cuda_attention &job = own.attention;
    const int head_quads = job.head_size / 4;
    const int share = TN_DIVIDE_UP(block.heads * head_quads, block.splits);
    const int end = min((block.split + 1) * share, block.heads * head_quads);
    const int team_bits = 31 - __clz(block.splits - 1);
    const int member = threadIdx.x & ((1 << team_bits) - 1);
    for (int first = block.split * share; first < end; first += ATTENDERS >> team_bits) {
        const int quad = first + (threadIdx.x >> team_bits);
        const int head = block.first_head + quad / head_quads;
        const int element = quad % head_quads * 4;
        const auto split = [&](int i) { return member + (i / 2 << team_bits); };
        const auto wanted = [&](int i) { return quad < end && split(i) < block.splits; };
        float4 got[4];
        receive(
            got, own.parts,
            [&](int i) { return part_word(head, split(i)) + (i % 2 ? element : TN_RESIDENT_HEAD); },
            wanted);
        const float highests[] = {got[0].x + got[0].y, wanted(2) ? got[2].x + got[2].y : NO_SCORE};
        float highest = fmaxf(highests[0], highests[1]);
        for (int bit = 0; bit < team_bits; bit++) {
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1 << bit));
        }
        const float fades[] = {fast_exp2(highests[0] - highest), fast_exp2(highests[1] - highest)};
        const auto mix = [&](float a, float b) { return a * fades[0] + b * fades[1]; };
        float sums[] = {mix(got[1].x, got[3].x), mix(got[1].y, got[3].y), mix(got[1].z, got[3].z),
                        mix(got[1].w, got[3].w), mix(got[0].z, got[2].z)};
        for (int bit = 0; bit < team_bits; bit++) {
#pragma unroll
            for (float &sum : sums) {
                sum += __shfl_xor_sync(ALL_LANES, sum, 1 << bit);
            }
        }
        if (member == 0 && quad < end) {
            const float scale = __fdividef(1, sums[4] + sink_weight(job, head, highest));
            post(own.output, head * job.head_size + element,
                 float4{sums[0] * scale, sums[1] * scale, sums[2] * scale, sums[3] * scale});
        }
    }
}

template <int HEAD, typename Cache>
TN_PHASE void attend_own_split() {
    const tn_cuda_attention &op = desk().attending.attention;
    attend_split(*(Shared<HEAD, Cache> *)desk().attention(), op, op.step.sequences[0], desk().block,
                 FromMail<HEAD>{});
}

template <int HEAD, typename Cache>
TN_PHASE void post_attention() {
    const tn_cuda_resident_attention &own = desk().attending;
    const tn_cuda_attention &op = own.attention;
    const Block block = desk().block;
    join_warps(*(Shared<HEAD, Cache> *)desk().attention(), op, block,
               [&](int own_head, int pair, const Part &part) {
                   const int head = block.first_head + own_head;
                   if (block.splits == 1) {
                       post(own.output, head * op.head_size + 2 * pair, part.result(op, head));
                   } else {
                       post_part(own.parts, part_word(head, block.split), pair, part);
                   }
               });
    if (block.splits > 1) {
        join_splits(own, block);
    }
}

/* False if the block has no part in it. */
TN_DEVICE bool begin_attention(int index) {
    const tn_cuda_resident &job = desk().job;
    tn_cuda_resident_attention &own = desk().attending;
    meet_attenders();
    if (threadIdx.x < sizeof own / sizeof(uint4)) {
        ((uint4 *)&own)[threadIdx.x] = ((const uint4 *)(job.attentions + index))[threadIdx.x];
    }
    meet_attenders();
    const tn_cuda_attention &op = own.attention;
    Block block(op, op.step.sequences[0], blockIdx.x / own.most_splits,
                blockIdx.x % own.most_splits);
    block.splits = min(block.spans(Team<TN_RESIDENT_HEAD>::SPAN), own.most_splits);
    if (block.kv_head >= op.kv_heads || block.split >= block.splits) {
        return false;
    }
    if (threadIdx.x == 0) {
        desk().block = block;
    }
    if (threadIdx.x == 0 && index + 1 < job.attention_count) {
        prefetch_to_l2(job.attentions + index + 1, sizeof own);
    }
    await_products(own.products_before - LEAD_PRODUCTS);
    pause(threadIdx.x / WARP * STAGGER_CYCLES);
    return true;
}

#pragma nv_exec_check_disable
template <typename Use>
static __host__ __device__ __forceinline__ auto with_small_heads(int head_size, bool narrow,
                                                                 Use use) {
    if (head_size <= 64) {
        return narrow ? use(HeadSize<64>{}, NarrowCache{}) : use(HeadSize<64>{}, WideCache{});
    }
    return narrow ? use(HeadSize<128>{}, NarrowCache{}) : use(HeadSize<128>{}, WideCache{});
}

TN_PHASE bool begin_next_attention() {
    for (int index; (index = take_next_index()) < desk().job.attention_count;) {
        if (begin_attention(index)) {
            return true;
        }
    }
    return false;
}

TN_DEVICE void run_attentions() {
    while (begin_next_attention()) {
        const tn_cuda_attention &op = desk().attending.attention;
        with_small_heads(op.head_size, op.narrow, [](auto size, auto cache) {
            attend_own_split<size.HEAD, decltype(cache)>();
            post_attention<size.HEAD, decltype(cache)>();
        });
    }
}

#endif
