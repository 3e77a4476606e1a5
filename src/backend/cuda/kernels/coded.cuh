/* A reader for each kind of code, and the factors that any of them may have. Weights become
 * bfloat16 in registers, as coding.h lays them out for. */
#ifndef TN_CUDA_CODED_CUH
#define TN_CUDA_CODED_CUH

#include "backend/cuda/kernels/formats.cuh"

constexpr uint32_t BOTH_HALVES = 0x00010001;
constexpr uint32_t BF16_128 = 0x4300; /* its low seven bits count in ones */

/* TN_CODES_NF4 stands for all the codes that go by the coding's table. */
template <tn_codes KIND>
struct Coded {
    static constexpr tn_codes CODES = KIND;
    static constexpr bool INTEGERS = CODES <= TN_CODES_UINT8;
    static constexpr int BITS = CODES == TN_CODES_UINT8 || CODES == TN_CODES_E4M3 ? 8
                                : INTEGERS                                        ? 2 + CODES
                                                                                  : 4;
    static constexpr int MIDDLE = INTEGERS ? 1 << (BITS - 1) : 0;
    /* Small floats are read as far smaller numbers. A scale makes up all but GAIN of that, which is
     * left to the sums, so that there is room for any weight whose square is finite. */
    static constexpr float BOOST = CODES == TN_CODES_E2M1   ? 0x1p62f
                                   : CODES == TN_CODES_E4M3 ? 0x1p56f
                                                            : 1;
    static constexpr float GAIN = BOOST > 1 ? 0x1p64f : 1;
    static constexpr int TERMS = 1;
    static constexpr bool CODED = true;

    template <int PLANE_BITS, typename Word>
    TN_DEVICE uint32_t plane(Word word, int first, int member) {
        return word(first + member * PLANE_BITS / 4) >> member * PLANE_BITS % 4 * 4;
    }

    template <typename Word>
    TN_DEVICE uint32_t small_integers(Word word, int member, int i) {
        constexpr int LOW = BITS < 4 ? 2 : 4;
        constexpr int HIGH = BITS - LOW;
        uint32_t pair = masked_into(plane<LOW>(word, 0, member) >> LOW * i,
                                    ((1 << LOW) - 1) * BOTH_HALVES, BF16_128 * BOTH_HALVES);
        if constexpr (HIGH > 0) {
            const uint32_t rest = plane<HIGH>(word, LOW, member);
            pair = masked_into(__funnelshift_l(rest, rest, LOW - HIGH * i),
                               ((1 << HIGH) - 1 << LOW) * BOTH_HALVES, pair);
        }
        return subtract_bf16(pair, (BF16_128 + MIDDLE) * BOTH_HALVES);
    }

    /* A table's values, four at a time: each byte from both halves of it, and then from one. */
    TN_DEVICE uint4 look_up(uint32_t codes, const uint32_t (&table)[8]) {
        const uint32_t within = codes & 0x77777777;
        const uint32_t between = masked_into(codes >> 1, 0x44444444, 0x32103210);
        const auto four = [&](int shift) -> uint2 {
            const auto bytes = [&](int first) {
                return pick_bytes(pick_bytes(table[first], table[first + 1], within >> shift),
                                  pick_bytes(table[first + 2], table[first + 3], within >> shift),
                                  between >> shift);
            };
            const uint32_t low = bytes(0);
            const uint32_t high = bytes(4);
            return {pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)};
        };
        const uint2 early = four(0);
        const uint2 late = four(16);
        return {early.x, early.y, late.x, late.y};
    }

    /* A member's pairs: integers less MIDDLE, small floats over BOOST * GAIN, or a table's values.
     * `word(i)` is the block's. */
    template <typename Word>
    TN_DEVICE uint4 values(Word word, int member, const tn_cuda_coding &coding) {
        const auto each = [](auto pair) { return uint4{pair(0), pair(1), pair(2), pair(3)}; };
        if constexpr (CODES == TN_CODES_UINT8) {
            return each([&](int i) {
                const uint32_t bytes = word(2 * member + i / 2) >> i % 2 * 8;
                return subtract_bf16(
                    masked_into(bytes, 0x7f * BOTH_HALVES, BF16_128 * BOTH_HALVES),
                    masked_into(bytes, 0x80 * BOTH_HALVES, BF16_128 * BOTH_HALVES));
            });
        } else if constexpr (INTEGERS) {
            return each([&](int i) { return small_integers(word, member, i); });
        } else if constexpr (CODES == TN_CODES_E4M3) {
            return each([&](int i) {
                const uint32_t bytes = word(2 * member + i / 2) << (1 - i % 2) * 8;
                return masked_into(bytes >> 4, 0x07f0 * BOTH_HALVES, bytes & 0x8000 * BOTH_HALVES);
            });
        } else if constexpr (CODES == TN_CODES_E2M1) {
            constexpr uint32_t NUMBER = 0x81c0 * BOTH_HALVES;
            const uint32_t own = word(member);
            return {own & NUMBER, own << 3 & NUMBER, own << 6 & NUMBER,
                    (own << 1 & 0x80008000) | (own >> 3 & 0x01800180) | (own >> 7 & 0x00400040)};
        } else {
            return look_up(word(member), coding.table);
        }
    }

    /* `factors` are the scale and the offset of each half of the block, as two bfloat16. Only
     * integers have offsets: other codes have both scales in `x`. */
    TN_DEVICE uint4 scaled(uint4 own, uint2 factors) {
        const auto apply = [&](uint32_t pair, bool second) {
            const uint32_t both = INTEGERS && second ? factors.y : factors.x;
            return multiply_add_bf16(pair,
                                     pick_bytes(both, 0, !INTEGERS && second ? 0x3232 : 0x1010),
                                     INTEGERS ? pick_bytes(both, 0, 0x3232) : 0x8000 * BOTH_HALVES);
        };
        return {apply(own.x, false), apply(own.y, false), apply(own.z, true), apply(own.w, true)};
    }

    template <typename Word>
    TN_DEVICE uint4 weights(Word word, int member, const tn_cuda_coding &coding, uint2 factors) {
        return scaled(values(word, member, coding), factors);
    }
};

