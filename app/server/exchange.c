/* The life of one request: its checks, a worker, its events, its response and its line of log. */
#include "server/exchange.h"

#include <event2/buffer.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "server/batches.h"
#include "server/generation.h"
#include "server/routes.h"

enum {
    SPARE_JOBS = 16 /* for requests that take no seat, such as /tokenize */
};

typedef struct tn_exchange {
    TAILQ_ENTRY(tn_exchange) link;
    tn_transport *transport;
    const tn_route *route;
    struct evhttp_request *request; /* NULL once the client has left */
    tn_connection *connection;
    tn_job job;
    bool with_worker; /* which then owns `call`, all but its `abandoned` */
    size_t body_bytes;
    bool streaming; /* the status has been sent */
    double last_sent;
    size_t key_number;
    char cache_namespace[24];
    char peer[64];
    tn_call call;
} tn_exchange;

/* Nothing that a client wrote is logged: only the route's own path, and the fault's own code. */
static void log_outcome(const tn_exchange *exchange, int status) {
    const tn_call *call = &exchange->call;
    const tn_fault *fault = &call->fault;
    const bool is_probe = exchange->route->needs_no_key || exchange->route->needs_no_model;
    if (is_probe && (status == TN_HTTP_OK || status == TN_HTTP_UNAVAILABLE)) {
        return;
    }
    tn_buffer line = {0};
    tn_buffer_printf(&line, "%s %s %d %.3f s", exchange->peer, exchange->route->path, status,
                     tn_seconds() - call->arrival);
    if (exchange->key_number > 0) {
        tn_buffer_printf(&line, ", key %zu", exchange->key_number);
    }
    long long prompt = 0;
    long long cached = 0;
    long long generated = 0;
    for (size_t i = 0; i < call->choice_count; i++) {
        prompt += call->choices[i].prompt_tokens;
        cached += call->choices[i].cached_tokens;
        generated += call->choices[i].generated_tokens;
    }
    if (prompt > 0) {
        tn_buffer_printf(&line, ", %s: %lld prompt tokens, %lld cached, %lld generated",
                         call->engine->name, prompt, cached, generated);
    }
    if (call->input_count > 0) {
        tn_buffer_printf(&line, ", %s: %zu texts, %lld tokens", call->engine->name,
                         call->inputs_done, (long long)call->input_tokens);
    }
    if (status == TN_HTTP_FAILED) {
        tn_buffer_printf(&line, ": %s", fault->cause.message);
    } else if (fault->code || fault->field) {
        tn_buffer_printf(&line, " (%s)", fault->code ? fault->code : fault->field);
    }
    exchange->transport->owner->log("%s", tn_buffer_str(&line).data);
    tn_buffer_free(&line);
}

static void retire(tn_exchange *exchange, int status) {
    tn_transport *transport = exchange->transport;
    tn_call *call = &exchange->call;
    transport->service->responses[status]++;
    log_outcome(exchange, status);
    tn_batches_close(call);
    tn_generation_close(call);
    tn_buffer_free(&call->body);
    tn_buffer_free(&call->output);
    tn_arena_free(&call->arena);
    TAILQ_REMOVE(&transport->exchanges, exchange, link);
    free(exchange);
}

static void note_gone(void *user) {
    tn_exchange *exchange = user;
    exchange->request = NULL;
    exchange->connection = NULL;
    atomic_store(&exchange->call.abandoned, true);
    if (!exchange->with_worker) {
        retire(exchange, TN_HTTP_CLIENT_LEFT);
    }
}

