/* Either attention op for any step, in two kernels. The first norms and rotates each row's heads,
 * and writes the queries to scratch and the keys and values to the cache, if there is one.
 *
 * The second is flash attention over pages. A block of four warps takes a page, or less, at a time:
 * it fetches the values while it scores the keys, and the next keys while it adds the values. Two
 * blocks share the values of the largest heads, and each works out all the scores.
 */
#include "backend/cuda/kernels/flash.cuh"

constexpr int PREPARE_THREADS = 256;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

/* A block to a row, and a warp to a head. */
template <int HEAD, typename Cache>
static __global__ void prepare(const __grid_constant__ tn_cuda_attention job) {
    __shared__ HeadMap<HEAD> map;
    let_next_kernel_start();
    const int row = blockIdx.x;
    if (row >= job.step.header->token_count) {
        return;
    }
    const tn_cuda_sequence &sequence = sequence_of_row(job.step, row);
    const int position = sequence.position + row - sequence.first_row;
    const int page = job.two_way ? 0 : job.step.pages[sequence.first_page + position / PAGE];
    map.fill(job, sequence, position, job.places ? job.places + row : nullptr, blockDim.x);
    __syncthreads();
    wait_for_last_kernel();
    /* The whole row is asked for at once, since a warp takes its heads one by one. */
    const int heads = job.heads + (job.source == TN_KV_SHARED ? 0 : 2 * job.kv_heads);
    const int row_bytes = min(heads * job.head_size, job.input.pitch) * sizeof(uint16_t);
    for (int byte = threadIdx.x * 32; byte < row_bytes; byte += PREPARE_THREADS * 32) {
        prefetch_to_l1((const char *)input_head(job, row, 0) + byte);
    }
    for (int head = threadIdx.x / WARP; head < heads; head += PREPARE_THREADS / WARP) {
        const int cached = head - job.heads;
        const HeadKind kind = cached < 0 ? QUERY : cached < job.kv_heads ? KEY : VALUE;
        uint16_t *to = cached < 0 || job.two_way ? prepared_head(job, row, head)
                                                 : cached_head<Cache>(job, page, cached, position);
        map.template apply<Cache>(to, cached < 0 ? job.head_pitch : Cache::pitch(job),
                                  cached_scale(job, page, max(cached, 0), position),
                                  input_head(job, row, head), kind, job);
    }
}

/* Past USED numbers, the heads are zeros. */
template <int HEAD, int TILES, int KEYS, int USED>
struct Shared {
    static constexpr int RUN = WARPS * TILES * 16;
    static constexpr int VALUES = TN_MIN(HEAD, TN_CUDA_WARP_HEAD);
    static constexpr int SUMS = TN_MIN(USED, VALUES);
    using Own = Queries<SUMS, TILES, KEYS>;

    Heads<HEAD, RUN, THREADS> queries;
    Heads<HEAD, KEYS, THREADS> keys;
    Heads<VALUES, KEYS, THREADS> values;

    __device__ void score(Own &own) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; i++) {
            own.scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
        }
#pragma unroll
        for (int chunk = 0; chunk < USED / CHUNK; chunk += 2) {
            uint4 query[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                query[m] =
                    load_tiles(queries.at(16 * m, own.first() + lane % 16, chunk, lane / 16));
            }
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                const uint4 key =
                    load_tiles(keys.at(8 * n, lane / 16 * 8 + lane % 8, chunk, lane / 8 % 2));
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    multiply_tiles(own.scores[m][n], query[m], key.x, key.y);
                    multiply_tiles(own.scores[m][n + 1], query[m], key.z, key.w);
                }
            }
        }
    }

    __device__ void add(Own &own) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) {
            uint4 weights[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                weights[m] = left_factor(own.scores[m], n);
            }
#pragma unroll
            for (int chunk = 0; chunk < SUMS / CHUNK; chunk += 2) {
                const uint4 value =
                    load_tiles_transposed(values.at(16 * n, lane % 16, chunk, lane / 16));
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    multiply_tiles(own.sums[m][chunk], weights[m], value.x, value.y);
                    multiply_tiles(own.sums[m][chunk + 1], weights[m], value.z, value.w);
                }
            }
        }
    }
};

