/* Reads and writes the cache's refs, links and small files. */
#include "hub/cache.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/system.h"
#include "hub/hub.h"
#include "hub/settings.h"

tine_status tn_cache_path(tn_path *out, const tn_cache *cache, tine_error *error,
                          const char *format, ...) {
    tn_path inner; /* if this is cut, the join is too long as well */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(inner.text, sizeof inner.text, format, arguments);
    va_end(arguments);
    return tn_path_join(out, cache->folder.text, inner.text, error);
}

/* A ref that is missing or damaged gives an empty commit, and so is fetched again. */
static void read_ref(char commit[TN_SHA1_DIGITS + 1], const char *path) {
    tn_str text;
    commit[0] = '\0';
    if (tn_file_map(&text, path, NULL) == TINE_OK) {
        snprintf(commit, TN_SHA1_DIGITS + 1, "%.*s", TN_STR_ARGS(text));
        tn_file_unmap(&text);
    }
    if (!tn_hub_is_hash(commit, TN_SHA1_DIGITS)) {
        commit[0] = '\0';
    }
}

tine_status tn_cache_open(tn_cache *out, const char *name, tine_error *error) {
    TN_TRY(tn_hub_name_parse(&out->name, name, error));
    TN_TRY(tn_hub_cache_root(&out->root, error));
    TN_TRY(tn_path_join(&out->folder, out->root.text, out->name.folder, error));
    if (tn_hub_is_hash(out->name.revision, TN_SHA1_DIGITS)) {
        memcpy(out->commit, out->name.revision, sizeof out->commit);
        return TINE_OK;
    }
    tn_path ref;
    TN_TRY(tn_cache_path(&ref, out, error, "refs/%s", out->name.revision));
    read_ref(out->commit, ref.text);
    return TINE_OK;
}

tine_status tn_cache_save_ref(const tn_cache *cache, tine_error *error) {
    tn_path ref;
    TN_TRY(tn_cache_path(&ref, cache, error, "refs/%s", cache->name.revision));
    char saved[sizeof cache->commit];
    read_ref(saved, ref.text);
    if (strcmp(saved, cache->commit) == 0) {
        return TINE_OK; /* the cache may be read-only */
    }
    return tn_file_replace(ref.text, tn_str_of(cache->commit), error);
}

tine_status tn_cache_prepare(const tn_cache *cache, tine_error *error) {
    tn_path path;
    TN_TRY(tn_cache_path(&path, cache, error, "blobs/"));
    TN_TRY(tn_make_folders(path.text, error));
    TN_TRY(tn_cache_path(&path, cache, error, "snapshots/"));
    TN_TRY(tn_make_folders(path.text, error));
    char locks[sizeof cache->name.folder + 16];
    snprintf(locks, sizeof locks, ".locks/%s/", cache->name.folder);
    TN_TRY(tn_path_join(&path, cache->root.text, locks, error));
    return tn_make_folders(path.text, error);
}

tine_status tn_cache_link(const tn_cache *cache, const char *file, const char *hash,
                          tine_error *error) {
    tn_path link;
    TN_TRY(tn_cache_path(&link, cache, error, "snapshots/%s/%s", cache->commit, file));
    tn_buffer target = {0};
    for (const char *slash = strchr(file, '/'); slash; slash = strchr(slash + 1, '/')) {
        tn_buffer_printf(&target, "../");
    }
    tn_buffer_printf(&target, "../../blobs/%s", hash);
    const tine_status status =
        target.failed ? TN_FAIL_MEMORY(error) : tn_link_replace(link.text, target.data, error);
    tn_buffer_free(&target);
    return status;
}

int64_t tn_cache_file_size(const char *folder, const char *name) {
    tn_path path;
    struct stat status;
    const bool found = tn_path_join(&path, folder, name, NULL) == TINE_OK &&
                       stat(path.text, &status) == 0 && S_ISREG(status.st_mode);
    return found ? status.st_size : -1;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

tine_status tn_cache_shards(const char ***out, size_t *count, tn_arena *arena, const char *folder,
                            tine_error *error) {
    const tn_json *index = NULL;
    TN_TRY(tn_json_load_optional(&index, arena, folder, TN_HUB_INDEX_FILE, error));
    const tn_json *map = tn_json_get(index, "weight_map");
    if (!tn_json_is(map, TN_JSON_OBJECT) || map->count == 0) {
        return TN_FAIL(error, TINE_BAD_FILE, TN_HUB_INDEX_FILE ": weight_map names no files");
    }
    const char **names = tn_arena_alloc(arena, map->count, sizeof *names);
    if (!names) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < map->count; i++) {
        const tn_str name =
            map->items[i].kind == TN_JSON_STRING ? map->items[i].string : tn_str_of("");
        if (!tn_hub_is_inner_path(name.data) ||
            !tn_str_ends_with(tn_str_of(name.data), tn_str_of(".safetensors"))) {
            return TN_FAIL(error, TINE_BAD_FILE,
                           TN_HUB_INDEX_FILE ": weight_map names \"%.*s\", which is no "
                                             "safetensors file inside the model's folder",
                           TN_STR_ARGS(name));
        }
        names[i] = name.data;
    }
    qsort(names, map->count, sizeof *names, compare_names);
    *count = 1;
    for (size_t i = 1; i < map->count; i++) {
        if (strcmp(names[i], names[*count - 1]) != 0) {
            names[(*count)++] = names[i];
        }
    }
    *out = names;
    return TINE_OK;
}

bool tn_hub_has_weights(const char *folder) {
    if (tn_cache_file_size(folder, TN_HUB_SINGLE_FILE) >= 0) {
        return true;
    }
    tn_arena arena = {0};
    const char **shards = NULL;
    size_t count = 0;
    bool complete = tn_cache_shards(&shards, &count, &arena, folder, NULL) == TINE_OK;
    for (size_t i = 0; complete && i < count; i++) {
        complete = tn_cache_file_size(folder, shards[i]) >= 0;
    }
    tn_arena_free(&arena);
    return complete;
}
