/* JPEG, PNG and WebP files as RGB pixels, the ones that transformers' load_image gives. */
#ifndef TN_IMAGE_DECODE_H
#define TN_IMAGE_DECODE_H

#include "base/memory.h"
#include "base/text.h"

typedef struct tn_image_size {
    int32_t width;
    int32_t height;
} tn_image_size;

/* Rows from the top, with no gaps; a pixel is three bytes: red, green, blue. Free `bytes`. */
typedef struct tn_pixels {
    tn_image_size size;
    uint8_t *bytes;
} tn_pixels;

/* The upright size, from the file's headers alone. A damaged file, or one of another format, is
 * TINE_INVALID_ARGUMENT, here and below. */
tine_status tn_image_measure(tn_image_size *out, tn_str file, tine_error *error);

/* Pixels as the file stores them. */
typedef struct tn_stored_image {
    tn_pixels pixels;
    int32_t orientation; /* EXIF's number, from 1 to 8, for how to turn them upright */
} tn_stored_image;

static inline tn_image_size tn_upright_size(tn_image_size stored, int32_t orientation) {
    return orientation > 4 ? (tn_image_size){stored.height, stored.width} : stored;
}

/* Takes memory by the size that the file claims, so measure it first. */
tine_status tn_image_decode(tn_stored_image *out, tn_str file, tine_error *error);

#endif