TN_DEVICE const char *row_of(const tn_cuda_linear &linear, int row) {
    return (const char *)linear.weight.data + (size_t)(uint32_t)row * linear.coding.row_bytes;
}

/* Where a weight's words come from: its own memory, which no running kernel writes, or a copy in
 * shared memory. They are zeros unless `wanted`. What is streamed is read only once. */
struct Stored {
    template <typename Words>
    TN_DEVICE Words load(const Words *from, bool wanted) {
        return wanted ? __ldg(from) : Words{};
    }
    TN_DEVICE uint4 stream(const uint4 *from, bool wanted) {
        return load_streaming(from, wanted);
    }
};

struct Staged {
    template <typename Words>
    TN_DEVICE Words load(const Words *from, bool wanted) {
        return wanted ? *from : Words{};
    }
    TN_DEVICE uint4 stream(const uint4 *from, bool wanted) {
        return load(from, wanted);
    }
};

/* A block's factors as they are stored: the word that has its record, or the start of it; and its
 * outer factor, or the rest of the record. */
struct Record {
    uint32_t word;
    uint32_t more;

    TN_DEVICE uint32_t offset(uint32_t block, const tn_cuda_coding &coding) {
        return (block >> coding.record_shift) * coding.record_bytes;
    }

    /* `format` is best a constant, but for its shift and its group. Of `block`, only the last two
     * bits matter. */
    __device__ tn_affine affine(tn_format format, const tn_cuda_coding &coding, int block,
                                bool second) const {
        const int bits = tn_scale_bits(format);
        const uint32_t byte = offset(block, coding) % 4 + (second ? coding.entry_bytes : 0);
        const uint32_t entry = __funnelshift_rc(word, more, 8 * byte);
        const uint32_t kept = ~0u >> (32 - bits);
        const uint32_t shift = bits == 32 ? more : entry >> bits % 32;
        const bool is_zero = tn_shift_of(format) == TN_SHIFT_ZERO;
        return tn_affine_of(format, {entry & kept, shift & (is_zero ? 0xff : kept), more});
    }
};

/* Of every fourth block from `first` on; zeros for those from first + `left` on. */
template <typename Source = Stored, int COUNT>
TN_DEVICE void load_records(Record (&out)[COUNT], const char *row, uint32_t first, int left,
                            const tn_cuda_coding &coding, tn_format format) {
    const auto word_at = [&](uint32_t offset, int i) {
        return Source::load((const uint32_t *)(row + offset), 4 * i < left);
    };
    const uint32_t start = coding.entries + Record::offset(first, coding) / 4 * 4;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        out[i] = {word_at(start + i * coding.record_stride, i), 0};
    }
    if (tn_scales_of(format) >= TN_SCALES_E4M3) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            out[i].more = word_at(coding.outers + ((first + 4 * i) >> coding.outer_shift) * 4, i);
        }
    } else if (coding.record_bytes > 4) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            out[i].more = word_at(start + i * coding.record_stride + 4, i);
        }
    }
}

