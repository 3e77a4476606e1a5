/* Matches tags with the names of GGUF files. */
#include "hub/gguf.h"

#include <fts.h>
#include <stdio.h>
#include <strings.h>

#define USUAL_TAG "Q4_K_M"

bool tn_gguf_is_model(const char *path) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    /* These hold the parts for images, a head that drafts tokens, or a quantiser's statistics. */
    const bool is_helper = strcasestr(name, "mmproj") || strncasecmp(name, "mtp-", 4) == 0 ||
                           strncasecmp(name, "imatrix", 7) == 0 ||
                           tn_str_ends_with(tn_str_of(name), tn_str_of(".imatrix.gguf"));
    return tn_is_gguf_name(path) && !is_helper && tn_gguf_name_of(path).number == 1;
}

bool tn_gguf_has_models(const tn_listing *listing) {
    bool found = false;
    for (size_t i = 0; i < listing->count; i++) {
        found = found || tn_gguf_is_model(listing->files[i].path);
    }
    return found;
}

/* How well a tag fits: as the whole name, as its last words, or as any. "Q4_K" is no word of
 * "Q4_K_M". An empty tag fits all alike. */
static int fit_of(const char *path, tn_str tag) {
    const tn_str stem = tn_gguf_name_of(path).stem;
    if (tag.length == 0 || tn_str_is(tag, path) || tn_str_equal(tag, stem)) {
        return 3;
    }
    int fit = 0;
    for (size_t at = 0, end = tag.length; end <= stem.length; at++, end++) {
        if (strncasecmp(path + at, tag.data, tag.length) == 0 &&
            (at == 0 || strchr("-._/", path[at - 1])) && strchr("-./", path[end])) {
            fit = end == stem.length ? 2 : 1;
        }
    }
    return fit;
}

/* Gives how many models fit best, and one of them. */
static size_t best_fits(const tn_hub_file **out, const tn_listing *listing, tn_str tag) {
    size_t count = 0;
    int best = 1;
    for (size_t i = 0; i < listing->count; i++) {
        const char *path = listing->files[i].path;
        const int fit = tn_gguf_is_model(path) ? fit_of(path, tag) : 0;
        if (fit >= best) {
            count = fit > best ? 1 : count + 1;
            best = fit;
            *out = &listing->files[i];
        }
    }
    return count;
}

tn_str tn_gguf_tag(const tn_listing *listing, const tn_hub_file *model) {
    const tn_str stem = tn_gguf_name_of(model->path).stem;
    for (size_t start = stem.length; start > 0; start--) {
        const tn_str tag = tn_str_after(stem, start);
        const tn_hub_file *found = NULL;
        if (tag.length > 0 && strchr("-./", stem.data[start - 1]) &&
            best_fits(&found, listing, tag) == 1 && found == model) {
            return tag;
        }
    }
    return stem;
}

static tine_status fail_with_choices(const tn_listing *listing, const char *tag, size_t count,
                                     tine_error *error) {
    char choices[700] = "";
    size_t used = 0;
    for (size_t i = 0; i < listing->count && used < sizeof choices; i++) {
        if (tn_gguf_is_model(listing->files[i].path)) {
            const tn_str own = tn_gguf_tag(listing, &listing->files[i]);
            used += (size_t)snprintf(choices + used, sizeof choices - used, "%s%.*s",
                                     used ? ", " : "", TN_STR_ARGS(own));
        }
    }
    if (used == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "there is no GGUF model for a tag to pick");
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                   "%s; name one as org/name:TAG, where TAG is one of %s%s",
                   !tag[0] ? "there are several GGUF models"
                   : count ? "the tag fits several GGUF models"
                           : "the tag fits no GGUF model",
                   choices, used < sizeof choices ? "" : "...");
}

tine_status tn_gguf_pick(const tn_hub_file **out, const tn_listing *listing, const char *tag,
                         tine_error *error) {
    size_t count = best_fits(out, listing, tn_str_of(tag));
    if (count > 1 && !tag[0]) {
        count = best_fits(out, listing, tn_str_of(USUAL_TAG));
    }
    return count == 1 ? TINE_OK : fail_with_choices(listing, tag, count, error);
}

int64_t tn_gguf_cached_bytes(const char *snapshot, const char *model) {
    const tn_gguf_name name = tn_gguf_name_of(model);
    int64_t bytes = 0;
    for (int32_t number = 1; number <= name.count && bytes >= 0; number++) {
        const int64_t size = tn_cache_file_size(snapshot, tn_gguf_sibling(name, number).text);
        bytes = size < 0 ? -1 : bytes + size;
    }
    return bytes;
}

static int by_name(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

tine_status tn_gguf_list_cached(tn_listing *out, const char *snapshot, tine_error *error) {
    char *roots[] = {(char *)snapshot, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, by_name);
    if (!walk) {
        return tn_fail_with_errno(snapshot, error);
    }
    tine_status status = TINE_OK;
    for (const FTSENT *entry = fts_read(walk); entry && status == TINE_OK; entry = fts_read(walk)) {
        const char *path = entry->fts_level > 0 ? entry->fts_path + strlen(snapshot) + 1 : "";
        if ((entry->fts_info != FTS_F && entry->fts_info != FTS_SL) || !tn_is_gguf_name(path) ||
            tn_listing_find(out, path)) {
            continue;
        }
        const tn_hub_file file = {.path = tn_arena_copy(&out->arena, path, strlen(path))};
        if (file.path && TN_RESERVE(out->files, out->capacity, out->count + 1)) {
            out->files[out->count++] = file;
        } else {
            status = TN_FAIL_MEMORY(error);
        }
    }
    fts_close(walk);
    return status;
}
