/* The quantised formats that containers produce. */
#ifndef TN_TESTS_KERNELS_FORMATS_H
#define TN_TESTS_KERNELS_FORMATS_H

#include "format/quantised.h"

#define FORMAT(codes, scales, shift, group)                                                        \
    TN_QUANTISED(TN_CODES_##codes, TN_SCALES_##scales, TN_SHIFT_##shift, group)

#define Q8_0 FORMAT(UINT8, F16, NONE, 32)
#define Q4_K FORMAT(UINT4, INT8, OFFSET, 32)
#define Q6_K FORMAT(UINT6, INT8, NONE, 16)
#define MLX4 FORMAT(UINT4, BF16, OFFSET, 64)
#define GPTQ4 FORMAT(UINT4, F16, ZERO, 128)
#define NVFP4 FORMAT(E2M1, E4M3, NONE, 16)
#define FP8 FORMAT(E4M3, F32, NONE, 128)

typedef struct format_case {
    tn_format format;
    int32_t width; /* many leave the last group, or run, short */
} format_case;

/* Each kind of code with each kind of factor that it meets. Ends with a width of 0. */
extern const format_case quantised_formats[];

#endif
