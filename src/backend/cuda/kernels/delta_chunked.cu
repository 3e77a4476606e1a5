/* The delta op for sequences of several rows, a chunk of tokens at a time, on tensor cores.
 *
 * Within a chunk that starts from the matrix S, let G_i be the sum of the log decays up to token i,
 * and q and k be of unit length. What token i writes, u_i, depends on what those before it wrote:
 *
 *     (I + A) U = strength * (V - e^G K S),   A_ij = strength_i e^(G_i - G_j) k_i . k_j for j < i
 *     O = e^G Q S + P U,                      P_ij = e^(G_i - G_j) q_i . k_j for j <= i
 *     S = e^G_last S + (e^(G_last - G) K)^T U
 *
 * The first kernel convolves, and works out P and T = (I + A)^-1 strength for all chunks at once.
 * The second goes through a sequence's chunks with S in registers. The third norms and gates O.
 * Queries and keys are kept as they are convolved; their lengths go into each token's factors. */
#include "backend/cuda/kernels/delta.cuh"

constexpr int TOKENS = TN_CUDA_DELTA_TOKENS;
static_assert(TOKENS == WARP && TN_CUDA_PAGE_TOKENS % TOKENS == 0);

/* One token of one value head, in bfloat16. It is an odd number of chunks long, so in shared memory
 * its rows fall in different banks. */
struct alignas(16) Record {
    uint16_t heads[KINDS][SIZE]; /* the query and key only in a leader's; later, O for the value */
    uint16_t inverse[TOKENS];    /* its row of T */
    uint16_t scores[TOKENS];     /* and of P */
    float4 factors;              /* of k S, of q S, of u in the new S, and of the old S in it */
};
static_assert(sizeof(Record) == TN_CUDA_DELTA_RECORD_BYTES && sizeof(Record) / 16 % 2 == 1);

TN_DEVICE Record *record_of(const tn_cuda_delta &job, int head, int row) {
    return (Record *)job.scratch + (size_t)head * job.rows + row;
}

TN_DEVICE int chunk_count(const tn_cuda_sequence &sequence) {
    return tn_cuda_delta_chunks(sequence.position, sequence.row_count);
}

struct Chunk {
    int position;
    int row;
    int count;

    __device__ Chunk(const tn_cuda_sequence &sequence, int index) {
        const int start = (sequence.position / TOKENS + index) * TOKENS;
        position = max(start, sequence.position);
        row = sequence.first_row + position - sequence.position;
        count = min(start + TOKENS, sequence.position + sequence.row_count) - position;
    }
};

/* Two right factors, 8 of the rows from `first` on each, and 16 of their columns. */
template <typename Row>
TN_DEVICE const uint16_t *right_factors(Row row, int first, int column) {
    const int lane = threadIdx.x % WARP;
    return row(first + lane / 16 * 8 + lane % 8) + column + lane / 8 % 2 * 8;
}

/* sums[16, TOKENS] += left[16, 16] * rows[TOKENS, 16 from `column` on]^T */
template <typename Row>
TN_DEVICE void add_by_tokens(float (&sums)[TOKENS / 8][4], uint4 left, Row row, int column) {
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n += 2) {
        const uint4 right = load_tiles(right_factors(row, 8 * n, column));
        multiply_tiles(sums[n], left, right.x, right.y);
        multiply_tiles(sums[n + 1], left, right.z, right.w);
    }
}

/* ---- The first kernel ---- */

constexpr int PREPARE_THREADS = KINDS * SIZE / 2;

struct Preparation {
    alignas(16) uint16_t heads[2][TOKENS][SIZE + CHUNK];
    alignas(16) float products[2][TOKENS][TOKENS + 4]; /* of queries, then of keys, with keys */
    float scales[2][TOKENS];                           /* to unit length */
    float sums[TOKENS];                                /* G */
    float strengths[TOKENS];
};

