/* Random numbers as a pure function of a seed and a counter, the same on the host and on a GPU. */
#ifndef TN_BASE_RANDOM_H
#define TN_BASE_RANDOM_H

#include <stdint.h>

#ifdef __CUDACC__
#define TN_HOST_DEVICE __host__ __device__
#else
#define TN_HOST_DEVICE
#endif

/* SplitMix64's output number `counter`. Its result serves as the seed of a further stream. */
static inline TN_HOST_DEVICE uint64_t tn_random(uint64_t seed, uint64_t counter) {
    uint64_t bits = seed + (counter + 1) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

#endif
