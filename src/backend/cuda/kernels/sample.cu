/* The sample op, as backend/sampling.h defines it. A block takes a span of one row's logits, and
 * the last of a row's blocks to end draws the conclusion for the next kernel.
 *
 * survey   finds the highest logit, and the log-probabilities; a scored row needs no more
 * narrow   finds one digit of the lowest logit that top-k or top-p keeps, three in all for each
 * choose   picks the token; a greedy slot needs no other kernel
 *
 * All that blocks add up together is integers, so their order does not matter. */
#include "backend/cuda/kernels/formats.cuh"
#include "backend/cuda/kernels/together.cuh"

constexpr int THREADS = TN_CUDA_SAMPLE_SPAN / CHUNK;
constexpr int BINS = TN_CUDA_RADIX_BINS;
constexpr int DIGIT_BITS = 11;
constexpr int DIGITS = 3;
static_assert(BINS == 1 << DIGIT_BITS && BINS % THREADS == 0);

/* Probabilities are fixed-point. A span's worth of either half of one fits in 32 bits. */
constexpr int HALF_BITS = 20;
constexpr float WHOLE_PROBABILITY = 0x1p40f;

using Wide = unsigned long long;

enum Cut {
    TOP_K,
    TOP_P
};

/* Ranks are ordered as their numbers are, and none is 0. */
TN_DEVICE uint32_t rank_of(float number) {
    const uint32_t bits = __float_as_uint(number == 0 ? 0 : number);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* The highest entry has the highest number, and of equals the lowest token. */
TN_DEVICE Wide entry_of(float number, int token) {
    return (Wide)rank_of(number) << 32 | (uint32_t)~token;
}

TN_DEVICE int token_of(Wide entry) {
    return ~(int)entry;
}

TN_DEVICE float number_of(Wide entry) {
    const uint32_t rank = entry >> 32;
    return __uint_as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank);
}

/* A thread's chunk of a row. Tokens past the vocabulary have the logit -INFINITY. */
struct Row {
    tn_step_output output;
    tn_cuda_slot *slot;
    tn_cuda_draw *draw;
    tn_cuda_history *history;
    tn_sampling sampling;
    unsigned needs;
    int first;
    int count;
    Floats raw;
    Floats logits; /* after biases and penalties */

    /* False if the row has no slot, or one that needs none of `wanted`. */
    __device__ __forceinline__ bool open(const tn_cuda_sample &job, unsigned wanted) {
        let_next_kernel_start();
        const bool exists = (int)blockIdx.y < job.step.header->output_count;
        output = exists ? job.step.outputs[blockIdx.y] : tn_step_output{0, -1, 0, 0, 0};
        slot = job.slots + max(output.slot, 0);
        sampling = slot->sampling;
        const bool has_history = slot->has_history;
        needs = tn_cuda_sampling_needs(&sampling, job.vocabulary);
        wait_for_last_kernel();
        if (output.slot < 0 || (needs & wanted) != wanted ||
            (output.scores && wanted != TN_CUDA_NEEDS_SURVEY)) {
            return false;
        }
        draw = job.draws + output.slot;
        history = has_history ? job.history + (size_t)output.slot * job.vocabulary : nullptr;
        first = (blockIdx.x * THREADS + threadIdx.x) * CHUNK;
        count = job.vocabulary - first;
        raw = count > 0 ? *F32::at(job.logits, blockIdx.y, first / CHUNK) : Floats{};
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            raw.at[i] = i < count ? raw.at[i] : -INFINITY;
            logits.at[i] = history && i < count ? adjust(raw.at[i], history[first + i]) : raw.at[i];
        }
        return true;
    }

    __device__ float adjust(float logit, tn_cuda_history past) const {
        logit += past.bias;
        if (past.uses) {
            const float penalty = sampling.repetition_penalty;
            logit = logit > 0 ? logit / penalty : __fmul_rn(logit, penalty);
        }
        const uint32_t in_answer = past.uses & ~TN_CUDA_IN_PROMPT;
        return in_answer ? logit - (sampling.presence_penalty +
                                    __fmul_rn((float)in_answer, sampling.frequency_penalty))
                         : logit;
    }

    __device__ uint32_t floor(Cut cut) const {
        return needs & (cut == TOP_K ? TN_CUDA_NEEDS_TOP_K : TN_CUDA_NEEDS_TOP_P) ? draw->cut[cut]
                                                                                  : 0;
    }
};

