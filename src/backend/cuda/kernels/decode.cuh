/* A block's part in the attention op where each sequence has one row.
 *
 * A block has one sequence, one KV head, up to 8 of its query heads, and a split of the cached
 * positions. Each warp takes 16 positions at a time, from the cache straight into tensor-core
 * registers. Those were written by earlier steps, so it asks for its first before it waits for the
 * input. The new position never makes the trip: it joins the warps' results as one more part.
 *
 * A narrow cache's codes become bfloat16 in registers. Its scales meet the scores and the weights.
 *
 * Two warps share the positions of the largest heads, each with half of the numbers. */
#ifndef TN_CUDA_DECODE_CUH
#define TN_CUDA_DECODE_CUH

#include "backend/cuda/kernels/attention.cuh"

constexpr int TILE = 16;
constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_HEADS = TN_CUDA_DECODE_HEADS;

/* These threads are a block's first, and there may be others. */
TN_DEVICE void meet_attenders() {
    meet<THREADS>(0);
}

template <int HEAD>
struct Team {
    static constexpr int SLICE = TN_MIN(HEAD, TN_CUDA_WARP_HEAD); /* of a head, to a warp */
    static constexpr int SIZE = HEAD / SLICE;
    static constexpr int COUNT = WARPS / SIZE;
    static constexpr int SPAN = COUNT * TILE;
    static_assert(SPAN == TN_CUDA_DECODE_SPAN(HEAD));

    TN_DEVICE int number() {
        return threadIdx.x / WARP / SIZE;
    }
    TN_DEVICE int first_chunk() {
        return threadIdx.x / WARP % SIZE * (SLICE / CHUNK);
    }
};

struct Softmax {
    float highest; /* score */
    float sum;     /* of the weights, which are relative to the highest's */
};

template <int HEAD, typename Cache>
struct Shared {
    /* The padding spreads heads over the banks. */
    static constexpr int QUERY_PITCH = HEAD + (Cache::NARROW ? 8 : 32);
    static constexpr int SUM_PITCH = HEAD + 2;
    static constexpr int PARTS = Team<HEAD>::COUNT + 1;

    alignas(16) uint16_t queries[BLOCK_HEADS][QUERY_PITCH];
    alignas(16) uint16_t fresh[2][HEAD]; /* the new key and value, as the cache keeps them */
    float4 products[Team<HEAD>::SIZE > 1 ? THREADS : 1];
    alignas(8) Softmax softmax[BLOCK_HEADS][PARTS];
    alignas(8) uint16_t fresh_scales[2];
    union {
        HeadMap<HEAD> map;
        alignas(8) float sums[1][PARTS][SUM_PITCH]; /* as long as the block has heads */
    };

    __device__ float fresh_number(int kind, int i) const {
        return Cache::number(fresh[kind], i) * (Cache::NARROW ? widen_bf16(fresh_scales[kind]) : 1);
    }
    __device__ float *sum(int head, int part) {
        return (float *)sums + (head * PARTS + part) * SUM_PITCH;
    }
    static size_t bytes(int group_heads) {
        const int heads = TN_MIN(group_heads, BLOCK_HEADS);
        return TN_MAX(sizeof(Shared), offsetof(Shared, sums) + heads * sizeof sums);
    }
};

struct Block {
    const int32_t *pages;
    int kv_head;
    int first_head;
    int heads;
    int begin;    /* the first position in the window */
    int position; /* the new one */
    int splits;   /* that have work */
    int split;
    bool leads; /* it has the first of its KV head's query heads */

    /* `unit` counts through the blocks that one split has. */
    __device__ Block(const tn_cuda_attention &job, const tn_cuda_sequence &sequence, int unit,
                     int own_split) {
        const int group_heads = job.heads / job.kv_heads;
        const int group_blocks = TN_DIVIDE_UP(group_heads, BLOCK_HEADS);
        const int head_in_group = unit % group_blocks * BLOCK_HEADS;
        pages = job.step.pages + sequence.first_page;
        kv_head = unit / group_blocks;
        first_head = kv_head * group_heads + head_in_group;
        heads = min(BLOCK_HEADS, group_heads - head_in_group);
        position = sequence.position;
        begin = max(0, position + 1 - job.window);
        split = own_split;
        leads = head_in_group == 0;
    }

    __device__ int start() const {
        return begin / TILE * TILE;
    }
    __device__ int spans(int span) const {
        return max(TN_DIVIDE_UP(position - start(), span), 1);
    }
    /* Only one of the splits has the new key and value. */
    __device__ bool has_fresh() const {
        return split == splits - 1;
    }
    /* Which of the input's is the block's head i: its queries, then the new key and value. */
    __device__ int head_number(const tn_cuda_attention &job, int i) const {
        return i < heads ? first_head + i : job.heads + (i - heads) * job.kv_heads + kv_head;
    }
    __device__ bool sees(int cached) const {
        return cached >= begin && cached < position;
    }
};

