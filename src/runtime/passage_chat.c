/* Makes the chat that sentence-transformers does of a passage: the prompt as the system's message,
 * then the user's text, or one message of role "query" and one of role "document". */
#include "runtime/passage_chat.h"

#include <stdlib.h>

typedef struct message {
    tn_json fields[2];
    tn_json part;
    tn_json part_fields[2];
} message;

static tn_json string_of(tn_str text) {
    return (tn_json){TN_JSON_STRING, .string = text.length > 0 ? text : tn_str_of("")};
}

static tn_json message_of(message *room, const char *role, tn_str text, bool as_part) {
    static const tn_str keys[] = {{"role", 4}, {"content", 7}};
    static const tn_str part_keys[] = {{"type", 4}, {"text", 4}};
    *room = (message){
        .fields = {string_of(tn_str_of(role)),
                   as_part ? (tn_json){TN_JSON_ARRAY, 1, .items = &room->part} : string_of(text)},
        .part = {TN_JSON_OBJECT, 2, .items = room->part_fields, .keys = part_keys},
        .part_fields = {string_of(tn_str_of("text")), string_of(text)},
    };
    return (tn_json){TN_JSON_OBJECT, 2, .items = room->fields, .keys = keys};
}

static tine_status render(tn_chat_prompt *out, const tn_passage_reader *reader,
                          const tn_passage_input *input, tine_error *error) {
    static const tn_str keys[] = {{"messages", 8}, {"add_generation_prompt", 21}};
    const bool is_pair = reader->task->kind == TN_TASK_SCORING;
    const bool parts = reader->chat_takes_parts;
    message rooms[3];
    const tn_json messages[] = {
        message_of(&rooms[0], "system", input->prompt, parts),
        message_of(&rooms[1], is_pair ? "query" : "user", input->text, parts),
        message_of(&rooms[2], "document", input->document, parts),
    };
    const uint32_t first = input->prompt.length == 0;
    const tn_json fields[] = {
        {TN_JSON_ARRAY, 2 + is_pair - first, .items = messages + first},
        {TN_JSON_BOOLEAN, .boolean = reader->task->adds_generation_prompt},
    };
    return tn_chat_render(out, reader->chat,
                          &(tn_json){TN_JSON_OBJECT, 2, .items = fields, .keys = keys}, error);
}

static void free_rendered(tn_chat_prompt *rendered) {
    tn_buffer_free(&rendered->text);
    tn_buffer_free(&rendered->from_message);
}

/* Fails unless the texts show in what the template makes: most pass over roles that they do not
 * know. It tries them as strings, and then as parts. */
static tine_status try_chat(tn_passage_reader *reader, const tn_chat *chat, tine_error *error) {
    const tn_passage_input probe = {.text = tn_str_of("7f3a"), .document = tn_str_of("c91e")};
    reader->chat = chat;
    for (int parts = 0; parts < 2; parts++) {
        tn_chat_prompt rendered = {0};
        reader->chat_takes_parts = parts;
        const tine_status status = render(&rendered, reader, &probe, error);
        const char *text = tn_buffer_str(&rendered.text).data;
        const bool shown =
            strstr(text, probe.text.data) &&
            (reader->task->kind != TN_TASK_SCORING || strstr(text, probe.document.data));
        free_rendered(&rendered);
        if (shown || status == TINE_OUT_OF_MEMORY || (parts && status != TINE_OK)) {
            return status;
        }
    }
    return TN_FAIL(error, TINE_UNSUPPORTED, "the model's chat template drops messages of role %s",
                   reader->task->kind == TN_TASK_SCORING ? "\"query\" or \"document\""
                                                         : "\"user\"");
}

tine_status tn_passage_choose_chat(tn_passage_reader *reader, const tn_chat *own,
                                   tine_error *error) {
    static const tn_str keys[] = {{"chat_template", 13}};
    const tn_task *task = reader->task;
    if (!tn_chat_has_template(own) && !task->needs_template && !task->usual_template) {
        return TINE_OK;
    }
    tine_error cause;
    const tine_status status = try_chat(reader, own, &cause);
    if (status == TINE_OK) {
        return TINE_OK;
    }
    if (status == TINE_OUT_OF_MEMORY || !task->usual_template) {
        return TN_FAIL(error, status, "%s", cause.message);
    }
    const tn_json source = string_of(tn_str_of(task->usual_template));
    const tn_json config = {TN_JSON_OBJECT, 1, .items = &source, .keys = keys};
    TN_TRY(tn_chat_new(&reader->usual_chat, &config, "Tine", error));
    return try_chat(reader, reader->usual_chat, error);
}

static tine_status encode(tn_tokens *out, const tn_passage_reader *reader,
                          const tn_passage_input *input, tine_error *error) {
    tn_chat_prompt rendered = {0};
    tine_status status = render(&rendered, reader, input, error);
    if (status == TINE_OK) {
        const tn_encode_input text = {tn_buffer_str(&rendered.text),
                                      (const uint8_t *)rendered.from_message.data,
                                      .lower_case = reader->task->lower_case};
        status = tn_tokenizer_encode(out, reader->tokens, &text, error);
    }
    free_rendered(&rendered);
    return status;
}

/* The closing tokens are those that two chats with other texts end with alike. If they would fill
 * the limit, nothing is cut. */
static tine_status cut(tn_tokens *tokens, const tn_passage_reader *reader,
                       const tn_passage_input *input, tine_error *error) {
    static const char *const fillers[] = {"0", "1 2 3 4"};
    tn_tokens probes[2] = {{0}};
    tine_status status = TINE_OK;
    for (int i = 0; i < 2 && status == TINE_OK; i++) {
        const tn_passage_input probe = {input->prompt, tn_str_of(fillers[i]),
                                        .document = tn_str_of(fillers[i])};
        status = encode(&probes[i], reader, &probe, error);
    }
    size_t closing = 0;
    while (closing < TN_MIN(probes[0].count, probes[1].count) &&
           probes[0].ids[probes[0].count - 1 - closing] ==
               probes[1].ids[probes[1].count - 1 - closing]) {
        closing++;
    }
    if (status == TINE_OK && closing < (size_t)input->limit) {
        tokens->count = (size_t)input->limit;
        for (size_t i = 1; i <= closing; i++) {
            tokens->ids[tokens->count - i] = probes[0].ids[probes[0].count - i];
        }
    }
    free(probes[0].ids);
    free(probes[1].ids);
    return status;
}

tine_status tn_passage_encode_chat(tn_passage *out, const tn_passage_reader *reader,
                                   const tn_passage_input *input, tine_error *error) {
    out->tokens.count = out->segments.count = 0;
    TN_TRY(encode(&out->tokens, reader, input, error));
    out->full_count = out->tokens.count;
    const bool cuts = input->truncate && out->full_count > (size_t)input->limit;
    return cuts ? cut(&out->tokens, reader, input, error) : TINE_OK;
}
