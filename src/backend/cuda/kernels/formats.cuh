/* A reader for each float format, which is all that a kernel knows of one.
 *
 * Chunk      8 elements as they are stored
 * TERMS      how many bfloat16 numbers it takes to add up to an element, near enough
 * GAIN       what sums of products with its terms must be multiplied by
 * CODED      it is one of the readers in coded.cuh, which have none of what follows
 * at         the address of a row's chunk
 * stream     loads a chunk of a weight, or zeros
 * decode     a chunk as floats; encode is the reverse
 */
#ifndef TN_CUDA_FORMATS_CUH
#define TN_CUDA_FORMATS_CUH

#include "backend/cuda/kernels/launch.h"
#include "backend/cuda/kernels/ptx.cuh"

constexpr int CHUNK = TN_CUDA_CHUNK;

struct alignas(16) Floats {
    float at[CHUNK];
};

template <typename Numbers>
struct RowMajor {
    using Chunk = Numbers;
    static constexpr float GAIN = 1;
    static constexpr bool CODED = false;

    TN_DEVICE Chunk *at(const tn_cuda_matrix &matrix, int row, int chunk) {
        return (Chunk *)matrix.data + (size_t)(uint32_t)row * ((uint32_t)matrix.pitch / CHUNK) +
               chunk;
    }
};

template <float2 UNPACK(uint32_t), uint32_t PACK(float, float), int TERM_COUNT>
struct HalfWidth : RowMajor<uint4> {
    static constexpr int TERMS = TERM_COUNT;

    TN_DEVICE Chunk stream(const Chunk *address, bool wanted) {
        return load_streaming(address, wanted);
    }
    TN_DEVICE Floats decode(Chunk chunk) {
        const float2 a = UNPACK(chunk.x);
        const float2 b = UNPACK(chunk.y);
        const float2 c = UNPACK(chunk.z);
        const float2 d = UNPACK(chunk.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    TN_DEVICE Chunk encode(const Floats &in) {
        return {PACK(in.at[0], in.at[1]), PACK(in.at[2], in.at[3]), PACK(in.at[4], in.at[5]),
                PACK(in.at[6], in.at[7])};
    }
};

using Bf16 = HalfWidth<unpack_bf16, pack_bf16, 1>;
using F16 = HalfWidth<unpack_f16, pack_f16, 2>;

struct F32 : RowMajor<Floats> {
    static constexpr int TERMS = 2;

    TN_DEVICE Chunk stream(const Chunk *address, bool wanted) {
        const uint4 a = load_streaming(address->at, wanted);
        const uint4 b = load_streaming(address->at + 4, wanted);
        return {{__uint_as_float(a.x), __uint_as_float(a.y), __uint_as_float(a.z),
                 __uint_as_float(a.w), __uint_as_float(b.x), __uint_as_float(b.y),
                 __uint_as_float(b.z), __uint_as_float(b.w)}};
    }
    TN_DEVICE Floats decode(const Chunk &chunk) {
        return chunk;
    }
    TN_DEVICE Chunk encode(const Floats &in) {
        return in;
    }
};

/* Calls `use` with a float format's reader. */
#pragma nv_exec_check_disable
template <typename Use>
static __host__ __device__ __forceinline__ auto with_reader(tn_format format, Use use) {
    switch (format) {
    case TN_BF16:
        return use(Bf16{});
    case TN_F16:
        return use(F16{});
    default:
        return use(F32{});
    }
}

/* One of the terms that tensor cores multiply in place of a chunk. */
template <typename Reader>
TN_DEVICE uint4 bf16_term(const typename Reader::Chunk &chunk, int term) {
    Floats rest = Reader::decode(chunk);
    if (term > 0) {
        const Floats first = Bf16::decode(Bf16::encode(rest));
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            rest.at[i] -= first.at[i];
        }
    }
    return Bf16::encode(rest);
}

template <>
__device__ __forceinline__ uint4 bf16_term<Bf16>(const uint4 &chunk, int) {
    return chunk;
}

TN_DEVICE Floats load_chunk(const tn_cuda_matrix &matrix, int row, int chunk) {
    return with_reader(matrix.format,
                       [&](auto reader) { return reader.decode(*reader.at(matrix, row, chunk)); });
}

TN_DEVICE void store_chunk(const tn_cuda_matrix &matrix, int row, int chunk, const Floats &in) {
    with_reader(matrix.format,
                [&](auto reader) { *reader.at(matrix, row, chunk) = reader.encode(in); });
}

TN_DEVICE float widen_bf16(uint16_t stored) {
    return unpack_bf16(stored).x;
}

/* Of a value. */
TN_DEVICE float load_number(const tn_cuda_matrix &matrix, int row, int column) {
    return matrix.format == TN_F32
               ? ((const float *)F32::at(matrix, row, 0))[column]
               : widen_bf16(((const uint16_t *)Bf16::at(matrix, row, 0))[column]);
}

TN_DEVICE uint16_t narrow_bf16(float number) {
    return (uint16_t)pack_bf16(number, 0);
}

#endif
