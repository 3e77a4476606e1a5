/* What evhttp leaves undone: limits on connections, and noticing that a client has left. */
#ifndef TN_SERVER_CONNECTIONS_H
#define TN_SERVER_CONNECTIONS_H

#include <event2/http.h>

#include "server/server.h"

enum {
    /* The bodies that are arriving and the answers that are unsent may together take this many
     * times the limit on a body, and so may the bodies that wait for a worker. */
    TN_BODIES_AT_ONCE = 16
};

typedef struct tn_connections tn_connections;
typedef struct tn_connection tn_connection;

tine_status tn_connections_new(tn_connections **out, struct event_base *base, struct evhttp *http,
                               const tn_server_options *options, tine_error *error);

/* Closes the connections that are past a limit. Call it several times a second. */
void tn_connections_sweep(tn_connections *all);
bool tn_connections_are_flushed(const tn_connections *all);

/* Whether answers under way have taken some of the connections that are kept for probes. */
bool tn_connections_are_crowded(const tn_connections *all);

/* Closes them all. */
void tn_connections_free(tn_connections *all);

/* Starts to watch over a request's answer. If the connection closes before tn_connection_end,
 * `on_gone` is called, and neither it nor the request may be used again. NULL if memory was short
 * when the connection came. */
tn_connection *tn_connection_begin(tn_connections *all, struct evhttp_request *request,
                                   void (*on_gone)(void *user), void *user);

/* Call it before the last of the answer goes to evhttp, which may then close the connection. */
void tn_connection_end(tn_connection *connection);

size_t tn_connection_unsent(const tn_connection *connection);
void tn_connection_close(tn_connection *connection);

#endif
