/* What the flash attention kernels share. A sequence's queries for one KV head are numbered by row
 * and then by head, so that any group size fills the tiles. A block takes a run of them past the
 * keys, and each of its warps keeps the softmax of its own. */
#ifndef TN_CUDA_FLASH_CUH
#define TN_CUDA_FLASH_CUH

#include "backend/cuda/kernels/attention.cuh"

TN_DEVICE uint16_t *prepared_head(const tn_cuda_attention &job, int row, int head) {
    return job.prepared + (size_t)row * job.prepared_pitch + head * job.head_pitch;
}

/* Enough blocks for any way of dividing the rows among the sequences. */
static int run_blocks(const tn_cuda_attention *job, int run_queries) {
    return (job->rows * (job->heads / job->kv_heads) / run_queries + job->sequences) *
           job->kv_heads;
}

/* How far past its own position a query may see. */
enum Sight {
    CAUSAL,
    AS_PLACED, /* if the job sees ahead */
    TWO_WAY
};

/* A block's queries, counted from its first. Those past `count` stand for the last. */
struct Run {
    const Sight sight; /* a constant, so that a kernel pays for its own kind alone */
    tn_cuda_sequence sequence;
    unsigned group_heads;
    int kv_head;
    int first_query;
    int count;
    int first_position;
    int last_position;
    int last_key; /* that any of the queries sees */

    /* False for a block with no queries. A sequence's runs start at the number of whole runs that
     * the earlier ones' queries make, plus its own number, so a search finds them. Later queries
     * see more keys, so their blocks go first. */
    __device__ bool find(const tn_cuda_attention &job, int run_queries) {
        group_heads = job.heads / job.kv_heads;
        kv_head = blockIdx.x % job.kv_heads;
        const int place = blockIdx.x / job.kv_heads;
        const auto first_run = [&](int index) {
            return (int)(job.step.sequences[index].first_row * group_heads / run_queries) + index;
        };
        int index = 0;
        for (int left = job.step.header->sequence_count; left > 1; left -= left / 2) {
            index += first_run(index + left / 2) <= place ? left / 2 : 0;
        }
        sequence = job.step.sequences[index];
        const int queries = sequence.row_count * group_heads;
        const int run = TN_DIVIDE_UP(queries, run_queries) - 1 - (place - first_run(index));
        if (run < 0) {
            return false;
        }
        first_query = run * run_queries;
        count = min(run_queries, queries - first_query);
        first_position = position(0);
        last_position = position(count - 1);
        last_key = last_seen(job, count - 1);
        if (sight == AS_PLACED && job.sees_ahead) {
            for (int query = threadIdx.x % WARP; query < count; query += WARP) {
                last_key = max(last_key, last_seen(job, query));
            }
            last_key = __reduce_max_sync(ALL_LANES, last_key);
        }
        return true;
    }

    __device__ int last_seen(const tn_cuda_attention &job, int query) const {
        const int own = position(query);
        return sight == TWO_WAY ? own + min(job.window - 1, sequence.row_count - 1 - own)
               : sight == AS_PLACED && job.sees_ahead ? own + job.places[row(query)].ahead
                                                      : own;
    }

    __device__ int offset(int query) const {
        return (first_query + min(query, count - 1)) / group_heads;
    }
    __device__ int row(int query) const {
        return sequence.first_row + offset(query);
    }
    __device__ int position(int query) const {
        return sequence.position + offset(query);
    }
    __device__ int head(int query) const {
        return kv_head * group_heads + (first_query + query) % group_heads;
    }

    /* Of the first page that any of the queries sees. */
    __device__ int start(const tn_cuda_attention &job) const {
        return max(0, first_position + 1 - job.window) / PAGE * PAGE;
    }

    /* The page that holds a position; past the end, the last. */
    __device__ int page(const tn_cuda_attention &job, int position) const {
        return sight == TWO_WAY
                   ? 0
                   : job.step.pages[sequence.first_page + min(position, last_key) / PAGE];
    }
};