template <int HEAD, int TILES, int KEYS, typename Cache, int USED = HEAD>
static __global__ void __launch_bounds__(THREADS, 2)
    flash(const __grid_constant__ tn_cuda_attention job) {
    extern __shared__ uint4 memory[];
    auto &shared = *(Shared<HEAD, TILES, KEYS, USED> *)memory;
    let_next_kernel_start();
    Run run{Cache::PAGED ? AS_PLACED : TWO_WAY};
    if (!run.find(job, shared.RUN)) {
        return;
    }
    const int first_element = HEAD > shared.VALUES ? blockIdx.y * shared.VALUES : 0;
    int start = run.start(job);
    int page = run.page(job, start);

    wait_for_last_kernel();
    shared.queries.fetch_queries(job, run);
    shared.keys.template fetch_cached<Cache>(job, run, KEY, &page, start);
    typename Shared<HEAD, TILES, KEYS, USED>::Own own;
    for (; start <= run.last_key; start += KEYS) {
        wait_for_copies();
        shared.keys.template widen<Cache>();
        __syncthreads();
        shared.values.template fetch_cached<Cache>(job, run, VALUE, &page, start, first_element);
        page = run.page(job, start + KEYS);
        shared.score(own);
        if (Cache::PAGED && job.soft_cap != 0) {
            own.cap(job);
        }
        own.mask(job, run, start);
        wait_for_copies();
        shared.values.template widen<Cache>();
        __syncthreads();
        if (start + KEYS <= run.last_key) {
            shared.keys.template fetch_cached<Cache>(job, run, KEY, &page, start + KEYS);
        }
        own.weigh(score_scale(job));
        own.fade();
        shared.add(own);
    }
    own.store(job, run, first_element);
}

extern "C" cudaError_t tn_cuda_launch_prepare(tn_cuda_queue *queue, const tn_cuda_attention *job) {
    return with_heads(job, [&](auto size, auto cache) {
        return tn_cuda_launch(queue, (const void *)prepare<size.HEAD, decltype(cache)>,
                              {{job->rows}, PREPARE_THREADS, 0}, job);
    });
}

/* Encoders have heads of 32 or 64, and towers of 64 or 72. */
template <int TILES>
static const void *two_way_kernel(int head_size) {
    return (const void *)(head_size <= 32   ? flash<64, TILES, PAGE, NoCache, 32>
                          : head_size <= 64 ? flash<64, TILES, PAGE, NoCache>
                          : head_size <= 80 ? flash<128, TILES, PAGE, NoCache, 80>
                                            : flash<128, TILES, PAGE, NoCache>);
}

extern "C" cudaError_t tn_cuda_launch_flash(tn_cuda_queue *queue, const tn_cuda_attention *job,
                                            int32_t block_queries, int32_t keys) {
    return with_heads(job, [&](auto size, auto cache) {
        using Cache = decltype(cache);
        constexpr int HEAD = size.HEAD;
        constexpr int MOST_TILES = HEAD <= 128 ? 2 : 1;
        constexpr int FEWEST_KEYS = HEAD > TN_CUDA_WARP_HEAD ? 16 : PAGE;
        const tn_cuda_grid grid = {
            {run_blocks(job, block_queries), TN_DIVIDE_UP(HEAD, TN_CUDA_WARP_HEAD)},
            THREADS,
            tn_cuda_flash_bytes(HEAD, block_queries, keys)};
        if (job->two_way) {
            const auto pick = block_queries > 64 ? two_way_kernel<2> : two_way_kernel<1>;
            return tn_cuda_launch(queue, pick(job->head_size), grid, job);
        }
        const auto kernel = block_queries > 64 ? flash<HEAD, MOST_TILES, PAGE, Cache>
                            : keys < PAGE      ? flash<HEAD, 1, FEWEST_KEYS, Cache>
                                               : flash<HEAD, 1, PAGE, Cache>;
        return tn_cuda_launch(queue, (const void *)kernel, grid, job);
    });
}
