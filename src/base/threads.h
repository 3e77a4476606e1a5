/* A persistent pool of threads that share out numbered tasks. */
#ifndef TN_BASE_THREADS_H
#define TN_BASE_THREADS_H

#include <stdint.h>

#include "base/error.h"

typedef struct tn_pool tn_pool;

/* `thread` is below the pool's count, and no two tasks that run at once have the same. */
typedef void (*tn_task_fn)(void *context, int32_t task, int32_t thread);

/* The caller of tn_pool_run is one of the `threads`. The others take no signals. */
tine_status tn_pool_new(tn_pool **out, int32_t threads, tine_error *error);
void tn_pool_free(tn_pool *pool);

/* Runs tasks 0 to count - 1, and returns when all are done. Each thread works upwards through an
 * equal run of them, then takes from the ends of the others' runs. So task n + 1 usually follows
 * task n on one thread, and nobody waits for a thread that has not begun. One call at a time. */
void tn_pool_run(tn_pool *pool, int32_t count, tn_task_fn run, void *context);

#endif
