/* Writes files so that a reader, a second writer or a kill never meets half of one. */
#ifndef TN_BASE_STORE_H
#define TN_BASE_STORE_H

#include "base/file.h"

/* Makes each folder of `path` that a slash ends. */
tine_status tn_make_folders(const char *path, tine_error *error);

/* Each replaces what is at `path` in one step, making the folders above it. */
tine_status tn_file_replace(const char *path, tn_str content, tine_error *error);
tine_status tn_link_replace(const char *path, const char *target, tine_error *error);

/* Locks the folder that holds `path` against other processes and threads, making it first. */
tine_status tn_folder_lock(int *out, const char *path, double patience_seconds, tine_error *error);
void tn_folder_unlock(int lock);

#endif
