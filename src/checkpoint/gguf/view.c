/* Reads the rows of a view. */
#include "checkpoint/gguf/view.h"

#include <math.h>

#include "base/file.h"
#include "checkpoint/gguf/types.h"

typedef struct reader {
    tn_source source;
    tn_gguf_view view;
    const tn_gguf_type *type;
    const uint8_t *data;
    size_t row_bytes;
    size_t columns;
    size_t run; /* of columns that are neighbours in the stored row too */
} reader;

static size_t stored_place(tn_gguf_swap swap, size_t wanted) {
    const int64_t at = (int64_t)wanted - swap.start;
    if (swap.unit == 0 || at < 0) {
        return wanted;
    }
    const int64_t run = at / swap.unit % (swap.outer * swap.inner);
    const int64_t stored = run % swap.inner * swap.outer + run / swap.inner;
    return (size_t)((int64_t)wanted + (stored - run) * swap.unit);
}

static const uint8_t *stored_row(const reader *self, size_t row) {
    return self->data + stored_place(self->view.rows, row) * self->row_bytes;
}

static const uint8_t *stored_run(const reader *self, size_t row, size_t column) {
    const size_t block = stored_place(self->view.columns, column) / self->type->block_columns;
    return stored_row(self, row) + block * self->type->block_bytes;
}

static void read_codes(tn_coded out, const tn_source *source, size_t first_row, size_t rows) {
    const reader *self = (const reader *)source;
    const tn_gguf_type type = *self->type;
    const int32_t groups = tn_groups_in(type.format, type.block_columns);
    for (size_t row = first_row; row < first_row + rows; row++) {
        for (size_t column = 0; column < self->columns; column += self->run) {
            const uint8_t *block = stored_run(self, row, column);
            for (size_t done = 0; done < self->run; done += type.block_columns) {
                type.unpack(out.codes, out.factors, block);
                out.codes += type.block_columns;
                out.factors += groups;
                block += type.block_bytes;
            }
        }
    }
}

static void read_floats(void *out, const tn_source *source, size_t first_row, size_t rows) {
    const reader *self = (const reader *)source;
    const size_t run_bytes = self->run * self->type->block_bytes;
    char *next = out;
    for (size_t row = first_row; row < first_row + rows; row++) {
        for (size_t column = 0; column < self->columns; column += self->run, next += run_bytes) {
            memcpy(next, stored_run(self, row, column), run_bytes);
        }
    }
    float *numbers = out;
    for (size_t i = 0; self->view.change != TN_GGUF_SAME && i < rows; i++) {
        numbers[i] = self->view.change == TN_GGUF_PLUS_ONE ? numbers[i] - 1 : logf(-numbers[i]);
    }
}

/* Rows that have moved are released where they lie, a run at a time; or, where a run is a single
 * row, as if they had stayed: those move only a little. */
static void release(const tn_source *source, size_t first_row, size_t rows) {
    const reader *self = (const reader *)source;
    const tn_gguf_swap swap = self->view.rows;
    if (swap.unit <= 1) {
        tn_file_release(self->data + first_row * self->row_bytes, rows * self->row_bytes);
        return;
    }
    for (size_t row = first_row, count; row < first_row + rows; row += count) {
        const int64_t at = (int64_t)row - swap.start;
        count = TN_MIN(first_row + rows - row, (size_t)(at < 0 ? -at : swap.unit - at % swap.unit));
        tn_file_release(stored_row(self, row), count * self->row_bytes);
    }
}

/* Blocks cannot be cut, so columns that moved in smaller runs stay where they are stored. */
static bool keep_stored_order(reader *self, tn_arena *arena) {
    int32_t *order = tn_arena_alloc(arena, self->columns, sizeof *order);
    for (size_t column = 0; order && column < self->columns; column++) {
        order[stored_place(self->view.columns, column)] = (int32_t)column;
    }
    self->view.columns = (tn_gguf_swap){0};
    self->source.order = order;
    return order != NULL;
}

const tn_source *tn_gguf_source(const tn_gguf_tensor *stored, tn_gguf_view view, tn_arena *arena) {
    reader *self = tn_arena_alloc(arena, 1, sizeof *self);
    if (!self) {
        return NULL;
    }
    const tn_gguf_type *type = stored->type;
    *self = (reader){
        .source = {type->unpack ? read_codes : NULL, type->unpack ? NULL : read_floats,
                   .release = view.is_vector ? NULL : release},
        .view = view,
        .type = type,
        .columns = view.is_vector ? 1 : (size_t)stored->shape[stored->rank - 1],
    };
    self->row_bytes = self->columns / type->block_columns * type->block_bytes;
    self->data = (const uint8_t *)stored->bytes.data + view.first_row * self->row_bytes;
    if (view.columns.unit % type->block_columns != 0 && !keep_stored_order(self, arena)) {
        return NULL;
    }
    self->run = self->view.columns.unit ? (size_t)self->view.columns.unit : self->columns;
    return &self->source;
}
