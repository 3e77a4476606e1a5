/* A ring of stages in shared memory, which one warp has the copy engine fill and others empty.
 * Stages are numbered from 0 and differ in size. Only on compute capability 9.0. */
#ifndef TN_CUDA_RING_CUH
#define TN_CUDA_RING_CUH

#include "backend/cuda/kernels/ptx.cuh"

/* A barrier in shared memory that ends a round after so many arrivals, and any bytes expected. */
struct Gate {
    uint64_t state;

    __device__ void open_for(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }
    __device__ void arrive(uint32_t arrivals = 1) {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }
    __device__ void arrive_expecting(uint32_t bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }
    /* The round before must have ended, and the one after must not. */
    __device__ void await(uint32_t round) {
        asm volatile("{ .reg .pred ended; again:\n"
                     "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
                     :
                     : "r"(shared_address(this)), "r"(round % 2)
                     : "memory");
    }
};

TN_DEVICE void show_gates_to_copies() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
}

/* Of bytes that are read once, and so should leave the L2 cache first. */
TN_DEVICE void copy_bulk(void *to, const void *from, uint32_t bytes, Gate *gate) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(gate))
                 : "memory");
}

struct Ring {
    static constexpr uint32_t SLOTS = WARP;
    static constexpr uint32_t MOST_READS = 15; /* of one stage */
    /* A reader may pass over as many stages as are left of the slots, and still find its own slot's
     * last round ended. */
    static constexpr uint32_t MOST_FLYING = SLOTS / 2;

    Gate filled[SLOTS];
    Gate emptied[SLOTS];
    uint32_t offsets[SLOTS];

    /* By a warp. */
    __device__ void set_up() {
        filled[threadIdx.x % WARP].open_for(1);
        emptied[threadIdx.x % WARP].open_for(MOST_READS + 1);
    }

    /* Returns where the stage is. Each of its reads, by a warp, ends with `release`. */
    __device__ uint32_t await(uint32_t stage) {
        filled[stage % SLOTS].await(stage / SLOTS);
        return offsets[stage % SLOTS];
    }
    __device__ void release(uint32_t stage) {
        __syncwarp();
        if (threadIdx.x % WARP == 0) {
            emptied[stage % SLOTS].arrive();
        }
    }
};

/* The filling warp's view. Places count all bytes so far, those passed over at the ring's end too.
 */
struct Filler {
    uint32_t next = 0;
    uint32_t first_held = 0;
    uint32_t first_flying = 0;
    uint32_t place = 0;
    uint32_t offset = 0;
    uint32_t slot_place = 0; /* of the stage in this lane's slot */

    __device__ uint32_t bytes_since(uint32_t stage) const {
        return place - __shfl_sync(ALL_LANES, slot_place, stage % Ring::SLOTS);
    }

    __device__ void wrap(uint32_t ring_bytes) {
        place += ring_bytes - offset;
        offset = 0;
    }

    /* Stages that fit the ring together should not be kept out by the gap at its end. */
    __device__ void expect(uint32_t ring_bytes, uint32_t size, uint32_t total) {
        if (total <= ring_bytes && total + size > ring_bytes && offset + total > ring_bytes) {
            wrap(ring_bytes);
        }
    }

    /* Waits for room, and returns where it is. Lane 0 then starts to fill it. */
    __device__ uint32_t claim(Ring &ring, uint32_t ring_bytes, uint32_t flying, uint32_t size,
                              uint32_t reads) {
        for (; next - first_flying >= flying; first_flying++) {
            ring.filled[first_flying % Ring::SLOTS].await(first_flying / Ring::SLOTS);
        }
        if (offset + size > ring_bytes) {
            wrap(ring_bytes);
        }
        for (; next - first_held == Ring::SLOTS ||
               (first_held != next && bytes_since(first_held) + size > ring_bytes);
             first_held++) {
            ring.emptied[first_held % Ring::SLOTS].await(first_held / Ring::SLOTS);
        }
        const uint32_t slot = next++ % Ring::SLOTS;
        slot_place = threadIdx.x % WARP == slot ? place : slot_place;
        if (threadIdx.x % WARP == 0) {
            ring.offsets[slot] = offset;
            ring.emptied[slot].arrive(Ring::MOST_READS + 1 - reads);
            ring.filled[slot].arrive_expecting(size);
        }
        place += size;
        offset += size;
        return offset - size;
    }

    __device__ Gate *last_gate(Ring &ring) const {
        return &ring.filled[(next - 1) % Ring::SLOTS];
    }
};

#endif