/* 16 cached positions. A lane holds keys `group` and group + 8, and values 2 * member, the next,
 * and the two that are 8 on: just the positions for which it will hold the weights. Lane i has
 * the scale of key i, and lane 16 + i that of value i. */
template <int HEAD, typename Cache>
struct Tile {
    static constexpr int SLICE = Team<HEAD>::SLICE;
    uint4 keys[2][SLICE / 32 / Cache::CHUNKS];
    typename Cache::Chunk values[4][SLICE / 64];
    uint16_t scale;

    /* The lanes that share a head take its pieces in turn, and this one's first is `turn`. */
    template <typename Piece, int COUNT>
    TN_DEVICE void load(Piece (&pieces)[COUNT], const tn_cuda_attention &job, const Block &block,
                        int page, int head, int position, int turn) {
        constexpr int CHUNKS = sizeof(Piece) / sizeof(typename Cache::Chunk);
        constexpr int WORDS = sizeof(Piece) / sizeof(uint16_t);
        const Piece *row = (const Piece *)cached_head<Cache>(job, page, head, position);
        const bool wanted = block.sees(position);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int piece =
                Team<HEAD>::first_chunk() / CHUNKS + turn + i * (SLICE / CHUNK / CHUNKS / COUNT);
            pieces[i] = stream_piece(row + piece, wanted && piece * WORDS < Cache::pitch(job));
        }
    }
    __device__ void load_keys(const tn_cuda_attention &job, const Block &block, int page,
                              int first) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            load(keys[j], job, block, page, block.kv_head, first + 8 * j + threadIdx.x % WARP / 4,
                 threadIdx.x % 4);
        }
        if (Cache::NARROW) {
            const int head = threadIdx.x % WARP / TILE * job.kv_heads + block.kv_head;
            const int position = first + threadIdx.x % TILE;
            scale = stream_piece(cached_scale(job, page, head, position), block.sees(position));
        }
    }
    __device__ void load_values(const tn_cuda_attention &job, const Block &block, int page,
                                int first) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            load(values[j], job, block, page, job.kv_heads + block.kv_head, first + offset(j),
                 threadIdx.x % WARP / 4);
        }
    }
    /* The lane's chunk i of key j, and which of the warp's chunks that is. */
    __device__ uint4 key(int j, int i) const {
        return Cache::widen(Cache::chunk_of(keys[j][i / Cache::CHUNKS], i % Cache::CHUNKS));
    }
    TN_DEVICE int key_chunk(int i) {
        return (i / Cache::CHUNKS * 4 + threadIdx.x % 4) * Cache::CHUNKS + i % Cache::CHUNKS;
    }
    /* Multiplies a number for the lane's position j by that key's or value's scale. */
    TN_DEVICE float scaled(float number, float scales, HeadKind kind, int j) {
        return Cache::NARROW
                   ? number * __shfl_sync(ALL_LANES, scales, (kind - KEY) * TILE + offset(j))
                   : number;
    }
    TN_DEVICE int offset(int j) {
        return 2 * (threadIdx.x % 4) + j % 2 + 8 * (j / 2);
    }
};

TN_DEVICE int page_of(const Block &block, int position) {
    return position < block.position ? block.pages[position / PAGE] : 0;
}

/* Adds what the team's other warp found in its half of the head. */
TN_DEVICE void share_products(float (&products)[2][4], float4 *shared, int team) {
    shared[threadIdx.x] = {products[0][0], products[0][1], products[1][0], products[1][1]};
    meet_pair(team);
    const float4 other = shared[threadIdx.x ^ WARP];
    meet_pair(team);
    products[0][0] += other.x;
    products[0][1] += other.y;
    products[1][0] += other.z;
    products[1][1] += other.w;
}

/* One warp's attention over its tiles, of which it holds the first; the second is in `page`. The
 * scores are [heads, positions], which is just how the tensor cores want them for sums that are
 * [elements, heads]. */
