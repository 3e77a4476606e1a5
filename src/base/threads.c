/* The thread pool: how tasks are claimed, and how threads wait. */
#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"

enum {
    APART = 128, /* bytes between things that different threads write: two cache lines */
    SPINS_PER_CLOCK_READ = 16,
    CLAIMED_SHARE = 4, /* a quarter */
};

/* A waiting thread spins for as long as the gap between two ops of a step, offers its core to
 * others for as long as the gap between two steps, and then sleeps. */
#define SPIN_SECONDS 30e-6
#define AWAKE_SECONDS 500e-6

/* A number that only grows, and that threads wait on. */
typedef struct counter {
    _Alignas(APART) _Atomic uint64_t value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t grown;
} counter;

typedef struct member {
    /* Its unclaimed tasks: the first in the low half, and their end in the high half. */
    _Alignas(APART) _Atomic uint64_t tasks;
    tn_pool *pool;
    pthread_t thread;
} member;

struct tn_pool {
    counter jobs_posted;
    counter tasks_done;
    /* Read only by a thread that holds a task, which keeps the job from ending. */
    tn_task_fn run;
    void *context;
    atomic_bool closing;
    int32_t threads;
    int32_t started;
    member members[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void counter_add(counter *self, uint64_t amount) {
    atomic_fetch_add(&self->value, amount);
    if (atomic_load(&self->sleepers) > 0) {
        /* A sleeper holds the lock from its last look at the value until it is asleep. */
        pthread_mutex_lock(&self->lock);
        pthread_mutex_unlock(&self->lock);
        pthread_cond_broadcast(&self->grown);
    }
}

static bool counter_spin(counter *self, uint64_t wanted) {
    for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
        if (atomic_load(&self->value) >= wanted) {
            return true;
        }
        relax();
    }
    return false;
}

static void counter_await(counter *self, uint64_t wanted) {
    if (counter_spin(self, wanted)) {
        return;
    }
    const double start = tn_seconds();
    double waited = 0;
    while (waited < AWAKE_SECONDS) {
        if (waited > SPIN_SECONDS) {
            sched_yield();
        }
        if (counter_spin(self, wanted)) {
            return;
        }
        waited = tn_seconds() - start;
    }
    pthread_mutex_lock(&self->lock);
    atomic_fetch_add(&self->sleepers, 1);
    while (atomic_load(&self->value) < wanted) {
        pthread_cond_wait(&self->grown, &self->lock);
    }
    atomic_fetch_sub(&self->sleepers, 1);
    pthread_mutex_unlock(&self->lock);
}

/* Runs some of a member's tasks, from the start or the end, and returns how many. It claims a share
 * of those left, so that claims are few and yet the threads finish together. */
static uint32_t run_some(tn_pool *pool, member *owner, bool from_start, int32_t thread) {
    uint64_t tasks = atomic_load(&owner->tasks);
    for (;;) {
        const uint32_t start = (uint32_t)tasks;
        const uint32_t end = (uint32_t)(tasks >> 32);
        if (start == end) {
            return 0;
        }
        const uint32_t count = TN_DIVIDE_UP(end - start, CLAIMED_SHARE);
        const uint64_t rest = from_start ? tasks + count : tasks - ((uint64_t)count << 32);
        if (atomic_compare_exchange_weak(&owner->tasks, &tasks, rest)) {
            const uint32_t first = from_start ? start : end - count;
            for (uint32_t task = first; task < first + count; task++) {
                pool->run(pool->context, (int32_t)task, thread);
            }
            return count;
        }
    }
}

static void work(tn_pool *pool, int32_t thread) {
    uint64_t done = 0;
    for (int32_t i = 0; i < pool->threads;) {
        const uint32_t count =
            run_some(pool, &pool->members[(thread + i) % pool->threads], i == 0, thread);
        done += count;
        i += count == 0;
    }
    if (done > 0) {
        counter_add(&pool->tasks_done, done);
    }
}

static void *serve(void *argument) {
    const member *self = argument;
    tn_pool *pool = self->pool;
    for (;;) {
        const uint64_t seen = atomic_load(&pool->jobs_posted.value);
        if (atomic_load(&pool->closing)) {
            return NULL;
        }
        work(pool, (int32_t)(self - pool->members));
        counter_await(&pool->jobs_posted, seen + 1);
    }
}

/* A new thread inherits its maker's signal mask. Returns 0 or an errno. */
static int start_threads(tn_pool *pool) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    while (failure == 0 && pool->started < pool->threads) {
        member *next = &pool->members[pool->started];
        next->pool = pool;
        failure = pthread_create(&next->thread, NULL, serve, next);
        pool->started += failure == 0;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

tine_status tn_pool_new(tn_pool **out, int32_t threads, tine_error *error) {
    const size_t bytes = sizeof(tn_pool) + (size_t)threads * sizeof(member);
    tn_pool *pool = aligned_alloc(APART, bytes);
    if (!pool) {
        return TN_FAIL_MEMORY(error);
    }
    memset(pool, 0, bytes);
    const counter zero = {.lock = PTHREAD_MUTEX_INITIALIZER, .grown = PTHREAD_COND_INITIALIZER};
    pool->jobs_posted = zero;
    pool->tasks_done = zero;
    pool->threads = threads;
    pool->started = 1;
    const int failure = start_threads(pool);
    if (failure != 0) {
        tn_pool_free(pool);
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "cannot start %d threads: %s", threads,
                       strerror(failure));
    }
    *out = pool;
    return TINE_OK;
}

void tn_pool_free(tn_pool *pool) {
    if (!pool) {
        return;
    }
    atomic_store(&pool->closing, true);
    counter_add(&pool->jobs_posted, 1);
    for (int32_t i = 1; i < pool->started; i++) {
        pthread_join(pool->members[i].thread, NULL);
    }
    free(pool);
}

void tn_pool_run(tn_pool *pool, int32_t count, tn_task_fn run, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int32_t task = 0; task < count; task++) {
            run(context, task, 0);
        }
        return;
    }
    const uint64_t all_done = atomic_load(&pool->tasks_done.value) + (uint64_t)count;
    pool->run = run;
    pool->context = context;
    uint64_t start = 0;
    for (int32_t i = 0; i < pool->threads; i++) {
        const uint64_t end = TN_DIVIDE_UP((uint64_t)count * (i + 1), pool->threads);
        atomic_store_explicit(&pool->members[i].tasks, end << 32 | start, memory_order_release);
        start = end;
    }
    counter_add(&pool->jobs_posted, 1);
    work(pool, 0);
    counter_await(&pool->tasks_done, all_done);
}
