/* A call's faults, its body and its model. */
#include "server/call.h"

#include <stdarg.h>
#include <stdio.h>

/* Parsed, an empty object takes 250 times its bytes, so a limit on bytes is not enough. */
enum {
    MOST_CONTAINERS = 100000,
    MOST_VALUES = 2000000
};

/* The library names files in its messages, but the server's folders are no client's business. */
static void hide_path(tine_error *cause, const tn_server_engine *engine) {
    const size_t length = strlen(engine->path);
    const char *found = strstr(cause->message, engine->path);
    if (found && (found[length] == '/' || strchr(engine->path, '/'))) {
        tn_error_set(cause, cause->status, "%.*s%s%s", (int)(found - cause->message),
                     cause->message, engine->name, found + length);
    }
}

void tn_call_set_fault(tn_call *call, int status, const char *code, const char *field,
                       const char *format, ...) {
    if (call->fault.status != 0) {
        return;
    }
    char message[sizeof call->fault.cause.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    call->fault = (tn_fault){.status = status, .code = code, .field = field};
    tn_error_set(&call->fault.cause, TINE_INVALID_ARGUMENT, "%s", message);
    if (call->engine) {
        hide_path(&call->fault.cause, call->engine);
    }
}

bool tn_call_refuse_as(tn_call *call, const tine_error *cause) {
    /* Clients retry a 5xx, so a fault that would only come again must be a 400. */
    const int status = cause->status == TINE_OUT_OF_MEMORY  ? TN_HTTP_UNAVAILABLE
                       : cause->status == TINE_DEVICE_ERROR ? TN_HTTP_FAILED
                                                            : TN_HTTP_BAD_REQUEST;
    const char *code = cause->status == TINE_CONTEXT_EXCEEDED ? "context_length_exceeded" : NULL;
    return TN_REFUSE(call, status, code, NULL, "%s", cause->message);
}

bool tn_call_fail_as(tn_call *call, const tine_error *cause) {
    call->engine->broken = call->engine->broken || cause->status == TINE_DEVICE_ERROR;
    return cause->status == TINE_BAD_FILE /* the model's fault, not the request's */
               ? TN_REFUSE(call, TN_HTTP_FAILED, NULL, NULL, "%s", cause->message)
               : tn_call_refuse_as(call, cause);
}

bool tn_call_take_seats(tn_call *call, int32_t count) {
    if (!tn_server_engine_take_seats(call->engine, count)) {
        return TN_REFUSE(call, TN_HTTP_BUSY, "queue_full", NULL,
                         "the queue of %s is full; try again shortly", call->engine->name);
    }
    call->seats = count;
    return true;
}

bool tn_call_check_answer(tn_call *call, size_t bytes, const char *advice) {
    const size_t most = call->service->most_answer_bytes;
    return bytes <= most || TN_REFUSE(call, TN_HTTP_BAD_REQUEST, "answer_too_large", NULL,
                                      "the answer is over %zu bytes; %s", most, advice);
}

void *tn_call_alloc(tn_call *call, size_t count, size_t item_size) {
    void *items = tn_arena_alloc(&call->arena, count, item_size);
    if (!items) {
        (void)TN_REFUSE_MEMORY(call);
    }
    return items;
}

static bool has_too_many_values(tn_str json) {
    size_t containers = 0;
    size_t commas = 0;
    bool in_string = false;
    for (size_t at = 0; at < json.length; at++) {
        const char c = json.data[at];
        if (c == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += c == '\\';
        } else {
            containers += c == '{' || c == '[';
            commas += c == ',';
        }
    }
    return containers > MOST_CONTAINERS || commas >= MOST_VALUES;
}

static bool parse_body(tn_call *call, tn_arena *tree) {
    const tn_str body = tn_buffer_str(&call->body);
    if (has_too_many_values(body)) {
        return TN_REFUSE_FIELD(call, NULL,
                               "the body has more than %d values, or %d arrays and objects",
                               MOST_VALUES, MOST_CONTAINERS);
    }
    tine_error cause;
    if (tn_json_parse(&call->json, tree, body, &cause) != TINE_OK) {
        return tn_call_refuse_as(call, &cause);
    }
    if (call->json->kind != TN_JSON_OBJECT) {
        return TN_REFUSE_FIELD(call, NULL, "the body must be a JSON object, not %s",
                               tn_json_kind_name(call->json->kind));
    }
    return true;
}

void tn_call_run_with_body(tn_call *call, bool (*route)(tn_call *call)) {
    tn_arena tree = {0};
    if (!atomic_load(&call->abandoned) && parse_body(call, &tree)) {
        route(call);
    }
    call->json = NULL;
    tn_arena_free(&tree);
    tn_buffer_free(&call->body);
}

bool tn_call_select_model(tn_call *call, const tn_str *name) {
    const tn_service *service = call->service;
    for (size_t i = 0; i < service->engine_count; i++) {
        if (service->engine_count == 1 || (name && tn_str_is(*name, service->engines[i].name))) {
            call->engine = &service->engines[i];
            return true;
        }
    }
    if (!name) {
        return TN_REFUSE_FIELD(call, "model", "model is needed, as several are loaded");
    }
    return TN_REFUSE(call, TN_HTTP_NOT_FOUND, "model_not_found", "model",
                     "no model \"%.*s\" is loaded; /v1/models lists those that are",
                     TN_STR_ARGS(*name));
}

bool tn_call_need_task(tn_call *call, const char *task) {
    const char *own = call->engine->info.task;
    const char *route = strcmp(own, "embedding") == 0 ? "/v1/embeddings"
                        : strcmp(own, "scoring") == 0 ? "/v1/rerank"
                                                      : "/v1/chat/completions";
    return strcmp(own, task) == 0 || TN_REFUSE(call, TN_HTTP_BAD_REQUEST, "wrong_task", "model",
                                               "%s is for %s, not for %s; it answers at %s",
                                               call->engine->name, own, task, route);
}

bool tn_call_need_tokenizer(tn_call *call, const char *field) {
    return call->engine->tokenizer ||
           TN_REFUSE_FIELD(call, field,
                           "%s needs a tokenizer, and %s has none that can be used; give "
                           "/v1/completions a prompt of token ids",
                           field, call->engine->name);
}
