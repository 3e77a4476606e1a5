/* From an image file to a tower's input: a row of floats for each patch.
 *
 * Blocks come in reading order, and so do the patches within each block. */
#ifndef TN_IMAGE_PATCHES_H
#define TN_IMAGE_PATCHES_H

#include "image/processor.h"

/* What a tower's first product expects of a row. */
typedef struct tn_patch_layout {
    int32_t patch;      /* pixels along a patch's side */
    int32_t block;      /* patches along a block's side; 1 gives plain reading order */
    int32_t frames;     /* copies of the image, for a tower that also takes video; else 1 */
    bool channels_last; /* a row is [frame][y][x][channel]; else [channel][frame][y][x] */
} tn_patch_layout;

static inline int32_t tn_patch_width(const tn_patch_layout *layout) {
    return 3 * layout->frames * layout->patch * layout->patch;
}

static inline int32_t tn_patch_count(const tn_patch_layout *layout, tn_image_size resized) {
    return (resized.width / layout->patch) * (resized.height / layout->patch);
}

/* In patches, from the top left. */
typedef struct tn_patch_place {
    int32_t x;
    int32_t y;
} tn_patch_place;

static inline tn_patch_place tn_patch_place_of(const tn_patch_layout *layout, tn_image_size resized,
                                               int32_t row) {
    const int32_t side = layout->block;
    const int32_t blocks_across = resized.width / layout->patch / side;
    const int32_t block = row / (side * side);
    const int32_t inner = row % (side * side);
    return (tn_patch_place){block % blocks_across * side + inner % side,
                            block / blocks_across * side + inner / side};
}

/* The slow half, and the only one that can fail: decodes a file and resizes it to its fit. */
tine_status tn_image_prepare(tn_pixels *out, tn_str file, const tn_image_processor *processor,
                             tn_image_size resized, tine_error *error);

/* Fills `rows`, which is [tn_patch_count][tn_patch_width]. The image's sides are whole blocks. */
void tn_image_patches(float *rows, const tn_pixels *resized, const tn_image_processor *processor,
                      const tn_patch_layout *layout);

#endif