/* A thread to two channels. */
TN_DEVICE void convolve(Preparation &shared, const tn_cuda_delta &job,
                        const tn_cuda_sequence &sequence, const Chunk &chunk, int head) {
    const int kind = threadIdx.x / (SIZE / 2);
    const int pair = threadIdx.x % (SIZE / 2);
    const int channel = channel_of(job, head, kind, 2 * pair);
    const int next = channel < 0 ? -1 : channel + 1;
    const bool writes = kind == VALUE || leader_of(job, head) == head;
    uint32_t words[TOKENS];
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        const bool wanted = channel >= 0 && i < chunk.count;
        words[i] = wanted ? *(const uint32_t *)(input_row(job, chunk.row + i) + channel) : 0;
    }
    float2 taps[TAPS];
    float2 inputs[TAPS];
#pragma unroll
    for (int back = 0; back < TAPS; back++) {
        taps[back] = {tap_for(job, channel, back), tap_for(job, next, back)};
        if (back > 0) {
            inputs[back] = {input_for(job, sequence, channel, chunk.position, back),
                            input_for(job, sequence, next, chunk.position, back)};
        }
    }
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        inputs[0] = unpack_bf16(words[i]);
        float2 sum = {};
#pragma unroll
        for (int back = TAPS - 1; back >= 0; back--) {
            sum = {sum.x + taps[back].x * inputs[back].x, sum.y + taps[back].y * inputs[back].y};
            inputs[back] = inputs[max(back - 1, 0)];
        }
        const uint32_t word = pack_bf16(times_sigmoid(sum.x, sum.x), times_sigmoid(sum.y, sum.y));
        if (kind != VALUE) {
            ((uint32_t *)shared.heads[kind][i])[pair] = word;
        }
        if (writes && i < chunk.count) {
            ((uint32_t *)record_of(job, head, chunk.row + i)->heads[kind])[pair] = word;
        }
    }
}

/* By a warp, for the 16 queries or keys from `first` on. */
TN_DEVICE void multiply_by_keys(Preparation &shared, int kind, int first) {
    const int lane = threadIdx.x % WARP;
    float sums[TOKENS / 8][4] = {};
#pragma unroll
    for (int column = 0; column < SIZE; column += 16) {
        const uint4 left =
            load_tiles(&shared.heads[kind][first + lane % 16][column + lane / 16 * 8]);
        add_by_tokens(
            sums, left, [&](int row) { return shared.heads[KEY][row]; }, column);
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) {
        *(float2 *)&shared.products[kind][first + i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2] =
            {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
}

/* By a warp, a lane to a token. */
TN_DEVICE void measure_lengths(Preparation &shared, const tn_cuda_delta &job, int kind) {
    const int token = threadIdx.x % WARP;
    float squares = LENGTH_EPSILON;
#pragma unroll 4
    for (int chunk = 0; chunk < SIZE / CHUNK; chunk++) {
        const Floats x = Bf16::decode(((const uint4 *)shared.heads[kind][token])[chunk]);
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            squares += x.at[i] * x.at[i];
        }
    }
    shared.scales[kind][token] = rsqrtf(squares * (float)(kind == QUERY ? job.key_size : 1));
}

/* By a warp, a lane to a column, from the top down. The keys' products have become A. */
TN_DEVICE void invert(Record *records, const Preparation &shared, int count) {
    const int own = threadIdx.x % WARP;
    float column[TOKENS];
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        float sums[2] = {i == own ? shared.strengths[own] : 0, 0};
#pragma unroll
        for (int j = 0; j < i; j++) {
            sums[j % 2] -= shared.products[KEY][i][j] * column[j];
        }
        column[i] = sums[0] + sums[1];
        if (i < count) {
            records[i].inverse[own] = narrow_bf16(column[i]);
        }
    }
}

