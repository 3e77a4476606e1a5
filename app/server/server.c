/* The server's life: listen, load, serve, drain. */
#include "server/server.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/system.h"
#include "server/exchange.h"

static const struct timeval tick_period = {.tv_usec = 250000};
static const double last_words_seconds = 1; /* for clients to read that they were cut short */
static const int stop_signals[] = {SIGTERM, SIGINT};
static const size_t answer_to_body = 4; /* the ratio of their limits */

typedef struct server {
    struct event_base *base;
    struct evhttp *http;
    struct event *tick;
    struct event *signals[TN_COUNT(stop_signals)];
    tn_bell *stepped;
    tn_bell *loaded;
    pthread_t loader;
    tine_error failure; /* the loader's own, until it is joined */
    double drain_deadline;
    tn_access access;
    tn_service service;
    tn_transport transport;
} server;

tn_server_options tn_server_usual_options(void) {
    return (tn_server_options){
        .host = "127.0.0.1",
        .port = 8000,
        .queue = 256,
        .max_connections = 1024,
        .max_body = 32 << 20,
        .client_timeout = 60,
        .drain_timeout = 25, /* within the 30 s that Kubernetes allows */
        .heartbeat = 10,
    };
}

static void *load_models(void *user) {
    server *self = user;
    const tn_server_owner *owner = self->transport.owner;
    tine_error error;
    tine_status status = owner->load(owner->user, &error);
    for (size_t i = 0; status == TINE_OK && i < owner->model_count; i++) {
        status = tn_server_engine_start(&self->service.engines[i], &owner->models[i],
                                        self->transport.options->queue, self->stepped, &error);
    }
    if (status != TINE_OK) {
        tn_error_set(&self->failure, status, "%s", error.message);
    }
    tn_bell_ring(self->loaded);
    return NULL;
}

static void on_loaded(void *user) {
    server *self = user;
    const tn_server_owner *owner = self->transport.owner;
    pthread_join(self->loader, NULL);
    if (self->failure.status != TINE_OK) {
        event_base_loopbreak(self->base);
        return;
    }
    self->service.engine_count = owner->model_count;
    self->service.phase = TN_PHASE_SERVING;
    for (size_t i = 0; i < owner->model_count; i++) {
        const tn_server_engine *engine = &self->service.engines[i];
        owner->log("serving %s on %s, with a context of %d and a batch of %d", engine->name,
                   engine->info.device, engine->info.context, engine->info.max_sequences);
    }
    owner->log("ready at %s/v1", self->access.url);
}

static void on_stepped(void *user) {
    tn_transport_pump(&((server *)user)->transport);
}

static void continue_drain(server *self) {
    const double overdue = tn_seconds() - self->drain_deadline;
    if (overdue >= 0) {
        tn_transport_cut_short(&self->transport);
    }
    if (overdue > last_words_seconds || (TAILQ_EMPTY(&self->transport.exchanges) &&
                                         tn_connections_are_flushed(self->transport.connections))) {
        event_base_loopbreak(self->base);
    }
}

static void on_tick(evutil_socket_t none, short what, void *user) {
    (void)none;
    (void)what;
    server *self = user;
    tn_connections_sweep(self->transport.connections);
    tn_transport_pump(&self->transport);
    if (self->service.phase == TN_PHASE_DRAINING) {
        continue_drain(self);
    }
}

static void on_signal(evutil_socket_t number, short what, void *user) {
    (void)number;
    (void)what;
    server *self = user;
    const tn_transport *transport = &self->transport;
    if (self->service.phase == TN_PHASE_LOADING) {
        /* There is nothing to drain, a download resumes, and one could take an hour to end. */
        transport->owner->log("stopped while loading");
        _exit(EXIT_SUCCESS);
    }
    if (self->service.phase == TN_PHASE_SERVING) {
        self->service.phase = TN_PHASE_DRAINING;
        self->drain_deadline = tn_seconds() + transport->options->drain_timeout;
        transport->owner->log("stopping: answers under way have %g s, or until another signal",
                              transport->options->drain_timeout);
    } else {
        self->drain_deadline = TN_MIN(self->drain_deadline, tn_seconds());
    }
    continue_drain(self);
}

static bool add_events(server *self) {
    self->tick = event_new(self->base, -1, EV_PERSIST, on_tick, self);
    bool added = self->tick && event_add(self->tick, &tick_period) == 0;
    for (size_t i = 0; added && i < TN_COUNT(stop_signals); i++) {
        self->signals[i] = evsignal_new(self->base, stop_signals[i], on_signal, self);
        added = self->signals[i] && event_add(self->signals[i], NULL) == 0;
    }
    return added;
}

static tine_status start(server *self, tine_error *error) {
    tn_transport *transport = &self->transport;
    const tn_server_options *options = transport->options;
    self->service.engines = calloc(transport->owner->model_count, sizeof *self->service.engines);
    self->base = event_base_new();
    self->http = self->base ? evhttp_new(self->base) : NULL;
    if (!self->service.engines || !self->http || !add_events(self)) {
        return TN_FAIL_MEMORY(error);
    }
    evhttp_set_gencb(self->http, tn_transport_receive, transport);
    TN_TRY(tn_connections_new(&transport->connections, self->base, self->http, options, error));
    TN_TRY(tn_access_listen(&self->access, self->base, self->http, options, error));
    TN_TRY(tn_workers_new(&transport->workers, self->base, error));
    TN_TRY(tn_bell_new(&self->stepped, self->base, on_stepped, self, error));
    TN_TRY(tn_bell_new(&self->loaded, self->base, on_loaded, self, error));
    transport->owner->on_listening(self->access.url);
    return tn_thread_start(&self->loader, load_models, self, error);
}

/* In this order, every stream is closed before its engine stops. */
static void stop(server *self) {
    tn_connections_free(self->transport.connections);
    tn_workers_free(self->transport.workers);
    for (size_t i = 0; self->service.engines && i < self->transport.owner->model_count; i++) {
        tn_server_engine_stop(&self->service.engines[i]);
    }
    free(self->service.engines);
    tn_bell_free(self->stepped);
    tn_bell_free(self->loaded);
    tn_api_keys_free(&self->access.keys);
    for (size_t i = 0; i < TN_COUNT(self->signals) && self->signals[i]; i++) {
        event_free(self->signals[i]);
    }
    if (self->tick) {
        event_free(self->tick);
    }
    if (self->http) {
        evhttp_free(self->http);
    }
    if (self->base) {
        event_base_free(self->base);
    }
}

tine_status tn_server_run(const tn_server_options *options, const tn_server_owner *owner,
                          tine_error *error) {
    server self = {
        .service = {.defaults = owner->defaults,
                    .most_answer_bytes = answer_to_body * (size_t)options->max_body,
                    .most_body_bytes = (size_t)options->max_body,
                    .truncates = options->truncate,
                    .started = time(NULL)},
        .transport = {options, owner, &self.access, .service = &self.service},
    };
    TAILQ_INIT(&self.transport.exchanges);
    signal(SIGPIPE, SIG_IGN);
    tine_status status = start(&self, error);
    if (status == TINE_OK) {
        event_base_dispatch(self.base);
        status = self.failure.status;
        *error = self.failure;
    }
    stop(&self);
    return status;
}
