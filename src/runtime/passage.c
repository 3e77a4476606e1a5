/* Turns texts into the rows of an embedding or scoring model, and its result into numbers. */
#include "runtime/passage.h"

#include <math.h>
#include <stdlib.h>

#include "runtime/passage_chat.h"

tine_status tn_passage_reader_open(tn_passage_reader *reader, const tn_task *task,
                                   const tine_tokenizer *tokenizer, tine_error *error) {
    *reader = (tn_passage_reader){task, .tokens = tokenizer->tokens};
    return task->templated ? tn_passage_choose_chat(reader, tokenizer->chat, error) : TINE_OK;
}

void tn_passage_reader_close(tn_passage_reader *reader) {
    tn_chat_free(reader->usual_chat);
    *reader = (tn_passage_reader){0};
}

tine_status tn_passage_prompt(tn_str *out, const tn_task *task, const char *name,
                              tine_error *error) {
    *out = tn_str_of(name ? "" : task->default_prompt);
    const uint32_t count = task->prompts ? task->prompts->count : 0;
    for (uint32_t i = 0; name && i < count; i++) {
        if (tn_str_is(task->prompts->keys[i], name)) {
            const tn_json *text = &task->prompts->items[i];
            *out = text->kind == TN_JSON_STRING ? text->string : *out;
            return TINE_OK;
        }
    }
    /* sentence-transformers gives every embedding model these two, empty unless it has its own. */
    if (!name || (task->kind == TN_TASK_EMBEDDING &&
                  (strcmp(name, "query") == 0 || strcmp(name, "document") == 0))) {
        return TINE_OK;
    }
    tn_buffer names = {0};
    for (uint32_t i = 0; i < count; i++) {
        tn_buffer_printf(&names, "%s%.*s", i ? ", " : "", TN_STR_ARGS(task->prompts->keys[i]));
    }
    tn_error_set(error, TINE_INVALID_ARGUMENT,
                 "the model has no prompt named \"%.100s\"; it has %s", name,
                 names.data ? names.data : "none");
    tn_buffer_free(&names);
    return TINE_INVALID_ARGUMENT;
}

static tine_status encode_plain(tn_passage *out, const tn_passage_reader *reader,
                                const tn_passage_input *input, tine_error *error) {
    const tn_task *task = reader->task;
    tn_buffer joined = {0};
    if (input->prompt.length > 0) {
        tn_buffer_append(&joined, input->prompt);
        tn_buffer_append(&joined, input->text);
    }
    const tn_segmented_input texts = {
        .texts = {joined.data ? tn_buffer_str(&joined) : input->text, input->document},
        .is_pair = task->kind == TN_TASK_SCORING,
        .lower_case = task->lower_case,
        .limit = input->truncate ? (size_t)input->limit : 0,
        .cuts_start = task->cuts_start,
    };
    tn_segmented made = {out->tokens, out->segments, 0};
    const tine_status status =
        joined.failed ? TN_FAIL_MEMORY(error)
                      : tn_tokenizer_encode_segments(&made, reader->tokens, &texts, error);
    *out = (tn_passage){made.tokens, made.segments, .full_count = made.full_count};
    out->segments.count = task->ignores_segments ? 0 : out->segments.count;
    tn_buffer_free(&joined);
    return status;
}

/* As sentence-transformers counts them: the prompt's by itself, less a closing control token. */
static tine_status count_prompt(size_t *out, const tn_passage_reader *reader, tn_str prompt,
                                tine_error *error) {
    const tn_encode_input input = {prompt, .post_process = true,
                                   .lower_case = reader->task->lower_case};
    tn_tokens tokens = {0};
    const tine_status status = tn_tokenizer_encode(&tokens, reader->tokens, &input, error);
    *out = tokens.count;
    if (*out > 0 && tn_tokenizer_is_control(reader->tokens, tokens.ids[*out - 1])) {
        *out -= 1;
    }
    free(tokens.ids);
    return status;
}