/* The grid is [value heads, chunks of all the sequences]. */
static __global__ void __launch_bounds__(PREPARE_THREADS)
    prepare(const __grid_constant__ tn_cuda_delta job) {
    __shared__ Preparation shared;
    let_next_kernel_start();
    const int head = blockIdx.x;
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    const tn_cuda_sequence *sequence = job.step.sequences;
    int index = blockIdx.y;
    while (index >= chunk_count(*sequence)) {
        index -= chunk_count(*sequence++);
    }
    const Chunk chunk(*sequence, index);
    Record *records = record_of(job, head, chunk.row);
    Gates gates(job, head);

    wait_for_last_kernel();
    if (warp == 0 && lane < chunk.count) {
        gates.read(job, chunk.row + lane, head);
    }
    convolve(shared, job, *sequence, chunk, head);
    if (warp == 0) {
        shared.sums[lane] = warp_prefix_sum(gates.log_decay);
        shared.strengths[lane] = gates.strength;
    }
    __syncthreads();
    if (warp < 4) {
        multiply_by_keys(shared, warp / 2, warp % 2 * 16);
    } else {
        measure_lengths(shared, job, warp - 4);
    }
    __syncthreads();
    for (int i = warp; i < TOKENS; i += PREPARE_THREADS / WARP) {
        const float link =
            lane <= i ? shared.scales[KEY][lane] * __expf(shared.sums[i] - shared.sums[lane]) : 0;
        shared.products[KEY][i][lane] *= link * shared.scales[KEY][i] * shared.strengths[i];
        if (i < chunk.count) {
            records[i].scores[lane] =
                narrow_bf16(shared.products[QUERY][i][lane] * link * shared.scales[QUERY][i]);
        }
    }
    __syncthreads();
    if (warp == 0) {
        invert(records, shared, chunk.count);
    } else if (warp == 1 && lane < chunk.count) {
        const float own = shared.sums[lane];
        const float last = shared.sums[TOKENS - 1];
        const float key_scale = shared.scales[KEY][lane];
        records[lane].factors = {key_scale * __expf(own), shared.scales[QUERY][lane] * __expf(own),
                                 key_scale * __expf(last - own), __expf(last)};
    }
}

/* ---- The second kernel. All is transposed: a warp has 16 of the value's elements as rows. ---- */

constexpr int SCAN_WARPS = 4;
constexpr int SCAN_THREADS = SCAN_WARPS * WARP;
constexpr int SCAN_ROWS = SCAN_WARPS * 16;
constexpr int STAGES = 3;

/* Tokens past the chunk's end become zeros. */
TN_DEVICE void fetch(Record *stage, const tn_cuda_delta &job, int head, const Chunk &chunk) {
    const int lane = threadIdx.x % WARP;
    const uint4 *shared = (const uint4 *)record_of(job, leader_of(job, head), chunk.row) + lane;
    const uint4 *own = (const uint4 *)record_of(job, head, chunk.row) + WARP + lane;
    static_assert(offsetof(Record, heads[VALUE]) == WARP * sizeof(uint4));
#pragma unroll
    for (int first = 0; first < TOKENS; first += SCAN_WARPS) {
        const int token = first + threadIdx.x / WARP;
        const int bytes = token < chunk.count ? 16 : 0;
        const int offset = (bytes ? token : 0) * (sizeof(Record) / sizeof(uint4));
        copy_async((uint4 *)&stage[token] + lane, shared + offset, bytes);
        if ((WARP + lane) * sizeof(uint4) < sizeof(Record)) {
            copy_async((uint4 *)&stage[token] + WARP + lane, own + offset, bytes);
        }
    }
}

/* Moves the warp's rows of the matrix, from `first` on, past a chunk, and stores their part of O.
 */
