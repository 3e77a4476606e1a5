/* One step: the only per-call input of a back end. Decode, prefill chunks and mixes of the two are
 * all steps. */
#ifndef TN_BACKEND_STEP_H
#define TN_BACKEND_STEP_H

#include <stdint.h>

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
    /* Position p is in page pages[p / page_tokens]. Pages come in any order, and beyond the
     * sequence's end a page holds whatever another sequence left there. */
    const int32_t *pages;
} tn_step_sequence;

/* A row whose logits are wanted, in rising order of `row`. */
typedef struct tn_step_output {
    int32_t row;
    int32_t slot;     /* to sample with, or -1 for logits alone; a slot samples once in a step */
    int32_t position; /* of the row in its sequence */
    /* In place of sampling, report `token` with the logprobs that the slot asks for, and leave the
     * slot as it is. Any number of rows may do that with one slot. */
    int32_t scores;
    int32_t token;
} tn_step_output;

typedef struct tn_step {
    int32_t token_count;
    int32_t sequence_count;
    int32_t output_count; /* may be 0: then the per-output ops do not run */
    const int32_t *tokens;
    const tn_step_sequence *sequences;
    const tn_step_output *outputs;
} tn_step;

/* What no step will exceed. Slots are numbered below `sequences`. A back end gets all but `pages`
 * rounded up to powers of two. */
typedef struct tn_limits {
    int32_t tokens;
    int32_t sequences;
    int32_t outputs;
    int32_t context; /* positions in a sequence */
    int32_t pages;   /* over all sequences */
} tn_limits;

#endif
