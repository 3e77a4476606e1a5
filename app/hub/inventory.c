/* Lists and removes cached models. */
#include <dirent.h>
#include <errno.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/gguf.h"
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

/* What a repository's cache folder holds. */
typedef struct contents {
    int64_t bytes;
    bool has_weights;     /* in safetensors */
    bool has_other_files; /* a config or a tokenizer */
    const char **snapshots;
    size_t snapshot_count;
    size_t snapshot_capacity;
    tn_listing ggufs; /* the cached ones, and the rest of the usual revision's */
} contents;

static void free_contents(contents *found) {
    free(found->snapshots);
    tn_listing_free(&found->ggufs);
}

static tine_status add_snapshot(contents *out, const char *path, tine_error *error) {
    const char *kept = tn_arena_copy(&out->ggufs.arena, path, strlen(path));
    if (!kept || !TN_RESERVE(out->snapshots, out->snapshot_capacity, out->snapshot_count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    out->snapshots[out->snapshot_count++] = kept;
    out->has_weights |= tn_hub_has_weights(path);
    out->has_other_files |= tn_cache_file_size(path, "config.json") >= 0 ||
                            tn_cache_file_size(path, "tokenizer.json") >= 0;
    return tn_gguf_list_cached(&out->ggufs, path, error);
}

/* Free `out` after a failure too. */
static tine_status survey(contents *out, const tn_cache *cache, tine_error *error) {
    *out = (contents){0};
    tn_listing_load(&out->ggufs, cache); /* so that a tag means here what it means on the Hub */
    char *roots[] = {(char *)cache->folder.text, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!walk) {
        return tn_fail_with_errno(cache->folder.text, error);
    }
    tine_status status = TINE_OK;
    for (const FTSENT *entry = fts_read(walk); entry && status == TINE_OK; entry = fts_read(walk)) {
        out->bytes += entry_bytes(entry);
        if (entry->fts_info == FTS_D && entry->fts_level == 2 &&
            strcmp(entry->fts_parent->fts_name, "snapshots") == 0) {
            status = add_snapshot(out, entry->fts_path, error);
        }
    }
    fts_close(walk);
    return status;
}

typedef struct inventory {
    tn_arena *arena;
    tn_hub_model *models;
    size_t count;
    size_t capacity;
} inventory;

static tine_status add_model(inventory *out, tn_hub_model model, tine_error *error) {
    model.name = tn_arena_copy(out->arena, model.name, strlen(model.name));
    model.folder = tn_arena_copy(out->arena, model.folder, strlen(model.folder));
    if (!model.name || !model.folder || !TN_RESERVE(out->models, out->capacity, out->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    out->models[out->count++] = model;
    return TINE_OK;
}

/* Each whole GGUF model has a line. The repository has one for what is left, if that is anything.
 */
static tine_status describe(inventory *out, const tn_cache *cache, const contents *found,
                            tine_error *error) {
    tn_hub_model rest = {cache->name.repository, cache->folder.text, found->bytes,
                         found->has_weights};
    const size_t before = out->count;
    for (size_t i = 0; i < found->ggufs.count; i++) {
        const tn_hub_file *file = &found->ggufs.files[i];
        int64_t bytes = -1;
        tn_path path;
        for (size_t at = 0; tn_gguf_is_model(file->path) && bytes < 0 && at < found->snapshot_count;
             at++) {
            bytes = tn_gguf_cached_bytes(found->snapshots[at], file->path);
            TN_TRY(tn_path_join(&path, found->snapshots[at], file->path, error));
        }
        if (bytes >= 0) {
            char name[512];
            const tn_str tag = tn_gguf_tag(&found->ggufs, file);
            snprintf(name, sizeof name, "%s:%.*s", rest.name, TN_STR_ARGS(tag));
            TN_TRY(add_model(out, (tn_hub_model){name, path.text, bytes, true}, error));
            rest.bytes = TN_MAX(rest.bytes - bytes, 0);
        }
    }
    const bool shown = out->count == before || found->has_weights || found->has_other_files;
    return shown ? add_model(out, rest, error) : TINE_OK;
}

static tine_status add_repository(inventory *out, const char *name, tine_error *error) {
    tn_cache cache;
    contents found;
    TN_TRY(tn_cache_open(&cache, name, error));
    tine_status status = survey(&found, &cache, error);
    if (status == TINE_OK) {
        status = describe(out, &cache, &found, error);
    }
    free_contents(&found);
    return status;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const tn_hub_model *)a)->name, ((const tn_hub_model *)b)->name);
}

tine_status tn_hub_list(const tn_hub_model **out, size_t *count, tn_arena *arena,
                        tine_error *error) {
    tn_path root;
    TN_TRY(tn_hub_cache_root(&root, error));
    *count = 0;
    DIR *folder = opendir(root.text);
    if (!folder) {
        return errno == ENOENT ? TINE_OK : tn_fail_with_errno(root.text, error);
    }
    inventory all = {.arena = arena};
    tine_status status = TINE_OK;
    for (const struct dirent *entry; status == TINE_OK && (entry = readdir(folder));) {
        tn_hub_name name;
        if (tn_hub_name_of_folder(&name, entry->d_name)) {
            status = add_repository(&all, name.repository, error);
        }
    }
    closedir(folder);
    if (status == TINE_OK && all.count > 0) {
        qsort(all.models, all.count, sizeof *all.models, by_name);
        *out = (tn_hub_model *)tn_arena_copy(arena, all.models, all.count * sizeof *all.models);
        *count = *out ? all.count : 0;
        status = *out ? TINE_OK : TN_FAIL_MEMORY(error);
    }
    free(all.models);
    return status;
}

static tine_status remove_folder(const tn_cache *cache, tine_error *error) {
    char *roots[] = {(char *)cache->folder.text, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, NULL);
    if (!walk) {
        return tn_fail_with_errno(cache->folder.text, error);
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

/* Removes a snapshot's file, and the folder's own blob of the name that it links to. */
static tine_status remove_file(const tn_cache *cache, const char *path, tine_error *error) {
    tn_path target = {""};
    const bool is_link = readlink(path, target.text, sizeof target.text - 1) > 0;
    const char *slash = is_link ? strrchr(target.text, '/') : NULL;
    if (slash && (tn_hub_is_hash(slash + 1, TN_SHA256_DIGITS) ||
                  tn_hub_is_hash(slash + 1, TN_SHA1_DIGITS))) {
        tn_path blob;
        TN_TRY(tn_cache_path(&blob, cache, error, "blobs%s", slash));
        if (unlink(blob.text) != 0 && errno != ENOENT) {
            return tn_fail_with_errno(blob.text, error);
        }
    }
    return unlink(path) == 0 ? TINE_OK : tn_fail_with_errno(path, error);
}

static tine_status remove_gguf(size_t *removed, const tn_cache *cache, const contents *found,
                               tine_error *error) {
    const tn_hub_file *first = NULL;
    TN_TRY(tn_gguf_pick(&first, &found->ggufs, cache->name.tag, error));
    const tn_gguf_name name = tn_gguf_name_of(first->path);
    for (size_t at = 0; at < found->snapshot_count && tn_hub_is_inner_path(first->path); at++) {
        for (int32_t number = 1; number <= name.count; number++) {
            tn_path path;
            TN_TRY(tn_path_join(&path, found->snapshots[at], tn_gguf_sibling(name, number).text,
                                error));
            if (tn_path_exists(path.text)) {
                TN_TRY(remove_file(cache, path.text, error));
                ++*removed;
            }
        }
    }
    return TINE_OK;
}

/* Whether any snapshot still has a file. */
static bool holds_files(const tn_cache *cache) {
    tn_path snapshots;
    char *roots[] = {snapshots.text, NULL};
    FTS *walk = tn_cache_path(&snapshots, cache, NULL, "snapshots") == TINE_OK
                    ? fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, NULL)
                    : NULL;
    if (!walk) {
        return true;
    }
    const FTSENT *entry = fts_read(walk);
    while (entry && (entry->fts_info == FTS_D || entry->fts_info == FTS_DP)) {
        entry = fts_read(walk);
    }
    const bool found = entry != NULL;
    fts_close(walk);
    return found;
}

tine_status tn_hub_remove(const char *name, tine_error *error) {
    tn_cache cache;
    TN_TRY(tn_cache_open(&cache, name, error));
    if (strchr(name, '@')) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "a model is removed with all its revisions: name it as %.*s",
                       (int)strcspn(name, "@"), name);
    }
    size_t removed = tn_path_exists(cache.folder.text) && !cache.name.tag[0];
    if (cache.name.tag[0] && tn_path_exists(cache.folder.text)) {
        contents found;
        tine_status status = survey(&found, &cache, error);
        if (status == TINE_OK) {
            status = remove_gguf(&removed, &cache, &found, error);
        }
        free_contents(&found);
        TN_TRY(status);
    }
    if (removed == 0) {
        return TN_FAIL(error, TINE_IO_ERROR, "%s is not in the cache at %s", name, cache.root.text);
    }
    return cache.name.tag[0] && holds_files(&cache) ? TINE_OK : remove_folder(&cache, error);
}