TN_DEVICE bool is_last_of_row(const tn_cuda_sample &job) {
    return is_last_block(job.counters + blockIdx.y, gridDim.x);
}

TN_DEVICE float highest_in_block(const Floats &numbers) {
    float highest = -INFINITY;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        highest = fmaxf(highest, numbers.at[i]);
    }
    return block_reduce<Highest>(highest, -INFINITY);
}

/* Lists the block's highest entries in order. `entry(i)` gives each of a thread's `count`. */
template <typename Entry, typename List>
TN_DEVICE void list_highest(int wanted, int count, Entry entry, List list) {
    Wide last = ~Wide{0};
    for (int place = 0; place < wanted; place++) {
        Wide best = 0;
        for (int i = 0; i < count; i++) {
            const Wide next = entry(i);
            best = next < last ? max(best, next) : best;
        }
        last = block_reduce<Highest>(best, Wide{0});
        if (threadIdx.x == 0) {
            list(place, last);
        }
    }
}

TN_DEVICE float exp_below(float number, float highest) {
    return number == highest ? 1 : expf(number - highest);
}

TN_DEVICE void conclude_logprobs(const tn_cuda_sample &job, const Row &row,
                                 const tn_cuda_span *spans) {
    const int wanted = row.sampling.logprobs;
    float highest = -INFINITY;
    float sum = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS) {
        highest = fmaxf(highest, __ldcg(&spans[i].raw_highest));
    }
    highest = block_reduce<Highest>(highest, -INFINITY);
    for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS) {
        sum += __ldcg(&spans[i].raw_sum) * exp_below(__ldcg(&spans[i].raw_highest), highest);
    }
    const float normaliser = highest + logf(block_reduce<Sum>(sum, 0.0f));
    tn_sample &sample = job.step.header->samples[blockIdx.y];
    if (threadIdx.x == 0 && row.output.scores) {
        const float *raw = (const float *)F32::at(job.logits, blockIdx.y, 0);
        sample.token = normaliser < INFINITY ? row.output.token : -1;
        sample.logprob = raw[row.output.token] - normaliser;
    } else if (threadIdx.x == 0) {
        row.draw->normaliser = normaliser;
    }
    const int entries = gridDim.x * wanted;
    list_highest(
        wanted, TN_DIVIDE_UP(entries - (int)threadIdx.x, THREADS),
        [&](int i) {
            const int at = i * THREADS + threadIdx.x;
            return __ldcg(&spans[at / wanted].top[at % wanted]);
        },
        [&](int place, Wide entry) {
            sample.top[place] = {token_of(entry), number_of(entry) - normaliser};
        });
}

