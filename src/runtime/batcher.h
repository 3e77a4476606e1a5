/* Runs the batches of a model that embeds or scores, in shared steps. Like the scheduler, it has no
 * thread of its own: a caller that waits takes a turn as the driver. */
#ifndef TN_RUNTIME_BATCHER_H
#define TN_RUNTIME_BATCHER_H

#include "runtime/packer.h"

typedef struct tn_batcher tn_batcher;

tine_status tn_batcher_new(tn_batcher **out, tn_engine *engine, const tn_task *task,
                           const tine_model_info *info, tine_error *error);
void tn_batcher_free(tn_batcher *batcher);

/* Says that the batch's first `ready` inputs, which are more than before, have their tokens. */
void tn_batcher_offer(tn_batcher *batcher, tn_batch *batch, size_t ready);

/* Copies the batch's results so far, or gives its failure. */
tine_status tn_batcher_poll(tine_results *out, tn_batcher *batcher, const tn_batch *batch,
                            tine_error *error);

/* Takes one turn, or waits for another thread's. False if there was nothing to do: for `batch`, or,
 * if that is NULL, for any. */
bool tn_batcher_step(tn_batcher *batcher, const tn_batch *batch);

/* After this the batcher never touches the batch again. It does not wait for a step. */
void tn_batcher_drop(tn_batcher *batcher, tn_batch *batch);

/* Takes the device, with no step in flight, until tn_batcher_resume. */
void tn_batcher_pause(tn_batcher *batcher);
void tn_batcher_resume(tn_batcher *batcher);

/* Whether no batch is under way, so that the stores may be overwritten. */
bool tn_batcher_is_idle(tn_batcher *batcher);

/* Sets the counts of calls, tokens and steps, and how many items of each store have memory. */
void tn_batcher_count(tine_model_stats *stats, int32_t committed[TN_STORE_COUNT],
                      tn_batcher *batcher);

#endif
