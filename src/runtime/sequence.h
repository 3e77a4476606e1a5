/* One request, or one call on a session, as the scheduler sees it: its tokens, its place on the
 * device, and its answer. */
#ifndef TN_RUNTIME_SEQUENCE_H
#define TN_RUNTIME_SEQUENCE_H

#include <stdatomic.h>

#include "runtime/answer.h"
#include "runtime/vision.h"

typedef struct tn_sequence {
    TAILQ_ENTRY(tn_sequence) link;
    tn_arena arena;
    tn_slot_setup setup;
    /* The request's biases with the end tokens banned, until it has its min_tokens; then NULL. */
    const tine_logit_bias *early_biases;
    int32_t early_bias_count;
    tn_answer answer;
    atomic_bool cancelled;

    tn_transcript *transcript; /* `own`, or a session's; it has room for the answer */
    tn_transcript own;
    tn_marks marks;   /* of its prompt */
    float *logits;    /* or NULL; if set, it takes the last row's, and nothing is sampled */
    int32_t scored;   /* prompt tokens whose logprobs have been asked for, or need not be */
    int32_t reported; /* those of them that the answer has */
    int32_t unread;   /* tokens being sampled in steps that are not yet collected */
    int32_t furthest; /* that `computed` has ever been */

    bool queued;
    bool started;
    int32_t granted; /* rows of the next step that are set aside for it */
    int32_t slot;    /* -1 while it waits or is paused, and once it is over */
    int32_t holders; /* its caller, the scheduler's queue, and each step in flight */
} tn_sequence;

/* What a request is checked against. */
typedef struct tn_sequence_rules {
    const tn_defaults *defaults;
    const tine_tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    const tine_error *no_tokenizer;
    int32_t vocabulary;
    int32_t context;
    int32_t page_tokens;
    bool takes_snapshots;
    tn_vision *vision;
} tn_sequence_rules;

/* The sequences that are made of one request, in turn. Start from {0}. */
typedef struct tn_sequence_series {
    size_t index; /* of the one to make, which is added to the request's seed */
    tn_encoded_prompt
        prompt; /* tokenised for the first; the caller frees it, also after a failure */
    const tn_sequence *first; /* whose images the others share */
} tn_sequence_series;

/* Checks and copies a request. The caller is the one holder. */
tine_status tn_sequence_new(tn_sequence **out, const tine_request *request,
                            tn_sequence_series *series, const tn_sequence_rules *rules,
                            tine_error *error);

/* One that adds a token to a session's transcript, which has room for it. `settings` may be NULL.
 * For the penalties, the first `prompt_count` tokens are the prompt. */
tine_status tn_sequence_on(tn_sequence **out, tn_transcript *transcript, int32_t prompt_count,
                           const tine_request *settings, const tn_sequence_rules *rules,
                           tine_error *error);

/* Refuses a prompt that is empty, or leaves no room for an answer. */
tine_status tn_check_length(size_t count, const tn_sequence_rules *rules, tine_error *error);

/* Gives the answer the next prompt token's score, and the tokens of any image that follows. */
void tn_sequence_report(tn_sequence *sequence, const tn_sample *score);

static inline bool tn_is_request(const tn_sequence *sequence) {
    return sequence->transcript == &sequence->own;
}

/* Frees it when the last holder lets go. */
void tn_sequence_release(tn_sequence *sequence);

#endif
