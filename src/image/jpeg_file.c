/* Reads JPEG files through libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h> /* which jpeglib.h needs first */

#include <jerror.h>
#include <jpeglib.h>

#include "image/file_formats.h"

/* Each scan passes over the whole image and may take a few bytes. Encoders write about ten. */
#define MOST_SCANS 100
#define XMP_MARK ((tn_str){"http://ns.adobe.com/xap/1.0/", 29})

typedef struct reader {
    struct jpeg_decompress_struct jpeg; /* first, so that the callbacks can take the whole */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    tn_str exif;
    tn_str xmp;
    jmp_buf escape;
    tine_error *error;
    tine_status status;
} reader;

static void fail(j_common_ptr jpeg) {
    reader *job = (reader *)jpeg;
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    job->status = jpeg->err->msg_code == JERR_OUT_OF_MEMORY
                      ? TN_FAIL_MEMORY(job->error)
                      : TN_FAIL(job->error, TINE_INVALID_ARGUMENT, "%s", cause);
    longjmp(job->escape, 1);
}

/* The library only warns when it makes pixels up. These warnings cost none, and cameras earn them.
 */
static void hear(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL) {
        fail(jpeg);
    }
}

static void count_scans(j_common_ptr jpeg) {
    reader *job = (reader *)jpeg;
    if (job->jpeg.input_scan_number > MOST_SCANS) {
        job->status =
            TN_FAIL(job->error, TINE_INVALID_ARGUMENT, "it has over %d scans", MOST_SCANS);
        longjmp(job->escape, 1);
    }
}

/* Notes the metadata where it lies. The library would copy it, into a list that takes quadratic
 * time to build. */
static boolean note_segment(j_decompress_ptr jpeg) {
    reader *job = (reader *)jpeg;
    struct jpeg_source_mgr *source = jpeg->src;
    const JOCTET *start = source->next_input_byte;
    const size_t length = source->bytes_in_buffer >= 2 ? (size_t)(start[0] << 8 | start[1]) : 2;
    if (length < 2 || length > source->bytes_in_buffer) {
        ERREXIT(jpeg, JERR_INPUT_EOF);
    }
    const tn_str segment = {(const char *)start + 2, length - 2};
    if (!job->exif.data && tn_str_starts_with(segment, TN_EXIF_MARK)) {
        job->exif = segment;
    } else if (tn_str_starts_with(segment, XMP_MARK)) {
        job->xmp = segment;
    }
    source->skip_input_data(jpeg, (long)length);
    return TRUE;
}

/* Inks are stored inverted, as Adobe's programs do it. */
static void inks_to_rgb(uint8_t *rgb, const uint8_t *inks, size_t count) {
    for (size_t i = 0; i < count; i++) {
        for (size_t channel = 0; channel < 3; channel++) {
            rgb[3 * i + channel] = (uint8_t)((inks[4 * i + channel] * inks[4 * i + 3] + 127) / 255);
        }
    }
}

static void read_pixels(uint8_t *pixels, j_decompress_ptr jpeg) {
    const bool has_inks = jpeg->num_components == 4;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    const JDIMENSION width = jpeg->output_width;
    JSAMPARRAY inks =
        has_inks ? jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * width, 1) : NULL;
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels + (size_t)jpeg->output_scanline * width * 3;
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks) {
            inks_to_rgb(row, inks[0], width);
        }
    }
}

static void read_file(tn_image_header *out, uint8_t *pixels, reader *job, tn_str file) {
    j_decompress_ptr jpeg = &job->jpeg;
    if (setjmp(job->escape)) {
        return;
    }
    jpeg_create_decompress(jpeg);
    jpeg->progress = &job->progress;
    jpeg_mem_src(jpeg, (const unsigned char *)file.data, file.length);
    jpeg_set_marker_processor(jpeg, JPEG_APP0 + 1, note_segment);
    jpeg_read_header(jpeg, TRUE);
    *out = (tn_image_header){{(int32_t)jpeg->image_width, (int32_t)jpeg->image_height},
                             tn_image_orientation(job->exif, job->xmp)};
    if (pixels) {
        read_pixels(pixels, jpeg);
    }
}

tine_status tn_jpeg_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error) {
    reader job = {.progress.progress_monitor = count_scans, .error = error};
    job.jpeg.err = jpeg_std_error(&job.errors);
    job.errors.error_exit = fail;
    job.errors.emit_message = hear;
    read_file(out, pixels, &job, file);
    jpeg_destroy_decompress(&job.jpeg);
    return job.status;
}
