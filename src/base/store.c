/* Drafts beside their files, renames, and folder locks. */
#include "base/store.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/system.h"

tine_status tn_make_folders(const char *path, tine_error *error) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        tn_path folder;
        snprintf(folder.text, sizeof folder.text, "%.*s", (int)(slash - path), path);
        if (!tn_path_is_folder(folder.text) && mkdir(folder.text, 0777) != 0 && errno != EEXIST) {
            return tn_fail_with_errno(folder.text, error);
        }
    }
    return TINE_OK;
}

/* A fresh name beside `path`, in a folder that exists. */
static tine_status name_draft(tn_path *out, const char *path, tine_error *error) {
    if (snprintf(out->text, sizeof out->text, "%s.%016llx.tmp", path,
                 (unsigned long long)tn_random_seed()) >= (int)sizeof out->text) {
        return TN_FAIL(error, TINE_IO_ERROR, "the path %.200s is too long", path);
    }
    return tn_make_folders(path, error);
}

static tine_status publish_draft(const tn_path *draft, bool written, const char *path,
                                 tine_error *error) {
    if (written && rename(draft->text, path) == 0) {
        return TINE_OK;
    }
    const tine_status status = tn_fail_with_errno(path, error);
    unlink(draft->text);
    return status;
}

tine_status tn_file_replace(const char *path, tn_str content, tine_error *error) {
    tn_path draft;
    TN_TRY(name_draft(&draft, path, error));
    FILE *file = fopen(draft.text, "wxe");
    bool written = file && fwrite(content.data, 1, content.length, file) == content.length;
    written = file && fclose(file) == 0 && written;
    return publish_draft(&draft, written, path, error);
}

tine_status tn_link_replace(const char *path, const char *target, tine_error *error) {
    tn_path draft;
    TN_TRY(name_draft(&draft, path, error));
    return publish_draft(&draft, symlink(target, draft.text) == 0, path, error);
}

tine_status tn_folder_lock(int *out, const char *path, double patience_seconds, tine_error *error) {
    TN_TRY(tn_make_folders(path, error));
    tn_path copy;
    snprintf(copy.text, sizeof copy.text, "%s", path);
    const char *folder = dirname(copy.text);
    const int lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock < 0) {
        return tn_fail_with_errno(folder, error);
    }
    /* Any other failure is a file system with no such locks, where renames are still whole. */
    const double deadline = tn_seconds() + patience_seconds;
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (tn_seconds() > deadline) {
            close(lock);
            return TN_FAIL(error, TINE_IO_ERROR, "%s is locked by another process", folder);
        }
        usleep(1000);
    }
    *out = lock;
    return TINE_OK;
}

void tn_folder_unlock(int lock) {
    flock(lock, LOCK_UN); /* a child that was forked meanwhile shares the descriptor */
    close(lock);
}
