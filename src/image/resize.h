/* Antialiased resizing that gives the very bytes that Pillow's does. */
#ifndef TN_IMAGE_RESIZE_H
#define TN_IMAGE_RESIZE_H

#include "image/processor.h"

/* Turns the image upright, and gives it `size`. Its bytes are taken over, after a failure too. */
tine_status tn_image_resize(tn_pixels *out, tn_stored_image image, tn_image_size size,
                            tn_filter filter, tine_error *error);

#endif
