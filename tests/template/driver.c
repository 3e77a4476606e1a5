/* Renders chat requests for the Python tests, on a small stack and in the user's locale.
 *
 * Each line of input is {"folder": path}, which loads a checkpoint, or {"request": ...}, with an
 * optional "repeat" for timing. Each is answered by a line of JSON; a prompt's "origins" has a 1
 * for each byte from the request.
 */
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "text/template/chat.h"

enum {
    STACK_BYTES = 256 << 10,
};

static void add_text(tn_buffer *answer, const char *name, tn_str text) {
    tn_buffer_printf(answer, "\"%s\":", name);
    tn_json_quote(answer, text);
    tn_buffer_printf(answer, ",");
}

static tine_status load(tn_chat **chat, const char *folder, tn_buffer *answer, tine_error *error) {
    tn_chat_free(*chat);
    TN_TRY(tn_chat_load(chat, folder, error));
    add_text(answer, "eos_token", tn_chat_special_token(*chat, "eos_token"));
    tn_buffer_printf(answer, "\"has_template\":%d,", tn_chat_has_template(*chat));
    return TINE_OK;
}

static tine_status render(const tn_chat *chat, const tn_json *command, tn_buffer *answer,
                          tine_error *error) {
    const tn_json *repeat = tn_json_get(command, "repeat");
    const int64_t count = repeat ? repeat->integer : 1;
    const double start = tn_seconds();
    tine_status status = TINE_OK;
    for (int64_t i = 1; i <= count && status == TINE_OK; i++) {
        tn_chat_prompt prompt = {0};
        status = tn_chat_render(&prompt, chat, tn_json_get(command, "request"), error);
        if (i == count) {
            tn_buffer_printf(answer, "\"nanoseconds\":%.0f,", (tn_seconds() - start) * 1e9 / count);
            for (size_t at = 0; at < prompt.from_message.length; at++) {
                prompt.from_message.data[at] += '0';
            }
            add_text(answer, "text", tn_buffer_str(&prompt.text));
            add_text(answer, "origins", tn_buffer_str(&prompt.from_message));
        }
        tn_buffer_free(&prompt.text);
        tn_buffer_free(&prompt.from_message);
    }
    return status;
}

static tine_status obey(tn_chat **chat, tn_str line, tn_arena *arena, tn_buffer *answer,
                        tine_error *error) {
    const tn_json *command = NULL;
    TN_TRY(tn_json_parse(&command, arena, line, error));
    const tn_json *folder = tn_json_get(command, "folder");
    if (folder) {
        return load(chat, folder->string.data, answer, error);
    }
    return *chat ? render(*chat, command, answer, error)
                 : TN_FAIL(error, TINE_INVALID_ARGUMENT, "nothing is loaded");
}

static void *serve(void *unused) {
    tn_chat *chat = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length = 0; (length = getline(&line, &capacity, stdin)) > 0;) {
        tn_arena arena = {0};
        tn_buffer answer = {0};
        tine_error error = {0};
        const tine_status status =
            obey(&chat, (tn_str){line, (size_t)length}, &arena, &answer, &error);
        if (status != TINE_OK) {
            add_text(&answer, "error", tn_str_of(error.message));
        }
        printf("{%s\"status\":%d}\n", tn_buffer_str(&answer).data, status);
        fflush(stdout);
        tn_buffer_free(&answer);
        tn_arena_free(&arena);
    }
    free(line);
    tn_chat_free(chat);
    return unused;
}

int main(void) {
    setlocale(LC_ALL, "");
    pthread_attr_t attributes;
    pthread_t thread;
    return pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, STACK_BYTES) ||
           pthread_create(&thread, &attributes, serve, NULL) || pthread_join(thread, NULL);
}
