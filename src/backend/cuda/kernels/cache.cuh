/* Where a head lies in the KV cache, and a reader for each way of keeping its numbers.
 *
 * Chunk   8 numbers as they are stored
 * CHUNKS  how many of those make 16 bytes
 * pitch   a head's length in 16-bit words
 * widen   a chunk as bfloat16, without any scale
 * number  one of a head's, likewise
 */
#ifndef TN_CUDA_CACHE_CUH
#define TN_CUDA_CACHE_CUH

#include "backend/cuda/kernels/formats.cuh"

constexpr int PAGE = TN_CUDA_PAGE_TOKENS;

struct WideCache {
    using Chunk = uint4;
    static constexpr int CHUNKS = 1;
    static constexpr bool NARROW = false;
    static constexpr bool PAGED = true;

    TN_DEVICE int pitch(const tn_cuda_attention &job) {
        return job.head_pitch;
    }
    TN_DEVICE Chunk chunk_of(uint4 chunks, int) {
        return chunks;
    }
    TN_DEVICE uint4 widen(Chunk chunk) {
        return chunk;
    }
    TN_DEVICE float number(const uint16_t *head, int i) {
        return widen_bf16(head[i]);
    }
};

/* A two-way op's, which are in the prepared rows. */
struct NoCache : WideCache {
    static constexpr bool PAGED = false;
};

/* Of every four codes the middle two change places, so that a word's even bytes are neighbours, and
 * so are its odd ones. */
struct NarrowCache {
    using Chunk = uint2;
    static constexpr int CHUNKS = 2;
    static constexpr bool NARROW = true;
    static constexpr bool PAGED = true;

    TN_DEVICE int pitch(const tn_cuda_attention &job) {
        return TN_CUDA_NARROW_PITCH((unsigned)job.head_size);
    }
    TN_DEVICE int place(int i) {
        return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1;
    }
    TN_DEVICE Chunk chunk_of(uint4 chunks, int which) {
        return which == 0 ? Chunk{chunks.x, chunks.y} : Chunk{chunks.z, chunks.w};
    }
    TN_DEVICE uint4 widen(Chunk chunk) {
        return {widen_even_bytes(chunk.x), widen_even_bytes(chunk.x >> 8),
                widen_even_bytes(chunk.y), widen_even_bytes(chunk.y >> 8)};
    }
    TN_DEVICE float number(const uint16_t *head, int i) {
        return ((const int8_t *)head)[place(i)];
    }

    /* Exact: seven bits fill the fraction of 128, and the eighth turns 128 into 256. */
    TN_DEVICE uint32_t widen_even_bytes(uint32_t word) {
        return subtract_bf16(masked_into(word, 0x007f007f, 0x43004300),
                             masked_into(word, 0x00800080, 0x43004300));
    }
};

/* `head` counts through the key heads and then the value heads. */
template <typename Cache>
TN_DEVICE uint16_t *cached_head(const tn_cuda_attention &job, int page, int head, int position) {
    return job.cache + page * job.page_numbers +
           ((head * PAGE + (unsigned)position % PAGE) * Cache::pitch(job) +
            (Cache::NARROW ? head * PAGE : 0));
}

/* Of a narrow head. Its page's scales end where the next head's codes begin. */
TN_DEVICE uint16_t *cached_scale(const tn_cuda_attention &job, int page, int head, int position) {
    return cached_head<NarrowCache>(job, page, head + 1, 0) - PAGE + (unsigned)position % PAGE;
}

#endif
