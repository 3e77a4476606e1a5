/* What the reader of each file format gives. */
#ifndef TN_IMAGE_FILE_FORMATS_H
#define TN_IMAGE_FILE_FORMATS_H

#include "image/decode.h"

typedef struct tn_image_header {
    tn_image_size size; /* as stored */
    int32_t orientation;
} tn_image_header;

/* Without `pixels`, these read only the headers. With them, they also fill them: as many as the
 * header said. An error's message is the bare cause. */
tine_status tn_jpeg_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error);
tine_status tn_png_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error);
tine_status tn_webp_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error);

/* By the EXIF block, else by the XMP packet, else upright. Either may be empty or damaged. */
int32_t tn_image_orientation(tn_str exif, tn_str xmp);

#define TN_EXIF_MARK ((tn_str){"Exif\0", 6})

#endif
