/* A row's pick of experts, by one warp, in registers. */
#ifndef TN_CUDA_ROUTER_CUH
#define TN_CUDA_ROUTER_CUH

#include "backend/cuda/kernels/launch_experts.h"
#include "backend/cuda/kernels/linear.cuh"

struct Route {
    int expert;
    float weight;
};

/* Rises with the score. It is never 0, which stands for an expert that is taken or not there. */
TN_DEVICE uint32_t rank_of(float score) {
    const uint32_t bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

TN_DEVICE float score_with(uint32_t rank) {
    return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank);
}

/* A lane has EACH scores, a warp apart. */
template <int EACH, typename Score>
TN_DEVICE Route pick_among(const tn_cuda_router &router, Score score) {
    const int lane = threadIdx.x % WARP;
    const float shared_score =
        lane >= router.top_k && lane < router.row_routes ? score(router.routed) : 0;
    uint32_t ranks[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * WARP + lane;
        ranks[i] = expert < router.routed ? rank_of(score(expert)) : 0;
    }
    Route own = {router.routed, -INFINITY};
#pragma unroll 1
    for (int k = 0; k < router.top_k; k++) {
        uint32_t best = ranks[0];
        int expert = lane;
#pragma unroll
        for (int i = 1; i < EACH; i++) {
            expert = ranks[i] > best ? i * WARP + lane : expert;
            best = max(best, ranks[i]);
        }
        const uint32_t highest = __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, best == highest ? expert : INT32_MAX);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            ranks[i] = i * WARP + lane == expert ? 0 : ranks[i];
        }
        own = lane == k ? Route{expert, score_with(highest)} : own;
    }
    const float highest = __shfl_sync(ALL_LANES, own.weight, 0);
    own.weight = __expf(own.weight - highest);
    float total = own.weight;
    if (!router.renormalises) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            total += ranks[i] ? __expf(score_with(ranks[i]) - highest) : 0;
        }
    }
    own.weight = __fdividef(own.weight, warp_reduce<Sum>(total));
    if (lane >= router.top_k) {
        own.weight = times_sigmoid(1, shared_score);
    }
    return own;
}

/* Lane k gets the row's route k. */
TN_DEVICE Route pick_routes(const tn_cuda_router &router, int row) {
    const float *own = (const float *)F32::at(router.scores, row, 0);
    const auto scores = [&](int expert) { return __ldcg(own + expert); };
    return router.routed <= 4 * WARP    ? pick_among<4>(router, scores)
           : router.routed <= 8 * WARP  ? pick_among<8>(router, scores)
           : router.routed <= 16 * WARP ? pick_among<16>(router, scores)
                                        : pick_among<TN_MAX_EXPERTS / WARP>(router, scores);
}

/* Apart from the pick, which need not wait for this load. */
TN_DEVICE float scaled_weight(const tn_cuda_router &router, Route route) {
    const bool scaled = router.scales && route.expert < router.routed;
    return scaled ? route.weight * router.scales[route.expert] : route.weight;
}

#endif
