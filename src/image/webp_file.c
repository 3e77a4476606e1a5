/* Reads WebP files through libwebp. Of an animation it reads the first frame. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/file_formats.h"

static tn_str find_chunk(const WebPDemuxer *parts, const char *name) {
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(parts, name, 1, &found)) {
        return (tn_str){0};
    }
    const tn_str chunk = {(const char *)found.chunk.bytes, found.chunk.size};
    WebPDemuxReleaseChunkIterator(&found);
    return chunk;
}

/* The demuxer has checked that the frame lies within the canvas. */
static bool read_pixels(uint8_t *pixels, const WebPDemuxer *parts, tn_image_size canvas) {
    WebPIterator frame;
    if (!WebPDemuxGetFrame(parts, 1, &frame)) {
        return false;
    }
    const size_t stride = (size_t)canvas.width * 3;
    const size_t bytes = stride * canvas.height;
    const size_t start = frame.y_offset * stride + (size_t)frame.x_offset * 3;
    if (frame.width != canvas.width || frame.height != canvas.height) {
        memset(pixels, 0, bytes);
    }
    const bool sound = WebPDecodeRGBInto(frame.fragment.bytes, frame.fragment.size, pixels + start,
                                         bytes - start, (int)stride);
    WebPDemuxReleaseIterator(&frame);
    return sound;
}

tine_status tn_webp_read(tn_image_header *out, uint8_t *pixels, tn_str file, tine_error *error) {
    WebPDemuxer *parts = WebPDemux(&(WebPData){(const uint8_t *)file.data, file.length});
    if (!parts) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "it is cut short, or its headers are damaged");
    }
    out->size = (tn_image_size){(int32_t)WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH),
                                (int32_t)WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT)};
    out->orientation = tn_image_orientation(find_chunk(parts, "EXIF"), find_chunk(parts, "XMP "));
    const bool sound = !pixels || read_pixels(pixels, parts, out->size);
    WebPDemuxDelete(parts);
    return sound ? TINE_OK : TN_FAIL(error, TINE_INVALID_ARGUMENT, "its pixels are damaged");
}
