/* Reads memory and does nothing else, to find the bandwidth. */
#ifndef TN_CPU_SKELETONS_STREAM_H
#define TN_CPU_SKELETONS_STREAM_H

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

enum {
    STREAMS = 1,
};

static void stream(const char *bytes, size_t count) {
    const size_t length = count / STREAMS;
    vec_bits seen = {0};
    for (size_t at = 0; at < length; at += sizeof(vec)) {
        UNROLLED for (int i = 0; i < STREAMS; i++) {
            seen |= (vec_bits)vec_load(bytes + i * length + at);
        }
    }
    volatile vec_bits kept = seen;
    (void)kept;
}

#endif
