/* A piece of a weight, 8 rows by one slab of columns, which a warp multiplies by a vector. */
#ifndef TN_CUDA_PIECE_CUH
#define TN_CUDA_PIECE_CUH

#include "backend/cuda/kernels/coded.cuh"
#include "backend/cuda/kernels/linear.cuh"

constexpr int PIECE_ROWS = 8;
constexpr int SLAB = 256;
constexpr int SLAB_CHUNKS = SLAB / CHUNK;
constexpr int LANE_CHUNKS = SLAB_CHUNKS / 4;
constexpr int TABLE_THREADS = 512; /* of a block that sets up a table */

extern __shared__ uint4 block_memory[];

/* Exact for the small numbers here. */
TN_DEVICE int quotient(int dividend, float reciprocal) {
    return (int)(((float)dividend + 0.5f) * reciprocal);
}

/* A lane has row `group` of a piece, and every fourth chunk from `member` on. */
template <typename Reader, bool TABLED = true>
struct Piece {
    static constexpr int COLUMNS = SLAB;
    static constexpr int RESIDENT =
        32 / sizeof(typename Reader::Chunk); /* blocks that fit at once */
    static constexpr int TABLE_CHUNKS = 0;
    typename Reader::Chunk chunks[LANE_CHUNKS];

    TN_DEVICE uint4 *set_up(const tn_cuda_linear &) {
        return block_memory;
    }

    __device__ void load(const tn_cuda_linear &linear, int row, int slab, bool wanted) {
        const int first = slab * SLAB_CHUNKS + threadIdx.x % 4;
        const int columns = wanted ? linear.in - first * CHUNK : 0;
        const auto *from = Reader::at(linear.weight, row, first);
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            chunks[i] = Reader::stream(from + 4 * i, 4 * i * CHUNK < columns);
        }
    }

    /* The dot product with operand row `member`; `operand` is row group / 2. Tensor cores take a
     * chunk as it is, its even words as row `group` and its odd ones as row group + 8. So an
     * operand row has one column for its even words and one for its odd ones, and the two sums that
     * pair like with like count. If `swapped`, the lane takes each two chunks the other way round.
     */
    __device__ float dot(const tn_cuda_linear &, const uint4 *operand, int slab,
                         bool swapped = false) const {
        const uint32_t *words = (const uint32_t *)(operand + slab * SLAB_CHUNKS + threadIdx.x % 4) +
                                threadIdx.x / 4 % 2;
        const uint32_t *starts[] = {words + 16 * swapped, words - 16 * swapped};
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
#pragma unroll
            for (int term = 0; term < Reader::TERMS; term++) {
                multiply_tiles(sums[i % 2], bf16_term<Reader>(chunks[i], term),
                               starts[i % 2][16 * i], starts[i % 2][16 * i + 2]);
            }
        }
        return (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
    }
};

/* Two members' pairs of a block, from an even `member` on, with the operand's words as they were
 * loaded, so that no register has to move. */
TN_DEVICE void multiply_members(float (&sums)[4], uint4 first, uint4 second, uint4 early,
                                uint4 late, int member) {
    multiply_tiles(sums, {first.x, first.y, second.x, second.y}, word_of(early, member),
                   word_of(early, member + 1));
    multiply_tiles(sums, {first.z, first.w, second.z, second.w}, word_of(late, member),
                   word_of(late, member + 1));
}

/* A lane has every fourth block, whole. Looking codes up in registers is bound by instructions, so
 * if TABLED, half of them go through a table at the start of shared memory: a pair for each byte of
 * codes, with a copy for each lane of half a warp. */
template <tn_codes CODES, bool TABLED>
struct Piece<Coded<CODES>, TABLED> {
    using Reader = Coded<CODES>;
    static constexpr int BLOCKS = TN_MIN(18 / Reader::BITS, 4);
    static constexpr int COLUMNS = 4 * BLOCKS * TN_CODE_BLOCK;
    static constexpr int RESIDENT = 2;
    struct alignas(16) {
        uint32_t words[Reader::BITS];
    } blocks[BLOCKS];
    Record records[BLOCKS];

    static constexpr int ENTRY_BYTES = WARP / 2 * sizeof(uint32_t);
    static constexpr int TABLE_CHUNKS =
        TABLED && CODES == TN_CODES_NF4 ? 256 * ENTRY_BYTES / 16 : 0;

    /* Returns the rest of shared memory. The block must meet before its first `dot`. */
    TN_DEVICE uint4 *set_up(const tn_cuda_linear &linear) {
        if constexpr (TABLE_CHUNKS > 0) {
            static_assert(TABLE_CHUNKS == 2 * TABLE_THREADS);
            const uint4 pairs =
                Reader::look_up(threadIdx.x / 4 * 0x0101 + 0x8000, linear.coding.table);
            block_memory[threadIdx.x] = {pairs.x, pairs.x, pairs.x, pairs.x};
            block_memory[TABLE_THREADS + threadIdx.x] = {pairs.y, pairs.y, pairs.y, pairs.y};
        }
        return block_memory + TABLE_CHUNKS;
    }

    TN_DEVICE uint4 from_table(uint32_t codes) {
        const auto pair = [&](int byte) {
            const uint32_t offset =
                __dp4a(codes, (uint32_t)ENTRY_BYTES << 8 * byte, threadIdx.x * 4 % ENTRY_BYTES);
            return *(const uint32_t *)((const char *)block_memory + offset);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    template <typename Source>
    __device__ void take(const tn_cuda_linear &linear, tn_format format, const char *row,
                         int columns, int slab) {
        const int first = slab * 4 * BLOCKS + threadIdx.x % 4;
        const int left = (int)((unsigned)columns / TN_CODE_BLOCK) - first;
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            load_codes<Source>(blocks[i].words, row, first + 4 * i, 4 * i < left);
        }
        load_records<Source>(records, row, first, left, linear.coding, format);
    }
    __device__ void load(const tn_cuda_linear &linear, int row, int slab, bool wanted) {
        take<Stored>(linear, linear.weight.format, row_of(linear, row), wanted ? linear.in : 0,
                     slab);
    }

    __device__ float dot(const tn_cuda_linear &linear, const uint4 *operand, int slab) const {
        return dot(linear, linear.weight.format, operand, slab);
    }
    __device__ float dot(const tn_cuda_linear &linear, tn_format format, const uint4 *operand,
                         int slab) const {
        operand += (slab * 4 * BLOCKS + threadIdx.x % 4) * 4 + threadIdx.x / 4 % 2;
        uint2 factors[BLOCKS];
        decode_records<Reader>(factors, records, threadIdx.x % 4, linear.coding, format);
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const uint4 early = operand[16 * i];
            const uint4 late = operand[16 * i + 2];
            const auto word = [&](int index) { return blocks[i].words[index]; };
            const auto weights = [&](int member) {
                return Reader::scaled(TABLE_CHUNKS > 0 && member % 2
                                          ? from_table(word(member))
                                          : Reader::values(word, member, linear.coding),
                                      factors[i]);
            };
#pragma unroll
            for (int member = 0; member < 4; member += 2) {
                multiply_members(sums, weights(member), weights(member + 1), early, late, member);
            }
        }
        return (sums[0] + sums[3]) * Reader::GAIN;
    }
};

static inline int slab_columns(tn_format format) {
    return with_weight_reader(format, [](auto reader) { return Piece<decltype(reader)>::COLUMNS; });
}

static inline size_t table_bytes(tn_format format) {
    return sizeof(uint4) * with_weight_reader(format, [](auto reader) {
               return Piece<decltype(reader)>::TABLE_CHUNKS;
           });
}

#endif
