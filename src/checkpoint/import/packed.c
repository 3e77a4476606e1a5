/* Unpacks stored codes into a byte each, eight at a time, and looks up their factors. */
#include "checkpoint/import/packed.h"

#include "base/file.h"
#include "base/memory.h"

#define EACH_BYTE 0x0101010101010101u

enum {
    ROWS_AT_ONCE = 64, /* of a transposed matrix: the lines that they are written to stay cached */
};

/* From eight codes at the low end of `bits`, to a byte for each. */
static inline uint64_t spread(uint64_t bits, int32_t width) {
    const uint64_t four = (UINT64_C(1) << 4 * width) - 1;
    const uint64_t two = ((UINT64_C(1) << 2 * width) - 1) * 0x0000000100000001u;
    const uint64_t one = ((UINT64_C(1) << width) - 1) * 0x0001000100010001u;
    bits = (bits & four) | (bits >> 4 * width & four) << 32;
    bits = (bits & two) | (bits >> 2 * width & two) << 16;
    return (bits & one) | (bits >> width & one) << 8;
}

static void unpack_stream(uint8_t *restrict out, const uint8_t *restrict in, size_t count,
                          int32_t width) {
    if (width == 8) {
        memcpy(out, in, count);
    } else if (width == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            out[2 * i] = in[i] & 15;
            out[2 * i + 1] = in[i] >> 4;
        }
    } else {
        const size_t bytes = count / 8 * width;
        for (size_t at = 0; at < bytes; at += width, out += 8) {
            uint64_t bits = 0;
            if (at + sizeof bits <= bytes) {
                memcpy(&bits, in + at, sizeof bits);
            } else {
                memcpy(&bits, in + at, width);
            }
            bits = spread(bits, width);
            memcpy(out, &bits, sizeof bits);
        }
    }
}

static void unpack_high_first(uint8_t *restrict out, const uint8_t *restrict in, size_t count) {
    for (size_t i = 0; i < count / 2; i++) {
        out[2 * i] = in[i] >> 4;
        out[2 * i + 1] = in[i] & 15;
    }
}

static void gather_stream(uint8_t *out, const uint8_t *in, const tn_packed *packed, int32_t width) {
    for (int32_t i = 0; i < packed->columns; i++) {
        const size_t bit = (size_t)packed->source.order[i] * width;
        const uint32_t pair = in[bit / 8] | in[(bit + width - 1) / 8] << 8;
        out[i] = pair >> bit % 8 & ((1u << width) - 1);
    }
}

static void read_rows(uint8_t *out, const tn_packed *packed, size_t first_row, size_t rows,
                      int32_t width) {
    const size_t columns = (size_t)packed->columns;
    const size_t row_bytes = columns / 8 * width;
    const uint8_t *in = (const uint8_t *)packed->codes.data + first_row * row_bytes;
    if (packed->source.order) {
        for (size_t row = 0; row < rows; row++) {
            gather_stream(out + row * columns, in + row * row_bytes, packed, width);
        }
    } else if (packed->layout == TN_LAYOUT_HIGH_FIRST) {
        unpack_high_first(out, in, rows * columns);
    } else {
        unpack_stream(out, in, rows * columns, width);
    }
    if (packed->layout == TN_LAYOUT_SIGNED) {
        for (size_t i = 0; i < rows * columns; i++) {
            out[i] ^= 0x80;
        }
    }
}

/* Writes eight columns of some rows. */
static void gather_gptq(uint8_t *out, const tn_packed *packed, const int32_t order[8],
                        size_t first_row, size_t rows, int32_t width) {
    uint32_t halves[2][ROWS_AT_ONCE] = {0};
    const uint32_t mask = (1u << width) - 1;
    for (int32_t i = 0; i < 8; i++) {
        const size_t bit = (size_t)order[i] * width;
        const char *words = packed->codes.data + 4 * (bit / 32 * packed->height + first_row);
        const uint32_t from = bit % 32;
        const uint32_t to = i % 4 * 8;
        for (size_t row = 0; row < rows; row++) {
            halves[i / 4][row] |= (tn_load_item(words, row, 4) >> from & mask) << to;
        }
    }
    for (size_t row = 0; row < rows; row++) {
        const uint64_t codes = halves[0][row] | (uint64_t)halves[1][row] << 32;
        memcpy(out + row * packed->columns, &codes, sizeof codes);
    }
}

