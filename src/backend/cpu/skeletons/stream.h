/* Reads memory and does nothing else, to find the bandwidth. */
#ifndef TN_CPU_SKELETONS_STREAM_H
#define TN_CPU_SKELETONS_STREAM_H

#include "backend/cpu/routines.h"
#include "backend/cpu/vector/vector.h"

static void stream(const char *bytes, size_t count, int32_t streams) {
    const size_t length = count / streams / TN_CPU_LINE * TN_CPU_LINE;
    vec_bits seen = {0};
    for (size_t line = 0; line < length; line += TN_CPU_LINE) {
        for (const char *next = bytes + line; next < bytes + streams * length; next += length) {
            UNROLLED for (size_t at = 0; at < TN_CPU_LINE; at += sizeof(vec)) {
                seen |= (vec_bits)vec_load(next + at);
            }
        }
    }
    volatile vec_bits kept = seen;
    (void)kept;
}

#endif
