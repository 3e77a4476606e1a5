/* One model's place in the cache, as huggingface_hub lays it out:
 *
 *     models--org--name/blobs/HASH              a file's bytes
 *     models--org--name/snapshots/COMMIT/FILE   a relative link to its blob
 *     models--org--name/refs/REVISION           the commit that a branch or tag named
 *     models--org--name/trees/COMMIT.json       all the files of a commit, fetched or not
 *     models--org--name/.no_exist/COMMIT/FILE   marks a file that a commit lacks
 *     .locks/models--org--name/HASH.lock        held while a blob is downloaded
 */
#ifndef TN_HUB_CACHE_H
#define TN_HUB_CACHE_H

#include "base/memory.h"
#include "base/store.h"
#include "hub/names.h"

#define TN_HUB_SINGLE_FILE "model.safetensors"
#define TN_HUB_INDEX_FILE "model.safetensors.index.json"

typedef struct tn_cache {
    tn_hub_name name;
    tn_path root;
    tn_path folder;
    char commit[TN_SHA1_DIGITS + 1]; /* empty until it is known */
} tn_cache;

/* Also finds the commit that the name's revision last meant, if there is one. Writes nothing. */
tine_status tn_cache_open(tn_cache *out, const char *name, tine_error *error);

/* A path below the model's folder. */
TN_PRINTF(4)
tine_status tn_cache_path(tn_path *out, const tn_cache *cache, tine_error *error,
                          const char *format, ...);

/* Makes the folders that a download needs. */
tine_status tn_cache_prepare(const tn_cache *cache, tine_error *error);

/* Points the commit's `file` at a blob. */
tine_status tn_cache_link(const tn_cache *cache, const char *file, const char *hash,
                          tine_error *error);

/* Records that the name's revision means the commit. */
tine_status tn_cache_save_ref(const tn_cache *cache, tine_error *error);

/* The size of the regular file that `folder`/`name` leads to, or -1. */
int64_t tn_cache_file_size(const char *folder, const char *name);

/* The distinct files that a folder's index names, sorted. They live in `arena`. */
tine_status tn_cache_shards(const char ***out, size_t *count, tn_arena *arena, const char *folder,
                            tine_error *error);

#endif