/* Calls `use` with the format as a constant, but for its group. */
template <typename Reader, typename Use>
TN_DEVICE void with_factors(tn_format given, Use use) {
    const auto with = [&](tn_scales scales, tn_shift shift) {
        use(TN_QUANTISED(Reader::CODES, scales, shift, TN_CODE_BLOCK));
    };
    const auto by_shift = [&](tn_scales scales) {
        if (!Reader::INTEGERS || tn_shift_of(given) == TN_SHIFT_NONE) {
            with(scales, TN_SHIFT_NONE);
        } else if (scales > TN_SCALES_F32 || tn_shift_of(given) == TN_SHIFT_OFFSET) {
            with(scales, TN_SHIFT_OFFSET);
        } else {
            with(scales, TN_SHIFT_ZERO);
        }
    };
    switch (tn_scales_of(given)) {
    case TN_SCALES_F16:
        return by_shift(TN_SCALES_F16);
    case TN_SCALES_BF16:
        return by_shift(TN_SCALES_BF16);
    case TN_SCALES_F32:
        return by_shift(TN_SCALES_F32);
    case TN_SCALES_E8M0:
        return with(TN_SCALES_E8M0, TN_SHIFT_NONE);
    case TN_SCALES_E4M3:
        return with(TN_SCALES_E4M3, TN_SHIFT_NONE);
    case TN_SCALES_INT8:
        return by_shift(TN_SCALES_INT8);
    default:
        return by_shift(TN_SCALES_UINT4);
    }
}

/* Decodes records for Reader::weights, with one choice for them all. */
template <typename Reader, int COUNT>
TN_DEVICE void decode_records(uint2 (&out)[COUNT], const Record (&records)[COUNT], int first,
                              const tn_cuda_coding &coding, tn_format given) {
    with_factors<Reader>(given, [&](tn_format format) {
        const auto half = [&](const Record &record, bool second) {
            const tn_affine own = record.affine(format, coding, first, second);
            const float scale = own.scale * Reader::BOOST;
            return pack_bf16(scale, !Reader::INTEGERS ? scale
                                    : tn_shift_of(format) == TN_SHIFT_NONE
                                        ? 0
                                        : own.offset + own.scale * (Reader::MIDDLE - own.zero));
        };
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            out[i].x = out[i].y = half(records[i], false);
        }
        if (tn_group_of(given) < TN_CODE_BLOCK) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                out[i].y = half(records[i], true);
                out[i].x = Reader::INTEGERS ? out[i].x : pick_bytes(out[i].x, out[i].y, 0x5410);
            }
        }
    });
}

/* A block's codes. */
template <typename Source = Stored, int BITS>
TN_DEVICE void load_codes(uint32_t (&words)[BITS], const char *row, int block, bool wanted) {
    const uint32_t *from = (const uint32_t *)row + block * BITS;
#pragma unroll
    for (int i = 0; i < BITS; i += BITS % 4 == 0 ? 4 : 2 - BITS % 2) {
        if constexpr (BITS == 4) {
            *(uint4 *)words = Source::stream((const uint4 *)from, wanted);
        } else if constexpr (BITS == 8) { /* these share sectors, so they go through the L1 cache */
            *(uint4 *)(words + i) = Source::load((const uint4 *)(from + i), wanted);
        } else if constexpr (BITS % 2 == 0) {
            *(uint2 *)(words + i) = Source::load((const uint2 *)(from + i), wanted);
        } else {
            words[i] = Source::load(from + i, wanted);
        }
    }
}

/* Calls `use` with a quantised format's reader. */
#pragma nv_exec_check_disable
template <typename Use>
static __host__ __device__ __forceinline__ auto with_coded_reader(tn_format format, Use use) {
    switch (tn_codes_of(format)) {
    case TN_CODES_UINT2:
        return use(Coded<TN_CODES_UINT2>{});
    case TN_CODES_UINT3:
        return use(Coded<TN_CODES_UINT3>{});
    case TN_CODES_UINT4:
        return use(Coded<TN_CODES_UINT4>{});
    case TN_CODES_UINT5:
        return use(Coded<TN_CODES_UINT5>{});
    case TN_CODES_UINT6:
        return use(Coded<TN_CODES_UINT6>{});
    case TN_CODES_UINT8:
        return use(Coded<TN_CODES_UINT8>{});
    case TN_CODES_E2M1:
        return use(Coded<TN_CODES_E2M1>{});
    case TN_CODES_E4M3:
        return use(Coded<TN_CODES_E4M3>{});
    default:
        return use(Coded<TN_CODES_NF4>{});
    }
}

template <typename Use>
static auto with_weight_reader(tn_format format, Use use) {
    return tn_is_quantised(format) ? with_coded_reader(format, use) : with_reader(format, use);
}

#endif
