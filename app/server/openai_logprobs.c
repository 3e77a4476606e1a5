/* Logprobs, in the shapes of a chat and of a completion. */
#include <ctype.h>
#include <math.h>

#include "server/openai.h"

static const float least_logprob = -9999; /* OpenAI's stand-in for minus infinity */

enum {
    MOST_SHRINKAGE = 3, /* of text that is normalised, as from a full-width letter to ASCII */
    LONGEST_REACH = 1024
};

typedef struct spelling {
    tine_encoding encoding;
    tn_str bytes;
    tn_buffer name; /* as a JSON string */
} spelling;

static void append(tn_buffer *out, const char *text) {
    tn_buffer_append(out, tn_str_of(text));
}

static void start_item(tn_buffer *list) {
    append(list, list->length > 0 ? "," : "");
}

static void append_logprob(tn_buffer *out, float logprob) {
    if (isnan(logprob)) {
        append(out, "null");
    } else {
        tn_buffer_printf(out, "%.9g", fmaxf(logprob, least_logprob));
    }
}

/* Names are keys in a completion, so parts of characters must not all become U+FFFD. */
static spelling spell(const tine_tokenizer *tokenizer, int32_t token) {
    spelling made = {.bytes = tn_str_of("")};
    if (tokenizer && tine_token_bytes(&made.encoding, tokenizer, token, NULL) == TINE_OK) {
        made.bytes = (tn_str){made.encoding.text, made.encoding.text_length};
    }
    if (made.bytes.length == 0) {
        tn_buffer_printf(&made.name, "\"token_id:%d\"", token);
    } else if (tn_utf8_valid_length(made.bytes) == made.bytes.length) {
        tn_json_quote(&made.name, made.bytes);
    } else {
        append(&made.name, "\"bytes:");
        for (size_t i = 0; i < made.bytes.length; i++) {
            tn_buffer_printf(&made.name, "\\\\x%02x", (unsigned char)made.bytes.data[i]);
        }
        append(&made.name, "\"");
    }
    return made;
}

static void append_name(tn_buffer *out, const spelling *token) {
    out->failed = out->failed || token->name.failed;
    tn_buffer_append(out, tn_buffer_str(&token->name));
}

static void release(spelling *token) {
    tine_encoding_free(&token->encoding);
    tn_buffer_free(&token->name);
}

/* Leaves the object open. */
static void start_chat_entry(tn_buffer *out, const tine_tokenizer *tokenizer, tine_logprob entry) {
    spelling token = spell(tokenizer, entry.token);
    append(out, "{\"token\":");
    append_name(out, &token);
    append(out, ",\"logprob\":");
    append_logprob(out, entry.logprob);
    append(out, ",\"bytes\":[");
    for (size_t i = 0; i < token.bytes.length; i++) {
        tn_buffer_printf(out, i ? ",%u" : "%u", (unsigned char)token.bytes.data[i]);
    }
    append(out, "]");
    release(&token);
}

static void add_to_chat(tn_buffer *out, const tine_tokenizer *tokenizer, const tine_event *event) {
    start_chat_entry(out, tokenizer, (tine_logprob){event->token, event->logprob});
    append(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < event->top_logprob_count; i++) {
        append(out, i ? "," : "");
        start_chat_entry(out, tokenizer, event->top_logprobs[i]);
        append(out, "}");
    }
    append(out, "]}");
}

/* The likeliest tokens and then the chosen one. Of those that are spelt alike, the first stays. */
static void add_likeliest(tn_buffer *out, const tine_tokenizer *tokenizer,
                          const tine_event *event) {
    spelling tokens[TINE_MAX_TOP_LOGPROBS + 1];
    const int32_t listed = event->top_logprob_count;
    append(out, "{");
    for (int32_t i = 0; i <= listed; i++) {
        const tine_logprob entry =
            i < listed ? event->top_logprobs[i] : (tine_logprob){event->token, event->logprob};
        tokens[i] = spell(tokenizer, entry.token);
        bool is_new = true;
        for (int32_t earlier = 0; earlier < i; earlier++) {
            is_new = is_new && !tn_str_equal(tn_buffer_str(&tokens[earlier].name),
                                             tn_buffer_str(&tokens[i].name));
        }
        if (is_new) {
            append(out, i ? "," : "");
            append_name(out, &tokens[i]);
            append(out, ":");
            append_logprob(out, entry.logprob);
        }
    }
    append(out, "}");
    for (int32_t i = 0; i <= listed; i++) {
        release(&tokens[i]);
    }
}

static size_t count_characters(tn_str text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) {
        count += ((unsigned char)text.data[i] & 0xc0) != 0x80;
    }
    return count;
}

static bool starts_alike(tn_str text, tn_str start) {
    bool alike = start.length > 0 && start.length <= text.length;
    for (size_t i = 0; alike && i < start.length; i++) {
        alike = tolower((unsigned char)text.data[i]) == tolower((unsigned char)start.data[i]);
    }
    return alike;
}

