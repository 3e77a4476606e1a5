/* What the products of quantised bands share. They unpack a *tile*, which is a few vectors' worth
 * of a band's rows, into registers once, and all of a row group's rows then go by. The sums stay in
 * the nearest cache. */
#ifndef TN_CPU_SKELETONS_HELD_H
#define TN_CPU_SKELETONS_HELD_H

#include "backend/cpu/layouts/coded.h"

enum {
    TILE_DEPTH = QUADS, /* registers for each vector */
    TILE_VECTORS = REGISTERS / 2 / TILE_DEPTH,
};

INLINE void clear_sums(float *sums, int32_t rows) {
    memset(sums, 0, (size_t)rows * BAND * sizeof *sums);
}

/* Into the nearest cache, since a run's factors are read with no other work to hide a miss. */
INLINE void fetch_block(const tn_cpu_operands *operands, int32_t column) {
    const char *ahead = operands->ahead + column / BLOCK * operands->ahead_stride;
    for (size_t at = 0; at < operands->ahead_stride; at += TN_CPU_LINE) {
        __builtin_prefetch(ahead + at, 0, 3);
    }
}

#endif
