/* The attention op for any step, in two kernels. The first norms and rotates each row's heads, and
 * writes the queries to scratch and the keys and values to the cache.
 *
 * The second is flash attention over pages. A sequence's queries for one KV head are numbered by
 * row and then by head, so that any group size fills the tiles. A block of four warps takes a run
 * of them past the keys, a page at a time: it fetches a page's values while it scores the keys, and
 * the next page's keys while it adds the values. */
#include "backend/cuda/kernels/attention.cuh"

constexpr int PREPARE_THREADS = 256;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

TN_DEVICE uint16_t *prepared_query(const tn_cuda_attention &job, int row, int head) {
    return (uint16_t *)job.scratch + ((size_t)row * job.heads + head) * job.head_pitch;
}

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

/* Heads in shared memory, their chunks shuffled so that 8 rows of a column are in 8 banks. */
template <int HEAD>
struct Heads {
    static constexpr int CHUNKS = HEAD / CHUNK;
    uint4 *chunks;

    __device__ uint4 *at(int row, int chunk) const {
        return chunks + row * CHUNKS + (chunk & ~7) + ((chunk ^ row) & 7);
    }

    /* By the whole block. `source(row)` is a row's address. Rows from `count` on become zeros. */
    template <int ROWS, typename Source>
    __device__ void fetch(int count, int head_pitch, Source source) const {
        const int chunk = threadIdx.x % CHUNKS;
        const bool inside = chunk * CHUNK < head_pitch;
#pragma unroll
        for (int first = 0; first < ROWS; first += THREADS / CHUNKS) {
            const int row = first + threadIdx.x / CHUNKS;
            copy_async(at(row, chunk), source(row) + (inside ? chunk * CHUNK : 0),
                       inside && row < count ? 16 : 0);
        }
    }
};

/* A warp's TILES * 16 queries. A lane has rows `group` and group + 8 of each tile. */
template <int HEAD, int TILES>
struct Queries {
    float sums[TILES][HEAD / 8][4];
    float scores[TILES][PAGE / 8][4];
    float highest[TILES][2];
    float total[TILES][2];

    TN_DEVICE int first() {
        return threadIdx.x / WARP * TILES * 16;
    }
    TN_DEVICE int own(int tile, int half) {
        return first() + 16 * tile + 8 * half + threadIdx.x % WARP / 4;
    }

    __device__ void score(Heads<HEAD> queries, Heads<HEAD> keys) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < TILES * PAGE / 2; i++) {
            scores[i / (PAGE / 2)][i / 4 % (PAGE / 8)][i % 4] = 0;
        }
#pragma unroll
        for (int chunk = 0; chunk < HEAD / CHUNK; chunk += 2) {
            uint4 query[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                query[m] = load_tiles(queries.at(first() + 16 * m + lane % 16, chunk + lane / 16));
            }
#pragma unroll
            for (int n = 0; n < PAGE / 8; n += 2) {
                const uint4 key =
                    load_tiles(keys.at(8 * (n + lane / 16) + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    multiply_tiles(scores[m][n], query[m], key.x, key.y);
                    multiply_tiles(scores[m][n + 1], query[m], key.z, key.w);
                }
            }
        }
    }

    /* `position(query)` counts from the start of the page. */
    template <typename Position>
    __device__ void mask(int window, Position position) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int lead = position(own(row / 2, row % 2)) - 2 * (threadIdx.x % 4);
#pragma unroll
            for (int i = 0; i < PAGE / 4; i++) {
                if ((unsigned)(lead - i / 2 * 8 - i % 2) >= (unsigned)window) {
                    scores[row / 2][i / 2][row % 2 * 2 + i % 2] = -INFINITY;
                }
            }
        }
    }

    /* Turns scores into weights, and fades what came before to match. */
    __device__ void weigh(float scale) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int m = row / 2;
            const int half = row % 2;
            float top = -INFINITY;
#pragma unroll
            for (int i = 0; i < PAGE / 4; i++) {
                top = fmaxf(top, scores[m][i / 2][2 * half + i % 2]);
            }
            top = fmaxf(highest[m][half], row_reduce<Highest>(top) * scale);
            const float fade = fast_exp2(highest[m][half] - top);
            highest[m][half] = top;
            total[m][half] *= fade;
#pragma unroll
            for (int i = 0; i < PAGE / 4; i++) {
                float &score = scores[m][i / 2][2 * half + i % 2];
                score = fast_exp2(fmaf(score, scale, -top));
                total[m][half] += score;
            }
#pragma unroll
            for (int i = 0; i < HEAD / 4; i++) {
                sums[m][i / 2][2 * half + i % 2] *= fade;
            }
        }
    }

    __device__ void add(Heads<HEAD> values) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < PAGE / 8; n += 2) {
            uint4 weights[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                const float(&left)[4] = scores[m][n];
                const float(&right)[4] = scores[m][n + 1];
                weights[m] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                              pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
            }
#pragma unroll
            for (int chunk = 0; chunk < HEAD / CHUNK; chunk += 2) {
                const uint4 value =
                    load_tiles_transposed(values.at(8 * n + lane % 16, chunk + lane / 16));
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    multiply_tiles(sums[m][chunk], weights[m], value.x, value.y);
                    multiply_tiles(sums[m][chunk + 1], weights[m], value.z, value.w);
                }
            }
        }
    }

    /* `output(query)` is where a query's result goes. */
    template <typename Output>
    __device__ void store(int count, int head_size, Output output) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int m = row / 2;
            const int half = row % 2;
            const float scale = __fdividef(1, row_reduce<Sum>(total[m][half]));
            uint32_t *pairs = output(own(m, half));
