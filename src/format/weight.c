/* Reads a weight's rows from its parts, or makes them from its seed. */
#include "format/weight.h"

#include "base/file.h"
#include "base/memory.h"

enum {
    BATCH = 256,
    TRANSPOSE_ROWS = 32,
};

tn_format tn_common_format(const tn_weight_part *parts, int32_t count) {
    bool wanted_alike = true;
    bool stored_alike = true;
    for (int32_t i = 1; i < count; i++) {
        wanted_alike = wanted_alike && tn_wanted_format(&parts[i]) == tn_wanted_format(parts);
        stored_alike = stored_alike && parts[i].format == parts->format;
    }
    return wanted_alike ? tn_wanted_format(parts) : stored_alike ? parts->format : TN_F32;
}

bool tn_have_same_order(const tn_weight_part *a, const tn_weight_part *b, int32_t columns) {
    const int32_t *first = a->source ? a->source->order : NULL;
    const int32_t *second = b->source ? b->source->order : NULL;
    return first == second ||
           (first && second && memcmp(first, second, columns * sizeof *first) == 0);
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

/* The range's rows from `done` on that are neighbours in the stored matrix too. */
static size_t run_from(overlap range, size_t done) {
    const int32_t run = range.part->run;
    return TN_MIN(range.rows - done, run ? run - (range.first_row + done) % run : range.rows);
}

static void read_rows(char *out, tn_format format, overlap range, size_t columns) {
    for (size_t done = 0, count; done < range.rows; done += count) {
        count = run_from(range, done);
        copy_run(out + tn_format_bytes(format, done * columns), format, range.part,
                 stored_row(range.part, range.first_row + done) * columns, count * columns);
    }
}

/* Room is a row of floats, then a row of factors and one of codes. */
static tn_coded coded_in(void *room, size_t columns) {
    tn_factors *factors = (tn_factors *)((float *)room + columns);
    return (tn_coded){(uint8_t *)(factors + columns / TN_SMALLEST_GROUP), factors};
}

/* With the columns where the matrix has them. */
static void read_source(char *out, tn_format format, overlap range, size_t columns, void *room) {
    const tn_weight_part *part = range.part;
    const tn_source *source = part->source;
    for (size_t done = 0; done < range.rows; done++, out += tn_format_bytes(format, columns)) {
        const size_t row = stored_row(part, range.first_row + done);
        if (tn_is_quantised(part->format)) {
            const bool moves = source->order != NULL;
            source->read_codes(coded_in(room, columns), source, row, 1);
            tn_decode_row(moves ? room : (float *)out, part->format, coded_in(room, columns),
                          (int32_t)columns);
            for (size_t i = 0; moves && i < columns; i++) {
                ((float *)out)[source->order[i]] = ((const float *)room)[i];
            }
        } else if (format == part->format) {
            source->read_floats(out, source, row, 1);
        } else {
            float lone; /* a vector's row */
            void *stored = columns > 1 ? room : &lone;
            source->read_floats(stored, source, row, 1);
            tn_format_decode((float *)out, stored, columns, part->format);
        }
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

static void read_floats(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                        int32_t rows, void *room) {
    const size_t columns = (size_t)weight->columns;
    for (int32_t done = 0; done < rows;) {
        const overlap range = overlap_from(weight, first_row + done, first_row + rows);
        char *to = (char *)out + tn_format_bytes(format, done * columns);
        if (range.part->source) {
            read_source(to, format, range, columns, room);
        } else {
            (range.part->transposed_rows ? read_transposed : read_rows)(to, format, range, columns);
        }
        done += (int32_t)range.rows;
    }
}

static tn_coded rows_on(tn_coded start, const tn_weight *weight, size_t rows) {
    return (tn_coded){start.codes + rows * weight->columns,
                      start.factors + rows * tn_groups_in(weight->format, weight->columns)};
}

static void seed_row(tn_coded out, const tn_weight *weight, uint64_t row) {
    for (int32_t i = 0; i < weight->columns; i += 8) {
        const uint64_t codes = tn_seeded_codes(weight->seeded, tn_codes_of(weight->format),
                                               (row * weight->columns + i) / 8);
        memcpy(out.codes + i, &codes, sizeof codes);
    }
    for (int32_t group = 0; group < tn_groups_in(weight->format, weight->columns); group++) {
        out.factors[group] = tn_seeded_factors(weight->seeded, weight->format, row, group);
    }
}

void tn_weight_read_codes(tn_coded out, const tn_weight *weight, int32_t first_row, int32_t rows,
                          void *room) {
    for (int32_t done = 0, count = 1; done < rows; done += count, count = 1) {
        const tn_coded to = rows_on(out, weight, done);
        if (weight->part_count == 0) {
            seed_row(to, weight, first_row + done);
            continue;
        }
        const overlap range = overlap_from(weight, first_row + done, first_row + rows);
        const tn_source *source = range.part->source;
        if (tn_is_quantised(range.part->format)) {
            count = (int32_t)run_from(range, 0);
            source->read_codes(to, source, stored_row(range.part, range.first_row), count);
        } else { /* a source's own floats go past those that are widened, and past the codes */
            float *beyond = (float *)room + weight->columns + weight->columns / 2;
            read_floats(room, TN_F32, weight, first_row + done, 1, beyond);
            tn_quantise_row(to, weight->format, room, weight->columns);
        }
    }
}

void tn_weight_read(void *out, tn_format format, const tn_weight *weight, int32_t first_row,
                    int32_t rows, void *room) {
    const size_t columns = (size_t)weight->columns;
    if (tn_is_quantised(weight->format)) {
        for (int32_t row = 0; row < rows; row++) {
            const tn_coded coded = coded_in(room, columns);
            tn_weight_read_codes(coded, weight, first_row + row, 1, room);
            tn_decode_row((float *)out + row * columns, weight->format, coded, weight->columns);
        }
    } else if (weight->part_count == 0) {
        read_seeded(out, format, weight, (size_t)first_row * columns, (size_t)rows * columns);
    } else {
        read_floats(out, format, weight, first_row, rows, room);
    }
    for (size_t i = 0; weight->adjusted && i < rows * columns; i++) {
        ((float *)out)[i] = ((float *)out)[i] * weight->factor + weight->offset;
    }
}

static void release_numbers(const tn_weight_part *part, size_t first, size_t count) {
    if (!part->is_copy) {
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
        if (part->source) {
            if (part->source->release) {
                part->source->release(part->source, first, end - first);
            }
        } else if (!part->transposed_rows) {
            release_numbers(part, first * columns, (end - first) * columns);
        } else if (range.first_row + range.rows == (size_t)part->rows) {
            release_numbers(part, 0, part->transposed_rows * columns);
        }
        done += (int32_t)range.rows;
    }
}
