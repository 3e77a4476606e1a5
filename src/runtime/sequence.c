/* Makes a sequence of a request, or says what is wrong with the request. */
#include "runtime/sequence.h"

#include <stdlib.h>

#include "runtime/sized.h"

tine_status tn_check_length(size_t count, const tn_sequence_rules *rules, tine_error *error) {
    if (count == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the prompt has no tokens");
    }
    if (count >= (size_t)rules->context) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "the prompt is too long: it has %zu tokens, and the maximum context length "
                       "is %d tokens, at least one of them for the answer",
                       count, rules->context);
    }
    return TINE_OK;
}

/* One photo may fill a context, which its sender would not guess. */
static tine_status check_length_with_images(const tn_encoded_prompt *prompt,
                                            const tn_sequence_rules *rules, tine_error *error) {
    const tine_status status = tn_check_length(prompt->ids.count, rules, error);
    size_t tokens = 0;
    for (size_t i = 0; i < prompt->image_count; i++) {
        tokens += prompt->images[i].fit.tokens;
    }
    if (status != TINE_OK && tokens > 0 && error) {
        const tine_error cause = *error;
        tn_error_set(error, status, "%s; its images take %zu tokens", cause.message, tokens);
    }
    return status;
}

static tine_status take_prompt(tn_sequence *sequence, const tn_tokens *prompt,
                               const tine_request *request, const tn_sequence_rules *rules,
                               tine_error *error) {
    for (size_t i = 0; i < prompt->count; i++) {
        TN_TRY(tn_check_token(prompt->ids[i], rules->vocabulary, "the prompt", error));
    }
    const int32_t count = (int32_t)prompt->count;
    const int32_t wanted = request->max_tokens >= 0
                               ? request->max_tokens
                               : TN_MAX(rules->defaults->max_tokens, request->min_tokens);
    const int32_t length = count + TN_MIN(wanted, rules->context - count);
    tn_transcript *own = sequence->transcript = &sequence->own;
    TN_TRY(tn_transcript_init(own, request->cache_namespace, error));
    TN_TRY(tn_transcript_reserve(own, length, rules->page_tokens, error));
    memcpy(own->tokens, prompt->ids, count * sizeof(int32_t));
    own->token_count = sequence->setup.prompt_count = sequence->answer.prompt_tokens = count;
    sequence->answer.max_tokens = length - count;
    sequence->scored = count;
    return TINE_OK;
}

static tine_status take_images(tn_sequence *sequence, const tn_sequence_series *series,
                               tn_vision *vision, tine_error *error) {
    const tn_encoded_prompt *prompt = &series->prompt;
    tn_transcript *own = &sequence->own;
    return prompt->image_count == 0
               ? TINE_OK
               : tn_image_rows_init(&own->images, &vision->tower, &vision->cache, prompt->images,
                                    prompt->image_count, tn_namespace_of(own),
                                    series->first ? &series->first->own.images : NULL, error);
}

/* No model predicts an image's tokens, so those have no scores. */
void tn_sequence_report(tn_sequence *sequence, const tn_sample *score) {
    const tn_transcript *own = &sequence->own;
    tn_answer_add_prompt_token(&sequence->answer, score);
    const int32_t end = tn_text_from(&own->images, ++sequence->reported);
    for (; sequence->reported < end; sequence->reported++) {
        tn_answer_add_prompt_token(&sequence->answer,
                                   &(tn_sample){own->tokens[sequence->reported], .logprob = NAN});
    }
}

static tine_status start_scoring(tn_sequence *sequence, tine_error *error) {
    const tn_transcript *own = &sequence->own;
    tn_answer *answer = &sequence->answer;
    if (tn_text_from(&own->images, own->token_count - 1) == own->token_count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "with prompt_logprobs, the prompt cannot end in an image's token");
    }
    answer->logprobs = sequence->setup.sampling.logprobs = TN_MAX(answer->logprobs, 0);
    tn_sequence_report(sequence, &(tn_sample){own->tokens[0], .logprob = NAN});
    sequence->scored = sequence->reported;
    return TINE_OK;
}

/* The first mark is for a repeat of the prompt, which must compute its last row again. After the
 * chief ones comes the end of its last image, for another question about that. */
static void mark_prompt(tn_sequence *sequence, const tn_marks *boundaries) {
    const tn_image_rows *images = &sequence->transcript->images;
    tn_marks *marks = &sequence->marks;
    *marks = (tn_marks){{sequence->answer.prompt_tokens - 1}, 1};
    for (int32_t i = 0; i <= boundaries->count; i++) {
        if (images->count > 0 && i == TN_MIN(boundaries->count, TN_CHIEF_MARKS - 1)) {
            marks->positions[marks->count++] = images->spans[images->count - 1].end;
        }
        if (i < boundaries->count && marks->count < TN_MOST_MARKS) {
            marks->positions[marks->count++] = boundaries->positions[i];
        }
    }
}

static tine_status take_sampling(tn_sequence *sequence, const tine_request *request,
                                 const tn_sequence_rules *rules, tine_error *error) {
    tn_slot_setup *setup = &sequence->setup;
    TN_TRY(
        tn_sampling_resolve(&setup->sampling, request, rules->defaults, rules->vocabulary, error));
    setup->bias_count = (int32_t)request->logit_bias_count;
    setup->biases = (const tine_logit_bias *)tn_arena_copy(
        &sequence->arena, request->logit_bias, setup->bias_count * sizeof *setup->biases);
    sequence->answer.logprobs = setup->sampling.logprobs;
    return setup->biases ? TINE_OK : TN_FAIL_MEMORY(error);
}

