/* Prepares an image, and lays its numbers out patch by patch. */
#include "image/patches.h"

#include "image/resize.h"

tine_status tn_image_prepare(tn_pixels *out, tn_str file, const tn_image_processor *processor,
                             tn_image_size resized, tine_error *error) {
    tn_stored_image image;
    TN_TRY(tn_image_decode(&image, file, error));
    return tn_image_resize(out, image, resized, processor->filter, error);
}

typedef struct levels {
    float of[3][256]; /* by channel and byte */
} levels;

static void fill_patch(float *row, const uint8_t *corner, size_t stride, const levels *numbers,
                       const tn_patch_layout *layout) {
    const size_t side = layout->patch;
    const size_t area = side * side;
    const size_t pixel_step = layout->channels_last ? 3 : 1;
    for (size_t channel = 0; channel < 3; channel++) {
        float *plane = row + channel * (layout->channels_last ? 1 : layout->frames * area);
        for (size_t y = 0; y < side; y++) {
            for (size_t x = 0; x < side; x++) {
                plane[(y * side + x) * pixel_step] =
                    numbers->of[channel][corner[y * stride + 3 * x + channel]];
            }
        }
        for (int32_t frame = 1; frame < layout->frames && !layout->channels_last; frame++) {
            memcpy(plane + frame * area, plane, area * sizeof *plane);
        }
    }
    for (int32_t frame = 1; frame < layout->frames && layout->channels_last; frame++) {
        memcpy(row + 3 * area * frame, row, 3 * area * sizeof *row);
    }
}

void tn_image_patches(float *rows, const tn_pixels *resized, const tn_image_processor *processor,
                      const tn_patch_layout *layout) {
    levels numbers;
    for (int channel = 0; channel < 3; channel++) {
        for (int byte = 0; byte < 256; byte++) {
            numbers.of[channel][byte] =
                ((float)(byte * processor->scale) - processor->mean[channel]) /
                processor->deviation[channel];
        }
    }
    const size_t stride = (size_t)resized->size.width * 3;
    const int32_t count = tn_patch_count(layout, resized->size);
    for (int32_t row = 0; row < count; row++) {
        const tn_patch_place place = tn_patch_place_of(layout, resized->size, row);
        const uint8_t *corner =
            resized->bytes + (place.y * stride + (size_t)place.x * 3) * layout->patch;
        fill_patch(rows + (size_t)row * tn_patch_width(layout), corner, stride, &numbers, layout);
    }
}
