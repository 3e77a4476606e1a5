/* Unpacks the blocks of each type. The comment above each gives its fields, with their bytes. */
#include "checkpoint/gguf/types.h"

#include "base/memory.h"

#define BLOCK uint8_t *restrict codes, tn_factors *restrict factors, const uint8_t *restrict block

static uint32_t two_bytes(const uint8_t *at) {
    return at[0] | (uint32_t)at[1] << 8;
}

static uint32_t four_bytes(const uint8_t *at) {
    return two_bytes(at) | two_bytes(at + 2) << 16;
}

/* Each `run` of bytes holds that many numbers in its lowest `bits`, as many again in the next, and
 * so on. Writes `count` of them; or, with a `place`, adds them as higher bits to those there. */
static inline void spread(uint8_t *restrict out, int count, const uint8_t *restrict in, int run,
                          int bits, int place) {
    for (int done = 0; done < count; in += run) {
        for (int shift = 0; shift < 8; shift += bits, done += run) {
            for (int i = 0; i < run; i++) {
                const uint8_t field = (uint8_t)((in[i] >> shift & ((1 << bits) - 1)) << place);
                out[done + i] = place ? out[done + i] | field : field;
            }
        }
    }
}

static void add_fifth_bits(uint8_t *codes, const uint8_t *bits) {
    for (size_t i = 0; i < 4; i++) { /* a byte's bits go to eight bytes at once */
        const uint64_t picked = bits[i] * 0x0101010101010101u & 0x8040201008040201u;
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        eight |= (picked + 0x7f7f7f7f7f7f7f7fu) >> 3 & 0x1010101010101010u;
        memcpy(codes + 8 * i, &eight, sizeof eight);
    }
}

/* scale 2, codes 16. IQ4_NL is laid out alike. */
static void unpack_q4_0(BLOCK) {
    *factors = (tn_factors){.scale = two_bytes(block)};
    spread(codes, 32, block + 2, 16, 4, 0);
}

/* scale 2, offset 2, codes 16 */
static void unpack_q4_1(BLOCK) {
    *factors = (tn_factors){two_bytes(block), .shift = two_bytes(block + 2)};
    spread(codes, 32, block + 4, 16, 4, 0);
}

/* scale 2, fifth bits 4, codes 16 */
static void unpack_q5_0(BLOCK) {
    *factors = (tn_factors){.scale = two_bytes(block)};
    spread(codes, 32, block + 6, 16, 4, 0);
    add_fifth_bits(codes, block + 2);
}

/* scale 2, offset 2, fifth bits 4, codes 16 */
static void unpack_q5_1(BLOCK) {
    *factors = (tn_factors){two_bytes(block), .shift = two_bytes(block + 2)};
    spread(codes, 32, block + 8, 16, 4, 0);
    add_fifth_bits(codes, block + 4);
}

/* scale 2, signed codes 32 */
static void unpack_q8_0(BLOCK) {
    *factors = (tn_factors){.scale = two_bytes(block)};
    for (int i = 0; i < 32; i++) {
        codes[i] = block[2 + i] ^ 0x80;
    }
}

/* scale 1, codes 16 */
static void unpack_mxfp4(BLOCK) {
    *factors = (tn_factors){.scale = block[0]};
    spread(codes, 32, block + 1, 16, 4, 0);
}

/* scales and offsets 16, codes 64, outer 4 */
static void unpack_q2_k(BLOCK) {
    for (int i = 0; i < 16; i++) {
        factors[i] = (tn_factors){block[i] & 15, block[i] >> 4, four_bytes(block + 80)};
    }
    spread(codes, 256, block + 16, 32, 2, 0);
}

/* These are stored with 32 added. */
static void centre_scales(tn_factors *factors, const uint8_t *scales, int count, uint32_t outer) {
    for (int i = 0; i < count; i++) {
        factors[i] = (tn_factors){(uint8_t)(scales[i] - 32), .outer = outer};
    }
}

/* third bits 32, codes 64, scales 8, their high bits 4, outer 2 */
static void unpack_q3_k(BLOCK) {
    uint8_t scales[16];
    spread(scales, 16, block + 96, 8, 4, 0);
    spread(scales, 16, block + 104, 4, 2, 4);
    centre_scales(factors, scales, 16, two_bytes(block + 108));
    spread(codes, 256, block + 32, 32, 2, 0);
    spread(codes, 256, block, 32, 1, 2);
}

/* outer 4, then eight scales and offsets of 6 bits in 12. The last four of each have their high
 * bits above the first four. */
