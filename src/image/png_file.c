/* Reads PNG files through libpng. */
#include <png.h>

#include "image/file_formats.h"

#define XMP_MARK ((tn_str){"XML:com.adobe.xmp", 18})

enum {
    SIGNATURE_BYTES = 8,
    CHUNK_FRAME_BYTES = 12 /* its length, name and checksum */
};

typedef struct reader {
    tn_str rest;
    tine_error *error;
    tine_status status;
} reader;

static void fail(png_structp png, const char *cause) {
    reader *job = png_get_error_ptr(png);
    job->status = TN_FAIL(job->error, TINE_INVALID_ARGUMENT, "%s", cause);
    png_longjmp(png, 1);
}

static void ignore_warning(png_structp png, const char *message) {
    (void)png;
    (void)message;
}

static void supply(png_structp png, png_bytep out, size_t length) {
    reader *job = png_get_io_ptr(png);
    if (length > job->rest.length) {
        png_error(png, "it ends too soon");
    }
    memcpy(out, job->rest.data, length);
    job->rest = tn_str_after(job->rest, length);
}

/* Metadata may follow the pixels, which libpng would have to inflate to get past. */
static int32_t find_orientation(tn_str file) {
    tn_str exif = {0};
    tn_str xmp = {0};
    tn_str rest = tn_str_after(file, SIGNATURE_BYTES);
    while (rest.length >= CHUNK_FRAME_BYTES) {
        const tn_str name = {rest.data + 4, 4};
        const tn_str chunk = {rest.data + 8, png_get_uint_32((png_const_bytep)rest.data)};
        if (chunk.length > rest.length - CHUNK_FRAME_BYTES) {
            break;
        }
        if (tn_str_is(name, "eXIf")) {
            exif = chunk;
        } else if (tn_str_is(name, "iTXt") && tn_str_starts_with(chunk, XMP_MARK)) {
            xmp = chunk;
        }
        rest = tn_str_after(rest, chunk.length + CHUNK_FRAME_BYTES);
    }
    return tn_image_orientation(exif, xmp);
}

static void read_pixels(uint8_t *pixels, png_structp png, png_infop info, tn_image_size size) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; pass++) {
        for (int32_t y = 0; y < size.height; y++) {
            png_read_row(png, pixels + (size_t)y * size.width * 3, NULL);
        }
    }
}

static void read_file(tn_image_header *out, uint8_t *pixels, png_structp png, png_infop info,
                      tn_str file) {
    if (setjmp(png_jmpbuf(png))) {
        return;
    }
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1); /* all that are optional */
    png_read_info(png, info);
    out->size = (tn_image_size){(int32_t)png_get_image_width(png, info),
                                (int32_t)png_get_image_height(png, info)};
    out->orientation = find_orientation(file);
    if (pixels) {
        read_pixels(pixels, png, info, out->size);
    }
}

tine_status tn_png_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error) {
    reader job = {file, .error = error};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &job, fail, ignore_warning);
    png_infop info = png ? png_create_info_struct(png) : NULL;
    if (info) {
        png_set_read_fn(png, &job, supply);
        read_file(out, pixels, png, info, file);
    } else {
        job.status = TN_FAIL_MEMORY(error);
    }
    png_destroy_read_struct(&png, &info, NULL);
    return job.status;
}
