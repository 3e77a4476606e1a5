/* GGUF's tensor types, and the numeric format that each one is. */
#ifndef TN_GGUF_TYPES_H
#define TN_GGUF_TYPES_H

#include "format/quantised.h"

typedef struct tn_gguf_type {
    const char *name;
    tn_format format;
    int32_t block_columns; /* 0 in a type that Tine does not read */
    int32_t block_bytes;
    /* Gives one block's codes and factors. NULL for floats. */
    void (*unpack)(uint8_t *restrict codes, tn_factors *restrict factors,
                   const uint8_t *restrict block);
} tn_gguf_type;

#define TN_GGUF_TYPE_NAMES                                                                         \
    "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4"

/* NULL for a number that has no name. */
const tn_gguf_type *tn_gguf_type_of(uint32_t number);

#endif
