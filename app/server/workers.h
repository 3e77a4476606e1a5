/* The threads around the event loop: how they start, wake it, and take slow jobs off it. */
#ifndef TN_SERVER_WORKERS_H
#define TN_SERVER_WORKERS_H

#include <event2/event.h>
#include <pthread.h>

#include "base/error.h"

/* The new thread takes no signals. */
tine_status tn_thread_start(pthread_t *out, void *(*run)(void *), void *user, tine_error *error);

/* Lets any thread have the loop call a function. Several rings may merge into one call. */
typedef struct tn_bell tn_bell;

tine_status tn_bell_new(tn_bell **out, struct event_base *base, void (*on_ring)(void *user),
                        void *user, tine_error *error);
void tn_bell_ring(tn_bell *bell);
void tn_bell_free(tn_bell *bell);

typedef struct tn_job {
    void (*run)(void *user);  /* on a worker */
    void (*done)(void *user); /* then on the loop */
    void *user;
    struct tn_job *next;
} tn_job;

typedef struct tn_workers tn_workers;

tine_status tn_workers_new(tn_workers **out, struct event_base *base, tine_error *error);
void tn_workers_add(tn_workers *workers, tn_job *job);

/* How many jobs no worker has started. */
size_t tn_workers_backlog(tn_workers *workers);

/* Finishes every job first. */
void tn_workers_free(tn_workers *workers);

#endif
