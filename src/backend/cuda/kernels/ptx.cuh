/* Names for the PTX instructions that the kernels use. */
#ifndef TN_CUDA_PTX_CUH
#define TN_CUDA_PTX_CUH

#include <stdint.h>

#define TN_DEVICE static __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

/* ---- Overlapping launches. Before Hopper kernels run one by one, and these do nothing. ---- */

TN_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Until this, a kernel may write no global memory, and read only what no kernel of the step
 * writes. Some block of each kernel must call it, so that a kernel's end implies all earlier ones'.
 * What is read afterwards must not be `const __restrict__`, which lets a load move above it. */
TN_DEVICE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* One of a block's 16 barriers, for so many of its threads. Number 0 is that of __syncthreads. */
template <int THREADS>
TN_DEVICE void meet(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

/* For warps 2 * pair and the next. */
TN_DEVICE void meet_pair(int pair) {
    meet<2 * WARP>(pair + 1);
}

/* ---- Memory ---- */

/* 16 bytes that are read once and that no running kernel writes; zeros unless `wanted`. */
TN_DEVICE uint4 load_streaming(const void *address, bool wanted) {
    uint4 bits = {};
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
                 "@wanted ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(address), "r"((int)wanted));
    return bits;
}

/* The same for a piece of 16, 8 or 2 bytes. */
template <typename Piece>
TN_DEVICE Piece stream_piece(const Piece *address, bool wanted) {
    Piece bits = {};
    if constexpr (sizeof bits == 16) {
        bits = load_streaming(address, wanted);
    } else if constexpr (sizeof bits == 8) {
        asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;\n"
                     "@wanted ld.global.nc.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2]; }"
                     : "+r"(bits.x), "+r"(bits.y)
                     : "l"(address), "r"((int)wanted));
    } else {
        asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;\n"
                     "@wanted ld.global.nc.L1::no_allocate.L2::128B.u16 %0, [%1]; }"
                     : "+h"(bits)
                     : "l"(address), "r"((int)wanted));
    }
    return bits;
}

/* A hint, which does nothing before Hopper. Both arguments are multiples of 16. */
TN_DEVICE void prefetch_to_l2(const void *address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

TN_DEVICE void prefetch_to_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Adds one to a counter that wraps to zero after `top`, and returns what it held. Earlier writes
 * are released to the whole device, and those of earlier callers acquired. */
TN_DEVICE uint32_t count_in(uint32_t *counter, uint32_t top) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(top)
                 : "memory");
    return before;
}

TN_DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Leaves `bits` as they are unless `wanted`. */
TN_DEVICE void load_shared(uint4 &bits, const void *address, bool wanted) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
                 "@wanted ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "r"(shared_address(address)), "r"((int)wanted));
}

/* Starts to fill 16 bytes of shared memory with `bytes` from global memory, and then zeros. */
TN_DEVICE void copy_async(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
}

/* The same for 4 or 8 bytes, which are zeros unless `wanted`. */
template <int BYTES>
TN_DEVICE void copy_piece_async(void *to, const void *from, bool wanted) {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(BYTES), "r"(wanted ? BYTES : 0)
                 : "memory");
}

TN_DEVICE void close_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for this thread's groups of copies, but for the latest PENDING. */
template <int PENDING>
TN_DEVICE void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

TN_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* ---- Tensor cores. A lane is number 4 * group + member, and a word holds two neighbours. ---- */

/* sum[16, 8] += a[16, 16] * b[16, 8], in bfloat16.
 * a:   x and z are row `group`, y and w row group + 8; x and y at column 2 * member, z and w 8 on.
 * b:   column `group`; b0 at row 2 * member, b1 8 on.
 * sum: 0 and 1 are row `group`, 2 and 3 row group + 8; at columns 2 * member and the next. */
TN_DEVICE void multiply_tiles(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* The same over 32 columns, of which a lane holds the 8 from 8 * member on, for rows `group` and
 * group + 8 of a and column `group` of b. That is not the order that the instruction expects, but
 * a dot product does not mind as long as both sides agree, and it suits 16-byte loads. */
TN_DEVICE void multiply_chunks(float (&sum)[4], uint4 upper, uint4 lower, uint4 b) {
    multiply_tiles(sum, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    multiply_tiles(sum, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

/* Four 8 by 8 matrices from shared memory. Lane 8 * i + r points at row r of matrix i, and a lane
 * gets the word at row `group`, column 2 * member of each. */
TN_DEVICE uint4 load_tiles(const void *row) {
    uint4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"(shared_address(row))
                 : "memory");
    return tiles;
}

TN_DEVICE uint4 load_tiles_transposed(const void *row) {
    uint4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"(shared_address(row))
                 : "memory");
    return tiles;
}

/* An 8 by 8 matrix, of which a lane has the word at row `group`, column 2 * member. */
TN_DEVICE uint32_t transpose_tile(uint32_t word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

/* ---- Numbers. In a word of two, the first is the low half. ---- */

TN_DEVICE uint32_t pack_bf16(float first, float second) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

/* The 16 columns of some sums from 16 * `sixteen` on, as the left factor of a product. */
template <int TILES>
TN_DEVICE uint4 left_factor(const float (&sums)[TILES][4], int sixteen) {
    const float(&left)[4] = sums[2 * sixteen];
    const float(&right)[4] = sums[2 * sixteen + 1];
    return {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]), pack_bf16(right[0], right[1]),
            pack_bf16(right[2], right[3])};
}

TN_DEVICE float2 unpack_bf16(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

TN_DEVICE uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t word;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
    return word;
}

TN_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
    return multiply_add_bf16(a, b, 0x80008000);
}

TN_DEVICE uint32_t subtract_bf16(uint32_t a, uint32_t b) {
    return multiply_add_bf16(b, 0xbf80bf80, a);
}

/* (bits & mask) | rest, as one instruction even where both are constants. */
TN_DEVICE uint32_t masked_into(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t word;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(word) : "r"(bits), "r"(mask), "r"(rest));
    return word;
}

/* Byte i is the one of `low` and `high` that nibble i of `selectors` numbers, from 0 to 7. */
TN_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t word;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selectors));
    return word;
}

/* What is too large becomes the largest finite number. */
TN_DEVICE uint32_t pack_f16(float first, float second) {
    uint32_t word;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

TN_DEVICE float2 unpack_f16(uint32_t word) {
    float2 pair;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
}

TN_DEVICE uint32_t word_of(uint4 chunk, int word) {
    return word == 0 ? chunk.x : word == 1 ? chunk.y : word == 2 ? chunk.z : chunk.w;
}

TN_DEVICE float fast_tanh(float x) {
    return 1 - __fdividef(2, __expf(2 * x) + 1);
}

TN_DEVICE float fast_exp2(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

#endif
