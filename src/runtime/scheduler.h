/* Runs a model's sequences in shared steps. It has no thread of its own: whichever caller is
 * waiting for an event takes a turn as the driver, and the lock is open while the device works. */
#ifndef TN_RUNTIME_SCHEDULER_H
#define TN_RUNTIME_SCHEDULER_H

#include <pthread.h>

#include "runtime/roster.h"
#include "runtime/vision.h"

typedef struct tn_scheduler {
    pthread_mutex_t lock; /* of the roster, its pages, and each sequence's answer */
    pthread_cond_t turn_ended;
    bool driven;
    uint64_t turns;
    int32_t pausing;    /* threads that wait to pause, ahead of any that would drive */
    tine_error failure; /* a device that has failed once is not used again */
    int32_t sessions;
    int32_t committed[TN_STORE_COUNT]; /* the device's, as of the last turn */

    tn_vision *vision;   /* NULL if the model takes no images */
    int64_t tower_bytes; /* on the text model's device, as of the last turn */

    tn_roster roster;
    tn_flight flights[2]; /* oldest first */
    int32_t flight_count;
} tn_scheduler;

tine_status tn_scheduler_new(tn_scheduler **out, tn_engine *engine, tn_vision *vision,
                             const tn_roster_options *options, tine_error *error);
void tn_scheduler_free(tn_scheduler *scheduler);

void tn_scheduler_add(tn_scheduler *scheduler, tn_sequence *sequence);

/* Gives the sequence's next event to the caller to free. If there is none yet, it gives NULL or,
 * with `waits`, drives or waits until there is. */
tine_status tn_scheduler_next(tn_queued_event **out, tn_scheduler *scheduler, tn_sequence *sequence,
                              bool waits, tine_error *error);

/* Adds a sequence, and drives or waits until it is over and the scheduler has let go of it. */
void tn_scheduler_run(tn_scheduler *scheduler, tn_sequence *sequence);

/* Takes one turn, or waits for another thread's. False if there was nothing to do. */
bool tn_scheduler_step(tn_scheduler *scheduler);

/* Cancels the sequence and lets go of it for the caller. */
void tn_scheduler_drop(tn_scheduler *scheduler, tn_sequence *sequence);

/* Takes the device, with no step in flight, until tn_scheduler_resume. */
void tn_scheduler_pause(tn_scheduler *scheduler);
void tn_scheduler_resume(tn_scheduler *scheduler);

/* While paused: takes every page back, so that it may be overwritten. False if a sequence runs. */
bool tn_scheduler_empty_pages(tn_scheduler *scheduler);

#endif
