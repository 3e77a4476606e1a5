/* What the attention kernels share: scores, and how a head is normed, rotated and rounded. */
#ifndef TN_CUDA_ATTENTION_CUH
#define TN_CUDA_ATTENTION_CUH

#include "backend/cuda/kernels/cache.cuh"
#include "backend/cuda/kernels/together.cuh"

/* The highest score before there is any. It is finite, so that differences from it are not NaN. */
constexpr float NO_SCORE = -1e30f;

/* Scores are kept in units of ln 2. */
TN_DEVICE float score_scale(const tn_cuda_attention &job) {
    return job.scale * (float)M_LOG2E;
}

/* Of the product of a query and a key, before the scale. */
TN_DEVICE float soft_capped(const tn_cuda_attention &job, float product) {
    const float cap = __fdividef(job.soft_cap, job.scale);
    return cap * fast_tanh(product * __fdividef(job.scale, job.soft_cap));
}

TN_DEVICE float score_of(const tn_cuda_attention &job, float product) {
    return (job.soft_cap != 0 ? soft_capped(job, product) : product) * score_scale(job);
}

/* What a head's sink adds to weights that are relative to the highest score's. */
TN_DEVICE float sink_weight(const tn_cuda_attention &job, int head, float highest) {
    return job.sinks ? fast_exp2(job.sinks[head] * (float)M_LOG2E - highest) : 0;
}

/* `head` counts through the query, key and value heads. */
TN_DEVICE const uint16_t *input_head(const tn_cuda_attention &job, int row, int head) {
    const bool is_a_key = job.source == TN_KV_KEYS_ONLY && head >= job.heads + job.kv_heads;
    head -= is_a_key ? job.kv_heads : 0;
    return (const uint16_t *)Bf16::at(job.input, row, 0) + head * job.head_size;
}

TN_DEVICE uint32_t *output_pair(const tn_cuda_attention &job, int row, int head, int element) {
    return (uint32_t *)Bf16::at(job.output, row, 0) + (head * job.head_size + element) / 2;
}

enum HeadKind {
    QUERY,
    KEY,
    VALUE
};

/* These two are by a warp, whose lanes hold elements j * WARP + lane of a head. They do what
 * program.h defines for a narrow cache. */
template <int EACH>
TN_DEVICE void mix_head(float (&x)[EACH], int head_size) {
    const int run = tn_mixing_run(head_size);
    const float factor = rsqrtf((float)run);
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        x[j] *= factor;
    }
#pragma unroll
    for (int bit = 1; bit < EACH * WARP; bit *= 2) {
        if (bit >= run) {
            break;
        }
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const int apart = bit / WARP;
            if (apart == 0) {
                x[j] = __shfl_xor_sync(ALL_LANES, x[j], bit) + (threadIdx.x & bit ? -x[j] : x[j]);
            } else if ((j & apart) == 0) {
                const float first = x[j];
                x[j] = first + x[j | apart];
                x[j | apart] = first - x[j | apart];
            }
        }
    }
}

/* Writes the first `count` codes. It compares bits, among which NaN is the largest. */
template <int EACH>
TN_DEVICE void store_codes(int8_t *codes, int count, uint16_t *scale, const float (&x)[EACH]) {
    const int lane = threadIdx.x % WARP;
    uint32_t largest = 0;
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        largest = max(largest, __float_as_uint(x[j]) & INT32_MAX);
    }
    const uint16_t stored = tn_narrow_scale(__uint_as_float(__reduce_max_sync(ALL_LANES, largest)));
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        if (j * WARP + lane < count) {
            codes[j * WARP + NarrowCache::place(lane)] =
                (int8_t)__float2int_rn(__fdividef(x[j], widen_bf16(stored)));
        }
    }
    if (lane == 0) {
        *scale = stored;
    }
}

/* The norms' weights and the rotation at one position, folded together: but for the norm's scale,
 * element i of a query or key becomes own[i] * x[i] + other[i] * x[partner[i]]. */
template <int HEAD>
struct HeadMap {
    float own[3][HEAD]; /* and a value own[i] * x[i] */
    float other[2][HEAD];
    int partner[HEAD];