#pragma unroll
            for (int chunk = 0; chunk < HEAD / CHUNK; chunk++) {
                const int pair = 4 * chunk + threadIdx.x % 4;
                const float *sum = sums[m][chunk] + 2 * half;
                if (own(m, half) < count && 2 * pair < head_size) {
                    pairs[pair] = pack_bf16(sum[0] * scale, sum[1] * scale);
                }
            }
        }
    }
};

/* Finds a block's sequence and its first query there. Later queries see more keys, so their blocks
 * go first. False if the step has fewer runs than the grid allows for. */
TN_DEVICE bool find_run(tn_cuda_sequence *sequence, int *first_query, const tn_cuda_attention &job,
                        int run_queries) {
    int run = blockIdx.x / job.kv_heads;
    for (int i = 0; i < job.step.header->sequence_count; i++) {
        *sequence = job.step.sequences[i];
        const int runs =
            TN_DIVIDE_UP(sequence->row_count * (job.heads / job.kv_heads), run_queries);
        if (run < runs) {
            *first_query = (runs - 1 - run) * run_queries;
            return true;
        }
        run -= runs;
    }
    return false;
}

template <int HEAD, int TILES>
static __global__ void __launch_bounds__(THREADS, 2)
    flash(const __grid_constant__ tn_cuda_attention job) {
    constexpr int RUN = WARPS * TILES * 16;
    extern __shared__ uint4 shared[];
    const Heads<HEAD> keys = {shared};
    const Heads<HEAD> values = {keys.at(PAGE, 0)};
    const Heads<HEAD> queries = {values.at(PAGE, 0)};
    let_next_kernel_start();
    tn_cuda_sequence sequence;
    int first_query;
    if (!find_run(&sequence, &first_query, job, RUN)) {
        return;
    }
    const unsigned group_heads = job.heads / job.kv_heads;
    const int kv_head = blockIdx.x % job.kv_heads;
    const int count = min(RUN, sequence.row_count * (int)group_heads - first_query);
    const auto row_of = [&](int query) {
        return (int)((first_query + min(query, count - 1)) / group_heads);
    };
    const auto head_of = [&](int query) {
        return (int)(kv_head * group_heads + (first_query + query) % group_heads);
    };
    const int first_position = sequence.position + row_of(0);
    const int last_position = sequence.position + row_of(RUN - 1);
    const int32_t *pages = job.step.pages + sequence.first_page;
    const auto fetch = [&](Heads<HEAD> to, int page, int head, int start) {
        const uint16_t *from = cached_head(job, page, head, 0);
        to.template fetch<PAGE>(last_position + 1 - start, job.head_pitch,
                                [&](int row) { return from + row * job.head_pitch; });
    };
    int start = max(0, first_position + 1 - job.window) / PAGE * PAGE;
    int page = pages[start / PAGE];

    wait_for_last_kernel();
    queries.template fetch<RUN>(count, job.head_pitch, [&](int query) {
        return prepared_query(job, sequence.first_row + row_of(query), head_of(query));
    });
    fetch(keys, page, kv_head, start);
    Queries<HEAD, TILES> own = {};
#pragma unroll
    for (int row = 0; row < 2 * TILES; row++) {
        own.highest[row / 2][row % 2] = NO_SCORE;
    }
    for (; start <= last_position; start += PAGE) {
        const bool more = start + PAGE <= last_position;
        wait_for_copies();
        __syncthreads();
        fetch(values, page, job.kv_heads + kv_head, start);
        page = pages[start / PAGE + more];
        own.score(queries, keys);
        if (start + PAGE - 1 > first_position || last_position - start >= job.window) {
            own.mask(job.window,
                     [&](int query) { return sequence.position + row_of(query) - start; });
        }
        wait_for_copies();
        __syncthreads();
        if (more) {
            fetch(keys, page, kv_head, start + PAGE);
        }
        own.weigh(score_scale(job));
        own.add(values);
    }
    own.store(count, job.head_size, [&](int query) {
        return output_pair(job, sequence.first_row + row_of(query), head_of(query), 0);
    });
}

extern "C" cudaError_t tn_cuda_launch_prefill(tn_cuda_queue *queue, const tn_cuda_attention *job,
                                              int32_t block_queries) {
    return with_head_size(job->head_size, [&](auto size) {
        constexpr int HEAD = size.HEAD;
        const cudaError_t status = tn_cuda_launch(queue, (const void *)prepare<HEAD>,
                                                  {{job->rows}, PREPARE_THREADS, 0}, job);
        if (status != cudaSuccess) {
            return status;
        }
        const int runs = job->rows * (job->heads / job->kv_heads) / block_queries + job->sequences;
        const tn_cuda_grid grid = {
            {runs * job->kv_heads}, THREADS, (2 * PAGE + block_queries) * HEAD * sizeof(uint16_t)};
        const auto kernel = block_queries == 64 ? flash<HEAD, 1> : flash < HEAD,
                   HEAD <= 128 ? 2 : 1 > ;
        return tn_cuda_launch(queue, (const void *)kernel, grid, job);
    });
}
