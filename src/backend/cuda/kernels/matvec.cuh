/* What the matrix-vector kernels share: a block's operand, and the pieces of a weight, 8 rows by
 * one slab of columns, that its warps take in turn. */
#ifndef TN_CUDA_MATVEC_CUH
#define TN_CUDA_MATVEC_CUH

#include "backend/cuda/kernels/coded.cuh"
#include "backend/cuda/kernels/linear.cuh"

constexpr int PIECE_ROWS = 8;
constexpr int SLAB = 256;
constexpr int SLAB_CHUNKS = SLAB / CHUNK;
constexpr int LANE_CHUNKS = SLAB_CHUNKS / 4;
constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;

extern __shared__ uint4 block_memory[];

/* The threads that read one row of the input, and make that row of the output. */
template <int ROWS>
struct Team {
    static constexpr int SIZE = THREADS / ROWS;

    TN_DEVICE int row() {
        return ROWS == 1 ? 0 : threadIdx.x / SIZE;
    }
    TN_DEVICE int rank() {
        return ROWS == 1 ? threadIdx.x : threadIdx.x % SIZE;
    }
};

/* Fetches the norm's weight, and clears the padding of the team's row. */
template <int ROWS>
TN_DEVICE void await_input(uint4 *operand, int padded_width, Floats *norm_weight,
                           const tn_cuda_linear &linear) {
    for (int chunk = Team<ROWS>::rank(); chunk * CHUNK < padded_width; chunk += Team<ROWS>::SIZE) {
        if (chunk * CHUNK >= linear.in) {
            operand[chunk] = {};
        } else if (linear.norm.weight && Team<ROWS>::row() == 0) {
            copy_async(norm_weight[chunk].at, linear.norm.weight + chunk * CHUNK, 16);
            copy_async(norm_weight[chunk].at + 4, linear.norm.weight + chunk * CHUNK + 4, 16);
        }
    }
    wait_for_copies();
    if (ROWS > 1) {
        __syncthreads();
    }
    wait_for_last_kernel();
}

/* The team's row, with an RMS norm or none. Returns what its products must be multiplied by: the
 * norm's scale waits until then, so that the block has to meet only once. */
template <int ROWS>
TN_DEVICE float make_operand(uint4 *operand, const Floats *norm_weight,
                             const tn_cuda_linear &linear, int source) {
    using Own = Team<ROWS>;
    __shared__ float warp_squares[ROWS][WARPS / ROWS];
    if (linear.input.format == TN_F32) {
        const bool norms = linear.norm.kind == TN_NORM_RMS;
        float squares = 0;
#pragma unroll 1
        for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
            Floats x = *F32::at(linear.input, source, chunk);
            const Floats factors = norms ? norm_weight[chunk] : Floats{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] = chunk * CHUNK + i < linear.in ? x.at[i] : 0;
                squares += x.at[i] * x.at[i];
                x.at[i] *= factors.at[i];
            }
            operand[chunk] = Bf16::encode(x);
        }
        squares = warp_reduce<Sum>(squares);
        if (threadIdx.x % WARP == 0) {
            warp_squares[Own::row()][Own::rank() / WARP] = squares;
        }
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS / ROWS; warp++) {
            squares += warp_squares[Own::row()][warp];
        }
        return norms ? rsqrtf(__fdividef(squares, (float)linear.in) + linear.norm.epsilon) : 1;
    }
#pragma unroll 1
    for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
        copy_async(operand + chunk, Bf16::at(linear.input, source, chunk),
                   min(linear.in - chunk * CHUNK, CHUNK) * sizeof(uint16_t));
    }
    wait_for_copies();
    __syncthreads();
    return 1;
}

/* A lane has row `group` of a piece, and every fourth chunk from `member` on. */
template <typename Reader>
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
     * pair like with like count. */
    __device__ float dot(const tn_cuda_linear &, const uint4 *operand, int slab) const {
        const uint32_t *words = (const uint32_t *)(operand + slab * SLAB_CHUNKS + threadIdx.x % 4) +
                                threadIdx.x / 4 % 2;
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
#pragma unroll
            for (int term = 0; term < Reader::TERMS; term++) {
                multiply_tiles(sums[i % 2], bf16_term<Reader>(chunks[i], term), words[16 * i],
                               words[16 * i + 2]);
            }
        }
        return (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
    }
};

/* A lane has every fourth block, whole. Looking codes up in registers is bound by instructions, so
 * half of them go through a table at the start of shared memory: a pair for each byte of codes,
 * with a copy for each lane of half a warp. */
template <tn_codes CODES>
struct Piece<Coded<CODES>> {
    using Reader = Coded<CODES>;
    static constexpr int BLOCKS = TN_MIN(18 / Reader::BITS, 4);
    static constexpr int COLUMNS = 4 * BLOCKS * TN_CODE_BLOCK;
    static constexpr int RESIDENT = 2;
    struct alignas(16) {
        uint32_t words[Reader::BITS];
    } blocks[BLOCKS];
    Record records[BLOCKS];

    static constexpr int ENTRY_BYTES = WARP / 2 * sizeof(uint32_t);
    static constexpr int TABLE_CHUNKS = CODES == TN_CODES_NF4 ? 256 * ENTRY_BYTES / 16 : 0;

    /* Returns the rest of shared memory. The block must meet before its first `dot`. */
    TN_DEVICE uint4 *set_up(const tn_cuda_linear &linear) {
        if constexpr (TABLE_CHUNKS > 0) {
            static_assert(TABLE_CHUNKS == 2 * THREADS);
            const uint4 pairs =
                Reader::look_up(threadIdx.x / 4 * 0x0101 + 0x8000, linear.coding.table);
            block_memory[threadIdx.x] = {pairs.x, pairs.x, pairs.x, pairs.x};
            block_memory[THREADS + threadIdx.x] = {pairs.y, pairs.y, pairs.y, pairs.y};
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

    __device__ void load(const tn_cuda_linear &linear, int row, int slab, bool wanted) {
        const int first = slab * 4 * BLOCKS + threadIdx.x % 4;
        const int left = wanted ? linear.in / TN_CODE_BLOCK - first : 0;
        const char *start = row_of(linear, row);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            load_codes(blocks[i].words, start, first + 4 * i, 4 * i < left);
        }
        load_records(records, start, first, left, linear.coding, linear.weight.format);
    }

    __device__ float dot(const tn_cuda_linear &linear, const uint4 *operand, int slab) const {
        operand += (slab * 4 * BLOCKS + threadIdx.x % 4) * 4 + threadIdx.x / 4 % 2;
        uint2 factors[BLOCKS];
        decode_records<Reader>(factors, records, threadIdx.x % 4, linear);
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const uint4 early = operand[16 * i];
            const uint4 late = operand[16 * i + 2];
            const auto word = [&](int index) { return blocks[i].words[index]; };
#pragma unroll
            for (int member = 0; member < 4; member++) {
                const uint4 values = TABLE_CHUNKS > 0 && member % 2
                                         ? from_table(word(member))
                                         : Reader::values(word, member, linear.coding);
                multiply_tiles(sums, Reader::scaled(values, factors[i]), word_of(early, member),
                               word_of(late, member));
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

TN_DEVICE void store_output(const tn_cuda_matrix &output, int row, int column, float number) {
    if (output.format == TN_F32) {
        ((float *)F32::at(output, row, 0))[column] = number;
    } else {
        ((uint16_t *)Bf16::at(output, row, 0))[column] = narrow_bf16(number);
    }
}

#endif