TN_DEVICE void advance(float (&matrix)[SIZE / 8][4], const Record *stage, Record *out, int count,
                       int first) {
    const int lane = threadIdx.x % WARP;
    const auto rows_of = [&](int kind) {
        return [=](int token) { return stage[token].heads[kind]; };
    };
    float errors[TOKENS / 8][4] = {};
    float results[TOKENS / 8][4] = {};
#pragma unroll
    for (int i = 0; i < SIZE / 16; i++) {
        const uint4 left = left_factor(matrix, i);
        add_by_tokens(errors, left, rows_of(KEY), 16 * i);
        add_by_tokens(results, left, rows_of(QUERY), 16 * i);
    }
    float fades[TOKENS / 8][2];
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n += 2) {
        const uint4 values = load_tiles_transposed(right_factors(rows_of(VALUE), 8 * n, first));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int tile = n + i / 4;
            const float4 factors = stage[8 * tile + 2 * (lane % 4) + i % 2].factors;
            const float2 value = unpack_bf16(word_of(values, i / 2));
            errors[tile][i % 4] = (i % 2 ? value.y : value.x) - factors.x * errors[tile][i % 4];
            results[tile][i % 4] *= factors.y;
            fades[tile][i % 2] = factors.z;
        }
    }
    float writes[TOKENS / 8][4] = {};
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
        add_by_tokens(
            writes, left_factor(errors, i), [&](int token) { return stage[token].inverse; },
            16 * i);
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
        add_by_tokens(
            results, left_factor(writes, i), [&](int token) { return stage[token].scores; },
            16 * i);
    }
    const float decay = stage->factors.w;
#pragma unroll
    for (int i = 0; i < SIZE / 2; i++) {
        matrix[i / 4][i % 4] *= decay;
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        writes[i / 4][i % 4] *= fades[i / 4][i % 2];
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
        const uint4 left = left_factor(writes, i);
#pragma unroll
        for (int n = 0; n < SIZE / 8; n += 2) {
            const uint4 keys =
                load_tiles_transposed(stage[16 * i + lane % 16].heads[KEY] + 8 * (n + lane / 16));
            multiply_tiles(matrix[n], left, keys.x, keys.y);
            multiply_tiles(matrix[n + 1], left, keys.z, keys.w);
        }
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) {
        const float *pair = results[i / 2] + i % 2 * 2;
        const uint32_t word = transpose_tile(pack_bf16(pair[0], pair[1]));
        const int token = i / 2 * 8 + lane / 4;
        if (token < count) {
            ((uint32_t *)(out[token].heads[VALUE] + first + i % 2 * 8))[lane % 4] = word;
        }
    }
}

/* Writes the inputs that the taps will need after `position`. A thread keeps to its own channels,
 * so it may write over those that it read. */
static __device__ __noinline__ void keep_inputs(const tn_cuda_delta &job,
                                                const tn_cuda_sequence &sequence, int head,
                                                int state, int position) {
    for (int kind = leader_of(job, head) == head ? QUERY : VALUE; kind < KINDS; kind++) {
        const int channel = channel_of(job, head, kind, threadIdx.x);
        for (int back = 0; channel >= 0 && back < job.tap_count - 1 && back <= position; back++) {
            recent_in(job, state, position - back, channel) =
                input_for(job, sequence, channel, position, back);
        }
    }
}

