/* The formats that kernels are checked in, by container. */
#include "kernels/formats.h"

const format_case quantised_formats[] = {
    /* MLX */
    {FORMAT(UINT2, BF16, OFFSET, 64), 96},
    {FORMAT(UINT3, F16, OFFSET, 128), 288},
    {MLX4, 1120},
    {FORMAT(UINT4, F32, OFFSET, 128), 32},
    {FORMAT(UINT5, BF16, OFFSET, 64), 256},
    {FORMAT(UINT6, F32, OFFSET, 32), 96},
    {FORMAT(UINT8, BF16, OFFSET, 64), 288},
    /* AWQ, GPTQ and compressed-tensors */
    {GPTQ4, 1056},
    {FORMAT(UINT4, BF16, NONE, 128), 288},
    {FORMAT(UINT8, BF16, ZERO, 32), 96},
    {FORMAT(UINT8, F32, NONE, 128), 288},
    /* GGUF's plain blocks, and quantising at load */
    {FORMAT(UINT4, F16, NONE, 32), 1152},
    {FORMAT(UINT4, F16, OFFSET, 32), 96},
    {FORMAT(UINT5, F16, NONE, 32), 32},
    {FORMAT(UINT5, F16, OFFSET, 32), 288},
    {FORMAT(UINT6, F16, NONE, 32), 96},
    {Q8_0, 1056},
    /* GGUF's K-quants and non-linear blocks */
    {FORMAT(UINT2, UINT4, OFFSET, 16), 544},
    {FORMAT(UINT3, INT8, NONE, 16), 288},
    {Q4_K, 1280},
    {FORMAT(UINT5, INT8, OFFSET, 32), 288},
    {Q6_K, 1056},
    {FORMAT(IQ4, F16, NONE, 32), 96},
    {FORMAT(IQ4, INT8, NONE, 32), 288},
    /* small floats */
    {TN_MXFP4, 288},
    {NVFP4, 1056},
    {FORMAT(E4M3, E8M0, NONE, 32), 96},
    {FP8, 1056},
    {FORMAT(E4M3, BF16, NONE, 128), 288},
    /* bitsandbytes */
    {FORMAT(NF4, F32, NONE, 64), 1056},
    {FORMAT(FP4, F32, NONE, 64), 96},
    {TN_NO_FORMAT, 0},
};
