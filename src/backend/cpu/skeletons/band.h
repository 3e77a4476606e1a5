/* Moves rows into and out of a band, for layouts to build their packers and lookups from. */
#ifndef TN_CPU_SKELETONS_BAND_H
#define TN_CPU_SKELETONS_BAND_H

#include "backend/cpu/skeletons/product.h"

static inline int in_order(int row) {
    return row;
}

/* Makes each step of `unit` bytes from every row, at the row's `place` among them. A row's last
 * unit may be short. */
INLINE void interleave_rows(char *band, const char *rows, size_t row_bytes, size_t unit,
                            int (*place)(int row)) {
    /* A few cache lines of one row at a time, since the rows may all share a cache set. */
    const size_t run = 2 * TN_CPU_LINE;
    const size_t whole = row_bytes / run * run;
    for (size_t start = 0; start < whole; start += run) {
        for (int row = 0; row < BAND; row++) {
            for (size_t at = start; at < start + run; at += unit) {
                memcpy(band + at * BAND + place(row) * unit, rows + row * row_bytes + at, unit);
            }
        }
    }
    for (size_t at = whole; at < row_bytes; at += unit) {
        for (int row = 0; row < BAND; row++) {
            memcpy(band + at * BAND + place(row) * unit, rows + row * row_bytes + at,
                   TN_MIN(unit, row_bytes - at));
        }
    }
}

/* An embedding's lookup, through the reader of a widened product. */
INLINE void add_row_with(tile_reader reader, float *out, const char *band, int32_t row,
                         int32_t columns) {
    for (int32_t column = 0; column < columns; column++) {
        const char *step = band + (size_t)(column / reader.step_words) * reader.step_bytes;
        out[column] +=
            reader.read(step, column % reader.step_words, row / LANES * LANES)[row % LANES];
    }
}

#endif
