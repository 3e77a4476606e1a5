/* Paths and read-only mapped files. */
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

tine_status tn_path_join(tn_path *out, const char *folder, const char *name, tine_error *error) {
    const char *slash = tn_str_ends_with(tn_str_of(folder), tn_str_of("/")) ? "" : "/";
    const int length = snprintf(out->text, sizeof out->text, "%s%s%s", folder, slash, name);
    if (length < 0 || (size_t)length >= sizeof out->text) {
        return TN_FAIL(error, TINE_IO_ERROR, "the path of %.200s is too long", name);
    }
    return TINE_OK;
}

bool tn_path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

bool tn_path_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static tine_status map_descriptor(tn_str *out, int descriptor, const char *path,
                                  tine_error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        return TN_FAIL(error, TINE_IO_ERROR, "%s: not a regular file", path);
    }
    const size_t length = (size_t)status.st_size;
    const void *data = length ? mmap(NULL, length, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    if (data == MAP_FAILED) {
        return TN_FAIL(error, TINE_IO_ERROR, "%s: cannot be mapped: %s", path, strerror(errno));
    }
    *out = (tn_str){data, length};
    return TINE_OK;
}

tine_status tn_file_map(tn_str *out, const char *path, tine_error *error) {
    *out = (tn_str){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return tn_fail_with_errno(path, error);
    }
    const tine_status status = map_descriptor(out, descriptor, path, error);
    close(descriptor);
    TN_TRY(status);
    if (tn_str_starts_with(*out, tn_str_of("version https://git-lfs"))) {
        tn_file_unmap(out);
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: this is a Git LFS pointer, not the file; run `git lfs pull`", path);
    }
    return TINE_OK;
}

void tn_file_unmap(tn_str *mapping) {
    if (mapping->length > 0) {
        munmap((void *)mapping->data, mapping->length);
    }
    *mapping = (tn_str){0};
}

void tn_file_release(const void *start, size_t length) {
    const size_t into_page = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)start - into_page, length + into_page, MADV_DONTNEED);
}
