/* Flash attention on Hopper's warpgroup products, for heads of up to 128 numbers. It is built for
 * sm_90a alone.
 *
 * A block is two warpgroups of 64 queries each, and takes two pages at a time. In each round, a
 * warpgroup multiplies (this tile's scores and the last tile's sums) and works out a softmax, while
 * the next tile arrives. The second does the two in the other order, so that one always has the
 * tensor cores. */
#include "backend/cuda/kernels/flash.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

constexpr int HEAD = 128;
constexpr int RUN = 128;
constexpr int KEYS = 2 * PAGE;
constexpr int THREADS = RUN / 64 * WARPGROUP;

using Tile = Heads<HEAD, KEYS, THREADS>;
using Own = Queries<HEAD, 1, KEYS>;
static_assert(RUN == KEYS);

struct Shared {
    Tile queries;
    Tile keys[2];
    Tile values[2];
};

/* Past USED numbers, the heads are zeros. */
template <int USED>
TN_DEVICE void start_scores(Own &own, Tile &queries, Tile &keys) {
    const uint64_t left = describe_strips(queries.strips[0][threadIdx.x / WARPGROUP * 64], 0);
    const uint64_t right = describe_strips(keys.strips, 0);
#pragma unroll
    for (int chunk = 0; chunk < USED / CHUNK; chunk += 2) {
        const int offset = chunk / 8 * KEYS * 8 + chunk % 8;
        start_product(own.scores[0], left + offset, right + offset, chunk > 0);
    }
    close_products();
}

TN_DEVICE void start_sums(Own &own, const uint4 (&weights)[KEYS / 16], Tile &values) {
    const uint64_t right = describe_strips(values.strips, sizeof values.strips[0]);
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
        start_product(own.sums[0], weights[i], right + i * 16 * 8);
    }
    close_products();
}

/* Brings in what the next round multiplies: the next tile's keys, and this one's values. */
template <typename Cache>
struct Fetcher {
    int start;
    int stage;
    int pages[4]; /* of both tiles */

    __device__ Fetcher(const tn_cuda_attention &job, const Run &run)
        : start(run.start(job)), stage(0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pages[i] = run.page(job, start + i * PAGE);
        }
    }

    __device__ void fetch(Shared &shared, const tn_cuda_attention &job, const Run &run) {
        if (start + KEYS <= run.last_key) {
            shared.keys[stage ^ 1].fetch_cached<Cache>(job, run, KEY, pages + 2, start + KEYS);
        }
        if (start <= run.last_key) {
            shared.values[stage].fetch_cached<Cache>(job, run, VALUE, pages, start);
        }
        start += KEYS;
        stage ^= 1;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            pages[i] = pages[i + 2];
            pages[i + 2] = run.page(job, start + KEYS + i * PAGE);
        }
    }

    /* Follows each fetch. Once it returns, what was fetched may be multiplied, and what was
     * multiplied may be replaced. */
    __device__ void meet(Shared &shared, const Run &run) const {
        wait_for_copies();
        if (start <= run.last_key) {
            shared.keys[stage].widen<Cache>();
        }
        shared.values[stage ^ 1].widen<Cache>();
        show_writes_to_products();
        meet_warpgroups();
    }
};

template <typename Cache, int USED = HEAD>
static __global__ void __launch_bounds__(THREADS, 1)
    flash(const __grid_constant__ tn_cuda_attention job) {
    extern __shared__ char memory[];
    Shared &shared = *(Shared *)(memory + (-shared_address(memory) & (STRIP_ALIGNMENT - 1)));
    let_next_kernel_start();
    Run run{Cache::PAGED ? CAUSAL : TWO_WAY};
    if (!run.find(job, RUN)) {
        return;
    }
    const bool leads = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0) == 0;
    Fetcher<Cache> fetcher(job, run);
    Own own;
    uint4 weights[KEYS / 16];

    wait_for_last_kernel();
    shared.queries.fetch_queries(job, run);
    shared.keys[0].fetch_cached<Cache>(job, run, KEY, fetcher.pages, fetcher.start);
    close_copy_group();
    fetcher.fetch(shared, job, run);
    close_copy_group();
    wait_for_copy_groups<1>();
    shared.keys[0].widen<Cache>();
    show_writes_to_products();
    meet_warpgroups();
    show_registers_to_products();
    start_scores<USED>(own, shared.queries, shared.keys[0]);
    wait_for_products();
    for (int start = run.start(job), stage = 0;; start += KEYS, stage ^= 1) {
        if (!leads) {
            fetcher.meet(shared, run);
            fetcher.fetch(shared, job, run);
        }
        pin(own.scores[0]);
        own.mask(job, run, start);
        own.weigh(score_scale(job));
        own.fade();
#pragma unroll
        for (int i = 0; i < KEYS / 16; i++) {
            weights[i] = left_factor(own.scores[0], i);
            pin(weights[i]);
        }
        pin(own.sums[0]);
        if (leads) {
            fetcher.meet(shared, run);
        }
        show_registers_to_products();
        start_sums(own, weights, shared.values[stage]);
        if (start + KEYS > run.last_key) {
            break;
        }
        start_scores<USED>(own, shared.queries, shared.keys[stage ^ 1]);
        if (leads) {
            fetcher.fetch(shared, job, run);
        }
        wait_for_products();
        pin(own.sums[0]);
    }
    wait_for_products();
    pin(own.sums[0]);
    own.store(job, run);
}

extern "C" cudaError_t tn_cuda_launch_flash_hopper(tn_cuda_queue *queue,
                                                   const tn_cuda_attention *job) {
    const tn_cuda_grid grid = {{run_blocks(job, RUN)}, THREADS, sizeof(Shared) + STRIP_ALIGNMENT};
    const auto kernel = job->narrow            ? flash<NarrowCache>
                        : !job->two_way        ? flash<WideCache>
                        : job->head_size <= 80 ? flash<NoCache, 80>
                                               : flash<NoCache>;
    return tn_cuda_launch(queue, (const void *)kernel, grid, job);
}
