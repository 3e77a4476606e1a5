/* Tells a file's format by its first bytes, and has that format's reader read it. */
#include "image/decode.h"

#include <stdlib.h>

#include "image/file_formats.h"

/* Resizing takes memory by each side, as well as by the area. */
#define LONGEST_SIDE 65535

/* Those with no reader are here to be refused by name. */
static const struct file_format {
    const char *name;
    size_t offset;
    const char *signature;
    tine_status (*read)(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error);
} formats[] = {
    {"JPEG", 0, "\xff\xd8\xff", tn_jpeg_read},
    {"PNG", 0, "\x89PNG", tn_png_read},
    {"WebP", 8, "WEBP", tn_webp_read},
    {"GIF", 0, "GIF8", NULL},
    {"BMP", 0, "BM", NULL},
    {"TIFF", 0, "II*", NULL},
    {"TIFF", 0, "MM", NULL},
    {"HEIC", 4, "ftyphei", NULL},
    {"AVIF", 4, "ftypavi", NULL},
    {"PDF", 0, "%PDF", NULL},
    {"SVG", 0, "<svg", NULL},
};

static tine_status read_as(const struct file_format *format, tn_image_header *out, uint8_t *pixels,
                           tn_str file, tine_error *error) {
    if (!format->read) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the image is in %s format; convert it to JPEG, PNG or WebP", format->name);
    }
    const tine_status status = format->read(out, pixels, file, error);
    if (status == TINE_INVALID_ARGUMENT) {
        tn_error_prefix(error, "the %s file cannot be read", format->name);
    }
    if (status == TINE_OK && TN_MAX(out->size.width, out->size.height) > LONGEST_SIDE) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the image is %d by %d pixels, and the limit for a side is %d",
                       out->size.width, out->size.height, LONGEST_SIDE);
    }
    return status;
}

static tine_status read_file(tn_image_header *out, uint8_t *pixels, tn_str file,
                             tine_error *error) {
    for (size_t i = 0; i < TN_COUNT(formats); i++) {
        const struct file_format *format = &formats[i];
        if (file.length > format->offset &&
            tn_str_starts_with(tn_str_after(file, format->offset), tn_str_of(format->signature))) {
            return read_as(format, out, pixels, file, error);
        }
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the image is %s",
                   file.length ? "not a JPEG, PNG or WebP file" : "empty");
}

tine_status tn_image_measure(tn_image_size *out, tn_str file, tine_error *error) {
    tn_image_header header;
    TN_TRY(read_file(&header, NULL, file, error));
    *out = tn_upright_size(header.size, header.orientation);
    return TINE_OK;
}

tine_status tn_image_decode(tn_stored_image *out, tn_str file, tine_error *error) {
    tn_image_header header;
    TN_TRY(read_file(&header, NULL, file, error));
    uint8_t *bytes = malloc((size_t)header.size.width * header.size.height * 3);
    const tine_status status =
        bytes ? read_file(&header, bytes, file, error) : TN_FAIL_MEMORY(error);
    if (status != TINE_OK) {
        free(bytes);
        return status;
    }
    *out = (tn_stored_image){{header.size, bytes}, header.orientation};
    return TINE_OK;
}
