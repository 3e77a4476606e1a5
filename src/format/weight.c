/* Reads a weight's rows from its parts, or makes them from its seed. */
#include "format/weight.h"

#include "base/file.h"
#include "base/memory.h"

enum {
    BATCH = 256,
    TRANSPOSE_ROWS = 32,
};

static void read_seeded(char *out, tn_format format, const tn_weight *weight, size_t first,
                        size_t count) {
    for (size_t done = 0; done < count; done += BATCH) {
        const size_t batch = TN_MIN(count - done, BATCH);
        float values[BATCH];
        for (size_t i = 0; i < batch; i++) {
            values[i] = tn_seeded_value(weight->seeded, first + done + i);
        }
        char *target = out + tn_format_bytes(format, done);
        if (format == weight->format) {
            tn_format_encode(target, values, batch, format);
        } else {
            uint16_t rounded[BATCH];
            tn_format_encode(rounded, values, batch, weight->format);
            tn_format_decode((float *)target, rounded, batch, weight->format);
        }
    }
}

static void copy_run(void *out, tn_format format, const tn_weight_part *part, size_t first,
                     size_t count) {
    const char *stored = (const char *)part->data + tn_format_bytes(part->format, first);
    if (format == part->format) {
        memcpy(out, stored, tn_format_bytes(format, count));
    } else {
        tn_format_decode(out, stored, count, part->format);
    }
}

/* Takes a few rows at a time, so that each cache line that is read is used whole. */
static void read_transposed(char *out, tn_format format, const tn_weight_part *part, size_t columns,
                            size_t first_row, size_t rows) {
    for (size_t row = 0; row < rows; row += TRANSPOSE_ROWS) {
        const size_t count = TN_MIN(rows - row, TRANSPOSE_ROWS);
        for (size_t column = 0; column < columns; column++) {
            float run[TRANSPOSE_ROWS];
            copy_run(run, format, part, column * (size_t)part->rows + first_row + row, count);
            for (size_t i = 0; i < count; i++) {
                const size_t at = (row + i) * columns + column;
                if (format == TN_F32) {
                    memcpy(out + 4 * at, &run[i], 4);
                } else {
                    memcpy(out + 2 * at, (const char *)run + 2 * i, 2);
                }
            }
        }
    }
}

/* The rows of one part that fall in a range of the weight's rows. */
typedef struct overlap {
    size_t first_row; /* within the part */
    size_t rows;
} overlap;

static overlap overlap_with(const tn_weight *weight, int32_t index, int32_t first_row,
                            int32_t rows) {
    for (int32_t before = 0; before < index; before++) {
        first_row -= weight->parts[before].rows;
    }
    const int32_t start = TN_MAX(first_row, 0);
    const int32_t end = TN_MIN(first_row + rows, weight->parts[index].rows);
    return end > start ? (overlap){(size_t)start, (size_t)(end - start)} : (overlap){0};
}

void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows) {
    const size_t columns = (size_t)weight->columns;
    char *next = out;
    if (weight->part_count == 0) {
        read_seeded(next, format, weight, (size_t)first_row * columns, (size_t)rows * columns);
    }
    for (int32_t i = 0; i < weight->part_count; i++) {
        const tn_weight_part *part = &weight->parts[i];
        const overlap range = overlap_with(weight, i, first_row, rows);
        if (part->transposed) {
            read_transposed(next, format, part, columns, range.first_row, range.rows);
        } else {
            copy_run(next, format, part, range.first_row * columns, range.rows * columns);
        }
        next += tn_format_bytes(format, range.rows * columns);
    }
}

void tn_weight_release(const tn_weight *weight, int32_t first_row, int32_t rows) {
    for (int32_t i = 0; i < weight->part_count; i++) {
        const tn_weight_part *part = &weight->parts[i];
        const size_t row_bytes = tn_format_bytes(part->format, (size_t)weight->columns);
        const overlap range = overlap_with(weight, i, first_row, rows);
        if (!part->transposed && range.rows > 0) {
            tn_file_release((const char *)part->data + range.first_row * row_bytes,
                            range.rows * row_bytes);
        } else if (range.first_row + range.rows == (size_t)part->rows) {
            tn_file_release(part->data, (size_t)part->rows * row_bytes);
        }
    }
}