template <int HEAD, typename Cache>
TN_DEVICE void attend(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job, const Block &block,
                      Tile<HEAD, Cache> &tile, int first, int page) {
    using Own = Team<HEAD>;
    const int group = threadIdx.x % WARP / 4;
    const int member = threadIdx.x % 4;
    const int stride = block.splits * Own::SPAN;
    Softmax softmax = {NO_SCORE, 0};
    float sums[Own::SLICE / 64][4][4] = {};

    for (; first < block.position; first += stride) {
        const bool more = first + stride < block.position;
        const int later_page = page_of(block, first + 2 * stride);
        float products[2][4] = {};
#pragma unroll
        for (int i = 0; i < Own::SLICE / 32; i++) {
            const uint4 query =
                group < block.heads
                    ? ((uint4 *)shared.queries[group])[Own::first_chunk() + tile.key_chunk(i)]
                    : uint4{};
            multiply_chunks(products[0], query, {}, tile.key(0, i));
            multiply_chunks(products[1], query, {}, tile.key(1, i));
        }
        const float scales = Cache::NARROW ? widen_bf16(tile.scale) : 1;
        if (more) {
            tile.load_keys(job, block, page, first + stride);
        }
        if (Own::SIZE > 1) {
            share_products(products, shared.products, Own::number());
        }

        float scores[4];
        float highest = softmax.highest;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float product = tile.scaled(products[j / 2][j % 2], scales, KEY, j);
            scores[j] = block.sees(first + tile.offset(j)) ? score_of(job, product) : -INFINITY;
            highest = fmaxf(highest, scores[j]);
        }
        highest = row_reduce<Highest>(highest);
        const float fade = fast_exp2(softmax.highest - highest);
        softmax = {highest, softmax.sum * fade};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            scores[j] = fast_exp2(scores[j] - highest);
            softmax.sum += scores[j];
            scores[j] = tile.scaled(scores[j], scales, VALUE, j);
        }
        const float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * member),
                                __shfl_sync(ALL_LANES, fade, 8 * member + 4)};
#pragma unroll
        for (int i = 0; i < Own::SLICE / 16; i++) {
            float(&sum)[4] = sums[i / 4][i % 4];
            uint32_t words[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                sum[j] *= fades[j % 2];
                words[j] = word_of(Cache::widen(tile.values[j][i / 4]), i % 4);
            }
            /* Row `group` is a word's first element, and row group + 8 its second. */
            const uint4 values = {
                __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632),
                __byte_perm(words[2], words[3], 0x5410), __byte_perm(words[2], words[3], 0x7632)};
            multiply_tiles(sum, values, pack_bf16(scores[0], scores[1]),
                           pack_bf16(scores[2], scores[3]));
        }
        if (more) {
            tile.load_values(job, block, page, first + stride);
        }
        page = later_page;
    }

    softmax.sum = row_reduce<Sum>(softmax.sum);
    if (member == 0 && Own::first_chunk() == 0) {
        shared.softmax[group][Own::number()] = softmax;
    }
#pragma unroll
    for (int i = 0; i < Own::SLICE / 8; i++) {
        const int head = 2 * member + i % 2;
        const float(&sum)[4] = sums[i / 8][i / 2 % 4];
        if (head < block.heads) {
            ((float2 *)shared.sum(
                head, Own::number()))[(Own::first_chunk() + i / 8 * 8 + group) * 4 + i / 2 % 4] = {
                sum[i % 2], sum[i % 2 + 2]};
        }
    }
}

/* A warp to a head. */
template <int HEAD, typename Cache, typename Link>
TN_DEVICE void prepare_heads(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job,
                             const Block &block, bool makes_fresh, Link &link) {
    for (int i = threadIdx.x / WARP; i < block.heads + 2 * makes_fresh; i += WARPS) {
        const int fresh = i - block.heads;
        shared.map.template apply<Cache>(
            fresh < 0 ? shared.queries[i] : shared.fresh[fresh],
            fresh < 0 ? HEAD : HEAD / Cache::CHUNKS, shared.fresh_scales + max(fresh, 0),
            link.head(job, block, i), fresh < 0 ? QUERY : (HeadKind)(KEY + fresh), job);
    }
}

/* The new position's part. A warp to a head, from the last warp, which has least else to do. */
template <int HEAD, typename Cache>
TN_DEVICE void attend_fresh(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job, int heads) {
    const int head = WARPS - 1 - threadIdx.x / WARP;
    if (head >= heads) {
        return;
    }
    float product = 0;
#pragma unroll
    for (int j = 0; j < HEAD; j += WARP) {
        const int i = j + threadIdx.x % WARP;
        product += widen_bf16(shared.queries[head][i]) * shared.fresh_number(0, i);
        shared.sum(head, Team<HEAD>::COUNT)[i] = shared.fresh_number(1, i);
    }
    const float score = score_of(job, warp_reduce<Sum>(product));
    if (threadIdx.x % WARP == 0) {
        shared.softmax[head][Team<HEAD>::COUNT] = {score, 1};
    }
}

/* Two neighbouring elements of one head's result, over some of the positions. */
struct Part {
    Softmax softmax;
    float2 sums;

    __device__ float2 result(const tn_cuda_attention &job, int head) const {
        const float total = softmax.sum + sink_weight(job, head, softmax.highest);
        return {__fdividef(sums.x, total), __fdividef(sums.y, total)};
    }
};

