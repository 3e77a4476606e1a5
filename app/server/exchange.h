/* The transport: carries each request to its route, and its answer back. */
#ifndef TN_SERVER_EXCHANGE_H
#define TN_SERVER_EXCHANGE_H

#include <sys/queue.h>

#include "server/access.h"
#include "server/connections.h"

/* All of it belongs to the event loop. Set the pointers, and TAILQ_INIT `exchanges`. */
typedef struct tn_transport {
    const tn_server_options *options;
    const tn_server_owner *owner;
    const tn_access *access;
    tn_service *service;
    tn_connections *connections;
    tn_workers *workers;
    TAILQ_HEAD(, tn_exchange) exchanges;
    size_t unparsed_bytes; /* of the bodies that the workers have */
} tn_transport;

/* evhttp's callback, whose `user` is the transport. */
void tn_transport_receive(struct evhttp_request *request, void *user);

/* Sends the events that are ready, and the heartbeats that are due. */
void tn_transport_pump(tn_transport *transport);

/* Ends every answer under way with an error that says the server is stopping. */
void tn_transport_cut_short(tn_transport *transport);

#endif
