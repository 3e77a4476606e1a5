/* The sequences that have work to do: which of them run, and what goes into the next step. It knows
 * nothing of threads. Sweeping and packing are for whoever has the device. */
#ifndef TN_RUNTIME_ROSTER_H
#define TN_RUNTIME_ROSTER_H

#include "runtime/page_pool.h"
#include "runtime/sequence.h"

/* A sequence's part in a step. Its outputs are the scored ones, then at most one other. */
typedef struct tn_passenger {
    tn_sequence *sequence;
    int32_t reached; /* its positions in the cache after the step */
    int32_t first_output;
    int32_t scores;
    bool samples;
    bool wants_logits;
} tn_passenger;

/* A step that has been packed and not yet collected. */
typedef struct tn_flight {
    tn_passenger *passengers;
    int32_t count;
    bool has_logits;
} tn_flight;

typedef struct tn_roster_options {
    int32_t slots;
    int32_t prefill_chunk;
    tn_cache_caps cache;
    int32_t whole_rows; /* of an image that no step may cut; the engine has room for them, or 0 */
} tn_roster_options;

typedef struct tn_roster {
    tn_engine *engine;
    int32_t prefill_chunk;
    TAILQ_HEAD(, tn_sequence) queue; /* in order of arrival: those that run, then those that wait */
    tn_stock slots;
    tn_page_pool pool;
    tine_model_stats totals; /* only those */

    tn_arena arena;
    int32_t *step_tokens;
    tn_step_sequence *step_sequences;
    tn_step_output *step_outputs;
    const float **step_given;
    tn_row_place *step_places;
} tn_roster;

/* Free it after a failure too. */
bool tn_roster_init(tn_roster *roster, tn_engine *engine, const tn_roster_options *options);
void tn_roster_free(tn_roster *roster);

void tn_roster_add(tn_roster *roster, tn_sequence *sequence);

/* Lets go of a sequence if it is waiting. */
void tn_roster_withdraw(tn_roster *roster, tn_sequence *sequence);

/* Lets go of the sequences that are over or cancelled, as far as any could run. */
void tn_roster_sweep(tn_roster *roster);

static inline int32_t tn_roster_running(const tn_roster *roster) {
    return roster->slots.limit - tn_stock_available(&roster->slots);
}

/* Sweeps, admits those that have room, and moves each on as far as the prefix cache can. */
void tn_roster_update(tn_roster *roster);

/* After an update: the image that the tower should work on, or NULL. It stays with `current`, which
 * may be NULL, while that is wanted. It marks the features that the next step may read as needed.
 */
tn_image *tn_roster_wanted_image(const tn_roster *roster, const tn_image *current, uint64_t round);

/* Fails the running sequences that wait for the image. */
void tn_roster_fail_image(const tn_roster *roster, const tn_image *image, const tine_error *cause);

/* Updates, and makes the next step, which is empty if nothing can be computed yet, and which must
 * be submitted before the roster is used again. Each passenger holds its sequence. */
tn_step tn_roster_pack(tn_flight *flight, tn_roster *roster);

#endif
