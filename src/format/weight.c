/* Reads a weight's rows from its parts, or makes them from its seed. */
#include "format/weight.h"

#include "base/file.h"
#include "base/memory.h"

enum {
    BATCH = 256,
    TRANSPOSE_ROWS = 32,
};

static void put_block(char *out, tn_format format, const tn_mxfp4_block *block) {
    if (format == TN_MXFP4) {
        memcpy(out, block, sizeof *block);
    } else {
        tn_format_decode((float *)out, block, TN_MXFP4_BLOCK, TN_MXFP4);
    }
}

static void read_seeded_blocks(char *out, tn_format format, const tn_weight *weight, size_t first,
                               size_t count) {
    for (size_t done = 0; done < count; done += TN_MXFP4_BLOCK) {
        const tn_mxfp4_block block =
            tn_seeded_block(weight->seeded, (first + done) / TN_MXFP4_BLOCK);
        put_block(out + tn_format_bytes(format, done), format, &block);
    }
}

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

static void copy_run(char *out, tn_format format, const tn_weight_part *part, size_t first,
                     size_t count) {
    if (part->format == TN_MXFP4) {
        for (size_t done = 0; done < count; done += TN_MXFP4_BLOCK) {
            tn_mxfp4_block block = {.scale = part->scales[(first + done) / TN_MXFP4_BLOCK]};
            memcpy(block.codes, (const char *)part->data + (first + done) / 2, sizeof block.codes);
            put_block(out + tn_format_bytes(format, done), format, &block);
        }
        return;
    }
    const char *stored = (const char *)part->data + tn_format_bytes(part->format, first);
    if (format == part->format) {
        memcpy(out, stored, tn_format_bytes(format, count));
    } else {
        tn_format_decode((float *)out, stored, count, part->format);
    }
}

/* The rows of one part that fall in a range of the weight's rows. */
typedef struct overlap {
    const tn_weight_part *part;
    size_t first_row; /* within the part */
    size_t rows;
} overlap;

static size_t stored_row(const tn_weight_part *part, size_t row) {
    return part->first_stored +
           (part->run ? row / part->run * part->stride + row % part->run : row);
}

static void read_rows(char *out, tn_format format, overlap range, size_t columns) {
    const tn_weight_part *part = range.part;
    for (size_t done = 0, count; done < range.rows; done += count) {
        const size_t row = range.first_row + done;
        count = TN_MIN(range.rows - done, part->run ? part->run - row % part->run : range.rows);
        copy_run(out + tn_format_bytes(format, done * columns), format, part,
                 stored_row(part, row) * columns, count * columns);
    }
}

/* Takes a few rows at a time, so that each cache line that is read is used whole. */
static void read_transposed(char *out, tn_format format, overlap range, size_t columns) {
    const tn_weight_part *part = range.part;
    for (size_t row = 0; row < range.rows; row += TRANSPOSE_ROWS) {
        const size_t count = TN_MIN(range.rows - row, TRANSPOSE_ROWS);
        size_t stored[TRANSPOSE_ROWS];
        for (size_t i = 0; i < count; i++) {
            stored[i] = stored_row(part, range.first_row + row + i);
        }
        for (size_t column = 0; column < columns; column++) {
            const char *line = (const char *)part->data +
                               tn_format_bytes(part->format, column * part->transposed_rows);
            for (size_t i = 0; i < count; i++) {
                const size_t at = (row + i) * columns + column;
                if (part->format == TN_F32) {
                    memcpy(out + 4 * at, line + 4 * stored[i], 4);
                } else if (format == part->format) {
                    memcpy(out + 2 * at, line + 2 * stored[i], 2);
                } else {
                    tn_format_decode((float *)out + at, line + 2 * stored[i], 1, part->format);
                }
            }
        }
    }
}

/* With the part that holds `row`, up to `end_row` at most. */
static overlap overlap_from(const tn_weight *weight, int32_t row, int32_t end_row) {
    const tn_weight_part *part = weight->parts;
    for (int32_t count = weight->part_count; count > 1; count -= count / 2) {
        part += part[count / 2].first_row <= row ? count / 2 : 0;
    }
    return (overlap){part, (size_t)(row - part->first_row),
                     (size_t)(TN_MIN(end_row, part->first_row + part->rows) - row)};
}

void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows) {
    const size_t columns = (size_t)weight->columns;
    if (weight->part_count == 0) {
        (weight->format == TN_MXFP4 ? read_seeded_blocks : read_seeded)(
            out, format, weight, (size_t)first_row * columns, (size_t)rows * columns);
        return;
    }
    for (int32_t done = 0; done < rows;) {
        const overlap range = overlap_from(weight, first_row + done, first_row + rows);
        (range.part->transposed_rows ? read_transposed : read_rows)(
            (char *)out + tn_format_bytes(format, done * columns), format, range, columns);
        done += (int32_t)range.rows;
    }
    for (size_t i = 0; weight->adjusted && i < rows * columns; i++) {
        ((float *)out)[i] = ((float *)out)[i] * weight->factor + weight->offset;
    }
}

static void release_numbers(const tn_weight_part *part, size_t first, size_t count) {
    if (part->format == TN_MXFP4) {
        tn_file_release((const char *)part->data + first / 2, count / 2);
        tn_file_release(part->scales + first / TN_MXFP4_BLOCK, count / TN_MXFP4_BLOCK);
    } else {
        tn_file_release((const char *)part->data + tn_format_bytes(part->format, first),
                        tn_format_bytes(part->format, count));
    }
}

void tn_weight_release(const tn_weight *weight, int32_t first_row, int32_t rows) {
    const size_t columns = (size_t)weight->columns;
    for (int32_t done = 0; weight->part_count > 0 && done < rows;) {
        const overlap range = overlap_from(weight, first_row + done, first_row + rows);
        const tn_weight_part *part = range.part;
        const size_t first = stored_row(part, range.first_row);
        const size_t end = stored_row(part, range.first_row + range.rows - 1) + 1;
        if (!part->transposed_rows) {
            release_numbers(part, first * columns, (end - first) * columns);
        } else if (range.first_row + range.rows == (size_t)part->rows) {
            release_numbers(part, 0, part->transposed_rows * columns);
        }
        done += (int32_t)range.rows;
    }
}
