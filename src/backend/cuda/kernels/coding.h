/* How a quantised row lies on the card: its codes, block by block; then each group's scale and
 * shift as one entry; then its outer factors.
 *
 * Member m of a block is the pairs of columns that lane m of a tensor-core row multiplies: pair i
 * is columns 8i + 2m and the next. Wherever it can, a word has a pair at the same place in its two
 * halves, so that one shift and one mask make two bfloat16 numbers. */
#ifndef TN_CUDA_CODING_H
#define TN_CUDA_CODING_H

#include "base/memory.h"
#include "format/quantised.h"

/* What a kernel needs to find its way in a row. A record is the entries of one block. */
typedef struct tn_cuda_coding {
    uint32_t row_bytes;
    uint32_t entries; /* these two are offsets in the row */
    uint32_t outers;
    uint32_t entry_bytes;
    uint32_t record_bytes;
    uint32_t record_shift;  /* from a block's number to its record's */
    uint32_t record_stride; /* in bytes, over four blocks: a whole number of words */
    uint32_t outer_shift;
    /* Of codes that have a table: the low bytes of its values in bfloat16, then the high bytes. */
    uint32_t table[8];
} tn_cuda_coding;

/* All but the table. Of a float format, only the row's bytes. */
static inline tn_cuda_coding tn_cuda_coding_of(tn_format format, int32_t pitch) {
    tn_cuda_coding out;
    memset(&out, 0, sizeof out);
    if (!tn_is_quantised(format)) {
        out.row_bytes = (uint32_t)tn_format_bytes(format, pitch);
        return out;
    }
    const int32_t bits = tn_scale_bits(format) + tn_shift_bits(format);
    const int32_t group = tn_group_of(format);
    out.entry_bytes = bits <= 8 ? 1 : bits <= 16 ? 2 : bits <= 32 ? 4 : 8;
    out.entry_bytes = TN_MAX(out.entry_bytes, (uint32_t)group / 32);
    out.record_bytes = out.entry_bytes << (group < TN_CODE_BLOCK);
    out.record_shift = group / 64;
    out.record_stride = out.record_bytes * 4 >> out.record_shift;
    out.outer_shift = tn_scales_of(format) == TN_SCALES_E4M3 ? 31 : 3;
    out.entries = pitch / 8 * tn_code_bits(tn_codes_of(format));
    out.outers = TN_ROUND_UP(out.entries + tn_groups_in(format, pitch) * out.entry_bytes, 4);
    out.row_bytes = TN_ROUND_UP(out.outers + 4 * tn_outers_in(format, pitch), 16);
    return out;
}

static inline bool tn_has_code_table(tn_format format) {
    return tn_is_quantised(format) && tn_codes_of(format) >= TN_CODES_E2M1 &&
           tn_codes_of(format) <= TN_CODES_IQ4;
}

/* Kernels take a block's record as two words. */
static inline bool tn_cuda_takes(tn_format format) {
    return tn_cuda_coding_of(format, TN_CODE_BLOCK).record_bytes <= 8;
}

/* E2M1's sign and size go where, after at most a shift, they make a bfloat16 2^126 times too small.
 * The last pair takes the bits that are left. */
TN_SHARED uint32_t tn_cuda_place_e2m1(uint32_t pair, int i) {
    return i < 3 ? ((pair & 0x00080008) << 12 | (pair & 0x00070007) << 6) >> 3 * i
                 : (pair & 0x00080008) << 11 | (pair & 0x00060006) << 9 | (pair & 0x00010001) << 13;
}

/* Integers of under 8 bits are a plane of their low 4 or 2 bits, then one of the rest. */
TN_SHARED void tn_cuda_place_plane(uint32_t *words, int bits, uint32_t pair, int member, int i) {
    const int place = (4 * member + i) * bits;
    words[place / 16] |= (pair & ((1u << bits) - 1) * 0x00010001) << place % 16;
}

TN_SHARED void tn_cuda_place_pair(uint32_t *words, tn_codes codes, uint32_t pair, int member,
                                  int i) {
    const int bits = tn_code_bits(codes);
    if (bits == 8) { /* an integer's top bit is turned over */
        words[2 * member + i / 2] |= (pair ^ (codes == TN_CODES_UINT8 ? 0x00800080 : 0))
                                     << i % 2 * 8;
    } else if (codes == TN_CODES_E2M1) {
        words[member] |= tn_cuda_place_e2m1(pair, i);
    } else if (codes > TN_CODES_UINT8) { /* in order, as selectors of bytes */
        words[member] |= ((pair | pair >> 12) & 0xff) << 8 * i;
    } else {
        const int low = bits < 4 ? 2 : 4;
        tn_cuda_place_plane(words, low, pair, member, i);
        if (bits > low) {
            tn_cuda_place_plane(words + low, bits - low, pair >> low, member, i);
        }
    }
}

TN_SHARED void tn_cuda_pack_codes(char *row, tn_codes codes, int32_t block, const uint8_t *given) {
    uint32_t words[8] = {0};
    for (int member = 0; member < 4; member++) {
        for (int i = 0; i < 4; i++) {
            const uint8_t *pair = given + 8 * i + 2 * member;
            tn_cuda_place_pair(words, codes, pair[0] | (uint32_t)pair[1] << 16, member, i);
        }
    }
    const size_t bytes = tn_code_bits(codes) * sizeof *words;
    memcpy(row + block * bytes, words, bytes);
}

TN_SHARED void tn_cuda_pack_factors(char *row, tn_format format, const tn_cuda_coding *coding,
                                    int32_t group, tn_factors factors) {
    const uint64_t entry = factors.scale | (uint64_t)factors.shift << tn_scale_bits(format);
    for (uint32_t byte = 0; byte < coding->entry_bytes; byte++) {
        row[coding->entries + group * coding->entry_bytes + byte] = (char)(entry >> 8 * byte);
    }
    const uint32_t column = group * tn_group_of(format);
    const uint32_t outer = column / TN_CODE_BLOCK >> coding->outer_shift;
    if (tn_scales_of(format) >= TN_SCALES_E4M3 && column == outer * TN_OUTER_RUN) {
        memcpy(row + coding->outers + 4 * outer, &factors.outer, 4);
    }
}

#endif
