/* Checks every name that becomes part of a path in the cache, whether typed or served. */
#ifndef TN_HUB_NAMES_H
#define TN_HUB_NAMES_H

#include "base/error.h"

enum {
    TN_SHA1_DIGITS = 40,
    TN_SHA256_DIGITS = 64
};

typedef struct tn_hub_name {
    char repository[200]; /* org/name */
    char folder[216];     /* models--org--name */
    char revision[256];   /* "main" unless given */
    char tag[256];        /* picks a GGUF file; empty unless given */
} tn_hub_name;

tine_status tn_hub_name_parse(tn_hub_name *out, const char *text, tine_error *error);

/* False unless `folder` is the name of a model's cache folder. */
bool tn_hub_name_of_folder(tn_hub_name *out, const char *folder);

bool tn_hub_is_hash(const char *text, size_t digits);

/* Whether a relative path stays below the folder that it is joined to. */
bool tn_hub_is_inner_path(const char *path);

#endif