static __global__ void survey(const __grid_constant__ tn_cuda_sample job) {
    Row row;
    if (!row.open(job, TN_CUDA_NEEDS_SURVEY)) {
        return;
    }
    tn_cuda_span *spans = job.spans + blockIdx.y * gridDim.x;
    tn_cuda_span &own = spans[blockIdx.x];
    const bool logprobs = row.sampling.logprobs >= 0;
    float highest = highest_in_block(row.logits);
    if (threadIdx.x == 0) {
        own.highest = highest;
    }
    if (logprobs) {
        const float raw_highest = highest_in_block(row.raw);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            sum += exp_below(row.raw.at[i], raw_highest);
        }
        sum = block_reduce<Sum>(sum, 0.0f);
        if (threadIdx.x == 0) {
            own.raw_highest = raw_highest;
            own.raw_sum = sum;
        }
        list_highest(
            row.sampling.logprobs, CHUNK,
            [&](int i) { return i < row.count ? entry_of(row.raw.at[i], row.first + i) : 0; },
            [&](int place, Wide entry) { own.top[place] = entry; });
    }
    if (!is_last_of_row(job)) {
        return;
    }
    for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS) {
        highest = fmaxf(highest, __ldcg(&spans[i].highest));
    }
    highest = block_reduce<Highest>(highest, -INFINITY);
    if (threadIdx.x == 0 && !row.output.scores) {
        row.draw->highest = highest;
    }
    if (logprobs) {
        conclude_logprobs(job, row, spans);
    }
}

/* The sum of `number` over the threads before this one. */
TN_DEVICE Wide sum_before(Wide number) {
    __shared__ Wide by_warp[THREADS / WARP];
    const unsigned lane = threadIdx.x % WARP;
    Wide sum = number;
    for (unsigned reach = 1; reach < WARP; reach *= 2) {
        const Wide earlier = __shfl_up_sync(ALL_LANES, sum, reach);
        sum += lane >= reach ? earlier : 0;
    }
    if (lane == WARP - 1) {
        by_warp[threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / WARP; warp++) {
        sum += by_warp[warp];
    }
    return sum - number;
}

struct Narrowing {
    tn_cuda_sample job;
    Cut cut;
    int digit; /* of the rank, from the highest */

    __device__ int shift() const {
        return (DIGITS - 1 - digit) * DIGIT_BITS;
    }
};

/* Going down from the highest bin, finds the one that uses up the allowance, and clears them. */
TN_DEVICE void conclude_digit(const Narrowing &pass, const Row &row, uint32_t found) {
    constexpr int EACH = BINS / THREADS;
    const int top_bin = BINS - 1 - threadIdx.x * EACH;
    Wide allowance = row.draw->remaining;
    Wide weights[EACH];
    Wide sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        weights[i] = __ldcg(&row.draw->bins[top_bin - i]);
        sum += weights[i];
    }
    if (pass.digit == 0 && pass.cut == TOP_K) {
        allowance = row.sampling.top_k;
    } else if (pass.digit == 0) {
        const double total = (double)block_reduce<Sum>(sum, Wide{0});
        allowance = max((Wide)ceil(total * row.sampling.top_p), Wide{1});
    }
    Wide above = sum_before(sum);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (above < allowance && above + weights[i] >= allowance) {
            row.draw->cut[pass.cut] = found | (uint32_t)(top_bin - i) << pass.shift();
            row.draw->remaining = allowance - above;
        }
        above += weights[i];
        if (weights[i]) {
            row.draw->bins[top_bin - i] = 0;
        }
    }
}

/* Weighs the tokens whose ranks start with the digits found so far, by their next digit. A token
 * weighs one for top-k, and its probability for top-p. */
static __global__ void narrow(const __grid_constant__ Narrowing pass) {
    __shared__ uint32_t halves[2][BINS];
    for (int i = threadIdx.x; i < BINS; i += THREADS) {
        halves[0][i] = 0;
        halves[1][i] = 0;
    }
    Row row;
    if (!row.open(pass.job, pass.cut == TOP_K ? TN_CUDA_NEEDS_TOP_K : TN_CUDA_NEEDS_TOP_P)) {
        return;
    }
    const uint32_t found = pass.digit > 0 ? row.draw->cut[pass.cut] : 0;
    const uint32_t floor = pass.cut == TOP_P ? row.floor(TOP_K) : 0;
    const float highest = row.draw->highest;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const uint32_t rank = rank_of(row.logits.at[i]);
        const uint32_t bin = (rank ^ found) >> pass.shift();
        if (i >= row.count || rank < floor || bin >= BINS) {
            continue;
        }
        const float probability = expf((row.logits.at[i] - highest) / row.sampling.temperature);
        const Wide weight =
            pass.cut == TOP_K ? 1 : (Wide)(__saturatef(probability) * WHOLE_PROBABILITY);
        atomicAdd(&halves[0][bin], (uint32_t)weight % (1 << HALF_BITS));
        if (weight >> HALF_BITS) {
            atomicAdd(&halves[1][bin], (uint32_t)(weight >> HALF_BITS));
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < BINS; i += THREADS) {
        const Wide weight = ((Wide)halves[1][i] << HALF_BITS) + halves[0][i];
        if (weight) {
            atomicAdd(&row.draw->bins[i], weight);
        }
    }
    if (is_last_of_row(pass.job)) {
        conclude_digit(pass, row, found);
    }
}

