/* What the warps of a block of the resident kernel share. */
#ifndef TN_CUDA_RESIDENT_CUH
#define TN_CUDA_RESIDENT_CUH

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/mail.cuh"
#include "backend/cuda/kernels/ring.cuh"
#include "backend/cuda/kernels/router.cuh"
#include "backend/cuda/kernels/staged.cuh"

using Product = tn_cuda_resident_product;

/* The ring leaves so little L1 cache that a spilled register costs a trip to memory. So the work is
 * cut into calls, which keeps the compiler from hoisting all their invariants at once, and what
 * lasts from one to the next lies in shared memory. */
#define TN_PHASE static __device__ __noinline__

constexpr int ATTENDERS = THREADS;
constexpr int MULTIPLYING_WARPS = TN_RESIDENT_WARPS;
constexpr int MULTIPLIERS = MULTIPLYING_WARPS * WARP;
constexpr int ALL_THREADS = ATTENDERS + MULTIPLIERS + WARP;
static_assert(MULTIPLYING_WARPS <= Ring::SLOTS - Ring::MOST_FLYING);
static_assert(MULTIPLYING_WARPS <= Ring::MOST_READS);
static_assert(TN_RESIDENT_FLYING_STAGES <= Ring::MOST_FLYING);
static_assert(TN_RESIDENT_FLOAT_COLUMNS == STAGED_COLUMNS);

TN_DEVICE void pause(uint32_t cycles) {
    for (const uint32_t start = clock(); (uint32_t)clock() - start < cycles;) {
        __nanosleep(50);
    }
}

/* A warp's copies of the next few products, which it fetches well before they are needed. */
struct Agenda {
    static constexpr int AHEAD = 3;
    static_assert(sizeof(Product) <= WARP * sizeof(uint4));
    Product products[AHEAD + 1];

    __device__ Product &operator[](int index) {
        return products[(unsigned)index % (AHEAD + 1)];
    }
    __device__ void fetch(const tn_cuda_resident &job, int index) {
        const unsigned lane = threadIdx.x % WARP;
        if (index < job.product_count && lane < sizeof(Product) / sizeof(uint4)) {
            copy_async((uint4 *)&(*this)[index] + lane,
                       (const uint4 *)(job.products + index) + lane, sizeof(uint4));
        }
        close_copy_group();
    }
    __device__ void start(const tn_cuda_resident &job) {
        for (int index = 0; index < AHEAD; index++) {
            fetch(job, index);
        }
        await_next();
    }
    TN_DEVICE void await_next() {
        wait_for_copy_groups<AHEAD - 1>();
        __syncwarp();
    }
};

/* The start of shared memory. The job's room follows, and then the ring's stages. */
struct alignas(128) Desk {
    tn_cuda_resident job;
    Agenda fetching;
    Agenda multiplying;
    tn_cuda_resident_attention attending;
    Block block;
    int indexes[ALL_THREADS / WARP];            /* each warp's product or attention */
    Addends addends[TN_RESIDENT_BLOCK_OUTPUTS]; /* each residual is a number of the stream */
    uint32_t first_stages[2];                   /* of this product and the next */
    Ring ring;
    Gate routed;
    int begun; /* how many products have had their input */
    Route routes[TN_MAX_ROUTES];
    alignas(16) float scores[TN_RESIDENT_SCORES];
    alignas(16) float warp_squares[2][TN_ROUND_UP(MULTIPLYING_WARPS, 4)];
    alignas(16) uint16_t heads[BLOCK_HEADS + 2][TN_RESIDENT_HEAD];

    __device__ bool has_begun(int products) {
        return *(volatile int *)&begun >= products;
    }
    __device__ void await_begun(int products) {
        for (Patience patience; !has_begun(products); patience.spend()) {
            __nanosleep(100);
        }
    }
    __device__ char *attention() {
        return (char *)(this + 1);
    }
    __device__ char *operand(const tn_cuda_resident &job) {
        return attention() + job.room.attention;
    }
    __device__ char *sums(const tn_cuda_resident &job) {
        return operand(job) + job.room.operand;
    }
    __device__ char *stages(const tn_cuda_resident &job) {
        return sums(job) + job.room.sums;
    }
};

TN_DEVICE Desk &desk() {
    return *(Desk *)block_memory;
}

TN_DEVICE int own_index() {
    return desk().indexes[threadIdx.x / WARP];
}

TN_DEVICE int take_next_index() {
    const int index = own_index() + 1;
    __syncwarp();
    desk().indexes[threadIdx.x / WARP] = index;
    return index;
}

/* A block's part in a product. */
struct Share {
    int route = 0; /* if the product spreads */
    int first;
    int outputs;

    __device__ Share(const Product &product) {
        int rank = blockIdx.x;
        if (product.routing == TN_SPREADS) {
            route = rank / product.sharers;
            rank = route < product.router.row_routes ? rank - route * product.sharers : -1;
        }
        first = rank * product.each + min(rank, product.spare);
        outputs = rank < 0 ? 0 : product.each + (rank < product.spare);
    }

    __device__ int groups() const {
        return (unsigned)(outputs + PIECE_ROWS - 1) / PIECE_ROWS;
    }

    /* A run's first row, in the weight and in the bias. */
    __device__ int start_of(const Product &product, int run) const {
        const bool joins = product.routing == TN_JOINS;
        const int expert =
            product.routing == TN_UNROUTED ? 0 : desk().routes[joins ? run : route].expert;
        return expert * product.expert_rows + (joins ? 0 : run * product.linear.out) + first;
    }
};

#endif
