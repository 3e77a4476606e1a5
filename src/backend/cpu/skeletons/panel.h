/* Moves rows into and out of a panel, for layouts to build their packers and lookups from. */
#ifndef TN_CPU_SKELETONS_PANEL_H
#define TN_CPU_SKELETONS_PANEL_H

#include "backend/cpu/skeletons/product.h"

/* Deals out a panel's rows, `unit` bytes of each in turn. A row's last unit may be short. */
INLINE void interleave_rows(char *panel, const char *rows, size_t row_bytes, size_t unit) {
    const size_t whole = row_bytes / unit * unit;
    for (size_t at = 0; at < whole; at += unit) {
        for (int row = 0; row < PANEL; row++) {
            memcpy(panel + at * PANEL + row * unit, rows + row * row_bytes + at, unit);
        }
    }
    for (int row = 0; row < PANEL && whole < row_bytes; row++) {
        memcpy(panel + whole * PANEL + row * unit, rows + row * row_bytes + whole,
               row_bytes - whole);
    }
}

/* An embedding's lookup, through the reader of a widened product. */
INLINE void add_row_with(tile_reader reader, size_t step_bytes, float *out, const char *panel,
                         int32_t row, int32_t columns) {
    for (int32_t column = 0; column < columns; column++) {
        const char *step = panel + column / reader.step_words * step_bytes;
        out[column] +=
            reader.read(step, column % reader.step_words, row / LANES * LANES)[row % LANES];
    }
}

#endif