/* The best entry among a thread's tokens. */
TN_DEVICE Wide contend(const Row &row) {
    const float temperature = row.sampling.temperature;
    const float highest = temperature > 0 ? row.draw->highest : -INFINITY;
    const bool draws = highest > -INFINITY;
    const uint64_t key = tn_noise_key(row.sampling.seed, row.output.position);
    const uint32_t floor = draws ? max(max(row.floor(TOP_K), row.floor(TOP_P)),
                                       rank_of(highest + temperature * logf(row.sampling.min_p)))
                                 : 0;
    Wide best = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const float logit = row.logits.at[i];
        if (i < row.count && rank_of(logit) >= floor) {
            const float score =
                draws ? (logit - highest) / temperature + tn_gumbel_noise(key, row.first + i)
                      : logit;
            best = max(best, entry_of(score, row.first + i));
        }
    }
    return best;
}

static __global__ void choose(const __grid_constant__ tn_cuda_sample job) {
    Row row;
    if (!row.open(job, 0)) {
        return;
    }
    Wide best = contend(row);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        /* This beats every entry, and its token is -1. */
        best = row.raw.at[i] < INFINITY && row.logits.at[i] < INFINITY ? best : ~Wide{0} << 32;
    }
    best = block_reduce<Highest>(best, Wide{0});
    if (threadIdx.x == 0) {
        atomicMax(&row.draw->winner, best);
    }
    if (!is_last_of_row(job) || threadIdx.x > 0) {
        return;
    }
    const int token = token_of(atomicExch(&row.draw->winner, 0));
    const int kept = max(token, 0);
    tn_sample &sample = job.step.header->samples[blockIdx.y];
    sample.token = token;
    if (row.sampling.logprobs >= 0) {
        const float *raw = (const float *)F32::at(job.logits, blockIdx.y, 0);
        sample.logprob = raw[kept] - row.draw->normaliser;
    }
    row.slot->token = kept;
    if (row.history) {
        row.history[kept].uses++;
    }
}

extern "C" cudaError_t tn_cuda_launch_sample(tn_cuda_queue *queue, const tn_cuda_sample *job,
                                             unsigned needs) {
    const tn_cuda_grid grid = {
        {TN_DIVIDE_UP(job->vocabulary, TN_CUDA_SAMPLE_SPAN), job->rows}, THREADS, 0};
    cudaError_t status = cudaSuccess;
    if (needs & TN_CUDA_NEEDS_SURVEY) {
        status = tn_cuda_launch(queue, (const void *)survey, grid, job);
    }
    for (int i = 0; i < 2 * DIGITS && status == cudaSuccess; i++) {
        const Narrowing pass = {*job, (Cut)(i / DIGITS), i % DIGITS};
        if (needs & (pass.cut == TOP_K ? TN_CUDA_NEEDS_TOP_K : TN_CUDA_NEEDS_TOP_P)) {
            status = tn_cuda_launch(queue, (const void *)narrow, grid, &pass);
        }
    }
    return status == cudaSuccess ? tn_cuda_launch(queue, (const void *)choose, grid, job) : status;
}