static void read_gptq(uint8_t *out, const tn_packed *packed, size_t first_row, size_t rows,
                      int32_t width) {
    const size_t columns = (size_t)packed->columns;
    const size_t height = (size_t)packed->height;
    for (size_t column = 0; column < columns; column += 8) {
        if (packed->source.order) {
            gather_gptq(out + column, packed, packed->source.order + column, first_row, rows,
                        width);
            continue;
        }
        const size_t bit = column * width;
        const char *words = packed->codes.data + 4 * (bit / 32 * height + first_row);
        for (size_t row = 0; row < rows; row++) {
            const uint64_t low = tn_load_item(words, row, 4);
            const uint64_t codes = width == 8
                                       ? low | (uint64_t)tn_load_item(words, height + row, 4) << 32
                                       : spread(low >> bit % 32, width);
            memcpy(out + row * columns + column, &codes, sizeof codes);
        }
    }
}

/* Which four bits of an AWQ word are a row's. */
static inline uint32_t awq_place(size_t row) {
    return row % 8 / 2 + row % 2 * 4;
}

static inline void swap_masked(uint64_t *a, uint64_t *b, int32_t shift, uint64_t mask) {
    const uint64_t difference = (*a >> shift ^ *b) & mask;
    *a ^= difference << shift;
    *b ^= difference;
}

/* Eight columns' words are transposed so that bytes[i] holds byte i of each. */
static void read_awq(uint8_t *out, const tn_packed *packed, size_t first_row, size_t rows) {
    const size_t columns = (size_t)packed->columns;
    const size_t line = (size_t)packed->height / 8;
    const size_t end = first_row + rows;
    for (size_t column = 0; column < columns; column += 8) {
        for (size_t word = first_row / 8; word * 8 < end; word++) {
            const char *words = packed->codes.data + 4 * (column * line + word);
            uint64_t bytes[4];
            for (size_t i = 0; i < 4; i++) {
                bytes[i] = tn_load_item(words, i * line, 4) |
                           (uint64_t)tn_load_item(words, (i + 4) * line, 4) << 32;
            }
            swap_masked(&bytes[0], &bytes[1], 8, 0x00ff00ff00ff00ffu);
            swap_masked(&bytes[2], &bytes[3], 8, 0x00ff00ff00ff00ffu);
            swap_masked(&bytes[0], &bytes[2], 16, 0x0000ffff0000ffffu);
            swap_masked(&bytes[1], &bytes[3], 16, 0x0000ffff0000ffffu);
            for (size_t i = 0; i < 8; i++) {
                const size_t row = word * 8 + i;
                const uint32_t place = awq_place(i);
                const uint64_t codes = bytes[place / 2] >> place % 2 * 4 & 15 * EACH_BYTE;
                if (row >= first_row && row < end) {
                    memcpy(out + (row - first_row) * columns + column, &codes, sizeof codes);
                }
            }
        }
    }
}

void tn_packed_read_codes(uint8_t *out, const tn_packed *packed, size_t first_row, size_t rows) {
    const int32_t width = tn_code_bits(tn_codes_of(packed->format));
    for (size_t done = 0; done < rows; done += ROWS_AT_ONCE) {
        uint8_t *to = out + done * packed->columns;
        const size_t count = TN_MIN(rows - done, ROWS_AT_ONCE);
        if (packed->layout == TN_LAYOUT_GPTQ) {
            read_gptq(to, packed, first_row + done, count, width);
        } else if (packed->layout == TN_LAYOUT_AWQ) {
            read_awq(to, packed, first_row + done, count);
        } else {
            read_rows(to, packed, first_row + done, count, width);
        }
    }
}

/* Walks along one row of a grid, a group at a time. */
typedef struct cursor {
    const char *item;
    int32_t left; /* of the item's columns */
} cursor;

static cursor cursor_at(const tn_grid *grid, size_t matrix, size_t grid_row) {
    const size_t index = matrix * grid->matrix_step + grid_row * grid->row_step;
    return (cursor){grid->bytes.data + index * grid->item_bytes, grid->block_columns};
}

