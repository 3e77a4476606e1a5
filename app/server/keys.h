/* The API keys. Only their digests are kept. */
#ifndef TN_SERVER_KEYS_H
#define TN_SERVER_KEYS_H

#include "server/server.h"

#define TN_KEY_VARIABLE "TINE_API_KEY"

typedef struct tn_api_keys {
    struct tn_api_key *items;
    size_t count;
    size_t capacity;
} tn_api_keys;

/* From the options, their files and the environment. Free `out`, also after a failure. */
tine_status tn_api_keys_gather(tn_api_keys *out, const tn_server_options *options,
                               tine_error *error);

/* The key's number, from 1, or 0 if it is none of them. The time taken does not tell which. */
size_t tn_api_keys_find(const tn_api_keys *keys, tn_str offered);

void tn_api_keys_free(tn_api_keys *keys);

#endif
