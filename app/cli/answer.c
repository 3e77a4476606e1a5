/* Prints a request's events, as plain text or as JSON lines. */
#include "cli/answer.h"

#include <stdio.h>

#include "base/json.h"
#include "cli/console.h"
#include "cli/report.h"

typedef struct printer {
    const tn_speaker *speaker;
    tn_buffer *answer;
    tine_status status; /* of the writing */
    tine_error error;
    bool line_is_open;
} printer;

static const char *const finish_names[] = {[TINE_FINISH_NONE] = "none",
                                           [TINE_FINISH_STOP] = "stop",
                                           [TINE_FINISH_LENGTH] = "length",
                                           [TINE_FINISH_CANCELLED] = "cancelled"};

/* A token that is only part of a character shows as U+FFFD, and one that the tokenizer lacks as
 * no text. */
static void append_alternative(tn_buffer *line, const tine_tokenizer *tokenizer,
                               tine_logprob alternative) {
    const tine_prompt token = {.tokens = &alternative.token, .token_count = 1};
    tine_encoding decoded;
    tn_buffer_printf(line, "{\"token\": %d, \"text\": ", alternative.token);
    if (tine_tokenize(&decoded, tokenizer, &token, NULL) == TINE_OK) {
        tn_json_quote(line, (tn_str){decoded.text, decoded.text_length});
        tine_encoding_free(&decoded);
    } else {
        tn_buffer_printf(line, "\"\"");
    }
    tn_buffer_printf(line, ", \"logprob\": ");
    tn_append_json_real(line, alternative.logprob);
    tn_buffer_printf(line, "}");
}

static void append_json_line(tn_buffer *line, const tn_speaker *speaker, const tine_event *event) {
    if (event->kind == TINE_EVENT_DONE) {
        tn_buffer_printf(
            line, "{\"finish\": \"%s\", \"prompt_tokens\": %d, \"generated_tokens\": %d",
            finish_names[event->finish], event->prompt_tokens, event->generated_tokens);
    } else {
        tn_buffer_printf(line, "{\"token\": %d", event->token);
    }
    tn_buffer_printf(line, ", \"text\": ");
    tn_json_quote(line, (tn_str){event->text, event->text_length});
    if (event->kind == TINE_EVENT_TOKEN && speaker->arguments->request.logprobs >= 0) {
        tn_buffer_printf(line, ", \"logprob\": ");
        tn_append_json_real(line, event->logprob);
        tn_buffer_printf(line, ", \"top_logprobs\": [");
        for (int32_t i = 0; i < event->top_logprob_count; i++) {
            tn_buffer_printf(line, "%s", i ? ", " : "");
            append_alternative(line, speaker->tokenizer, event->top_logprobs[i]);
        }
        tn_buffer_printf(line, "]");
    }
    tn_buffer_printf(line, "}\n");
}

static bool ran_out_of_context(const tine_request *request, const tine_event *event) {
    return event->kind == TINE_EVENT_DONE && event->finish == TINE_FINISH_LENGTH &&
           event->generated_tokens != request->max_tokens;
}

static tine_status print_event(printer *output, const tine_event *event) {
    const tn_arguments *arguments = output->speaker->arguments;
    const tn_str text = {event->text, event->text_length};
    tn_buffer piece = {0};
    tn_buffer_append(output->answer, text);
    if (arguments->json) {
        append_json_line(&piece, output->speaker, event);
    } else {
        output->line_is_open = event->kind != TINE_EVENT_DONE;
        tn_buffer_append(&piece, text);
        tn_buffer_append(&piece, tn_str_of(output->line_is_open ? "" : "\n"));
    }
    TN_TRY(tn_console_write(&piece, &output->error));
    if (ran_out_of_context(&arguments->request, event)) {
        tn_console_note("the answer was cut: the context of %d tokens is full",
                        event->prompt_tokens + event->generated_tokens);
    }
    return output->answer->failed ? TN_FAIL_MEMORY(&output->error) : TINE_OK;
}

static bool on_event(const tine_event *event, void *user) {
    printer *output = user;
    if (output->status == TINE_OK && event->kind != TINE_EVENT_PREFILL) {
        output->status = print_event(output, event);
    }
    const volatile sig_atomic_t *interrupted = output->speaker->interrupted;
    return output->status == TINE_OK && !(interrupted && *interrupted);
}

tine_status tn_answer(tn_buffer *out, const tn_speaker *speaker, const tine_message *messages,
                      size_t count, tine_error *error) {
    tine_request request = speaker->arguments->request;
    const char *last = messages[count - 1].content;
    request.prompt = speaker->raw ? (tine_prompt){.text = last, .text_length = strlen(last)}
                                  : (tine_prompt){.messages = messages, .message_count = count};
    request.images = speaker->attachments->images;
    request.image_count = speaker->attachments->count;
    printer output = {.speaker = speaker, .answer = out};
    const tine_status status = tine_generate(speaker->model, &request, on_event, &output, error);
    if (output.status != TINE_OK) {
        *error = output.error;
        return output.status;
    }
    if (status != TINE_OK) {
        tn_attachments_name(error, speaker->attachments);
    }
    if (output.line_is_open) { /* a failure's message must not overwrite the answer so far */
        putchar('\n');
        TN_TRY(tn_console_flush(error));
    }
    return status;
}