static void add_header(const tn_exchange *exchange, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

/* Moves the call's output to the request's own buffer, and returns that. */
static struct evbuffer *take_output(tn_exchange *exchange) {
    struct evbuffer *buffer = evhttp_request_get_output_buffer(exchange->request);
    const tn_str output = tn_buffer_str(&exchange->call.output);
    if (evhttp_request_get_command(exchange->request) != EVHTTP_REQ_HEAD) {
        evbuffer_add(buffer, output.data, output.length);
    }
    tn_buffer_truncate(&exchange->call.output, 0);
    return buffer;
}

static void send_chunk(tn_exchange *exchange) {
    evhttp_send_reply_chunk(exchange->request, take_output(exchange));
    exchange->last_sent = tn_seconds();
}

static void send_whole(tn_exchange *exchange, int status) {
    const char *type = exchange->call.fault.status ? NULL : exchange->call.content_type;
    if (status != TN_HTTP_NO_CONTENT) {
        add_header(exchange, "Content-Type", type ? type : "application/json");
    }
    if (status == TN_HTTP_BUSY || status == TN_HTTP_UNAVAILABLE) {
        add_header(exchange, "Retry-After", "1");
    } else if (status == TN_HTTP_UNAUTHORIZED) {
        add_header(exchange, "WWW-Authenticate", "Bearer");
    }
    if (exchange->transport->service->phase == TN_PHASE_DRAINING) {
        add_header(exchange, "Connection", "close");
    }
    take_output(exchange);
    evhttp_send_reply(exchange->request, status,
                      status == TN_HTTP_BUSY ? "Too Many Requests" : NULL, NULL);
}

/* Sends the call's fault if it has one, and else the rest of its output. */
static void finish_as(tn_exchange *exchange, int success) {
    tn_call *call = &exchange->call;
    if (call->output.failed) {
        tn_buffer_free(&call->output);
        (void)TN_REFUSE_MEMORY(call);
    } else if (exchange->route->is_post && !exchange->streaming) {
        tn_call_check_answer(call, call->output.length, "ask for less");
    }
    if (call->fault.status != 0) {
        if (!exchange->streaming) {
            tn_buffer_truncate(&call->output, 0);
        }
        exchange->route->write_fault(&call->output, &call->fault, exchange->streaming);
    }
    const int status = call->fault.status ? call->fault.status : success;
    tn_connection_end(exchange->connection);
    if (exchange->streaming) {
        send_chunk(exchange);
        evhttp_send_reply_end(exchange->request);
    } else {
        send_whole(exchange, status);
    }
    retire(exchange, status);
}

static void finish(tn_exchange *exchange) {
    finish_as(exchange, TN_HTTP_OK);
}

static void start_stream(tn_exchange *exchange) {
    /* For HTTP/1.0 with keep-alive, evhttp would announce a body of no bytes. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(exchange->request);
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && evutil_ascii_strcasecmp(connection, "close") != 0) {
        evhttp_remove_header(asked, "Connection");
    }
    add_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    add_header(exchange, "Cache-Control", "no-cache");
    add_header(exchange, "X-Accel-Buffering", "no"); /* or nginx holds the events back */
    evhttp_send_reply_start(exchange->request, TN_HTTP_OK, NULL);
    exchange->streaming = true;
    exchange->last_sent = tn_seconds();
}

static void pump(tn_exchange *exchange, double now) {
    const tn_server_options *options = exchange->transport->options;
    tn_call *call = &exchange->call;
    if ((call->batch ? tn_batches_poll(call) : tn_generation_poll(call)) || call->output.failed) {
        finish(exchange);
    } else if (exchange->streaming &&
               tn_connection_unsent(exchange->connection) > call->service->most_answer_bytes) {
        tn_connection_close(exchange->connection);
    } else if (exchange->streaming) {
        if (call->output.length == 0 && now - exchange->last_sent >= options->heartbeat) {
            tn_buffer_append(&call->output, tn_str_of(": waiting\n\n"));
        }
        if (call->output.length > 0) {
            send_chunk(exchange);
        }
    }
}

void tn_transport_pump(tn_transport *transport) {
    const double now = tn_seconds();
    for (tn_exchange *each = TAILQ_FIRST(&transport->exchanges), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (!each->with_worker) {
            pump(each, now);
        }
    }
}

void tn_transport_cut_short(tn_transport *transport) {
    for (tn_exchange *each = TAILQ_FIRST(&transport->exchanges), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (!each->with_worker && !tn_call_need_service(&each->call)) {
            finish(each);
        }
    }
}

static void run_route(void *user) {
    tn_exchange *exchange = user;
    tn_call_run_with_body(&exchange->call, exchange->route->answer);
}

static void take_back(void *user) {
    tn_exchange *exchange = user;
    exchange->with_worker = false;
    exchange->transport->unparsed_bytes -= exchange->body_bytes;
    if (!exchange->request) {
        retire(exchange, TN_HTTP_CLIENT_LEFT);
    } else if (exchange->call.fault.status != 0 || !exchange->call.writer) {
        finish(exchange);
    } else {
        if (exchange->call.streamed) {
            start_stream(exchange);
        }
        pump(exchange, tn_seconds());
    }
}

/* A burst may fill every free seat. Any more would wait for a worker only to be refused. */
static size_t most_backlog(const tn_service *service) {
    size_t most = SPARE_JOBS;
    for (size_t i = 0; i < service->engine_count; i++) {
        most += (size_t)(service->engines[i].seats - atomic_load(&service->engines[i].seats_taken));
    }
    return most;
}

static bool hand_to_worker(tn_exchange *exchange) {
    tn_transport *transport = exchange->transport;
    tn_call *call = &exchange->call;
    struct evbuffer *body = evhttp_request_get_input_buffer(exchange->request);
    const size_t length = evbuffer_get_length(body);
    if (tn_connections_are_crowded(transport->connections)) {
        return TN_REFUSE(call, TN_HTTP_BUSY, "queue_full", NULL,
                         "too many connections are waiting for answers; try again shortly");
    }
    if (tn_workers_backlog(transport->workers) >= most_backlog(transport->service) ||
        transport->unparsed_bytes + length >
            TN_BODIES_AT_ONCE * (size_t)transport->options->max_body) {
        return TN_REFUSE(call, TN_HTTP_BUSY, "queue_full", NULL,
                         "too many requests are waiting to be read; try again shortly");
    }
    char *room = tn_buffer_extend(&call->body, length);
    if (!room) {
        return TN_REFUSE_MEMORY(call);
    }
    evbuffer_remove(body, room, length);
    exchange->body_bytes = length;
    transport->unparsed_bytes += length;
    exchange->with_worker = true;
    exchange->job = (tn_job){.run = run_route, .done = take_back, .user = exchange};
    tn_workers_add(transport->workers, &exchange->job);
    return true;
}

static bool check_method(tn_exchange *exchange) {
    const tn_route *route = exchange->route;
    const unsigned allowed = route->is_post ? EVHTTP_REQ_POST : EVHTTP_REQ_GET | EVHTTP_REQ_HEAD;
    if (!tn_route_is_known(route) || (evhttp_request_get_command(exchange->request) & allowed)) {
        return true;
    }
    const char *method = route->is_post ? "POST" : "GET";
    add_header(exchange, "Allow", method);
    return TN_REFUSE(&exchange->call, TN_HTTP_BAD_METHOD, "method_not_allowed", NULL, "%s takes %s",
                     route->path, method);
}

static bool admit(tn_exchange *exchange) {
    tn_call *call = &exchange->call;
    const tn_route *route = exchange->route;
    if (!route->needs_no_key &&
        !tn_access_check_key(&exchange->key_number, call, exchange->transport->access,
                             exchange->request)) {
        return false;
    }
    snprintf(exchange->cache_namespace, sizeof exchange->cache_namespace, "%zu",
             exchange->key_number);
    call->cache_namespace = exchange->cache_namespace;
    return check_method(exchange) && (route->needs_no_model || tn_call_need_service(call));
}

static void dispatch(tn_exchange *exchange) {
    tn_call *call = &exchange->call;
    struct evhttp_request *request = exchange->request;
    const unsigned method = evhttp_request_get_command(request);
    if (!(method & (EVHTTP_REQ_GET | EVHTTP_REQ_POST | EVHTTP_REQ_OPTIONS))) {
        add_header(exchange, "Connection", "close"); /* evhttp may have left its body unread */
    }
    if (!tn_access_check_site(call, exchange->transport->access, request)) {
        finish(exchange);
        return;
    }
    if (method == EVHTTP_REQ_OPTIONS) { /* which a browser sends with no key */
        tn_access_allow_preflight(request);
        finish_as(exchange, TN_HTTP_NO_CONTENT);
        return;
    }
    if (admit(exchange)) {
        if (!exchange->route->is_post) {
            exchange->route->answer(call);
        } else if (hand_to_worker(exchange)) {
            return;
        }
    }
    finish(exchange);
}

static const char *decoded_path(tn_arena *arena, const struct evhttp_request *request) {
    const char *written = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    size_t length = 0;
    char *decoded = evhttp_uridecode(written ? written : "", false, &length);
    const char *path = decoded ? tn_arena_copy(arena, decoded, length) : NULL;
    free(decoded);
    return path && strlen(path) == length ? path : "";
}

void tn_transport_receive(struct evhttp_request *request, void *user) {
    tn_transport *transport = user;
    tn_exchange *exchange = calloc(1, sizeof *exchange);
    tn_connection *connection =
        exchange ? tn_connection_begin(transport->connections, request, note_gone, exchange) : NULL;
    if (!connection) {
        free(exchange);
        evhttp_send_error(request, TN_HTTP_UNAVAILABLE, NULL);
        return;
    }
    exchange->transport = transport;
    exchange->request = request;
    exchange->connection = connection;
    exchange->call.service = transport->service;
    exchange->call.arrival = tn_seconds();
    exchange->call.path = decoded_path(&exchange->call.arena, request);
    exchange->route = tn_route_for(exchange->call.path);
    char *address = NULL;
    ev_uint16_t port = 0;
    evhttp_connection_get_peer(evhttp_request_get_connection(request), &address, &port);
    snprintf(exchange->peer, sizeof exchange->peer, "%s", address);
    TAILQ_INSERT_TAIL(&transport->exchanges, exchange, link);
    dispatch(exchange);
}
