/* A temporary folder of small files. */
#ifndef TN_TESTS_SCRATCH_H
#define TN_TESTS_SCRATCH_H

#include <ftw.h>
#include <stdio.h>

#include "base/file.h"
#include "support/unit.h"

static inline tn_path scratch_new(void) {
    tn_path folder = {P_tmpdir "/tine-test-XXXXXX"};
    require(mkdtemp(folder.text));
    return folder;
}

static inline void scratch_write(const tn_path *folder, const char *name, const char *text) {
    tn_path path;
    require(tn_path_join(&path, folder->text, name, NULL) == TINE_OK);
    FILE *file = fopen(path.text, "w");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static inline int scratch_remove_entry(const char *path, const struct stat *status, int kind,
                                       struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

static inline void scratch_remove(const tn_path *folder) {
    require(nftw(folder->text, scratch_remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

#endif
