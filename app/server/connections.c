/* Keeps a record of each connection, from its accept to its close. */
#include "server/connections.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>

#include "base/memory.h"
#include "base/system.h"

enum {
    MOST_HEADER_BYTES = 64 << 10,
    SPARE_DESCRIPTORS = 64,
    CONNECTIONS_PER_SPARE = 16,
    EVERY_METHOD = 0xffff /* or evhttp answers one that it does not know with a 501 */
};

struct tn_connection {
    TAILQ_ENTRY(tn_connection) link;
    tn_connections *all;
    struct bufferevent *socket;
    struct evhttp_connection *http; /* NULL until it is adopted */
    struct evhttp_request *request; /* while one is being answered */
    void (*on_gone)(void *user);
    void *user;
    double since;    /* when the present wait for the client began */
    size_t received; /* of requests that are not yet being answered */
    size_t held;     /* those bytes, and the unsent ones */
};

struct tn_connections {
    TAILQ_HEAD(, tn_connection) list;
    struct event *sweep_soon;
    size_t count;
    size_t held;
    size_t most;
    size_t most_request_bytes;
    double patience;
};

size_t tn_connection_unsent(const tn_connection *connection) {
    return evbuffer_get_length(bufferevent_get_output(connection->socket));
}

static void recount(tn_connection *connection) {
    const size_t held = connection->received + tn_connection_unsent(connection);
    connection->all->held += held - connection->held;
    connection->held = held;
}

static void set_received(tn_connection *connection, size_t bytes) {
    connection->received = bytes;
    recount(connection);
}

/* evhttp buffers without bound what follows a request, and a chunk's size line. */
static bool floods(const tn_connection *connection) {
    return evbuffer_get_length(bufferevent_get_input(connection->socket)) >
           connection->all->most_request_bytes;
}

static bool hold_too_much(const tn_connections *all) {
    return all->held > TN_BODIES_AT_ONCE * all->most_request_bytes;
}

static void note_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user) {
    (void)input;
    tn_connection *connection = user;
    tn_connections *all = connection->all;
    if (change->n_added == 0) {
        return;
    }
    if (connection->received == 0 && !connection->request) {
        connection->since = tn_seconds();
    }
    /* A body that is over the limit is read and thrown away. */
    set_received(connection,
                 TN_MIN(connection->received + change->n_added, all->most_request_bytes));
    if (floods(connection) || hold_too_much(all)) {
        event_active(all->sweep_soon, 0, 0);
    }
}

static void note_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                        void *user) {
    (void)output;
    tn_connection *connection = user;
    if (change->orig_size == 0 || change->n_deleted > 0) {
        connection->since = tn_seconds();
    }
    recount(connection);
    if (hold_too_much(connection->all)) {
        event_active(connection->all->sweep_soon, 0, 0);
    }
}

static void forget(tn_connection *connection) {
    evbuffer_remove_cb(bufferevent_get_input(connection->socket), note_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), note_output, connection);
    bufferevent_decref(connection->socket);
    connection->all->held -= connection->held;
    connection->all->count--;
    TAILQ_REMOVE(&connection->all->list, connection, link);
    free(connection);
}

static void note_close(struct evhttp_connection *http, void *user) {
    (void)http;
    tn_connection *connection = user;
    if (connection->request) {
        /* After a network error, evhttp leaves an unanswered request to us. */
        if (!evhttp_request_get_connection(connection->request)) {
            evhttp_request_free(connection->request);
        }
        connection->on_gone(connection->user);
    }
    forget(connection);
}

/* libevent 2.1 has no hook for a new connection, but it makes the connection the argument of its
 * socket's callbacks. That is NULL again if evhttp has already let it go. */
static bool adopt(tn_connection *connection) {
    if (!connection->http) {
        void *argument = NULL;
        bufferevent_getcb(connection->socket, NULL, NULL, NULL, &argument);
        if (!argument) {
            forget(connection);
            return false;
        }
        connection->http = argument;
        evhttp_connection_set_closecb(connection->http, note_close, connection);
    }
    return true;
}

void tn_connection_close(tn_connection *connection) {
    if (adopt(connection)) {
        evhttp_connection_free(connection->http);
    }
}

static struct bufferevent *make_socket(struct event_base *base, void *user) {
    tn_connections *all = user;
    tn_connection *connection = calloc(1, sizeof *connection);
    struct bufferevent *socket = connection ? bufferevent_socket_new(base, -1, 0) : NULL;
    if (!socket) {
        free(connection);
        return NULL;
    }
    *connection = (tn_connection){.all = all, .socket = socket, .since = tn_seconds()};
    bufferevent_incref(socket);
    evbuffer_add_cb(bufferevent_get_input(socket), note_input, connection);
    evbuffer_add_cb(bufferevent_get_output(socket), note_output, connection);
    TAILQ_INSERT_TAIL(&all->list, connection, link);
    all->count++;
    event_active(all->sweep_soon, 0, 0); /* which adopts it, before its first read */
    return socket;
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): it cannot see TAILQ_REMOVE change the list's head. */

/* Of those with no answer under way, so that idle clients cannot lock a probe out. */
static tn_connection *longest_waiting(const tn_connections *all) {
    tn_connection *found = NULL;
    for (tn_connection *each = TAILQ_FIRST(&all->list); each; each = TAILQ_NEXT(each, link)) {
        found = !each->request && (!found || each->since < found->since) ? each : found;
    }
    return found;
}

