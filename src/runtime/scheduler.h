/* Turns a model's sequences into steps, and samples back into answers. It holds no tensors.
 *
 * It has no thread. Whichever thread wants an event and finds none takes a turn at driving, while
 * the others wait. The lock guards the scheduler and all its sequences, and the driver lets go of
 * it while the device works.
 */
#ifndef TN_RUNTIME_SCHEDULER_H
#define TN_RUNTIME_SCHEDULER_H

#include <pthread.h>

#include "backend/engine.h"
#include "runtime/sequence.h"
#include "runtime/stock.h"

/* A sequence's part in a step. */
typedef struct tn_passenger {
    tn_sequence *sequence;
    int32_t reached; /* its positions in the cache after the step */
    int32_t output;  /* or -1 */
} tn_passenger;

/* A step that has been submitted and not yet collected. */
typedef struct tn_flight {
    tn_passenger *passengers;
    int32_t count;
} tn_flight;

typedef struct tn_scheduler {
    tn_engine *engine;
    int32_t prefill_chunk;
    pthread_mutex_t lock;
    pthread_cond_t turn_ended;
    bool driven;
    int32_t pausing;    /* threads that wait to pause, ahead of any that would drive */
    tine_error failure; /* a device that has failed once is not used again */

    tn_sequence *queue; /* those that run, then those that wait */
    tn_stock slots;
    tn_stock pages;
    int32_t promised_pages; /* the most that the running sequences can come to hold */
    tn_flight flights[2];   /* oldest first */
    int32_t flight_count;

    tn_arena arena;
    int32_t *step_tokens;
    tn_step_sequence *step_sequences;
    tn_step_output *step_outputs;
} tn_scheduler;

tine_status tn_scheduler_new(tn_scheduler **out, tn_engine *engine, int32_t slots,
                             int32_t prefill_chunk, tine_error *error);
void tn_scheduler_free(tn_scheduler *scheduler);

void tn_scheduler_add(tn_scheduler *scheduler, tn_sequence *sequence);

/* Drives or waits until the sequence has an event, and gives it to the caller to free. */
tine_status tn_scheduler_next(tn_queued_event **out, tn_scheduler *scheduler, tn_sequence *sequence,
                              tine_error *error);

/* Cancels the sequence and lets go of it for the caller. */
void tn_scheduler_drop(tn_scheduler *scheduler, tn_sequence *sequence);

/* Takes the device, with no step in flight, until tn_scheduler_resume. Returns whether no sequence
 * holds any of its pages. */
bool tn_scheduler_pause(tn_scheduler *scheduler);
void tn_scheduler_resume(tn_scheduler *scheduler);

#endif
