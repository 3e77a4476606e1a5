/* Starts threads, wakes the event loop through a pipe, and queues jobs for the workers. */
#include "server/workers.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    WORKER_COUNT = 2 /* so that one huge request does not hold up the rest */
};

tine_status tn_thread_start(pthread_t *out, void *(*run)(void *), void *user, tine_error *error) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(out, NULL, run, user);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure != 0) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(failure));
    }
    return TINE_OK;
}

struct tn_bell {
    int ends[2];
    struct event *readable;
    void (*on_ring)(void *user);
    void *user;
};

static void hear_bell(evutil_socket_t end, short what, void *user) {
    (void)what;
    const tn_bell *bell = user;
    char rings[4096];
    if (read(end, rings, sizeof rings) > 0) {
        bell->on_ring(bell->user);
    }
}

tine_status tn_bell_new(tn_bell **out, struct event_base *base, void (*on_ring)(void *user),
                        void *user, tine_error *error) {
    tn_bell *bell = calloc(1, sizeof *bell);
    if (!bell || pipe(bell->ends) != 0) {
        tn_error_set(error, TINE_IO_ERROR, "cannot make a pipe: %s", strerror(errno));
        free(bell);
        return TINE_IO_ERROR;
    }
    evutil_make_socket_nonblocking(bell->ends[0]);
    evutil_make_socket_nonblocking(bell->ends[1]);
    bell->on_ring = on_ring;
    bell->user = user;
    bell->readable = event_new(base, bell->ends[0], EV_READ | EV_PERSIST, hear_bell, bell);
    if (!bell->readable || event_add(bell->readable, NULL) != 0) {
        tn_bell_free(bell);
        return TN_FAIL_MEMORY(error);
    }
    *out = bell;
    return TINE_OK;
}

void tn_bell_ring(tn_bell *bell) {
    const ssize_t written = write(bell->ends[1], "", 1);
    (void)written; /* a full pipe wakes the loop just as well */
}

void tn_bell_free(tn_bell *bell) {
    if (bell) {
        if (bell->readable) {
            event_free(bell->readable);
        }
        close(bell->ends[0]);
        close(bell->ends[1]);
        free(bell);
    }
}

typedef struct job_queue {
    tn_job *first;
    tn_job *last;
} job_queue;

struct tn_workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    job_queue waiting;
    size_t waiting_count;
    job_queue finished;
    bool closing;
    tn_bell *bell;
    pthread_t threads[WORKER_COUNT];
    int started;
};

static void push(job_queue *queue, tn_job *job) {
    job->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static void *work(void *user) {
    tn_workers *workers = user;
    pthread_mutex_lock(&workers->lock);
    while (workers->waiting.first || !workers->closing) {
        tn_job *job = workers->waiting.first;
        if (!job) {
            pthread_cond_wait(&workers->changed, &workers->lock);
            continue;
        }
        workers->waiting.first = job->next;
        workers->waiting_count--;
        pthread_mutex_unlock(&workers->lock);
        job->run(job->user);
        pthread_mutex_lock(&workers->lock);
        push(&workers->finished, job);
        tn_bell_ring(workers->bell);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void hand_back(void *user) {
    tn_workers *workers = user;
    pthread_mutex_lock(&workers->lock);
    tn_job *job = workers->finished.first;
    workers->finished.first = NULL;
    pthread_mutex_unlock(&workers->lock);
    while (job) {
        tn_job *next = job->next;
        job->done(job->user);
        job = next;
    }
}

tine_status tn_workers_new(tn_workers **out, struct event_base *base, tine_error *error) {
    tn_workers *workers = calloc(1, sizeof *workers);
    if (!workers) {
        return TN_FAIL_MEMORY(error);
    }
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    tine_status status = tn_bell_new(&workers->bell, base, hand_back, workers, error);
    while (status == TINE_OK && workers->started < WORKER_COUNT) {
        status = tn_thread_start(&workers->threads[workers->started], work, workers, error);
        workers->started += status == TINE_OK;
    }
    if (status != TINE_OK) {
        tn_workers_free(workers);
        return status;
    }
    *out = workers;
    return TINE_OK;
}

void tn_workers_add(tn_workers *workers, tn_job *job) {
    pthread_mutex_lock(&workers->lock);
    push(&workers->waiting, job);
    workers->waiting_count++;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->changed);
}

size_t tn_workers_backlog(tn_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    const size_t count = workers->waiting_count;
    pthread_mutex_unlock(&workers->lock);
    return count;
}

void tn_workers_free(tn_workers *workers) {
    if (!workers) {
        return;
    }
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->changed);
    for (int i = 0; i < workers->started; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    hand_back(workers);
    tn_bell_free(workers->bell);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