static void unpack_six_bit_factors(tn_factors *factors, const uint8_t *block) {
    const uint32_t outer = four_bytes(block);
    for (int i = 0; i < 4; i++) {
        const uint32_t scale = block[4 + i];
        const uint32_t offset = block[8 + i];
        const uint32_t late = block[12 + i];
        factors[i] = (tn_factors){scale & 63, offset & 63, outer};
        factors[4 + i] =
            (tn_factors){(late & 15) | scale >> 6 << 4, late >> 4 | offset >> 6 << 4, outer};
    }
}

/* factors 16, codes 128 */
static void unpack_q4_k(BLOCK) {
    unpack_six_bit_factors(factors, block);
    spread(codes, 256, block + 16, 32, 4, 0);
}

/* factors 16, fifth bits 32, codes 128 */
static void unpack_q5_k(BLOCK) {
    unpack_six_bit_factors(factors, block);
    spread(codes, 256, block + 48, 32, 4, 0);
    spread(codes, 256, block + 16, 32, 1, 4);
}

/* codes 128, their high bits 64, signed scales 16, outer 2 */
static void unpack_q6_k(BLOCK) {
    for (int i = 0; i < 16; i++) {
        factors[i] = (tn_factors){block[192 + i], .outer = two_bytes(block + 208)};
    }
    spread(codes, 256, block, 64, 4, 0);
    spread(codes, 256, block + 128, 32, 2, 4);
}

/* outer 2, the scales' high bits 2, scales 4, codes 128 */
static void unpack_iq4_xs(BLOCK) {
    uint8_t scales[8];
    spread(scales, 8, block + 4, 1, 4, 0);
    spread(scales, 8, block + 2, 1, 2, 4);
    centre_scales(factors, scales, 8, two_bytes(block));
    spread(codes, 256, block + 8, 16, 4, 0);
}

#define FORMAT(codes, scales, shift, group)                                                        \
    TN_QUANTISED(TN_CODES_##codes, TN_SCALES_##scales, TN_SHIFT_##shift, group)

static const tn_gguf_type types[] = {
    [0] = {"F32", TN_F32, 1, 4, NULL},
    [1] = {"F16", TN_F16, 1, 2, NULL},
    [30] = {"BF16", TN_BF16, 1, 2, NULL},
    [2] = {"Q4_0", FORMAT(UINT4, F16, NONE, 32), 32, 18, unpack_q4_0},
    [3] = {"Q4_1", FORMAT(UINT4, F16, OFFSET, 32), 32, 20, unpack_q4_1},
    [6] = {"Q5_0", FORMAT(UINT5, F16, NONE, 32), 32, 22, unpack_q5_0},
    [7] = {"Q5_1", FORMAT(UINT5, F16, OFFSET, 32), 32, 24, unpack_q5_1},
    [8] = {"Q8_0", FORMAT(UINT8, F16, NONE, 32), 32, 34, unpack_q8_0},
    [10] = {"Q2_K", FORMAT(UINT2, UINT4, OFFSET, 16), 256, 84, unpack_q2_k},
    [11] = {"Q3_K", FORMAT(UINT3, INT8, NONE, 16), 256, 110, unpack_q3_k},
    [12] = {"Q4_K", FORMAT(UINT4, INT8, OFFSET, 32), 256, 144, unpack_q4_k},
    [13] = {"Q5_K", FORMAT(UINT5, INT8, OFFSET, 32), 256, 176, unpack_q5_k},
    [14] = {"Q6_K", FORMAT(UINT6, INT8, NONE, 16), 256, 210, unpack_q6_k},
    [20] = {"IQ4_NL", FORMAT(IQ4, F16, NONE, 32), 32, 18, unpack_q4_0},
    [23] = {"IQ4_XS", FORMAT(IQ4, INT8, NONE, 32), 256, 136, unpack_iq4_xs},
    [39] = {"MXFP4", TN_MXFP4, 32, 17, unpack_mxfp4},
    [9] = {.name = "Q8_1"},
    [15] = {.name = "Q8_K"},
    [16] = {.name = "IQ2_XXS"},
    [17] = {.name = "IQ2_XS"},
    [18] = {.name = "IQ3_XXS"},
    [19] = {.name = "IQ1_S"},
    [21] = {.name = "IQ3_S"},
    [22] = {.name = "IQ2_S"},
    [24] = {.name = "I8"},
    [25] = {.name = "I16"},
    [26] = {.name = "I32"},
    [27] = {.name = "I64"},
    [28] = {.name = "F64"},
    [29] = {.name = "IQ1_M"},
    [34] = {.name = "TQ1_0"},
    [35] = {.name = "TQ2_0"},
    [40] = {.name = "NVFP4"},
    [41] = {.name = "Q1_0"},
    [42] = {.name = "Q2_0"},
    [43] = {.name = "F8_E4M3"},
};

const tn_gguf_type *tn_gguf_type_of(uint32_t number) {
    return number < TN_COUNT(types) && types[number].name ? &types[number] : NULL;
}
