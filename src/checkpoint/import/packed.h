/* The source that all containers of safetensors share: codes in one of a few layouts, and tensors
 * of factors that each cover a block of them. */
#ifndef TN_CHECKPOINT_IMPORT_PACKED_H
#define TN_CHECKPOINT_IMPORT_PACKED_H

#include "base/text.h"
#include "format/weight.h"

typedef enum tn_code_layout {
    TN_LAYOUT_ROWS,       /* a row is one stream of bits, the lowest first */
    TN_LAYOUT_HIGH_FIRST, /* rows of 4-bit codes, the first of a byte in its high half */
    TN_LAYOUT_SIGNED,     /* rows of int8 */
    TN_LAYOUT_GPTQ,       /* [columns / codes in a word, rows] words */
    TN_LAYOUT_AWQ         /* [columns, rows / 8] words, with the even rows in the low half */
} tn_code_layout;

/* An item for each block of each matrix. The steps count items. */
typedef struct tn_grid {
    tn_str bytes; /* empty: there is no such factor */
    int32_t item_bytes;
    int32_t block_rows;
    int32_t block_columns;
    int64_t matrix_step;
    int64_t row_step;
    int64_t column_step;
} tn_grid;

typedef struct tn_packed {
    tn_source source;
    tn_format format;
    tn_code_layout layout;
    bool stacked; /* it has a size for its matrices, even if there is one */
    int32_t matrices;
    int32_t height; /* of each */
    int32_t columns;
    tn_str codes;
    tn_grid scales;
    /* Offsets; or zero points, as int8 or, if the items are words, packed down the rows like codes.
     * `row_step` then leads from word to word. */
    tn_grid shifts;
    uint32_t added_to_zeros; /* to each such word */
    tn_grid outers;          /* float32; with none, `outer` is 1 */
    float outer_divisor;     /* 0: `outer` is 1 over the item */
} tn_packed;

/* The jobs of its tn_source. */
void tn_packed_read(tn_coded out, const tn_source *source, size_t first_row, size_t rows);
void tn_packed_release(const tn_source *source, size_t first_row, size_t rows);

/* The codes alone, for a container that has factors of its own kind. */
void tn_packed_read_codes(uint8_t *out, const tn_packed *packed, size_t first_row, size_t rows);

/* Item `index` of stored integers of `bytes` bytes, 4 at most. */
static inline uint32_t tn_load_item(const char *data, size_t index, int32_t bytes) {
    uint32_t word;
    uint16_t half;
    switch (bytes) {
    case 4:
        memcpy(&word, data + 4 * index, 4);
        return word;
    case 2:
        memcpy(&half, data + 2 * index, 2);
        return half;
    default:
        return (uint8_t)data[index];
    }
}

#endif
