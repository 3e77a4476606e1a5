/* Paths and read-only mapped files. */
#ifndef TN_BASE_FILE_H
#define TN_BASE_FILE_H

#include <errno.h>

#include "base/text.h"

typedef struct tn_path {
    char text[4096];
} tn_path;

tine_status tn_path_join(tn_path *out, const char *folder, const char *name, tine_error *error);

/* Fails with TINE_IO_ERROR, the path and errno's meaning. */
static inline tine_status tn_fail_with_errno(const char *path, tine_error *error) {
    return TN_FAIL(error, TINE_IO_ERROR, "%s: %s", path, strerror(errno));
}

/* True for a dangling link too, so that opening it reports the damage. */
bool tn_path_exists(const char *path);
bool tn_path_is_folder(const char *path);

/* Maps a whole regular file. A Git LFS pointer is refused as such. Errors name the path. */
tine_status tn_file_map(tn_str *out, const char *path, tine_error *error);
void tn_file_unmap(tn_str *mapping);

/* Takes part of a mapping out of the resident set. It can still be read. */
void tn_file_release(const void *start, size_t length);

#endif
