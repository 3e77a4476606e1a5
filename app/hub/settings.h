/* The environment variables that huggingface_hub and curl read. An empty one counts as unset. */
#ifndef TN_HUB_SETTINGS_H
#define TN_HUB_SETTINGS_H

#include "base/file.h"

typedef struct tn_hub_settings {
    tn_path endpoint; /* with no slash at its end */
    char token[4096]; /* empty if there is none */
    const char *ca_file;
    const char *ca_folder;
    long stall_seconds; /* how long a transfer may stand still */
    bool offline;
} tn_hub_settings;

tine_status tn_hub_settings_read(tn_hub_settings *out, tine_error *error);
tine_status tn_hub_cache_root(tn_path *out, tine_error *error);

/* A program's folder among the user's caches. */
tine_status tn_user_cache(tn_path *out, const char *name, tine_error *error);

#endif
