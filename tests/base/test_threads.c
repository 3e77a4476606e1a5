/* The thread pool: every task runs once, whatever the threads are doing meanwhile. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/random.h"
#include "base/system.h"
#include "base/threads.h"
#include "support/unit.h"

enum {
    MOST_THREADS = 7,
    MOST_TASKS = 300,
    LONG_ENOUGH_TO_SLEEP_MICROSECONDS = 5000,
    PATIENCE_SECONDS = 20,
};

static tn_pool *new_pool(int32_t threads) {
    tn_pool *pool = NULL;
    tine_error error;
    require_ok(tn_pool_new(&pool, threads, &error));
    return pool;
}

/* `runs` is not atomic, so that a thread sanitizer checks the order that the pool promises. */
typedef struct tally {
    int32_t threads;
    int runs[MOST_TASKS];
    atomic_bool in_use[MOST_THREADS];
    atomic_int bad_threads;
} tally;

static void count_task(void *context, int32_t task, int32_t thread) {
    tally *seen = context;
    if (thread < 0 || thread >= seen->threads || atomic_exchange(&seen->in_use[thread], true)) {
        seen->bad_threads++;
        return;
    }
    for (volatile int delay = 0; delay < task % 7 * 40; delay++) {
    }
    seen->runs[task]++;
    seen->in_use[thread] = false;
}

TEST(runs_each_task_once) {
    for (int32_t threads = 1; threads <= MOST_THREADS; threads += threads < 3 ? 1 : 4) {
        tn_pool *pool = new_pool(threads);
        for (uint64_t job = 0; job < 1000; job++) {
            const int32_t count = (int32_t)(tn_random(threads, job) % (job % 2 ? MOST_TASKS : 10));
            tally seen = {.threads = threads};
            tn_pool_run(pool, count, count_task, &seen);
            assert_int_equal(seen.bad_threads, 0);
            for (int32_t task = 0; task < MOST_TASKS; task++) {
                assert_int_equal(seen.runs[task], task < count);
            }
        }
        tn_pool_free(pool);
    }
}

static bool await_count(atomic_int *count, int wanted) {
    const double deadline = tn_seconds() + PATIENCE_SECONDS;
    while (*count < wanted && tn_seconds() < deadline) {
        usleep(100);
    }
    return *count >= wanted;
}

static bool interrupts_are_blocked(void) {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    return sigismember(&mask, SIGINT) == 1;
}

typedef struct meeting {
    atomic_int arrived;
    bool met[MOST_THREADS];
    bool blocked[MOST_THREADS];
} meeting;

/* Ends only if every thread has a task at once. The caller's ends first, so it must sleep too. */
static void meet(void *context, int32_t task, int32_t thread) {
    (void)task;
    meeting *all = context;
    all->arrived++;
    const bool met = await_count(&all->arrived, MOST_THREADS);
    usleep(thread > 0 ? LONG_ENOUGH_TO_SLEEP_MICROSECONDS : 0);
    all->met[thread] = met;
    all->blocked[thread] = interrupts_are_blocked();
}

TEST(wakes_every_thread_and_keeps_signals_from_them) {
    const bool blocked_before = interrupts_are_blocked();
    tn_pool *pool = new_pool(MOST_THREADS);
    for (int round = 0; round < 3; round++) {
        usleep(LONG_ENOUGH_TO_SLEEP_MICROSECONDS);
        meeting all = {0};
        tn_pool_run(pool, MOST_THREADS, meet, &all);
        for (int thread = 0; thread < MOST_THREADS; thread++) {
            assert_true(all.met[thread]);
            assert_int_equal(all.blocked[thread], thread > 0 || blocked_before);
        }
    }
    tn_pool_free(pool);
}

typedef struct stall {
    atomic_int done;
    bool helped;
} stall;

static void stall_in_first(void *context, int32_t task, int32_t thread) {
    (void)thread;
    stall *job = context;
    if (task == 0) {
        job->helped = await_count(&job->done, MOST_TASKS * 3 / 4);
    }
    job->done++;
}

TEST(takes_over_the_tasks_of_a_stalled_thread) {
    tn_pool *pool = new_pool(2);
    stall job = {0};
    tn_pool_run(pool, MOST_TASKS, stall_in_first, &job);
    assert_true(job.helped);
    assert_int_equal(job.done, MOST_TASKS);
    tn_pool_free(pool);
}

TEST(closes_while_its_threads_start) {
    for (int round = 0; round < 100; round++) {
        tn_pool_free(new_pool(3));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_each_task_once),
        cmocka_unit_test(wakes_every_thread_and_keeps_signals_from_them),
        cmocka_unit_test(takes_over_the_tasks_of_a_stalled_thread),
        cmocka_unit_test(closes_while_its_threads_start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
