/* The attention op for any step, in two kernels. The first norms and rotates each row's heads, and
 * writes the queries to scratch and the keys and values to the cache.
 *
 * The second is flash attention over pages. A block of four warps takes a page at a time: it
 * fetches the values while it scores the keys, and the next page's keys while it adds the values.
 */
#include "backend/cuda/kernels/flash.cuh"

constexpr int PREPARE_THREADS = 256;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

/* A block to a row, and a warp to a head. */
template <int HEAD>
static __global__ void prepare(const __grid_constant__ tn_cuda_attention job) {
    __shared__ HeadMap<HEAD> map;
    let_next_kernel_start();
    const int row = blockIdx.x;
    if (row >= job.step.header->token_count) {
        return;
    }
    const tn_cuda_sequence &sequence = sequence_of_row(job.step, row);
    const int position = sequence.position + row - sequence.first_row;
    const int page = job.step.pages[sequence.first_page + position / PAGE];
    map.fill(job, sequence.rotary_table, position);
    __syncthreads();
    wait_for_last_kernel();
    /* The whole row is asked for at once, since a warp takes its heads one by one. */
    const int row_bytes = (job.heads + 2 * job.kv_heads) * job.head_size * sizeof(uint16_t);
    for (int byte = threadIdx.x * 32; byte < row_bytes; byte += PREPARE_THREADS * 32) {
        prefetch_to_l1((const char *)input_head(job, row, 0) + byte);
    }
    for (int head = threadIdx.x / WARP; head < job.heads + 2 * job.kv_heads;
         head += PREPARE_THREADS / WARP) {
        const int cached = head - job.heads;
        const HeadKind kind = cached < 0 ? QUERY : cached < job.kv_heads ? KEY : VALUE;
        uint16_t *to =
            cached < 0 ? prepared_query(job, row, head) : cached_head(job, page, cached, position);
        map.apply(to, job.head_pitch, input_head(job, row, head), kind, job);
    }
}

template <int HEAD, int TILES>
struct Shared {
    static constexpr int RUN = WARPS * TILES * 16;
    using Own = Queries<HEAD, TILES, PAGE>;

    Heads<HEAD, RUN, THREADS> queries;
    Heads<HEAD, PAGE, THREADS> keys;
    Heads<HEAD, PAGE, THREADS> values;

    __device__ void score(Own &own) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < TILES * PAGE / 2; i++) {
            own.scores[i / (PAGE / 2)][i / 4 % (PAGE / 8)][i % 4] = 0;
        }
#pragma unroll
        for (int chunk = 0; chunk < HEAD / CHUNK; chunk += 2) {
            uint4 query[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                query[m] =
                    load_tiles(queries.at(16 * m, own.first() + lane % 16, chunk, lane / 16));
            }
#pragma unroll
            for (int n = 0; n < PAGE / 8; n += 2) {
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
        for (int n = 0; n < PAGE / 16; n++) {
            uint4 weights[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                weights[m] = own.weights(m, n);
            }
#pragma unroll
            for (int chunk = 0; chunk < HEAD / CHUNK; chunk += 2) {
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

template <int HEAD, int TILES>
static __global__ void __launch_bounds__(THREADS, 2)
    flash(const __grid_constant__ tn_cuda_attention job) {
    extern __shared__ uint4 memory[];
    auto &shared = *(Shared<HEAD, TILES> *)memory;
    let_next_kernel_start();
    Run run;
    if (!run.find(job, shared.RUN)) {
        return;
    }
    int start = run.start(job);
    int page = run.page(job, start);

    wait_for_last_kernel();
    shared.queries.fetch_queries(job, run);
    shared.keys.fetch_cached(job, run, KEY, &page, start);
    Queries<HEAD, TILES, PAGE> own;
    for (; start <= run.last_position; start += PAGE) {
        wait_for_copies();
        __syncthreads();
        shared.values.fetch_cached(job, run, VALUE, &page, start);
        page = run.page(job, start + PAGE);
        shared.score(own);
        own.mask(job, run, start);
        wait_for_copies();
        __syncthreads();
        if (start + PAGE <= run.last_position) {
            shared.keys.fetch_cached(job, run, KEY, &page, start + PAGE);
        }
        own.weigh(score_scale(job));
        own.fade();
        shared.add(own);
    }
    own.store(job, run);
}

extern "C" cudaError_t tn_cuda_launch_prepare(tn_cuda_queue *queue, const tn_cuda_attention *job) {
    return with_head_size(job->head_size, [&](auto size) {
        return tn_cuda_launch(queue, (const void *)prepare<size.HEAD>,
                              {{job->rows}, PREPARE_THREADS, 0}, job);
    });
}

extern "C" cudaError_t tn_cuda_launch_flash(tn_cuda_queue *queue, const tn_cuda_attention *job,
                                            int32_t block_queries) {
    return with_head_size(job->head_size, [&](auto size) {
        constexpr int HEAD = size.HEAD;
        const tn_cuda_grid grid = {{run_blocks(job, block_queries)},
                                   THREADS,
                                   (2 * PAGE + block_queries) * HEAD * sizeof(uint16_t)};
        const auto kernel = block_queries == 64 ? flash<HEAD, 1> : flash < HEAD,
                   HEAD <= 128 ? 2 : 1 > ;
        return tn_cuda_launch(queue, (const void *)kernel, grid, job);
    });
}
