/* Lists and removes cached models. */
#include <dirent.h>
#include <errno.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "hub/cache.h"
#include "hub/hub.h"
#include "hub/settings.h"

/* A blob may be a link into huggingface_hub's store of blobs that several models share, and a
 * snapshot holds plain files where links do not work. */
static int64_t entry_bytes(const FTSENT *entry) {
    if (entry->fts_info == FTS_F) {
        return entry->fts_statp->st_size;
    }
    const bool shared_blob = entry->fts_info == FTS_SL && entry->fts_level == 2 &&
                             strcmp(entry->fts_parent->fts_name, "blobs") == 0;
    struct stat target;
    return shared_blob && stat(entry->fts_path, &target) == 0 ? target.st_size : 0;
}

static tine_status measure(tn_hub_model *model, tine_error *error) {
    char *roots[] = {(char *)model->folder, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!walk) {
        return tn_fail_with_errno(model->folder, error);
    }
    for (const FTSENT *entry = fts_read(walk); entry; entry = fts_read(walk)) {
        model->bytes += entry_bytes(entry);
        if (entry->fts_info == FTS_D && entry->fts_level == 2 &&
            strcmp(entry->fts_parent->fts_name, "snapshots") == 0) {
            model->has_weights |= tn_hub_has_weights(entry->fts_path);
        }
    }
    fts_close(walk);
    return TINE_OK;
}

static tine_status describe(tn_hub_model *out, tn_arena *arena, const char *root,
                            const tn_hub_name *name, tine_error *error) {
    tn_path folder;
    TN_TRY(tn_path_join(&folder, root, name->folder, error));
    out->name = tn_arena_copy(arena, name->repository, strlen(name->repository));
    out->folder = tn_arena_copy(arena, folder.text, strlen(folder.text));
    return out->name && out->folder ? measure(out, error) : TN_FAIL_MEMORY(error);
}

tine_status tn_hub_list(const tn_hub_model **out, size_t *count, tn_arena *arena,
                        tine_error *error) {
    tn_path root;
    TN_TRY(tn_hub_cache_root(&root, error));
    *count = 0;
    struct dirent **entries = NULL;
    const int entry_count = scandir(root.text, &entries, NULL, alphasort);
    if (entry_count < 0) {
        return errno == ENOENT ? TINE_OK : tn_fail_with_errno(root.text, error);
    }
    tn_hub_model *models = tn_arena_alloc(arena, (size_t)entry_count, sizeof *models);
    tine_status status = models ? TINE_OK : TN_FAIL_MEMORY(error);
    for (int i = 0; i < entry_count; i++) {
        tn_hub_name name;
        if (status == TINE_OK && tn_hub_name_of_folder(&name, entries[i]->d_name)) {
            status = describe(&models[(*count)++], arena, root.text, &name, error);
        }
        free(entries[i]);
    }
    free(entries);
    *out = models;
    return status;
}

tine_status tn_hub_remove(const char *name, tine_error *error) {
    tn_cache cache;
    TN_TRY(tn_cache_open(&cache, name, error));
    if (strchr(name, '@')) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "a model is removed with all its revisions: name it as %s",
                       cache.name.repository);
    }
    if (!tn_path_exists(cache.folder.text)) {
        return TN_FAIL(error, TINE_IO_ERROR, "%s is not in the cache at %s", name, cache.root.text);
    }
    char *roots[] = {cache.folder.text, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, NULL);
    if (!walk) {
        return tn_fail_with_errno(cache.folder.text, error);
    }
    tine_status status = TINE_OK;
    for (const FTSENT *entry = fts_read(walk); entry && status == TINE_OK; entry = fts_read(walk)) {
        /* A folder comes twice, and is empty the second time. */
        if (entry->fts_info != FTS_D && remove(entry->fts_path) != 0) {
            status = tn_fail_with_errno(entry->fts_path, error);
        }
    }
    fts_close(walk);
    return status;
}