static inline const char *next_item(cursor *at, const tn_grid *grid, int32_t group) {
    if (at->left <= 0) {
        at->item += grid->column_step * grid->item_bytes;
        at->left = grid->block_columns;
    }
    at->left -= group;
    return at->item;
}

static uint32_t read_outer(const tn_packed *packed, size_t matrix) {
    if (!packed->outers.bytes.length) {
        return tn_outers_in(packed->format, packed->columns) ? tn_bits_from_float(1) : 0;
    }
    const float item =
        tn_float_from_bits(tn_load_item(cursor_at(&packed->outers, matrix, 0).item, 0, 4));
    return tn_bits_from_float(packed->outer_divisor != 0 ? item / packed->outer_divisor : 1 / item);
}

static void read_packed_zeros(tn_factors *out, const tn_packed *packed, size_t matrix, size_t row) {
    const tn_grid grid = packed->shifts;
    const int32_t width = tn_code_bits(tn_codes_of(packed->format));
    const size_t bit =
        width * (packed->layout == TN_LAYOUT_AWQ ? row / 8 * 8 + awq_place(row) : row);
    const size_t next_word = bit % 32 + width > 32 ? grid.row_step : 0;
    const int32_t groups = tn_groups_in(packed->format, packed->columns);
    cursor at = cursor_at(&grid, matrix, bit / 32);
    for (int32_t i = 0; i < groups; i++) {
        const char *word = next_item(&at, &grid, tn_group_of(packed->format));
        const uint64_t pair = (tn_load_item(word, 0, 4) + packed->added_to_zeros) |
                              (uint64_t)tn_load_item(word, next_word, 4) << 32;
        out[i].shift = pair >> bit % 32 & ((1u << width) - 1);
    }
}

static void read_factors(tn_factors *out, const tn_packed *packed, size_t matrix, size_t row) {
    const tn_format format = packed->format;
    const int32_t group = tn_group_of(format);
    const int32_t groups = tn_groups_in(format, packed->columns);
    const uint32_t outer = read_outer(packed, matrix);
    tn_grid grid = packed->scales;
    cursor at = cursor_at(&grid, matrix, row / grid.block_rows);
    for (int32_t i = 0; i < groups; i++) {
        out[i] =
            (tn_factors){tn_load_item(next_item(&at, &grid, group), 0, grid.item_bytes), 0, outer};
    }
    grid = packed->shifts;
    const bool zeros = tn_shift_of(format) == TN_SHIFT_ZERO;
    if (zeros && grid.item_bytes == 4) {
        read_packed_zeros(out, packed, matrix, row);
    } else if (tn_shift_of(format) != TN_SHIFT_NONE) {
        const uint32_t middle = 1u << (tn_code_bits(tn_codes_of(format)) - 1);
        at = cursor_at(&grid, matrix, row / grid.block_rows);
        for (int32_t i = 0; i < groups; i++) {
            const uint32_t item = tn_load_item(next_item(&at, &grid, group), 0, grid.item_bytes);
            out[i].shift = zeros ? (item + middle) & 255 : item;
        }
    }
}

void tn_packed_read(tn_coded out, const tn_source *source, size_t first_row, size_t rows) {
    const tn_packed *packed = (const tn_packed *)source;
    const size_t groups = (size_t)tn_groups_in(packed->format, packed->columns);
    tn_packed_read_codes(out.codes, packed, first_row, rows);
    for (size_t row = first_row; row < first_row + rows; row++, out.factors += groups) {
        read_factors(out.factors, packed, row / packed->height, row % packed->height);
    }
}

static void release_all(tn_str bytes) {
    if (bytes.length) {
        tn_file_release(bytes.data, bytes.length);
    }
}

/* What is not stored by rows goes with the last row. */
void tn_packed_release(const tn_source *source, size_t first_row, size_t rows) {
    const tn_packed *packed = (const tn_packed *)source;
    const size_t all = (size_t)packed->matrices * packed->height;
    if (first_row + rows == all) {
        release_all(packed->codes);
        release_all(packed->scales.bytes);
        release_all(packed->shifts.bytes);
        release_all(packed->outers.bytes);
    } else if (packed->layout != TN_LAYOUT_GPTQ && packed->layout != TN_LAYOUT_AWQ) {
        const size_t row_bytes = packed->codes.length / all;
        tn_file_release(packed->codes.data + first_row * row_bytes, rows * row_bytes);
    }
}
