/* The files of one commit, from the Hub's API or from the cache's copy of its answer. */
#ifndef TN_HUB_LISTING_H
#define TN_HUB_LISTING_H

#include "hub/cache.h"
#include "hub/http.h"

/* As the server gave it: check `path` and the hashes before they go into a path. */
typedef struct tn_hub_file {
    const char *path;
    const char *git_hash;
    const char *lfs_hash; /* NULL unless the file is in LFS */
    const char *xet_hash; /* may be NULL; kept for huggingface_hub alone */
    int64_t size;
} tn_hub_file;

/* Start from {0}. */
typedef struct tn_listing {
    tn_arena arena;
    tn_hub_file *files;
    size_t count;
    size_t capacity;
} tn_listing;

void tn_listing_free(tn_listing *listing);

/* Asks the Hub which commit the name's revision means, and sets `cache->commit`. */
tine_status tn_listing_resolve(tn_cache *cache, tn_http *http, tine_error *error);

tine_status tn_listing_download(tn_listing *out, const tn_cache *cache, tn_http *http,
                                tine_error *error);

/* False if the cache has no sound copy. */
bool tn_listing_load(tn_listing *out, const tn_cache *cache);

/* Does nothing if it cannot: the copy only saves a request. */
void tn_listing_save(const tn_listing *listing, const tn_cache *cache);

const tn_hub_file *tn_listing_find(const tn_listing *listing, const char *path);

/* The name of the file's blob: its SHA-256 in LFS, else its git hash. NULL if that is no hash. */
const char *tn_hub_file_hash(const tn_hub_file *file);

#endif
