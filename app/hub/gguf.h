/* The GGUF models among a repository's files, and the tags that pick one. A model is a file, or the
 * first of a split set. */
#ifndef TN_HUB_GGUF_H
#define TN_HUB_GGUF_H

#include "base/gguf_name.h"
#include "hub/listing.h"

bool tn_gguf_is_model(const char *path);
bool tn_gguf_has_models(const tn_listing *listing);

/* With an empty tag, the only model or else the one in Q4_K_M. A failure lists the choices. */
tine_status tn_gguf_pick(const tn_hub_file **out, const tn_listing *listing, const char *tag,
                         tine_error *error);

/* A short tag that picks this model of the listing. It borrows the model's path. */
tn_str tn_gguf_tag(const tn_listing *listing, const tn_hub_file *model);

/* The bytes of all of a model's files in a snapshot; -1 if one is not there. */
int64_t tn_gguf_cached_bytes(const char *snapshot, const char *model);

/* Adds the paths of a snapshot's GGUF files that the listing lacks. */
tine_status tn_gguf_list_cached(tn_listing *out, const char *snapshot, tine_error *error);

#endif