/* The grid is [runs of the value's elements, value heads, sequences]. */
static __global__ void __launch_bounds__(SCAN_THREADS)
    scan(const __grid_constant__ tn_cuda_delta job) {
    static_assert(SCAN_THREADS == SIZE);
    extern __shared__ Record ring[];
    let_next_kernel_start();
    const tn_cuda_sequence &sequence = job.step.sequences[blockIdx.z];
    const int head = blockIdx.y;
    const int first = blockIdx.x * SCAN_ROWS + threadIdx.x / WARP * 16;
    const int row = first + threadIdx.x % WARP / 4;
    const int chunks = chunk_count(sequence);
    if (chunks == 0) {
        return;
    }
    float matrix[SIZE / 8][4];
    const auto upper = [&](int i) { return matrix[i]; };
    const auto lower = [&](int i) { return matrix[i] + 2; };
    const auto keep = [&](int state, int position) {
        store_matrix_row(job, state, head, row, upper);
        store_matrix_row(job, state, head, row + 8, lower);
        if (blockIdx.x == 0) {
            keep_inputs(job, sequence, head, state, position);
        }
    };
    const auto fetch_chunk = [&](int index) {
        if (index < chunks) {
            fetch(ring + index % STAGES * TOKENS, job, head, Chunk(sequence, index));
        }
        close_copy_group();
    };
    load_matrix_row(job, sequence, head, row, upper);
    load_matrix_row(job, sequence, head, row + 8, lower);

    wait_for_last_kernel();
    for (int index = 0; index < STAGES - 1; index++) {
        fetch_chunk(index);
    }
    for (int index = 0; index < chunks; index++) {
        const Chunk chunk(sequence, index);
        const int last = chunk.position + chunk.count - 1;
        const int snapshot = snapshot_after(job, sequence, last);
        wait_for_copy_groups<STAGES - 2>();
        __syncthreads();
        fetch_chunk(index + STAGES - 1);
        advance(matrix, ring + index % STAGES * TOKENS, record_of(job, head, chunk.row),
                chunk.count, first);
        if (snapshot >= 0) {
            keep(snapshot, last);
        }
    }
    keep(sequence.state_to, sequence.position + sequence.row_count - 1);
}

/* ---- The third kernel. A block to a row, and a warp to a head. ---- */

constexpr int GATE_THREADS = 256;

static __global__ void norm_and_gate(const __grid_constant__ tn_cuda_delta job) {
    constexpr int EACH = SIZE / 2 / WARP;
    let_next_kernel_start();
    const int row = blockIdx.x;
    const int lane = threadIdx.x % WARP;
    const bool is_chunked = sequence_of_row(job.step, row).row_count > 1;
    wait_for_last_kernel();
    for (int head = threadIdx.x / WARP; is_chunked && head < job.value_heads;
         head += GATE_THREADS / WARP) {
        const int first = head * job.value_size;
        float2 results[EACH];
        float2 gates[EACH];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int pair = min(i * WARP + lane, job.value_size / 2 - 1);
            results[i] =
                unpack_bf16(((const uint32_t *)record_of(job, head, row)->heads[VALUE])[pair]);
            gates[i] =
                unpack_bf16(((const uint32_t *)(input_row(job, row) + job.channels + first))[pair]);
            squares += pair == i * WARP + lane
                           ? results[i].x * results[i].x + results[i].y * results[i].y
                           : 0;
        }
        const float mean = __fdividef(warp_reduce<Sum>(squares), (float)job.value_size);
        const float scale = rsqrtf(mean + job.norm.epsilon);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int pair = i * WARP + lane;
            if (2 * pair < job.value_size) {
                const float2 factors = ((const float2 *)job.norm.weight)[pair];
                ((uint32_t *)Bf16::at(job.output, row, 0))[first / 2 + pair] = pack_bf16(
                    results[i].x * scale * factors.x * times_sigmoid(gates[i].x, gates[i].x),
                    results[i].y * scale * factors.y * times_sigmoid(gates[i].y, gates[i].y));
            }
        }
    }
}

extern "C" cudaError_t tn_cuda_launch_chunked(tn_cuda_queue *queue, const tn_cuda_delta *job,
                                              int32_t chunks) {
    const struct {
        const void *kernel;
        tn_cuda_grid grid;
    } launches[] = {
        {(const void *)prepare, {{job->value_heads, chunks}, PREPARE_THREADS, 0}},
        {(const void *)scan,
         {{TN_DIVIDE_UP(job->value_size, SCAN_ROWS), job->value_heads, job->sequences},
          SCAN_THREADS,
          STAGES * TOKENS * sizeof(Record)}},
        {(const void *)norm_and_gate, {{job->rows}, GATE_THREADS, 0}},
    };
    cudaError_t result = cudaSuccess;
    for (size_t i = 0; i < TN_COUNT(launches) && result == cudaSuccess; i++) {
        result = tn_cuda_launch(queue, launches[i].kernel, launches[i].grid, job);
    }
    return result;
}
