/* Calls the Hub's revision and tree APIs, and keeps trees/COMMIT.json. */
#include "hub/listing.h"

#include <stdlib.h>

#include "base/json.h"

/* A page of the tree has up to a thousand entries. */
enum {
    MOST_PAGES = 200,
    LARGEST_ANSWER = 16 << 20,
    TREE_FORMAT_VERSION = 1
};

void tn_listing_free(tn_listing *listing) {
    free(listing->files);
    tn_arena_free(&listing->arena);
    *listing = (tn_listing){0};
}

static const char *string_member(const tn_json *object, const char *key) {
    const tn_json *value = tn_json_get(object, key);
    return tn_json_is(value, TN_JSON_STRING) ? value->string.data : NULL;
}

static int64_t count_member(const tn_json *object, const char *key) {
    const tn_json *value = tn_json_get(object, key);
    return tn_json_is(value, TN_JSON_INTEGER) ? value->integer : -1;
}

static tine_status collect(int64_t offset, tn_str bytes, void *user, tine_error *error) {
    tn_buffer *body = user;
    if (offset > LARGEST_ANSWER) {
        return TN_FAIL(error, TINE_BAD_FILE, "the Hub's answer is over %d bytes", LARGEST_ANSWER);
    }
    tn_buffer_truncate(body, (size_t)offset);
    tn_buffer_append(body, bytes);
    return body->failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

static tine_status get_json(const tn_json **out, tn_arena *arena, tn_http *http,
                            tn_http_transfer *transfer, tine_error *error) {
    tn_buffer body = {0};
    transfer->sink = collect;
    transfer->user = &body;
    tine_status status = tn_http_get(http, transfer, error);
    if (status == TINE_OK) {
        status = tn_json_parse(out, arena, tn_buffer_str(&body), error);
        if (status != TINE_OK) {
            tn_error_prefix(error, "the Hub's answer is not JSON");
        }
    }
    tn_buffer_free(&body);
    transfer->user = NULL;
    return status;
}

tine_status tn_listing_resolve(tn_cache *cache, tn_http *http, tine_error *error) {
    tn_buffer path = {0};
    tn_buffer_printf(&path, "api/models/%s/revision/", cache->name.repository);
    tn_http_escape(&path, cache->name.revision, "");
    tn_arena arena = {0};
    const tn_json *answer = NULL;
    tine_status status = get_json(&answer, &arena, http, &(tn_http_transfer){.path = &path}, error);
    const char *commit = status == TINE_OK ? string_member(answer, "sha") : NULL;
    if (commit && tn_hub_is_hash(commit, TN_SHA1_DIGITS)) {
        memcpy(cache->commit, commit, sizeof cache->commit);
    } else if (status == TINE_OK) {
        status = TN_FAIL(error, TINE_BAD_FILE, "the Hub's answer has no commit hash in \"sha\"");
    }
    tn_arena_free(&arena);
    tn_buffer_free(&path);
    return status;
}

static tine_status add_file(tn_listing *listing, tn_hub_file file, tine_error *error) {
    if (!file.path || !file.git_hash || file.size < 0) {
        return TN_FAIL(error, TINE_BAD_FILE, "the Hub lists a file with no path, hash or size");
    }
    if (!TN_RESERVE(listing->files, listing->capacity, listing->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    listing->files[listing->count++] = file;
    return TINE_OK;
}

static tine_status add_page(tn_listing *listing, const tn_json *page, tine_error *error) {
    if (!tn_json_is(page, TN_JSON_ARRAY)) {
        return TN_FAIL(error, TINE_BAD_FILE, "the Hub's list of files is not an array");
    }
    for (size_t i = 0; i < page->count; i++) {
        const tn_json *entry = &page->items[i];
        const char *type = string_member(entry, "type");
        const tn_hub_file file = {
            .path = string_member(entry, "path"),
            .git_hash = string_member(entry, "oid"),
            .lfs_hash = string_member(tn_json_get(entry, "lfs"), "oid"),
            .xet_hash = string_member(entry, "xetHash"),
            .size = count_member(entry, "size"),
        };
        if (type && strcmp(type, "file") == 0) {
            TN_TRY(add_file(listing, file, error));
        }
    }
    return TINE_OK;
}

tine_status tn_listing_download(tn_listing *out, const tn_cache *cache, tn_http *http,
                                tine_error *error) {
    tn_http_transfer transfer = {.next_query = "?recursive=true&expand=false"};
    for (int pages = 0; transfer.next_query[0]; pages++) {
        if (pages == MOST_PAGES) {
            return TN_FAIL(error, TINE_BAD_FILE, "the list of files is over %d pages", MOST_PAGES);
        }
        tn_buffer path = {0};
        tn_buffer_printf(&path, "api/models/%s/tree/%s%s", cache->name.repository, cache->commit,
                         transfer.next_query);
        transfer = (tn_http_transfer){.path = &path};
        const tn_json *page = NULL;
        const tine_status status = get_json(&page, &out->arena, http, &transfer, error);
        tn_buffer_free(&path);
        TN_TRY(status);
        TN_TRY(add_page(out, page, error));
    }
    return TINE_OK;
}

const char *tn_hub_file_hash(const tn_hub_file *file) {
    const char *hash = file->lfs_hash ? file->lfs_hash : file->git_hash;
    return tn_hub_is_hash(hash, file->lfs_hash ? TN_SHA256_DIGITS : TN_SHA1_DIGITS) ? hash : NULL;
}

/* The Hub hides a gated model's hashes from those who may not read it. Such a listing must not
 * outlast the day that they are let in. */
static bool has_all_hashes(const tn_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) {
        if (!tn_hub_file_hash(&listing->files[i])) {
            return false;
        }
    }
    return true;
}

static tine_status tree_path(tn_path *out, const tn_cache *cache) {
    return tn_cache_path(out, cache, NULL, "trees/%s.json", cache->commit);
}

bool tn_listing_load(tn_listing *out, const tn_cache *cache) {
    tn_path path;
    const tn_json *tree = NULL;
    bool sound = tree_path(&path, cache) == TINE_OK &&
                 tn_json_load(&tree, &out->arena, path.text, NULL) == TINE_OK &&
                 count_member(tree, "format_version") == TREE_FORMAT_VERSION;
    const tn_json *files = sound ? tn_json_get(tree, "files") : NULL;
    sound = tn_json_is(files, TN_JSON_OBJECT);
    for (size_t i = 0; sound && i < files->count; i++) {
        const tn_json *entry = &files->items[i];
        const tn_hub_file file = {
            .path = files->keys[i].data,
            .git_hash = string_member(entry, "blob_id"),
            .lfs_hash = string_member(entry, "lfs_sha256"),
            .size = count_member(entry, "size"),
        };
        sound = add_file(out, file, NULL) == TINE_OK;
    }
    if (!sound || !has_all_hashes(out)) {
        tn_listing_free(out);
        return false;
    }
    return true;
}

static void append_member(tn_buffer *out, const char *key, const char *value) {
    if (value) {
        tn_buffer_printf(out, ", \"%s\": ", key);
        tn_json_quote(out, tn_str_of(value));
    }
}

void tn_listing_save(const tn_listing *listing, const tn_cache *cache) {
    tn_buffer text = {0};
    tn_buffer_printf(&text, "{\"format_version\": %d, \"files\": {", TREE_FORMAT_VERSION);
    for (size_t i = 0; i < listing->count; i++) {
        const tn_hub_file *file = &listing->files[i];
        tn_buffer_printf(&text, "%s\n ", i ? "," : "");
        tn_json_quote(&text, tn_str_of(file->path));
        tn_buffer_printf(&text, ": {\"size\": %lld", (long long)file->size);
        append_member(&text, "blob_id", file->git_hash);
        append_member(&text, "lfs_sha256", file->lfs_hash);
        if (file->lfs_hash) {
            tn_buffer_printf(&text, ", \"lfs_size\": %lld", (long long)file->size);
        }
        append_member(&text, "xet_hash", file->xet_hash);
        tn_buffer_printf(&text, "}");
    }
    tn_buffer_printf(&text, "\n}}\n");
    tn_path path;
    if (!text.failed && has_all_hashes(listing) && tree_path(&path, cache) == TINE_OK) {
        tn_file_replace(path.text, tn_buffer_str(&text), NULL);
    }
    tn_buffer_free(&text);
}

const tn_hub_file *tn_listing_find(const tn_listing *listing, const char *path) {
    for (size_t i = 0; i < listing->count; i++) {
        if (strcmp(listing->files[i].path, path) == 0) {
            return &listing->files[i];
        }
    }
    return NULL;
}
