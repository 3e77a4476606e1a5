/* GET requests to the Hub's endpoint, retried and resumed. */
#ifndef TN_HUB_HTTP_H
#define TN_HUB_HTTP_H

#include "hub/hub.h"
#include "hub/settings.h"

/* Set `listener`, and leave the rest zero: the first request reads the settings. */
typedef struct tn_http {
    const tn_listener *listener; /* hears of retries */
    bool impatient;              /* one short try, as the caller can do without an answer */
    bool reached;                /* the endpoint has answered before */
    void *curl;
    tn_hub_settings settings;
} tn_http;

void tn_http_close(tn_http *http);

/* Takes the bytes that belong at `offset`. After a retry it may be given some of them again. */
typedef tine_status (*tn_http_sink)(int64_t offset, tn_str bytes, void *user, tine_error *error);

typedef struct tn_http_transfer {
    const tn_buffer *path; /* after the endpoint, escaped */
    tn_http_sink sink;
    void *user;
    int64_t size;          /* if known, and the transfer is then resumed; else 0 */
    int64_t received;      /* what the sink holds already; updated */
    char next_query[2048]; /* set to the query of the next page, from "?" on; else empty */
} tn_http_transfer;

tine_status tn_http_get(tn_http *http, tn_http_transfer *transfer, tine_error *error);

/* Appends `text` with percent escapes, except for the characters of `kept`. */
void tn_http_escape(tn_buffer *out, const char *text, const char *kept);

/* The failure of a gated model, with advice. */
tine_status tn_http_fail_gated(const tn_http *http, tine_error *error);

#endif
