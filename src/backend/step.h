/* One step: the only per-call input of a back end. Decode, prefill chunks and mixes of the two are
 * all steps. */
#ifndef TN_BACKEND_STEP_H
#define TN_BACKEND_STEP_H

#include "program/program.h"

/* In place of a token id: whatever the sequence's slot sampled last, which the host may not have
 * read yet. Only in a sequence of one row. */
#define TN_TOKEN_SAMPLED (-1)

/* Sequences lie one after another in a step's rows, and each has at least one. */
typedef struct tn_step_sequence {
    int32_t first_row;
    int32_t row_count;
    int32_t position; /* of its first row; the positions before it are in the cache */
    int32_t slot;     /* its sampling state */
    int32_t rotary_table;
    int32_t rotary_shift; /* see tn_row_place */
    /* Position p is in page pages[p / page_tokens]. Pages come in any order, and beyond the
     * sequence's end a page holds whatever another sequence left there. */
    const int32_t *pages;
    /* The same for the ops with a window, if the program has any. Entries are valid from that of
     * position - program.window + 1 on; earlier ones must not be followed. */
    const int32_t *window_pages;
    /* If the program has delta ops: they start from state `state_from`, or at position 0 from
     * zeros whatever that is, and leave the result in `state_to`, which may be the same. Any number
     * of a step's sequences may start from a state that none of them writes. */
    int32_t state_from;
    int32_t state_to;
    /* NULL, or by page: if the step has the page's last position and the entry is not -1, the state
     * after that position is also written there. Those are distinct, and neither of the above. */
    const int32_t *snapshots;
} tn_step_sequence;

static inline const int32_t *tn_pages_in(const tn_step_sequence *sequence, tn_store store) {
    return store == TN_STORE_WINDOW_PAGES ? sequence->window_pages : sequence->pages;
}

/* The state that is to take a copy after the sequence's row at `position`, or -1. */
static inline int32_t tn_snapshot_after(const tn_step_sequence *sequence, int32_t position,
                                        int32_t page_tokens) {
    const bool ends_page = (position + 1) % page_tokens == 0;
    return sequence->snapshots && ends_page ? sequence->snapshots[position / page_tokens] : -1;
}

/* A row whose logits, or other result, are wanted, in rising order of `row`. */
typedef struct tn_step_output {
    int32_t row;
    int32_t slot;     /* to sample with, or -1 for logits alone; a slot samples once in a step */
    int32_t position; /* of the row in its sequence */
    /* In place of sampling, report `token` with the logprobs that the slot asks for, and leave the
     * slot as it is. Any number of rows may do that with one slot. */
    int32_t scores;
    int32_t token;
    int32_t span; /* the rows that a pool op takes the mean of; 0 stands for 1 */
} tn_step_output;

/* Where a row stands for the rotary. In a step with no places, that is its position plus its
 * sequence's `rotary_shift`, on every axis. */
typedef struct tn_row_place {
    int32_t on[TN_AXES];
    int32_t ahead; /* how many later rows, of its sequence in this step, it may see */
} tn_row_place;

#define TN_LOOKUPS 4

/* Rows of a lookup op's table. One whose weight is 0 is passed over. */
typedef struct tn_row_lookups {
    int32_t rows[TN_LOOKUPS];
    float weights[TN_LOOKUPS];
} tn_row_lookups;

typedef struct tn_step {
    int32_t token_count;
    int32_t sequence_count;
    int32_t output_count; /* may be 0: then the per-output ops do not run */
    const int32_t *tokens;
    const tn_step_sequence *sequences;
    const tn_step_output *outputs;
    /* These are by row, and each may be NULL, which for `lookups` is weights of 0. A step that has
     * places has `given` too. A given row is NULL, or has the program's `given_width` numbers. */
    const float *const *given;
    const tn_row_place *places;
    const tn_row_lookups *lookups;
} tn_step;

static inline tn_row_place tn_place_of(const tn_step *step, const tn_step_sequence *sequence,
                                       int32_t row) {
    const int32_t plain = sequence->position + row - sequence->first_row + sequence->rotary_shift;
    return step->places ? step->places[row] : (tn_row_place){{plain, plain, plain}, 0};
}

/* What no step will exceed. Slots are numbered below `sequences`. A back end gets all but `items`
 * rounded up to powers of two. */
typedef struct tn_limits {
    int32_t tokens;
    int32_t sequences;
    int32_t outputs;
    int32_t context;               /* positions in a sequence */
    int32_t items[TN_STORE_COUNT]; /* over all sequences */
} tn_limits;

#endif
