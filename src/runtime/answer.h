/* The output stage of one request: sampled tokens in, events out. */
#ifndef TN_RUNTIME_ANSWER_H
#define TN_RUNTIME_ANSWER_H

#include "runtime/settings.h"
#include "runtime/stops.h"

typedef struct tn_queued_event {
    struct tn_queued_event *next;
    tine_event event;
    tine_logprob top[]; /* the text follows these */
} tn_queued_event;

/* Fill in the first group, and leave the rest zero. */
typedef struct tn_answer {
    const tn_defaults *ends;     /* for its end tokens; NULL: nothing ends the answer */
    tn_detokenizer *detokenizer; /* owned; NULL: there is no text */
    tn_stops stops;
    int32_t prompt_tokens;
    int32_t min_tokens;
    int32_t max_tokens;
    int32_t logprobs;

    int32_t cached_tokens;
    int32_t prefilled_tokens;
    int32_t generated_tokens;
    tn_buffer held;
    tn_queued_event *first;
    tn_queued_event *last;
    bool over;          /* nothing more will be queued */
    tine_error failure; /* to be reported once the queue is empty */
} tn_answer;

/* Each does nothing once the answer is over, and any may end it. */
void tn_answer_note_prefill(tn_answer *answer, int32_t prefilled_tokens);
void tn_answer_add_prompt_token(tn_answer *answer, const tn_sample *score);
void tn_answer_add(tn_answer *answer, const tn_sample *sample);
void tn_answer_finish(tn_answer *answer, tine_finish finish);
void tn_answer_fail(tn_answer *answer, const tine_error *cause);

/* Drops the unread events, and leaves just one, which says so. */
void tn_answer_cancel(tn_answer *answer);

/* The oldest event, for the caller to free; NULL if there is none. */
tn_queued_event *tn_answer_take(tn_answer *answer);
void tn_answer_free(tn_answer *answer);

#endif
