/* Products of 8 rows of a weight in shared memory with a vector, over some slabs, by one warp. A
 * lane has row `group`, and the result is right in member group % 2. */
#ifndef TN_CUDA_STAGED_CUH
#define TN_CUDA_STAGED_CUH

#include "backend/cuda/kernels/launch_resident.h"
#include "backend/cuda/kernels/piece.cuh"

constexpr int STAGED_COLUMNS = 8 * CHUNK; /* a float row has a multiple of this */
constexpr int STAGED_OVERRUN = 256;       /* bytes past a row that may be read, to no effect */

struct StagedRow {
    const char *start;
    const uint4 *operand;
    int first_slab;
    int end_slab;
};

/* Odd groups swap their chunks, to stay out of the even ones' banks. */
template <typename Reader>
TN_DEVICE float float_dot(const tn_cuda_linear &linear, const StagedRow &row) {
    const auto *from = (const typename Reader::Chunk *)row.start + threadIdx.x % 4;
    const typename Reader::Chunk *starts[] = {from + (threadIdx.x & 4), from - (threadIdx.x & 4)};
    const auto slab_dot = [&](int slab, int columns) {
        Piece<Reader> piece;
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            piece.chunks[i] = Staged::load(starts[i % 2] + slab * SLAB_CHUNKS + 4 * i,
                                           i / 2 * STAGED_COLUMNS < columns);
        }
        return piece.dot(linear, row.operand, slab, threadIdx.x & 8);
    };
    const int whole = min(row.end_slab, linear.in / SLAB);
    float sum = 0;
#pragma unroll 2
    for (int slab = row.first_slab; slab < whole; slab++) {
        sum += slab_dot(slab, SLAB);
    }
    return whole < row.end_slab ? sum + slab_dot(whole, linear.in % SLAB) : sum;
}

template <typename Reader>
TN_DEVICE float coded_dot(const tn_cuda_linear &linear, tn_format format, const StagedRow &row) {
    float sum = 0;
#pragma unroll 1
    for (int slab = row.first_slab; slab < row.end_slab; slab++) {
        Piece<Reader, false> piece;
        piece.template take<Staged>(linear, format, row.start, linear.in, slab);
        sum += piece.dot(linear, format, row.operand, slab);
    }
    return sum;
}

/* A lone vector leaves columns of the tensor cores' tile free, so each member's block can have two
 * of its own, with zeros in the other members' places. Its factors then meet its sum, and not each
 * of its codes. And a byte is its own bfloat16, in units of 2^-133, so a code needs only a mask.
 * Together that is a third of the instructions. */
TN_DEVICE float nibble_dot(const tn_cuda_linear &linear, tn_format format, const StagedRow &row) {
    using Reader = Coded<TN_CODES_UINT4>;
    constexpr float UNIT = (float)(0x1p133 / TN_NIBBLES_GAIN);
    constexpr int BLOCKS = Piece<Reader>::BLOCKS;
    constexpr uint32_t ONE = 0x3f80 * BOTH_HALVES;
    constexpr uint4 ONES = {ONE, ONE, ONE, ONE};
    const bool has_column = threadIdx.x % WARP / 8 == threadIdx.x % 4;
    uint4 halves[BLOCKS][2] = {};
    float sum = 0;
    float offsets = 0;
#pragma unroll 1
    for (int slab = row.first_slab; slab < row.end_slab; slab++) {
        const int first = slab * 4 * BLOCKS + threadIdx.x % 4;
        const uint4 *operand = row.operand + first * 4 + threadIdx.x / 4 % 2;
        Piece<Reader, false> piece;
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            load_codes<Staged>(piece.blocks[i].words, row.start, first + 4 * i, true);
            load_shared(halves[i][0], operand + 16 * i, has_column);
            load_shared(halves[i][1], operand + 16 * i + 2, has_column);
        }
        load_records<Staged>(piece.records, row.start, first,
                             (int)((unsigned)linear.in / TN_CODE_BLOCK) - first, linear.coding,
                             format);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            float products[4] = {};
            float totals[4] = {}; /* of the operand */
            const auto masked = [&](int member) -> uint4 {
                constexpr uint32_t LOW = 0x0f * BOTH_HALVES;
                const uint32_t word = piece.blocks[i].words[member];
                return {word & LOW, word & LOW << 4, word >> 8 & LOW, word >> 8 & LOW << 4};
            };
#pragma unroll
            for (int member = 0; member < 4; member += 2) {
                multiply_members(products, masked(member), masked(member + 1), halves[i][0],
                                 halves[i][1], member);
                multiply_members(totals, ONES, ONES, halves[i][0], halves[i][1], member);
            }
            const tn_affine own =
                piece.records[i].affine(format, linear.coding, threadIdx.x % 4, false);
            sum += own.scale * (products[0] + products[3] / 16);
            offsets += (own.offset - own.scale * own.zero) * (totals[0] + totals[1]);
        }
    }
    return row_reduce<Sum>(sum * UNIT + offsets / TN_NIBBLES_GAIN);
}

/* Calls `use` with a function from a StagedRow to its product. The commonest formats get one that
 * is made for their kind of factor. */
template <typename Reader, typename Use>
TN_DEVICE void with_staged_dot(const tn_cuda_linear &linear, Use use) {
    const tn_format given = linear.weight.format;
    [[maybe_unused]] const auto use_coded = [&](auto format) {
        use([&](const auto &row) { return coded_dot<Reader>(linear, format, row); });
    };
    if constexpr (!Reader::CODED) {
        use([&](const StagedRow &row) { return float_dot<Reader>(linear, row); });
    } else if constexpr (Reader::CODES == TN_CODES_UINT4) {
        if (!tn_cuda_masks_nibbles(given)) {
            return use_coded(given);
        }
        with_factors<Reader>(given, [&](tn_format format) {
            use([&](const StagedRow &row) { return nibble_dot(linear, format, row); });
        });
    } else if constexpr (Reader::CODES == TN_CODES_E2M1) {
        if (tn_group_of(given) < TN_CODE_BLOCK) {
            return use_coded(given);
        }
        with_factors<Reader>(given, use_coded);
    } else {
        use_coded(given);
    }
}

#endif