    /* By a block's first `threads`, which must then meet. `place` may be NULL. */
    __device__ void fill(const tn_cuda_attention &job, const tn_cuda_sequence &sequence,
                         int position, const tn_row_place *place, int threads) {
        const int size = job.rotary ? job.rotary->size : 0;
        const int distance = job.rotary ? tn_rotary_distance(job.rotary) : 0;
        for (int entry = threadIdx.x; entry < 2 * HEAD; entry += threads) {
            const int kind = entry / HEAD;
            const int i = entry % HEAD;
            const int run = i >= 2 * distance ? 2 * distance : 0; /* the start of i's */
            const int pair = i >= size ? i : i - run < distance ? i + distance : i - distance;
            const float *weight = kind == QUERY ? job.query_norm.weight : job.key_norm.weight;
            const bool weighted = weight && i < job.head_size;
            float own_factor = weighted ? weight[i] : 1;
            float other_factor = weighted ? weight[pair] : 1;
            float sine = 0;
            float cosine = 1;
            if (pair != i) {
                const int turn = min(i, pair) - run / 2;
                const int at =
                    place ? place->on[job.rotary->axes[turn]] : position + sequence.rotary_shift;
                const float angle =
                    (float)at * job.rotary->frequencies[sequence.rotary_table][turn];
                const double turns = angle * (0.5 * M_1_PI);
                sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
                own_factor *= job.rotary->scale;
                other_factor *= i < pair ? -job.rotary->scale : job.rotary->scale;
            }
            own[kind][i] = own_factor * cosine;
            other[kind][i] = other_factor * sine;
            if (kind == QUERY) {
                partner[i] = min(pair, job.head_size - 1);
            } else if (job.value_norm.weight) {
                own[VALUE][i] = job.value_norm.weight[min(i, job.head_size - 1)];
            }
        }
    }

    /* By a warp. Writes `count` 16-bit words, with zeros past the head's size: a query as bfloat16,
     * and a key or value as the cache keeps it. Only a narrow one of those has a `to_scale`. */
    template <typename Cache>
    __device__ void apply(uint16_t *to, int count, uint16_t *to_scale, const uint16_t *from,
                          HeadKind kind, const tn_cuda_attention &job) const {
        constexpr int EACH = HEAD / WARP;
        const int lane = threadIdx.x % WARP;
        float x[EACH];
        float partners[EACH];
        float squares = 0;
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const int i = j * WARP + lane;
            /* With no branch around the loads, they are all on their way at once. */
            x[j] = widen_bf16(from[min(i, job.head_size - 1)]) * (i < job.head_size);
            partners[j] = widen_bf16(from[partner[i]]);
            squares += x[j] * x[j];
        }
        if (kind != VALUE || job.value_norm.weight) {
            const tn_cuda_norm &norm = kind == QUERY ? job.query_norm
                                       : kind == KEY ? job.key_norm
                                                     : job.value_norm;
            const float mean = __fdividef(warp_reduce<Sum>(squares), (float)job.head_size);
            const float scale = norm.weight ? rsqrtf(mean + norm.epsilon) : 1;
#pragma unroll
            for (int j = 0; j < EACH; j++) {
                const int i = j * WARP + lane;
                const float turned = kind != VALUE ? other[kind][i] * partners[j] : 0;
                x[j] = scale * (own[kind][i] * x[j] + turned);
            }
        }
        if (Cache::NARROW && kind != VALUE) {
            mix_head(x, job.head_size);
        }
        if (Cache::NARROW && kind != QUERY) {
            store_codes((int8_t *)to, 2 * count, to_scale, x);
            return;
        }
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            if (j * WARP + lane < count) {
                to[j * WARP + lane] = narrow_bf16(x[j]);
            }
        }
    }
};

template <int SIZE>
struct HeadSize {
    static constexpr int HEAD = SIZE;
};

/* Calls `use` with the smallest size that the head fits, and the cache's reader. */
template <typename Use>
static cudaError_t with_heads(const tn_cuda_attention *job, Use use) {
    const auto with_cache = [&](auto size) {
        return job->narrow ? use(size, NarrowCache{}) : use(size, WideCache{});
    };
    switch (TN_CUDA_BUILT_HEAD(job->head_size)) {
    case 64:
        return with_cache(HeadSize<64>{});
    case 128:
        return with_cache(HeadSize<128>{});
    case 256:
        return with_cache(HeadSize<256>{});
    default:
        return with_cache(HeadSize<512>{});
    }
}

#endif