static tine_status check_tokens(const tn_passage *passage, const tn_task *task, int32_t limit,
                                tine_error *error) {
    if (passage->tokens.count == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the input has no tokens");
    }
    if (passage->tokens.count > (size_t)limit) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "the input has %zu tokens, but the model's maximum context length is %d "
                       "tokens",
                       passage->full_count, limit);
    }
    for (size_t i = 0; i < passage->tokens.count; i++) {
        TN_TRY(tn_check_token(passage->tokens.ids[i], task->vocabulary, "the input", error));
    }
    for (size_t i = 0; i < passage->segments.count; i++) {
        if (passage->segments.ids[i] >= task->lookups.segments) {
            return TN_FAIL(error, TINE_BAD_FILE,
                           "tokenizer.json gives segment id %d, but type_vocab_size is %d",
                           passage->segments.ids[i], task->lookups.segments);
        }
    }
    return TINE_OK;
}

static void place_output(tn_passage *passage, const tn_task *task, size_t skipped) {
    const int32_t last = (int32_t)passage->tokens.count - 1;
    const int32_t first = (int32_t)TN_MIN(skipped, (size_t)last);
    passage->position = task->pooled == TN_POOL_FIRST ? first : last;
    passage->span = task->pooled == TN_POOL_MEAN ? last + 1 - first : 1;
    while (passage->position > 0 &&
           passage->tokens.ids[passage->position] == task->trailing_token) {
        passage->position--;
    }
}

tine_status tn_passage_encode(tn_passage *out, const tn_passage_reader *reader,
                              const tn_passage_input *input, tine_error *error) {
    TN_TRY(tn_utf8_check(input->prompt, "the prompt", error));
    TN_TRY(tn_utf8_check(input->text, "the text", error));
    TN_TRY(tn_utf8_check(input->document, "the document", error));
    TN_TRY(reader->chat ? tn_passage_encode_chat(out, reader, input, error)
                        : encode_plain(out, reader, input, error));
    TN_TRY(check_tokens(out, reader->task, input->limit, error));
    size_t skipped = 0;
    if (reader->task->skips_prompt && !reader->chat && input->prompt.length > 0) {
        TN_TRY(count_prompt(&skipped, reader, input->prompt, error));
    }
    place_output(out, reader->task, skipped);
    return TINE_OK;
}

tine_status tn_passage_of_ids(tn_passage *out, const tn_task *task, const int32_t *ids,
                              size_t count, int32_t limit, tine_error *error) {
    if (!TN_RESERVE(out->tokens.ids, out->tokens.capacity, count)) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        out->tokens.ids[i] = ids[i];
    }
    out->tokens.count = out->full_count = count;
    out->segments.count = 0;
    TN_TRY(check_tokens(out, task, limit, error));
    place_output(out, task, 0);
    return TINE_OK;
}

void tn_passage_free(tn_passage *passage) {
    free(passage->tokens.ids);
    free(passage->segments.ids);
    *passage = (tn_passage){0};
}

void tn_passage_fill_lookups(tn_row_lookups *out, const tn_task *task, const tn_passage *passage) {
    const tn_lookup_layout layout = task->lookups;
    int32_t counted = layout.padding_token;
    for (size_t i = 0; tn_passage_has_lookups(task) && i < passage->tokens.count; i++) {
        const bool is_padding = passage->tokens.ids[i] == layout.padding_token;
        const int32_t position = is_padding ? layout.padding_token : ++counted;
        const int32_t segment = passage->segments.count ? passage->segments.ids[i] : 0;
        out[i] = (tn_row_lookups){
            {layout.positions ? position : 0, layout.segments ? layout.positions + segment : 0},
            {layout.positions ? 1 : 0, layout.segments ? 1 : 0},
        };
    }
}

static float score_of(const tn_task *task, const float *result) {
    const float logit = task->result_width == 2 ? result[0] - result[1] : result[0];
    return task->activation == TN_ACTIVATION_SIGMOID    ? 1 / (1 + expf(-logit))
           : task->activation == TN_ACTIVATION_SOFT_CAP ? tanhf(logit)
                                                        : logit;
}

void tn_passage_finish(float *out, const tn_task *task, const float *result, int32_t dimensions) {
    if (task->kind == TN_TASK_SCORING) {
        *out = score_of(task, result);
        return;
    }
    const int32_t normalised = dimensions ? dimensions : task->normalises ? task->result_width : 0;
    double squares = 0;
    for (int32_t i = 0; i < normalised; i++) {
        squares += (double)result[i] * result[i];
    }
    const float scale = normalised ? (float)(1 / fmax(sqrt(squares), 1e-12)) : 1;
    for (int32_t i = 0; i < (dimensions ? dimensions : task->width); i++) {
        out[i] = result[i] * scale;
    }
}
