/* Brings one file of a commit into the cache. */
#ifndef TN_HUB_BLOB_H
#define TN_HUB_BLOB_H

#include "hub/listing.h"

/* What is still to be downloaded of a file, after whole blobs and earlier tries. */
int64_t tn_blob_missing_bytes(const tn_cache *cache, const tn_hub_file *file);

/* Downloads and verifies the file's blob unless it is there, and links it into the snapshot. */
tine_status tn_blob_fetch(const tn_cache *cache, const tn_hub_file *file, tn_http *http,
                          const tn_hub_request *request, tine_error *error);

#endif
