/* Finds which way up an image is in its metadata. */
#include "image/file_formats.h"

enum {
    ORIENTATION_TAG = 0x112,
    ENTRY_BYTES = 12,
    TYPE_LONG = 4
};

/* 0 beyond the end. */
static uint32_t number_at(tn_str tiff, size_t offset, size_t bytes) {
    uint32_t value = 0;
    for (size_t i = 0; offset + bytes <= tiff.length && i < bytes; i++) {
        value = value << 8 | (uint8_t)tiff.data[offset + (tiff.data[0] == 'M' ? i : bytes - 1 - i)];
    }
    return value;
}

/* -1 if there is none. */
static int64_t from_exif(tn_str tiff) {
    while (tn_str_starts_with(tiff, TN_EXIF_MARK)) {
        tiff = tn_str_after(tiff, TN_EXIF_MARK.length);
    }
    if (number_at(tiff, 2, 2) != 42) {
        return -1;
    }
    const size_t directory = number_at(tiff, 4, 4);
    const size_t count = number_at(tiff, directory, 2);
    for (size_t i = 0; i < count; i++) {
        const size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (number_at(tiff, entry, 2) == ORIENTATION_TAG) {
            return number_at(tiff, entry + 8, number_at(tiff, entry + 2, 2) == TYPE_LONG ? 4 : 2);
        }
    }
    return -1;
}

static int64_t from_xmp(tn_str xmp) {
    static const char *const openings[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
    for (size_t i = 0; xmp.length > 0 && i < TN_COUNT(openings); i++) {
        const size_t length = strlen(openings[i]);
        const char *found = memmem(xmp.data, xmp.length - 1, openings[i], length);
        if (found) {
            return found[length] - '0';
        }
    }
    return -1;
}

int32_t tn_image_orientation(tn_str exif, tn_str xmp) {
    int64_t orientation = from_exif(exif);
    if (orientation < 0) {
        orientation = from_xmp(xmp);
    }
    return orientation >= 1 && orientation <= 8 ? (int32_t)orientation : 1;
}
