/* Holds copies of image files, since a chat may outlast the files. */
#include "cli/images.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"

tine_status tn_attach(tn_attachments *all, const char *path, size_t message, tine_error *error) {
    if (strstr(path, "://") && !tn_path_exists(path)) {
        return TN_FAIL(error, TINE_IO_ERROR, "%.800s: an image must be a file; download it first",
                       path);
    }
    tn_str file;
    TN_TRY(tn_file_map(&file, path, error));
    const tine_image image = {tn_arena_copy(&all->arena, file.data, file.length), file.length,
                              message};
    tn_file_unmap(&file);
    const char *kept_path = tn_arena_copy(&all->arena, path, strlen(path));
    if (!image.data || !kept_path ||
        !TN_RESERVE(all->images, all->image_capacity, all->count + 1) ||
        !TN_RESERVE(all->paths, all->path_capacity, all->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    all->paths[all->count] = kept_path;
    all->images[all->count++] = image;
    return TINE_OK;
}

void tn_attachments_name(tine_error *error, const tn_attachments *all) {
    const tine_error cause = *error;
    for (size_t i = 0; i < all->count; i++) {
        char name[32];
        const int length = snprintf(name, sizeof name, "images[%zu]", i);
        if (tn_str_starts_with(tn_str_of(cause.message), tn_str_of(name))) {
            tn_error_set(error, cause.status, "%.400s%s", all->paths[i], cause.message + length);
        }
    }
}

void tn_attachments_free(tn_attachments *all) {
    free(all->images);
    free(all->paths);
    tn_arena_free(&all->arena);
    *all = (tn_attachments){0};
}
