/* The values of codes. */
#include "format/quantised.h"

#include "base/memory.h"

const float *tn_code_table(tn_codes codes) {
    static const float tables[][16] = {
        {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6},
        {-1, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
         -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0,
         0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
         0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1},
        {0, 0.0625f / 12, 8.0f / 12, 1, 4.0f / 12, 0.5f, 2.0f / 12, 0.25f, -0.0f, -0.0625f / 12,
         -8.0f / 12, -1, -4.0f / 12, -0.5f, -2.0f / 12, -0.25f},
        {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    };
    return tables[codes - TN_CODES_E2M1];
}

float tn_decode_code(tn_codes codes, uint8_t code, tn_affine affine) {
    const float value = codes <= TN_CODES_UINT8  ? (float)code
                        : codes == TN_CODES_E4M3 ? tn_float_from_e4m3(code)
                                                 : tn_code_table(codes)[code];
    return affine.scale * (value - affine.zero) + affine.offset;
}

void tn_decode_row(float *out, tn_format format, tn_coded row, int32_t columns) {
    const int32_t group = tn_group_of(format);
    for (int32_t first = 0; first < columns; first += group) {
        const tn_affine affine = tn_affine_of(format, row.factors[first / group]);
        for (int32_t i = first; i < TN_MIN(first + group, columns); i++) {
            out[i] = tn_decode_code(tn_codes_of(format), row.codes[i], affine);
        }
    }
}