static tn_connection *largest_holder(const tn_connections *all) {
    tn_connection *found = NULL;
    for (tn_connection *each = TAILQ_FIRST(&all->list); each; each = TAILQ_NEXT(each, link)) {
        found = !found || each->held > found->held ? each : found;
    }
    return found;
}

/* NOLINTEND(clang-analyzer-unix.Malloc) */

static tn_connection *one_too_many(const tn_connections *all) {
    if (hold_too_much(all)) {
        return largest_holder(all);
    }
    return all->count > all->most ? longest_waiting(all) : NULL;
}

void tn_connections_sweep(tn_connections *all) {
    const double now = tn_seconds();
    for (tn_connection *each = TAILQ_FIRST(&all->list), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (adopt(each)) {
            const bool awaited = !each->request || tn_connection_unsent(each) > 0;
            if (floods(each) || (awaited && now - each->since > all->patience)) {
                tn_connection_close(each);
            }
        }
    }
    for (tn_connection *extra = one_too_many(all); extra; extra = one_too_many(all)) {
        tn_connection_close(extra);
    }
}

static void sweep_now(evutil_socket_t none, short what, void *user) {
    (void)none;
    (void)what;
    tn_connections_sweep(user);
}

bool tn_connections_are_flushed(const tn_connections *all) {
    for (tn_connection *each = TAILQ_FIRST(&all->list); each; each = TAILQ_NEXT(each, link)) {
        if (tn_connection_unsent(each) > 0) {
            return false;
        }
    }
    return true;
}

bool tn_connections_are_crowded(const tn_connections *all) {
    size_t answering = 0;
    for (tn_connection *each = TAILQ_FIRST(&all->list); each; each = TAILQ_NEXT(each, link)) {
        answering += each->request != NULL;
    }
    const size_t spare = TN_MAX(all->most / CONNECTIONS_PER_SPARE, 1);
    return answering > 1 && answering + spare > all->most;
}

/* Raises the process's limit on open files as far as is needed and allowed. */
static size_t connections_allowed(size_t wanted) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) {
        return wanted;
    }
    const rlim_t needed = 2 * wanted + SPARE_DESCRIPTORS; /* a burst is accepted before a sweep */
    if (files.rlim_cur < needed) {
        files.rlim_cur = TN_MIN(needed, files.rlim_max);
        setrlimit(RLIMIT_NOFILE, &files);
    }
    return TN_MIN(wanted, files.rlim_cur - TN_MIN(SPARE_DESCRIPTORS, files.rlim_cur / 2));
}

tine_status tn_connections_new(tn_connections **out, struct event_base *base, struct evhttp *http,
                               const tn_server_options *options, tine_error *error) {
    tn_connections *all = calloc(1, sizeof *all);
    struct event *sweep_soon = all ? event_new(base, -1, 0, sweep_now, all) : NULL;
    if (!sweep_soon) {
        free(all);
        return TN_FAIL_MEMORY(error);
    }
    TAILQ_INIT(&all->list);
    all->sweep_soon = sweep_soon;
    all->most = connections_allowed((size_t)options->max_connections);
    all->most_request_bytes = (size_t)options->max_body + MOST_HEADER_BYTES;
    all->patience = options->client_timeout;
    evhttp_set_bevcb(http, make_socket, all);
    evhttp_set_allowed_methods(http, EVERY_METHOD);
    evhttp_set_max_headers_size(http, MOST_HEADER_BYTES);
    evhttp_set_max_body_size(http, options->max_body);
    evhttp_set_flags(http, EVHTTP_SERVER_LINGERING_CLOSE); /* or the client would miss its 413 */
    *out = all;
    return TINE_OK;
}

void tn_connections_free(tn_connections *all) {
    if (all) {
        for (tn_connection *each = TAILQ_FIRST(&all->list), *next = NULL; each; each = next) {
            next = TAILQ_NEXT(each, link);
            tn_connection_close(each);
        }
        event_free(all->sweep_soon);
        free(all);
    }
}

tn_connection *tn_connection_begin(tn_connections *all, struct evhttp_request *request,
                                   void (*on_gone)(void *user), void *user) {
    const struct evhttp_connection *http = evhttp_request_get_connection(request);
    tn_connection *connection = TAILQ_FIRST(&all->list);
    while (connection && connection->http != http) {
        connection = TAILQ_NEXT(connection, link);
    }
    if (!connection) {
        return NULL;
    }
    connection->request = request;
    connection->on_gone = on_gone;
    connection->user = user;
    /* What was pipelined behind this request is still held. */
    set_received(connection, evbuffer_get_length(bufferevent_get_input(connection->socket)));

    /* evhttp stops reading once it has a request, and so would not see the client leave. It must
     * not be told of bytes that come early, which it finds by itself after the answer. */
    bufferevent_data_cb on_written = NULL;
    bufferevent_event_cb on_event = NULL;
    bufferevent_getcb(connection->socket, NULL, &on_written, &on_event, NULL);
    bufferevent_setcb(connection->socket, NULL, on_written, on_event, connection->http);
    bufferevent_enable(connection->socket, EV_READ);
    return connection;
}

void tn_connection_end(tn_connection *connection) {
    connection->request = NULL;
}
