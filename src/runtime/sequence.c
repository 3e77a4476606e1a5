/* Makes a sequence of a request, or says what is wrong with the request. */
#include "runtime/sequence.h"

#include <stdlib.h>

#include "runtime/sized.h"

static tine_status check_prompt(const tn_tokens *prompt, const tn_sequence_rules *rules,
                                tine_error *error) {
    if (prompt->count == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the prompt has no tokens");
    }
    if (prompt->count >= (size_t)rules->context) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "the prompt is too long: it has %zu tokens, and the maximum context length "
                       "is %d tokens, at least one of them for the answer",
                       prompt->count, rules->context);
    }
    for (size_t i = 0; i < prompt->count; i++) {
        TN_TRY(tn_check_token(prompt->ids[i], rules->vocabulary, "the prompt", error));
    }
    return TINE_OK;
}

static tine_status take_prompt(tn_sequence *sequence, const tn_tokens *prompt,
                               const tine_request *request, const tn_sequence_rules *rules,
                               tine_error *error) {
    TN_TRY(check_prompt(prompt, rules, error));
    const int32_t count = (int32_t)prompt->count;
    const int32_t wanted =
        request->max_tokens >= 0 ? request->max_tokens : rules->defaults->max_tokens;
    const int32_t length = count + TN_MIN(wanted, rules->context - count);
    sequence->answer.prompt_tokens = count;
    sequence->answer.max_tokens = length - count;
    sequence->most_pages = TN_DIVIDE_UP(length, rules->page_tokens);
    sequence->tokens = tn_arena_alloc(&sequence->arena, length, sizeof(int32_t));
    sequence->pages = tn_arena_alloc(&sequence->arena, sequence->most_pages, sizeof(int32_t));
    if (!sequence->tokens || !sequence->pages) {
        return TN_FAIL_MEMORY(error);
    }
    memcpy(sequence->tokens, prompt->ids, count * sizeof(int32_t));
    sequence->setup.tokens = sequence->tokens;
    sequence->setup.prompt_count = sequence->setup.token_count = sequence->token_count = count;
    return TINE_OK;
}

static tine_status take_settings(tn_sequence *sequence, const tine_request *request,
                                 const tn_sequence_rules *rules, tine_error *error) {
    tn_slot_setup *setup = &sequence->setup;
    tn_answer *answer = &sequence->answer;
    TN_TRY(
        tn_sampling_resolve(&setup->sampling, request, rules->defaults, rules->vocabulary, error));
    setup->bias_count = (int32_t)request->logit_bias_count;
    setup->biases = (const tine_logit_bias *)tn_arena_copy(
        &sequence->arena, request->logit_bias, setup->bias_count * sizeof *setup->biases);
    if (!setup->biases) {
        return TN_FAIL_MEMORY(error);
    }
    answer->ends = request->ignore_eos ? NULL : rules->defaults;
    answer->logprobs = setup->sampling.logprobs;
    TN_TRY(
        tn_stops_copy(&answer->stops, &sequence->arena, request->stop, request->stop_count, error));
    if (rules->tokenizer) {
        const tn_detokenizer_options options = {.continues_text =
                                                    !tn_prompt_is_chat(&request->prompt)};
        return tn_detokenizer_new(&answer->detokenizer, rules->tokenizer->tokens, options, error);
    }
    if (tn_prompt_is_chat(&request->prompt) || request->prompt.text || request->stop_count > 0) {
        return TN_FAIL(error, rules->no_tokenizer->status, "%s", rules->no_tokenizer->message);
    }
    return TINE_OK;
}

tine_status tn_sequence_new(tn_sequence **out, const tine_request *request,
                            const tn_sequence_rules *rules, tine_error *error) {
    tine_request whole;
    tine_request_init(&whole, sizeof whole);
    TN_TRY(tn_sized_import(&whole, sizeof whole, request, "tine_request", error));
    tn_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence) {
        return TN_FAIL_MEMORY(error);
    }
    sequence->slot = -1;
    sequence->holders = 1;
    tn_tokens prompt = {0};
    tine_status status = take_settings(sequence, &whole, rules, error);
    if (status == TINE_OK) {
        status = tn_prompt_encode(&prompt, NULL, rules->tokenizer, &whole.prompt, error);
    }
    if (status == TINE_OK) {
        status = take_prompt(sequence, &prompt, &whole, rules, error);
    }
    free(prompt.ids);
    if (status != TINE_OK) {
        tn_sequence_release(sequence);
        return status;
    }
    if (sequence->answer.max_tokens == 0) {
        tn_answer_finish(&sequence->answer, TINE_FINISH_LENGTH);
    }
    *out = sequence;
    return TINE_OK;
}

void tn_sequence_release(tn_sequence *sequence) {
    if (--sequence->holders == 0) {
        tn_answer_free(&sequence->answer);
        tn_arena_free(&sequence->arena);
        free(sequence);
    }
}