/* A warp's TILES * 16 queries against KEYS keys at a time, laid out as the tensor cores have them.
 * A lane has rows `group` and group + 8 of each tile. */
template <int HEAD, int TILES, int KEYS>
struct Queries {
    float sums[TILES][HEAD / 8][4];
    float scores[TILES][KEYS / 8][4];
    float highest[2 * TILES];
    float total[2 * TILES];
    float fades[2 * TILES];

    TN_DEVICE int first() {
        return threadIdx.x / WARP * TILES * 16;
    }
    TN_DEVICE int own(int row) {
        return first() + 8 * row + threadIdx.x % WARP / 4;
    }

    __device__ Queries() : sums(), total() {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            highest[row] = NO_SCORE;
        }
    }

    __device__ void cap(const tn_cuda_attention &job) {
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; i++) {
            float &score = scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4];
            score = soft_capped(job, score);
        }
    }

    /* Strikes out what a query may not see of the keys from position `start` on. */
    __device__ void mask(const tn_cuda_attention &job, const Run &run, int start) {
        const int all_see = run.sight == TWO_WAY ? run.last_seen(job, 0) : run.first_position;
        if (start + KEYS - 1 <= all_see && run.last_position - start < job.window) {
            return;
        }
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int last = run.last_seen(job, own(row));
            const unsigned seen = (unsigned)job.window + (last - run.position(own(row)));
            const int lead = last - start - 2 * (threadIdx.x % 4);
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                if ((unsigned)(lead - i / 2 * 8 - i % 2) >= seen) {
                    scores[row / 2][i / 2][row % 2 * 2 + i % 2] = -INFINITY;
                }
            }
        }
    }

    /* Turns scores into weights. The sums must then fade to match. */
    __device__ void weigh(float scale) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                tops[i % 2] = fmaxf(tops[i % 2], scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
            }
            const float top =
                fmaxf(highest[row], row_reduce<Highest>(fmaxf(tops[0], tops[1])) * scale);
            fades[row] = fast_exp2(highest[row] - top);
            highest[row] = top;
            total[row] *= fades[row];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float &score = scores[row / 2][i / 2][row % 2 * 2 + i % 2];
                score = fast_exp2(fmaf(score, scale, -top));
                total[row] += score;
            }
        }
    }

    __device__ void fade() {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
#pragma unroll
            for (int i = 0; i < HEAD / 4; i++) {
                sums[row / 2][i / 2][row % 2 * 2 + i % 2] *= fades[row];
            }
        }
    }

    __device__ void store(const tn_cuda_attention &job, const Run &run,
                          int first_element = 0) const {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int head = run.head(own(row));
            const float scale =
                __fdividef(1, row_reduce<Sum>(total[row]) + sink_weight(job, head, highest[row]));
            uint32_t *pairs = output_pair(job, run.row(own(row)), head, first_element);
#pragma unroll
            for (int chunk = 0; chunk < HEAD / CHUNK; chunk++) {
                const int pair = 4 * chunk + threadIdx.x % 4;
                const float *sum = sums[row / 2][chunk] + row % 2 * 2;
                if (own(row) < run.count && first_element + 2 * pair < job.head_size) {
                    pairs[pair] = pack_bf16(sum[0] * scale, sum[1] * scale);
                }
            }
        }
    }
};

/* ROWS heads in shared memory, as strips of 64 numbers. Within a strip a row's chunks are shuffled,
 * so that 8 rows of a column lie in different banks. Hopper calls this its 128-byte swizzle. */
template <int HEAD, int ROWS, int THREADS>
struct Heads {
    static constexpr int CHUNKS = HEAD / CHUNK;
    uint4 strips[CHUNKS / 8][ROWS][8];

