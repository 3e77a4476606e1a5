/* Turns sampled tokens into text and events, and decides when an answer ends. */
#include "runtime/answer.h"

#include <stdlib.h>

void tn_answer_fail(tn_answer *answer, const tine_error *cause) {
    if (!answer->over) {
        answer->over = true;
        answer->failure = *cause;
    }
}

/* Queues an event that gives out the first `length` held bytes. `sample` may be NULL. */
static void queue(tn_answer *answer, tine_event event, const tn_sample *sample, size_t length) {
    if (answer->over) {
        return;
    }
    const int32_t listed =
        sample && answer->logprobs > 0 && !isnan(sample->logprob) ? answer->logprobs : 0;
    tn_queued_event *node = malloc(sizeof *node + listed * sizeof *node->top + length + 1);
    if (!node || answer->held.failed) {
        free(node);
        answer->over = true;
        (void)TN_FAIL_MEMORY(&answer->failure);
        return;
    }
    for (int32_t i = 0; i < listed; i++) {
        node->top[i] = sample->top[i];
    }
    char *text = (char *)(node->top + listed);
    text[length] = '\0';
    if (length > 0) {
        memcpy(text, answer->held.data, length);
        memmove(answer->held.data, answer->held.data + length, answer->held.length - length);
        tn_buffer_truncate(&answer->held, answer->held.length - length);
    }
    event.text = text;
    event.text_length = length;
    event.token = sample ? sample->token : -1;
    event.logprob = sample && answer->logprobs >= 0 ? sample->logprob : NAN;
    event.top_logprobs = node->top;
    event.top_logprob_count = listed;
    event.prompt_tokens = answer->prompt_tokens;
    event.prefilled_tokens = answer->prefilled_tokens;
    event.generated_tokens = answer->generated_tokens;
    event.cached_tokens = answer->cached_tokens;
    node->event = event;
    node->next = NULL;
    *(answer->first ? &answer->last->next : &answer->first) = node;
    answer->last = node;
    answer->over = event.kind == TINE_EVENT_DONE;
}

void tn_answer_note_prefill(tn_answer *answer, int32_t prefilled_tokens) {
    if (prefilled_tokens > answer->prefilled_tokens && prefilled_tokens < answer->prompt_tokens) {
        answer->prefilled_tokens = prefilled_tokens;
        queue(answer, (tine_event){.kind = TINE_EVENT_PREFILL}, NULL, 0);
    }
}

void tn_answer_finish(tn_answer *answer, tine_finish finish) {
    if (answer->over) {
        return;
    }
    if (answer->detokenizer) {
        tn_detokenizer_finish(&answer->held, answer->detokenizer);
    }
    bool stopped = false;
    const size_t length = tn_stops_scan(&stopped, &answer->stops, tn_buffer_str(&answer->held));
    queue(answer,
          (tine_event){.kind = TINE_EVENT_DONE, .finish = stopped ? TINE_FINISH_STOP : finish},
          NULL, stopped ? length : answer->held.length);
}

/* Ends the answer if the sample is not sound. */
static bool can_take(tn_answer *answer, const tn_sample *sample) {
    if (!answer->over && sample->token < 0) {
        answer->over = true;
        tn_error_set(&answer->failure, TINE_BAD_FILE,
                     "the model's logits are not finite: its weights are damaged, or overflow");
    }
    return !answer->over;
}

void tn_answer_add_prompt_token(tn_answer *answer, const tn_sample *score) {
    if (can_take(answer, score)) {
        queue(answer, (tine_event){.kind = TINE_EVENT_PROMPT_TOKEN}, score, 0);
    }
}

void tn_answer_add(tn_answer *answer, const tn_sample *sample) {
    if (!can_take(answer, sample)) {
        return;
    }
    answer->prefilled_tokens = answer->prompt_tokens;
    answer->generated_tokens++;
    const bool ends = answer->ends && tn_is_end_token(answer->ends, sample->token);
    if (!ends && answer->detokenizer) {
        tn_detokenizer_push(&answer->held, answer->detokenizer, sample->token);
    }
    bool stopped = false;
    const size_t length =
        answer->generated_tokens < answer->min_tokens
            ? answer->held.length
            : tn_stops_scan(&stopped, &answer->stops, tn_buffer_str(&answer->held));
    queue(answer, (tine_event){.kind = TINE_EVENT_TOKEN}, sample, length);
    if (stopped) {
        queue(answer, (tine_event){.kind = TINE_EVENT_DONE, .finish = TINE_FINISH_STOP}, NULL, 0);
    } else if (ends || answer->generated_tokens == answer->max_tokens) {
        tn_answer_finish(answer, ends ? TINE_FINISH_STOP : TINE_FINISH_LENGTH);
    }
}

tn_queued_event *tn_answer_take(tn_answer *answer) {
    tn_queued_event *node = answer->first;
    answer->first = node ? node->next : NULL;
    return node;
}

static void drop_events(tn_answer *answer) {
    while (answer->first) {
        free(tn_answer_take(answer));
    }
}

void tn_answer_cancel(tn_answer *answer) {
    drop_events(answer);
    answer->over = false;
    queue(answer, (tine_event){.kind = TINE_EVENT_DONE, .finish = TINE_FINISH_CANCELLED}, NULL, 0);
}

void tn_answer_free(tn_answer *answer) {
    drop_events(answer);
    tn_detokenizer_free(answer->detokenizer);
    tn_buffer_free(&answer->held);
}