static tine_status ban_end_tokens(tn_sequence *sequence, const tn_sequence_rules *rules,
                                  tine_error *error) {
    const tn_slot_setup *setup = &sequence->setup;
    const tn_defaults *ends = rules->defaults;
    tine_logit_bias *biases = tn_arena_alloc(
        &sequence->arena, (size_t)setup->bias_count + ends->end_token_count, sizeof *biases);
    if (!biases) {
        return TN_FAIL_MEMORY(error);
    }
    memcpy(biases, setup->biases, setup->bias_count * sizeof *biases);
    int32_t count = setup->bias_count;
    for (int32_t i = 0; i < ends->end_token_count; i++) {
        const int32_t token = ends->end_tokens[i];
        int32_t place = 0;
        while (place < count && biases[place].token != token) {
            place++;
        }
        if (token >= 0 && token < rules->vocabulary) {
            biases[place] = (tine_logit_bias){token, -INFINITY};
            count += place == count;
        }
    }
    int32_t banned = 0;
    for (int32_t i = 0; i < count; i++) {
        banned += biases[i].bias == -INFINITY;
    }
    sequence->early_biases = biases;
    sequence->early_bias_count = count;
    return banned < rules->vocabulary
               ? TINE_OK
               : TN_FAIL(error, TINE_INVALID_ARGUMENT, "logit_bias and min_tokens ban every token");
}

static tine_status take_endings(tn_sequence *sequence, const tine_request *request,
                                const tn_sequence_rules *rules, tine_error *error) {
    tn_answer *answer = &sequence->answer;
    answer->ends = request->ignore_eos ? NULL : rules->defaults;
    answer->min_tokens = request->min_tokens;
    if (answer->ends && answer->min_tokens > 0) {
        TN_TRY(ban_end_tokens(sequence, rules, error));
    }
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

static tine_status take_request(tn_sequence *sequence, const tine_request *request,
                                tn_sequence_series *series, const tn_sequence_rules *rules,
                                tine_error *error) {
    TN_TRY(take_sampling(sequence, request, rules, error));
    TN_TRY(take_endings(sequence, request, rules, error));
    if (series->index == 0) {
        const tn_prompt_rules reading = {rules->tokenizer, &rules->vision->rules,
                                         .wants_boundaries = rules->takes_snapshots};
        TN_TRY(tn_prompt_encode(&series->prompt, request, &reading, error));
    }
    TN_TRY(check_length_with_images(&series->prompt, rules, error));
    TN_TRY(take_prompt(sequence, &series->prompt.ids, request, rules, error));
    TN_TRY(take_images(sequence, series, rules->vision, error));
    mark_prompt(sequence, &series->prompt.boundaries);
    tn_answer *answer = &sequence->answer;
    if (request->prompt_logprobs) {
        TN_TRY(start_scoring(sequence, error));
    }
    if (answer->max_tokens == 0 && sequence->scored == answer->prompt_tokens) {
        tn_answer_finish(answer, TINE_FINISH_LENGTH);
    }
    return TINE_OK;
}

/* Also fills in `whole`, from a request that may be NULL or from an older release. */
static tine_status start(tn_sequence **out, tine_request *whole, const tine_request *given,
                         tine_error *error) {
    tine_request_init(whole, sizeof *whole);
    if (given) {
        TN_TRY(tn_sized_import(whole, sizeof *whole, given, "tine_request", error));
    }
    *out = calloc(1, sizeof **out);
    if (!*out) {
        return TN_FAIL_MEMORY(error);
    }
    (*out)->slot = -1;
    (*out)->holders = 1;
    return TINE_OK;
}

tine_status tn_sequence_new(tn_sequence **out, const tine_request *request,
                            tn_sequence_series *series, const tn_sequence_rules *rules,
                            tine_error *error) {
    tine_request whole;
    TN_TRY(start(out, &whole, request, error));
    if (whole.seed >= 0) {
        whole.seed = (int64_t)(((uint64_t)whole.seed + series->index) & INT64_MAX);
    }
    const tine_status status = take_request(*out, &whole, series, rules, error);
    if (status != TINE_OK) {
        tn_sequence_release(*out);
    } else if (series->index == 0) {
        series->first = *out;
    }
    return status;
}

tine_status tn_sequence_on(tn_sequence **out, tn_transcript *transcript, int32_t prompt_count,
                           const tine_request *settings, const tn_sequence_rules *rules,
                           tine_error *error) {
    tine_request whole;
    TN_TRY(tn_check_length((size_t)transcript->token_count, rules, error));
    TN_TRY(start(out, &whole, settings, error));
    tn_sequence *sequence = *out;
    whole.logprobs = 0;
    sequence->transcript = transcript;
    sequence->setup.prompt_count = prompt_count;
    sequence->scored = sequence->answer.prompt_tokens = transcript->token_count;
    mark_prompt(sequence, &(tn_marks){0});
    sequence->answer.max_tokens = 1;
    const tine_status status = take_sampling(sequence, &whole, rules, error);
    if (status != TINE_OK) {
        tn_sequence_release(sequence);
    }
    return status;
}

void tn_sequence_release(tn_sequence *sequence) {
    if (--sequence->holders == 0) {
        tn_answer_free(&sequence->answer);
        tn_transcript_free(&sequence->own);
        tn_arena_free(&sequence->arena);
        free(sequence);
    }
}
