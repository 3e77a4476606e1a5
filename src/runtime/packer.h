/* Packs the inputs of embedding and scoring calls into steps, with no padding, and hands out the
 * results. It knows nothing of threads. */
#ifndef TN_RUNTIME_PACKER_H
#define TN_RUNTIME_PACKER_H

#include <sys/queue.h>

#include "backend/engine.h"
#include "runtime/passage.h"

/* One call's inputs. They are computed in order. */
typedef struct tn_batch {
    TAILQ_ENTRY(tn_batch) link;
    bool queued;
    tn_passage *passages;
    size_t count;
    size_t ready;        /* the first so many have their tokens, */
    size_t packed;       /* so many have been in steps, */
    int32_t packed_rows; /* and so much of the next one */
    int32_t dimensions;  /* or 0 */
    tine_results results;
    tine_error failure;
} tn_batch;

typedef struct tn_packer {
    tn_engine *engine;
    const tn_task *task;
    int32_t chunk; /* only a lone input that must be whole makes a longer step */
    int32_t most_sequences;
    TAILQ_HEAD(, tn_batch) queue; /* the batch that has waited longest comes first */
    /* An input that is whole in one step needs its pages for that step only, and takes them from
     * the first `step_pages`. The rest, and state 0, are for the one that is read in chunks. */
    int32_t step_pages;
    tn_batch *chunked;
    int32_t *page_numbers; /* 0, 1, 2, ... */

    /* The step that was packed last. */
    tn_step step;
    int32_t items[TN_STORE_COUNT]; /* that it reaches */
    int32_t pages_taken;
    bool has_chunk;
    tn_batch **owners; /* by sequence; NULL once that batch has left */
    int32_t *tokens;
    tn_row_lookups *lookups;
    tn_step_sequence *sequences;
    tn_step_output *outputs;
    float *results; /* room for its rows of the program's result */
    tn_arena arena;
} tn_packer;

/* Free `arena`, also after a failure. */
bool tn_packer_init(tn_packer *packer, tn_engine *engine, const tn_task *task,
                    const tine_model_info *info);

void tn_packer_add(tn_packer *packer, tn_batch *batch);

/* It may be in a step, or gone already. */
void tn_packer_remove(tn_packer *packer, tn_batch *batch);
void tn_packer_fail(tn_packer *packer, tn_batch *batch, const tine_error *cause);

bool tn_packer_has_work(const tn_packer *packer);

/* Fills `step`, with an input of each batch in turn. False if there is none to take. */
bool tn_packer_pack(tn_packer *packer);

/* Ends the step: its batches get its `results`, or else `failure`. */
void tn_packer_land(tn_packer *packer, const tine_error *failure);

#endif