/* Loads BATCH parts at a time, so as to wait for memory once for them all. */
template <int BATCH, typename Load>
TN_DEVICE Part join(int count, Load load) {
    Part total = {{NO_SCORE, 0}, {0, 0}};
    for (int first = 0; first < count; first += BATCH) {
        Part parts[BATCH + 1];
        parts[BATCH] = total;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            parts[i] = first + i < count ? load(first + i) : Part{{NO_SCORE, 0}, {0, 0}};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            total.softmax.highest = fmaxf(total.softmax.highest, parts[i].softmax.highest);
        }
        total = {{total.softmax.highest, 0}, {0, 0}};
#pragma unroll
        for (int i = 0; i <= BATCH; i++) {
            const float fade = fast_exp2(parts[i].softmax.highest - total.softmax.highest);
            total.softmax.sum += fade * parts[i].softmax.sum;
            total.sums.x += fade * parts[i].sums.x;
            total.sums.y += fade * parts[i].sums.y;
        }
    }
    return total;
}

template <int HEAD, typename Use>
TN_DEVICE void for_each_pair(const tn_cuda_attention &job, const Block &block, Use use) {
    for (int i = threadIdx.x; i < block.heads * (HEAD / 2); i += THREADS) {
        if (2 * i % HEAD < job.head_size) {
            use(2 * i / HEAD, i % (HEAD / 2));
        }
    }
}

/* Leaves the warps' parts in shared memory. `link.await` returns once the input is there, and
 * `link.head` then points at one of the block's heads. */
template <int HEAD, typename Cache, typename Link>
TN_DEVICE void attend_split(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job,
                            const tn_cuda_sequence &sequence, const Block &block, Link link) {
    const bool has_fresh = block.has_fresh();
    const int fresh_page = block.pages[block.position / PAGE];
    const int first = block.start() + block.split * Team<HEAD>::SPAN + Team<HEAD>::number() * TILE;
    const int second = first + block.splits * Team<HEAD>::SPAN;
    const int second_page = page_of(block, second);

    Tile<HEAD, Cache> tile;
    tile.load_keys(job, block, page_of(block, first), first);
    tile.load_values(job, block, page_of(block, first), first);
    if (threadIdx.x % WARP < 2 && second < block.position) {
        const int head = threadIdx.x % WARP * job.kv_heads + block.kv_head;
        prefetch_to_l2(cached_head<Cache>(job, second_page, head, second),
                       TILE * Cache::pitch(job) * sizeof(uint16_t));
    }
    shared.map.fill(job, sequence, block.position, nullptr, THREADS);
    meet_attenders();

    link.await(job, block);
    constexpr int PIECES = HEAD / CHUNK / Cache::CHUNKS; /* of 16 bytes */
    const int fresh = threadIdx.x / PIECES;
    const int piece = threadIdx.x % PIECES;
    const auto fresh_head = [&] { return fresh * job.kv_heads + block.kv_head; };
    const bool inside = piece * CHUNK < Cache::pitch(job);
    const bool has_scale = Cache::NARROW && piece == 0;
    const bool shares = job.source == TN_KV_SHARED;
    const auto cached = [&] {
        return (uint4 *)cached_head<Cache>(job, fresh_page, fresh_head(), block.position) + piece;
    };
    if (shares && fresh < 2) {
        ((uint4 *)shared.fresh[fresh])[piece] = inside ? __ldcg(cached()) : uint4{};
        if (has_scale) {
            shared.fresh_scales[fresh] =
                __ldcg(cached_scale(job, fresh_page, fresh_head(), block.position));
        }
    }
    prepare_heads(shared, job, block, has_fresh && !shares, link);
    meet_attenders();
    if (has_fresh && !shares && block.leads && fresh < 2 && inside) {
        *cached() = ((uint4 *)shared.fresh[fresh])[piece];
        if (has_scale) {
            *cached_scale(job, fresh_page, fresh_head(), block.position) =
                shared.fresh_scales[fresh];
        }
    }
    attend(shared, job, block, tile, first, second_page);
    if (has_fresh) {
        attend_fresh(shared, job, block.heads);
    }
    meet_attenders();
}

/* Calls `use(head, pair, part)` for each two elements of the block's heads, over its split. */
template <int HEAD, typename Cache, typename Use>
TN_DEVICE void join_warps(Shared<HEAD, Cache> &shared, const tn_cuda_attention &job,
                          const Block &block, Use use) {
    for_each_pair<HEAD>(job, block, [&](int head, int pair) {
        use(head, pair,
            join<Shared<HEAD, Cache>::PARTS>(Team<HEAD>::COUNT + block.has_fresh(), [&](int i) {
                return Part{shared.softmax[head][i], ((float2 *)shared.sum(head, i))[pair]};
            }));
    });
}

#endif
