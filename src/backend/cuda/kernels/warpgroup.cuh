/* Names for sm_90a's matrix products, which four warps start together and which then run by
 * themselves. In registers, each warp has 16 of the 64 rows, laid out as for multiply_tiles. */
#ifndef TN_CUDA_WARPGROUP_CUH
#define TN_CUDA_WARPGROUP_CUH

#include "backend/cuda/kernels/ptx.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr unsigned STRIP_ALIGNMENT = 1024;

/* A factor in shared memory, in strips of 128-byte rows with the 128-byte swizzle. Adding n moves
 * it on by n chunks. `strip_bytes` matters only to a factor that is wider than a strip. */
TN_DEVICE uint64_t describe_strips(const void *start, uint32_t strip_bytes) {
    constexpr uint64_t EIGHT_ROWS = 8 * 128 / 16;
    constexpr uint64_t SWIZZLE_128 = 1;
    return (shared_address(start) & 0x3ffff) / 16 | (uint64_t)(strip_bytes / 16) << 16 |
           EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

#define TN_HALF_SUM_NAMES                                                                          \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TN_SUM_NAMES                                                                               \
    "{" TN_HALF_SUM_NAMES ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, "    \
    "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, "   \
    "%63}"
#define TN_SUM_TILE(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define TN_SUM_TILES(i) TN_SUM_TILE(i), TN_SUM_TILE(i + 1), TN_SUM_TILE(i + 2), TN_SUM_TILE(i + 3)
#define TN_SUM TN_SUM_TILES(0), TN_SUM_TILES(4), TN_SUM_TILES(8), TN_SUM_TILES(12)

/* sum[64, 128] = a[64, 16] * b[128, 16]^T, plus what it held if `adds`. */
TN_DEVICE void start_product(float (&sum)[16][4], uint64_t a, uint64_t b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " TN_SUM_NAMES
                 ", %64, %65, adds, 1, 1, 0, 0; }"
                 : TN_SUM
                 : "l"(a), "l"(b), "r"((int)adds));
}

/* sum[64, 128] += a[64, 16] * b[16, 128] */
TN_DEVICE void start_product(float (&sum)[16][4], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " TN_SUM_NAMES
                 ", {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : TN_SUM
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/* sum[64, N] += a[64, 16] * b[N, 16]^T, for N of 128 or 64 */
TN_DEVICE void start_product_by_rows(float (&sum)[16][4], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " TN_SUM_NAMES
                 ", {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : TN_SUM
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

TN_DEVICE void start_product_by_rows(float (&sum)[8][4], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TN_HALF_SUM_NAMES
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : TN_SUM_TILES(0), TN_SUM_TILES(4)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

TN_DEVICE void close_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* For all of the groups that were closed but the latest PENDING. */
template <int PENDING = 0>
TN_DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving any use of a sum across this point, such as above a wait. */
TN_DEVICE void pin(float (&sum)[16][4]) {
    asm volatile("" : TN_SUM::"memory");
}

TN_DEVICE void pin(float (&sum)[8][4]) {
    asm volatile("" : TN_SUM_TILES(0), TN_SUM_TILES(4)::"memory");
}

TN_DEVICE void pin(uint4 &words) {
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

/* A barrier for the whole block, which its warpgroups may reach by different ways. */
TN_DEVICE void meet_warpgroups() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* Comes before products that use registers which other instructions have touched. */
TN_DEVICE void show_registers_to_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Comes between a thread's writes to shared memory and the barrier before products read them. */
TN_DEVICE void show_writes_to_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif
