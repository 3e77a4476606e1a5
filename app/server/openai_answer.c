/* Writes events as OpenAI's chunks, or collects them into one of its responses.
 *
 * Either way a choice gathers its events and is then flushed: after each token, or at the end.
 */
#include <time.h>

#include "base/system.h"
#include "server/fields.h"
#include "server/openai.h"

/* What a choice has gathered and not yet written. */
typedef struct draft {
    tn_buffer text;
    tn_buffer token_ids;
    tn_openai_logprobs logprobs;
    tine_finish finish;
    bool begun;
} draft;

typedef struct answer {
    const tn_openai_form *form;
    tn_buffer envelope; /* the members that every chunk starts with */
    bool begun;
    draft drafts[];
} answer;

static void append(tn_buffer *out, const char *text) {
    tn_buffer_append(out, tn_str_of(text));
}

static size_t bytes_of(const draft *choice) {
    return choice->text.length + choice->token_ids.length +
           tn_openai_logprobs_bytes(&choice->logprobs);
}

static void write_prompt_ids(tn_buffer *out, const tn_openai_prompt *prompt) {
    append(out, ",\"prompt_token_ids\":");
    tn_append_tokens(out, prompt->tokens, prompt->token_count);
}

static void write_text(tn_call *call, const draft *choice) {
    const answer *self = call->writer_state;
    tn_buffer *out = &call->output;
    if (!self->form->is_chat) {
        append(out, ",\"text\":");
        tn_json_quote(out, tn_buffer_str(&choice->text));
        return;
    }
    append(out, call->streamed ? ",\"delta\":{" : ",\"message\":{");
    append(out, choice->begun ? "" : "\"role\":\"assistant\"");
    if (!choice->begun || choice->text.length > 0 || choice->finish == TINE_FINISH_NONE) {
        append(out, choice->begun ? "\"content\":" : ",\"content\":");
        tn_json_quote(out, tn_buffer_str(&choice->text));
    }
    append(out, "}");
}

static void flush_choice(tn_call *call, size_t index) {
    answer *self = call->writer_state;
    const tn_openai_form *form = self->form;
    draft *choice = &self->drafts[index];
    tn_buffer *out = &call->output;
    out->failed = out->failed || choice->text.failed || choice->token_ids.failed;
    call->held_bytes -= bytes_of(choice);

    tn_buffer_printf(out, "{\"index\":%zu", index);
    write_text(call, choice);
    append(out, ",\"logprobs\":");
    if (form->with_logprobs && (!call->streamed || choice->logprobs.entries.length > 0)) {
        tn_openai_logprobs_flush(out, &choice->logprobs, form->is_chat);
    } else {
        append(out, "null");
    }
    if (form->with_token_ids) {
        tn_buffer_printf(out, ",\"token_ids\":[%s]", tn_buffer_str(&choice->token_ids).data);
        if (!form->is_chat && !choice->begun) {
            write_prompt_ids(out, &form->prompts[index / form->choices_each]);
        }
    }
    append(out, ",\"finish_reason\":");
    append(out, choice->finish == TINE_FINISH_NONE   ? "null}"
                : choice->finish == TINE_FINISH_STOP ? "\"stop\"}"
                                                     : "\"length\"}");
    tn_buffer_truncate(&choice->text, 0);
    tn_buffer_truncate(&choice->token_ids, 0);
    choice->begun = true;
}

/* Up to the bracket that opens the choices. */
static void open_envelope(tn_call *call) {
    answer *self = call->writer_state;
    tn_buffer_append(&call->output, tn_buffer_str(&self->envelope));
    if (self->form->is_chat && self->form->with_token_ids && !self->begun) {
        write_prompt_ids(&call->output, &self->form->prompts[0]);
    }
    append(&call->output, ",\"choices\":[");
    self->begun = true;
}

static void on_event(tn_call *call, size_t index, const tine_event *event) {
    answer *self = call->writer_state;
    const tn_openai_form *form = self->form;
    draft *choice = &self->drafts[index];
    const bool is_token = event->kind == TINE_EVENT_TOKEN;
    const size_t before = bytes_of(choice);
    tn_buffer_append(&choice->text, (tn_str){event->text, event->text_length});
    if (form->with_logprobs && (is_token || event->kind == TINE_EVENT_PROMPT_TOKEN)) {
        tn_openai_logprobs_add(&choice->logprobs, call->engine->tokenizer, form, event);
    }
    if (form->with_token_ids && is_token) {
        tn_buffer_printf(&choice->token_ids, choice->token_ids.length ? ",%d" : "%d", event->token);
    }
    choice->finish = event->finish;
    call->held_bytes += bytes_of(choice) - before;
    /* Even a token with no text gets a chunk, so that a client can time each one. */
    if (call->streamed && (is_token || event->kind == TINE_EVENT_DONE)) {
        open_envelope(call);
        flush_choice(call, index);
        append(&call->output, "]}\n\n");
    }
}

/* A prompt counts once, however many choices it has. */
static void write_usage(tn_call *call) {
    const answer *self = call->writer_state;
    long long prompt = 0;
    long long cached = 0;
    long long generated = 0;
    for (size_t i = 0; i < call->choice_count; i++) {
        if (i % self->form->choices_each == 0) {
            prompt += call->choices[i].prompt_tokens;
            cached += call->choices[i].cached_tokens;
        }
        generated += call->choices[i].generated_tokens;
    }
    tn_buffer_printf(&call->output,
                     ",\"usage\":{\"prompt_tokens\":%lld,\"completion_tokens\":%lld,"
                     "\"total_tokens\":%lld,\"prompt_tokens_details\":{\"cached_tokens\":%lld}}",
                     prompt, generated, prompt + generated, cached);
}

static void on_end(tn_call *call) {
    const answer *self = call->writer_state;
    if (!call->streamed || self->form->with_usage) {
        open_envelope(call);
        for (size_t i = 0; !call->streamed && i < call->choice_count; i++) {
            append(&call->output, i ? "," : "");
            flush_choice(call, i);
        }
        append(&call->output, "]");
        write_usage(call);
        append(&call->output, call->streamed ? "}\n\n" : "}");
    }
    append(&call->output, call->streamed ? "data: [DONE]\n\n" : "");
}

static void release(tn_call *call) {
    answer *self = call->writer_state;
    for (size_t i = 0; i < call->choice_count; i++) {
        tn_buffer_free(&self->drafts[i].text);
        tn_buffer_free(&self->drafts[i].token_ids);
        tn_openai_logprobs_free(&self->drafts[i].logprobs);
    }
    tn_buffer_free(&self->envelope);
}

bool tn_openai_start_answer(tn_call *call, const tn_openai_form *form) {
    static const tn_writer writer = {on_event, on_end, .release = release};
    answer *self = tn_call_alloc(call, 1, sizeof *self + call->choice_count * sizeof(draft));
    if (!self) {
        return false;
    }
    self->form = form;
    call->writer = &writer;
    call->writer_state = self;
    for (size_t i = 0; i < call->choice_count; i++) {
        const tn_str echo = form->prompts[i / form->choices_each].echo;
        tn_buffer_append(&self->drafts[i].text, echo);
        self->drafts[i].logprobs.unmatched_echo = echo;
        call->held_bytes += bytes_of(&self->drafts[i]);
    }
    const char *object = !form->is_chat   ? "text_completion"
                         : call->streamed ? "chat.completion.chunk"
                                          : "chat.completion";
    tn_buffer_printf(&self->envelope,
                     "%s{\"id\":\"%s-%016llx\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                     call->streamed ? "data: " : "", form->is_chat ? "chatcmpl" : "cmpl",
                     (unsigned long long)tn_random_seed(), object, (long long)time(NULL));
    tn_json_quote(&self->envelope, tn_str_of(call->engine->name));
    return !self->envelope.failed || TN_REFUSE_MEMORY(call);
}