    /* Row rows + row, at chunk chunks + chunk. `rows` is a multiple of 8, and `chunks` shares no
     * bit with `chunk`. Both are constants, so a lane has few addresses to keep. */
    __device__ uint4 *at(int rows, unsigned row, int chunks, unsigned chunk) {
        return &strips[chunks / 8 + chunk / 8][rows][0] +
               ((row * 8 + (chunk ^ row) % 8) ^ chunks % 8);
    }

    /* The block's threads share out the chunks. Calls `use(slot, first, row)` for this thread's,
     * which is in row first + row. `first` is an even constant. */
    template <typename Use>
    __device__ void for_own_chunks(Use use) {
        static_assert(THREADS / CHUNKS % 2 == 0);
#pragma unroll
        for (int first = 0; first < ROWS; first += THREADS / CHUNKS) {
            use(at(first / 8 * 8, first % 8 + threadIdx.x / CHUNKS, 0, threadIdx.x % CHUNKS), first,
                (int)(threadIdx.x / CHUNKS));
        }
    }

    /* By the whole block. `source(first, row)` is the address of row first + row, which has `pitch`
     * 16-bit words. Rows from `count` on become zeros. */
    template <typename Cache, typename Source>
    __device__ void fetch(int count, int pitch, Source source) {
        const int word = threadIdx.x % CHUNKS * (CHUNK / Cache::CHUNKS);
        const bool inside = word < pitch;
        for_own_chunks([&](uint4 *slot, int first, int row) {
            const uint16_t *from = source(first, row) + (inside ? word : 0);
            const bool wanted = inside && first + row < count;
            if (Cache::NARROW) {
                copy_piece_async<sizeof(uint2)>(slot, from, wanted);
            } else {
                copy_async(slot, from, wanted ? 16 : 0);
            }
        });
    }

    __device__ void fetch_queries(const tn_cuda_attention &job, const Run &run) {
        fetch<WideCache>(run.count, job.head_pitch, [&](int first, int row) {
            return prepared_head(job, run.row(first + row), run.head(first + row));
        });
    }

    /* The keys or values from position `start` on, which is in the first of `pages`. A
     * narrow chunk fills half of its slot, and is followed by the scales of its pair of rows. */
    template <typename Cache>
    __device__ void fetch_cached(const tn_cuda_attention &job, const Run &run, HeadKind kind,
                                 const int *pages, int start, int first_element = 0) {
        const int head = (kind == VALUE ? job.kv_heads : 0) + run.kv_head;
        const int skipped = ROWS < PAGE ? start % PAGE : 0;
        const int count = run.last_key + 1 - start;
        const int first_word = first_element / Cache::CHUNKS;
        fetch<Cache>(count, Cache::pitch(job) - first_word, [&](int first, int row) {
            if (!Cache::PAGED) {
                return prepared_head(job, run.sequence.first_row + start + first + row,
                                     job.heads + head);
            }
            return cached_head<Cache>(job, pages[first / PAGE], head, skipped + row) +
                   first % PAGE * Cache::pitch(job) + first_word;
        });
        if (Cache::NARROW) {
            for_own_chunks([&](uint4 *slot, int first, int row) {
                const uint16_t *pair =
                    cached_scale(job, pages[first / PAGE], head, skipped + (row & ~1)) +
                    first % PAGE;
                copy_piece_async<sizeof(uint32_t)>(&slot->z, pair, first + row < count);
            });
        }
    }

    /* Makes bfloat16 of what `fetch_cached` brought, once this thread's own copies are done. */
    template <typename Cache>
    __device__ void widen() {
        if constexpr (Cache::NARROW) {
            for_own_chunks([](uint4 *slot, int, int row) {
                const uint4 stored = *slot;
                const uint32_t scales = __byte_perm(stored.z, 0, row % 2 ? 0x3232 : 0x1010);
                const uint4 codes = Cache::widen({stored.x, stored.y});
                *slot = {multiply_bf16(codes.x, scales), multiply_bf16(codes.y, scales),
                         multiply_bf16(codes.z, scales), multiply_bf16(codes.w, scales)};
            });
        }
    }
};

#endif
