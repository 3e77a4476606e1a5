/* Who may call: the address that is listened on, Host, Origin and the API key. */
#ifndef TN_SERVER_ACCESS_H
#define TN_SERVER_ACCESS_H

#include <event2/http.h>

#include "server/call.h"
#include "server/keys.h"

typedef struct tn_access {
    const tn_server_options *options;
    tn_api_keys keys;
    bool is_loopback;
    char url[128];
} tn_access;

/* Listens, unless that would open the server to a network with no key. Free `out->keys`, also
 * after a failure. */
tine_status tn_access_listen(tn_access *out, struct event_base *base, struct evhttp *http,
                             const tn_server_options *options, tine_error *error);

/* Refuses what a foreign web page could send, and gives a listed one its CORS headers. */
bool tn_access_check_site(tn_call *call, const tn_access *access, struct evhttp_request *request);

/* Adds the headers that answer a browser's preflight. */
void tn_access_allow_preflight(struct evhttp_request *request);

/* `key_number` is 0 on a server that has no keys. */
bool tn_access_check_key(size_t *key_number, tn_call *call, const tn_access *access,
                         struct evhttp_request *request);

#endif
