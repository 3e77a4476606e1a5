/* A checkpoint's image processor: the size that an image is given, and the numbers of its pixels.
 */
#ifndef TN_IMAGE_PROCESSOR_H
#define TN_IMAGE_PROCESSOR_H

#include "image/decode.h"

typedef enum tn_processor_kind {
    TN_PROCESSOR_QWEN,   /* the nearest whole blocks, within a range of areas */
    TN_PROCESSOR_GEMMA3, /* one size for all */
    TN_PROCESSOR_GEMMA4  /* the most whole blocks that a number of tokens allows */
} tn_processor_kind;

/* Numbered as in Pillow, and so in the files. */
typedef enum tn_filter {
    TN_FILTER_BILINEAR = 2,
    TN_FILTER_BICUBIC = 3
} tn_filter;

/* A *block* is the square of patches that becomes one token. */
typedef struct tn_image_processor {
    tn_processor_kind kind;
    tn_filter filter;
    /* Gemma 3's processor knows neither of these, and has 0. */
    int32_t patch;       /* pixels along a patch's side */
    int32_t block;       /* patches along a block's side */
    int64_t least_area;  /* Qwen's, in pixels */
    int64_t most_area;   /* Qwen's and Gemma 4's */
    tn_image_size size;  /* Gemma 3's */
    int32_t most_tokens; /* that any image becomes; with Gemma 3, every image */
    /* A byte becomes (byte * scale - mean) / deviation. Gemma 4's tower then doubles and centres
     * that itself. */
    double scale;
    float mean[3];
    float deviation[3];
} tn_image_processor;

/* Reads processor_config.json and preprocessor_config.json. With neither, or with a processor or a
 * setting that Tine lacks, it is TINE_UNSUPPORTED. */
tine_status tn_image_processor_load(tn_image_processor *out, const char *folder, tine_error *error);

/* Has it scale an image down to the area of so many tokens. Gemma 3's size is fixed. */
void tn_image_processor_limit(tn_image_processor *processor, int32_t tokens);

typedef struct tn_image_fit {
    tn_image_size size; /* after resizing; the grid of patches is this over the patch's side */
    int32_t tokens;
} tn_image_fit;

/* Refuses a shape that the processor does. */
tine_status tn_image_processor_fit(tn_image_fit *out, const tn_image_processor *processor,
                                   tn_image_size size, tine_error *error);

#endif
