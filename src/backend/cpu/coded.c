/* Packs quantised rows into bands. */
#include "backend/cpu/coded.h"

size_t tn_cpu_coded_band_bytes(tn_format format, int32_t columns) {
    const size_t codes = (size_t)columns / 8 * tn_code_bits(tn_codes_of(format));
    const size_t factors = (size_t)tn_groups_in(format, columns) * tn_cpu_factor_bytes(format);
    return TN_CPU_BAND * (codes + factors + tn_outers_in(format, columns) * sizeof(uint32_t));
}

static inline void store_factor(char *field, int32_t row, uint32_t value, int32_t bits) {
    if (bits == 32) {
        memcpy(field + 4 * row, &value, 4);
    } else if (bits == 16) {
        memcpy(field + 2 * row, &(uint16_t){(uint16_t)value}, 2);
    } else if (bits == 8) {
        field[row] = (char)value;
    }
}

static void store_outer(char *field, int32_t row, uint32_t outer, tn_format format) {
    if (tn_scales_of(format) == TN_SCALES_E4M3) {
        store_factor(field, row, outer, 32);
    } else {
        store_factor(field, row, outer, 16);
        store_factor(field + 2 * TN_CPU_BAND, row, outer >> 16, 16);
    }
}

static void pack_factors(char *out, tn_format format, const tn_factors *factors, size_t stride,
                         int32_t first, int32_t count) {
    const int32_t scale_bits = tn_scale_bits(format);
    const int32_t shift_bits = tn_shift_bits(format);
    for (int32_t row = first; row < first + count; row++, factors += stride) {
        if (scale_bits == 4) {
            store_factor(out, row, factors->scale | factors->shift << 4, 8);
        } else {
            store_factor(out, row, factors->scale, scale_bits);
            store_factor(out + TN_CPU_BAND * scale_bits / 8, row, factors->shift, shift_bits);
        }
    }
}

/* `bits` is a constant wherever this is compiled. */
__attribute__((always_inline)) static inline void
pack_quads(char *out, int bits, const uint8_t *codes, size_t stride, int32_t count) {
    for (int32_t row = 0; row < count; row++, codes += stride) {
        uint32_t words[TN_CPU_QUADS] = {0};
        for (int quad = 0; quad < TN_CPU_QUADS; quad++) {
            const tn_cpu_field low = tn_cpu_field_of(bits, quad, false);
            const tn_cpu_field high = tn_cpu_field_of(bits, quad, true);
            uint32_t four;
            memcpy(&four, codes + 4 * quad, 4);
            words[low.word] |= (four & low.mask) << low.shift;
            if (high.mask) {
                words[high.word] |= (four >> tn_cpu_low_bits(bits) & high.mask) << high.shift;
            }
        }
        for (int word = 0; word < bits; word++) {
            memcpy(out + word * TN_CPU_WORD_BYTES + 4 * row, &words[word], 4);
        }
    }
}

static void pack_block(char *out, tn_format format, const uint8_t *codes, size_t stride,
                       int32_t first, int32_t count) {
    if (!tn_cpu_has_quads(format)) {
        for (int32_t row = first; row < first + count; row++, codes += stride) {
            for (int column = 0; column < TN_CODE_BLOCK; column++) {
                out[column * TN_CPU_BAND + row] = (char)codes[column];
            }
        }
        return;
    }
    out += 4 * first;
    switch (tn_code_bits(tn_codes_of(format))) {
    case 2:
        pack_quads(out, 2, codes, stride, count);
        break;
    case 3:
        pack_quads(out, 3, codes, stride, count);
        break;
    case 4:
        pack_quads(out, 4, codes, stride, count);
        break;
    case 5:
        pack_quads(out, 5, codes, stride, count);
        break;
    case 6:
        pack_quads(out, 6, codes, stride, count);
        break;
    default:
        pack_quads(out, 8, codes, stride, count);
    }
}

void tn_cpu_pack_codes(char *band, tn_format format, int32_t columns, tn_coded rows, int32_t first,
                       int32_t count) {
    const size_t groups = tn_groups_in(format, columns);
    for (int32_t start = 0; start < columns; start += TN_OUTER_RUN) {
        const int32_t end = TN_MIN(start + TN_OUTER_RUN, columns);
        if (tn_cpu_has_outer(format, start)) {
            for (int32_t row = 0; row < count; row++) {
                store_outer(band, first + row, rows.factors[row * groups].outer, format);
            }
            band += TN_CPU_WORD_BYTES;
        }
        for (int32_t column = start; column < end; column += tn_group_of(format)) {
            pack_factors(band, format, rows.factors++, groups, first, count);
            band += TN_CPU_BAND * tn_cpu_factor_bytes(format);
        }
        for (int32_t column = start; column < end; column += TN_CODE_BLOCK) {
            pack_block(band, format, rows.codes + column, columns, first, count);
            band += TN_CPU_WORD_BYTES * tn_code_bits(tn_codes_of(format));
        }
    }
}