static void pass_echo(tn_openai_logprobs *list, size_t length) {
    list->offset += count_characters((tn_str){list->unmatched_echo.data, length});
    list->unmatched_echo = tn_str_after(list->unmatched_echo, length);
}

/* Gives a prompt token's offset. A tokenizer may add what the echo lacks: BOS, or a space before
 * the first word. It may also rewrite text, so after tokens that do not match, the next one is
 * looked for as far on as their text could have reached. */
static size_t place_in_echo(tn_openai_logprobs *list, tn_str bytes, bool is_first) {
    const tn_str echo = list->unmatched_echo;
    if (!starts_alike(echo, bytes) && tn_str_starts_with(bytes, tn_str_of(" ")) &&
        starts_alike(echo, tn_str_after(bytes, 1))) {
        bytes = tn_str_after(bytes, 1);
    }
    for (size_t skipped = 0; skipped <= TN_MIN(list->echo_reach, echo.length); skipped++) {
        if (starts_alike(tn_str_after(echo, skipped), bytes)) {
            pass_echo(list, skipped);
            const size_t offset = list->offset;
            pass_echo(list, bytes.length);
            list->echo_reach = 0;
            return offset;
        }
    }
    if (!is_first) { /* which is most likely BOS, and stands for no text */
        list->echo_reach = TN_MIN(list->echo_reach + MOST_SHRINKAGE * bytes.length, LONGEST_REACH);
    }
    return list->offset;
}

/* Control and end tokens are left out of the text. Any other token whose event has no text is held
 * back: as a lone byte, as part of a character, or as part of a stop string. */
static bool is_left_out(const tn_openai_form *form, const tine_event *event, tn_str bytes) {
    bool left_out =
        event->text_length == 0 && bytes.length > 1 && tn_utf8_valid_length(bytes) == bytes.length;
    for (size_t i = 0; left_out && i < form->stop_count; i++) {
        left_out = tn_str_is(bytes, form->stops[i]) || !strstr(form->stops[i], bytes.data);
    }
    return left_out;
}

static size_t place_in_answer(tn_openai_logprobs *list, const tn_openai_form *form,
                              const tine_event *event, tn_str bytes) {
    pass_echo(list, list->unmatched_echo.length);
    const size_t offset = list->offset;
    list->offset += is_left_out(form, event, bytes) ? 0 : count_characters(bytes);
    return offset;
}

static void add_to_completion(tn_openai_logprobs *list, const tine_tokenizer *tokenizer,
                              const tn_openai_form *form, const tine_event *event) {
    spelling token = spell(tokenizer, event->token);
    start_item(&list->tokens);
    append_name(&list->tokens, &token);
    start_item(&list->values);
    append_logprob(&list->values, event->logprob);
    if (isnan(event->logprob)) {
        append(&list->entries, "null");
    } else {
        add_likeliest(&list->entries, tokenizer, event);
    }
    const size_t offset = event->kind == TINE_EVENT_PROMPT_TOKEN
                              ? place_in_echo(list, token.bytes, list->offsets.length == 0)
                              : place_in_answer(list, form, event, token.bytes);
    start_item(&list->offsets);
    tn_buffer_printf(&list->offsets, "%zu", offset);
    release(&token);
}

void tn_openai_logprobs_add(tn_openai_logprobs *list, const tine_tokenizer *tokenizer,
                            const tn_openai_form *form, const tine_event *event) {
    start_item(&list->entries);
    if (form->is_chat) {
        add_to_chat(&list->entries, tokenizer, event);
    } else {
        add_to_completion(list, tokenizer, form, event);
    }
}

size_t tn_openai_logprobs_bytes(const tn_openai_logprobs *list) {
    return list->entries.length + list->tokens.length + list->values.length + list->offsets.length;
}

static void write_array(tn_buffer *out, const char *before, const tn_buffer *items) {
    out->failed = out->failed || items->failed;
    tn_buffer_printf(out, "%s:[", before);
    tn_buffer_append(out, tn_buffer_str(items));
    append(out, "]");
}

void tn_openai_logprobs_flush(tn_buffer *out, tn_openai_logprobs *list, bool is_chat) {
    if (is_chat) {
        write_array(out, "{\"refusal\":null,\"content\"", &list->entries);
    } else {
        write_array(out, "{\"tokens\"", &list->tokens);
        write_array(out, ",\"token_logprobs\"", &list->values);
        write_array(out, ",\"top_logprobs\"", &list->entries);
        write_array(out, ",\"text_offset\"", &list->offsets);
    }
    append(out, "}");
    tn_openai_logprobs_free(list);
}

void tn_openai_logprobs_free(tn_openai_logprobs *list) {
    tn_buffer_free(&list->entries);
    tn_buffer_free(&list->tokens);
    tn_buffer_free(&list->values);
    tn_buffer_free(&list->offsets);
}
