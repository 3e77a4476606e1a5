/* One request as the scheduler sees it: its tokens, its place on the device, and its answer. */
#ifndef TN_RUNTIME_SEQUENCE_H
#define TN_RUNTIME_SEQUENCE_H

#include <stdatomic.h>

#include "runtime/answer.h"

typedef struct tn_sequence {
    struct tn_sequence *next; /* in order of arrival */
    tn_arena arena;
    tn_slot_setup setup;
    tn_answer answer;
    atomic_bool cancelled;

    int32_t *tokens;     /* the prompt, then the answer; room for both */
    int32_t token_count; /* that the host knows */
    int32_t unread;      /* tokens being sampled in steps that are not yet collected */
    int32_t submitted;   /* positions that are in the cache, or on their way there */
    int32_t rotary_table;

    int32_t slot; /* -1 while it waits, and once it is over */
    int32_t *pages;
    int32_t page_count;
    int32_t most_pages;
    int32_t holders; /* its stream, the scheduler's queue, and each step in flight */
} tn_sequence;

/* What a request is checked against. */
typedef struct tn_sequence_rules {
    const tn_defaults *defaults;
    const tine_tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    const tine_error *no_tokenizer;
    int32_t vocabulary;
    int32_t context;
    int32_t page_tokens;
} tn_sequence_rules;

/* Checks and copies a request, and tokenises its prompt. The caller is the one holder. */
tine_status tn_sequence_new(tn_sequence **out, const tine_request *request,
                            const tn_sequence_rules *rules, tine_error *error);

/* Frees it when the last holder lets go. */
void tn_sequence_release(tn_sequence *sequence);

#endif
