/* Runs src/image on files. Each gets a line of JSON, and its result in FILE.out.
 *
 *     image_driver pixels FILTER WIDTH HEIGHT FILE...   RGB bytes; a size of 0 is the image's own
 *     image_driver patches FOLDER PATCH BLOCK FRAMES CHANNELS_LAST FILE...   float rows
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "image/patches.h"
#include "image/resize.h"

static int32_t number(const char *word) {
    return (int32_t)strtol(word, NULL, 10);
}

static tine_status save(const char *name, const void *data, size_t bytes, tine_error *error) {
    tn_path path;
    snprintf(path.text, sizeof path.text, "%s.out", name);
    FILE *file = fopen(path.text, "wb");
    if (!file) {
        return tn_fail_with_errno(path.text, error);
    }
    const bool written = fwrite(data, 1, bytes, file) == bytes;
    return fclose(file) == 0 && written ? TINE_OK : tn_fail_with_errno(path.text, error);
}

static tine_status make_pixels(char **words, const char *name, tn_str file, tine_error *error) {
    tn_image_size size;
    TN_TRY(tn_image_measure(&size, file, error));
    if (number(words[1]) > 0) {
        size = (tn_image_size){number(words[1]), number(words[2])};
    }
    const tn_image_processor processor = {.filter = (tn_filter)number(words[0])};
    tn_pixels pixels;
    TN_TRY(tn_image_prepare(&pixels, file, &processor, size, error));
    const tine_status status =
        save(name, pixels.bytes, (size_t)size.width * size.height * 3, error);
    free(pixels.bytes);
    TN_TRY(status);
    printf("{\"width\": %d, \"height\": %d}\n", size.width, size.height);
    return TINE_OK;
}

static tine_status make_patches(char **words, const char *name, tn_str file, tine_error *error) {
    const tn_patch_layout layout = {number(words[1]), number(words[2]), number(words[3]),
                                    number(words[4])};
    tn_image_processor processor;
    tn_image_size size;
    tn_image_fit fit;
    tn_pixels pixels;
    TN_TRY(tn_image_processor_load(&processor, words[0], error));
    TN_TRY(tn_image_measure(&size, file, error));
    TN_TRY(tn_image_processor_fit(&fit, &processor, size, error));
    TN_TRY(tn_image_prepare(&pixels, file, &processor, fit.size, error));
    const int32_t count = tn_patch_count(&layout, fit.size);
    const size_t bytes = sizeof(float) * count * tn_patch_width(&layout);
    float *rows = malloc(bytes);
    if (rows) {
        tn_image_patches(rows, &pixels, &processor, &layout);
    }
    const tine_status status = rows ? save(name, rows, bytes, error) : TN_FAIL_MEMORY(error);
    free(rows);
    free(pixels.bytes);
    TN_TRY(status);
    printf("{\"tokens\": %d, \"most_tokens\": %d, \"places\": [", fit.tokens,
           processor.most_tokens);
    for (int32_t row = 0; row < count; row++) {
        const tn_patch_place place = tn_patch_place_of(&layout, fit.size, row);
        printf("%s[%d, %d]", row ? ", " : "", place.x, place.y);
    }
    printf("]}\n");
    return TINE_OK;
}

int main(int count, char **words) {
    const bool wants_pixels = count > 1 && strcmp(words[1], "pixels") == 0;
    for (int i = wants_pixels ? 5 : 7; i < count; i++) {
        tine_error error;
        tn_str mapping;
        if (tn_file_map(&mapping, words[i], &error) != TINE_OK) {
            return 1;
        }
        /* On the heap, where the sanitizer sees a read past its end. */
        char *bytes = malloc(TN_MAX(mapping.length, 1));
        if (!bytes) {
            return 1;
        }
        const tn_str file = {memcpy(bytes, mapping.data, mapping.length), mapping.length};
        if ((wants_pixels ? make_pixels : make_patches)(words + 2, words[i], file, &error)) {
            tn_buffer quoted = {0};
            tn_json_quote(&quoted, tn_str_of(error.message));
            printf("{\"error\": %s}\n", tn_buffer_str(&quoted).data);
            tn_buffer_free(&quoted);
        }
        free(bytes);
        tn_file_unmap(&mapping);
    }
    return 0;
}
