/* One request as a route sees it: no sockets, and no dialect.
 *
 * A function that returns bool has, when it returns false, left the reason in the call's `fault`.
 */
#ifndef TN_SERVER_CALL_H
#define TN_SERVER_CALL_H

#include "base/json.h"
#include "server/engine.h"

enum {
    TN_HTTP_OK = 200,
    TN_HTTP_NO_CONTENT = 204,
    TN_HTTP_BAD_REQUEST = 400,
    TN_HTTP_UNAUTHORIZED = 401,
    TN_HTTP_FORBIDDEN = 403,
    TN_HTTP_NOT_FOUND = 404,
    TN_HTTP_BAD_METHOD = 405,
    TN_HTTP_BUSY = 429,
    TN_HTTP_CLIENT_LEFT = 499, /* only logged and counted */
    TN_HTTP_FAILED = 500,
    TN_HTTP_UNAVAILABLE = 503,
    TN_HTTP_STATUS_COUNT
};

typedef enum tn_phase {
    TN_PHASE_LOADING,
    TN_PHASE_SERVING,
    TN_PHASE_DRAINING
} tn_phase;

/* What all calls share. */
typedef struct tn_service {
    tn_server_engine *engines;
    size_t engine_count; /* 0 until all are loaded */
    const tine_request *defaults;
    size_t most_answer_bytes; /* that are held of one answer, uncollected or unread */
    size_t most_body_bytes;
    bool truncates;
    int64_t started; /* Unix time */
    /* The event loop's own. */
    tn_phase phase;
    int64_t responses[TN_HTTP_STATUS_COUNT];
} tn_service;

typedef struct tn_fault {
    int status;        /* 0 while there is none */
    const char *code;  /* for programs; may be NULL */
    const char *field; /* of the request; may be NULL */
    tine_error cause;
} tn_fault;

/* One of the answers that a call asked for. */
typedef struct tn_choice {
    tine_stream *stream; /* NULL once it has ended */
    double last_token_time;
    int32_t prompt_tokens;
    int32_t cached_tokens;
    int32_t generated_tokens;
} tn_choice;

typedef struct tn_call tn_call;

/* Turns events into a dialect's text, on the event loop. It appends to the call's `output`: as the
 * events come if the call is streamed, and else at the end. */
typedef struct tn_writer {
    void (*event)(tn_call *call, size_t choice, const tine_event *event);
    void (*end)(tn_call *call);
    void (*release)(tn_call *call);
    /* For a batch, in place of those: hears of each result once, from `first` on. */
    void (*results)(tn_call *call, const tine_results *results, size_t first);
} tn_writer;

struct tn_call {
    tn_service *service;
    const char *path;
    const char *cache_namespace;
    double arrival;
    atomic_bool abandoned;
    tn_arena arena;
    /* Of a POST, and only while its route runs. */
    tn_buffer body;
    const tn_json *json;

    /* What the route leaves: a fault, an output, or a writer with choices or a batch. */
    tn_fault fault;
    tn_buffer output;
    const char *content_type; /* NULL: JSON */
    tn_server_engine *engine;
    tn_choice *choices;
    size_t choice_count;
    tine_batch *batch;
    size_t input_count;
    size_t inputs_done;
    int64_t input_tokens; /* of those that are done */
    int32_t seats;
    bool streamed;
    const tn_writer *writer;
    void *writer_state;
    size_t held_bytes; /* that the writer has collected, and not yet put in `output` */
};

/* Records a fault, unless there is one, and yields false. A macro, so that analysers see that. */
#define TN_REFUSE(call, status, code, field, ...)                                                  \
    (tn_call_set_fault((call), (status), (code), (field), __VA_ARGS__), false)

#define TN_REFUSE_FIELD(call, field, ...)                                                          \
    TN_REFUSE((call), TN_HTTP_BAD_REQUEST, NULL, (field), __VA_ARGS__)

#define TN_REFUSE_MEMORY(call) TN_REFUSE((call), TN_HTTP_UNAVAILABLE, NULL, NULL, "out of memory")

TN_PRINTF(5)
void tn_call_set_fault(tn_call *call, int status, const char *code, const char *field,
                       const char *format, ...);

/* Records why the library would not take a request, and returns false. */
bool tn_call_refuse_as(tn_call *call, const tine_error *cause);

/* The same for one that it took and could not finish. On the event loop. */
bool tn_call_fail_as(tn_call *call, const tine_error *cause);

/* Takes so many of the engine's seats, or refuses the call as one too many. */
bool tn_call_take_seats(tn_call *call, int32_t count);

/* Refuses an answer of which `bytes` are too many to hold. `advice` ends the message. */
bool tn_call_check_answer(tn_call *call, size_t bytes, const char *advice);

/* Zeroed, and as lasting as the call. NULL after a fault. */
void *tn_call_alloc(tn_call *call, size_t count, size_t item_size);

/* Parses the body, runs `route`, and frees the body. */
void tn_call_run_with_body(tn_call *call, bool (*route)(tn_call *call));

/* Sets the call's engine. With one model any name reaches it, and so does none. */
bool tn_call_select_model(tn_call *call, const tn_str *name);
bool tn_call_need_task(tn_call *call, const char *task);
bool tn_call_need_tokenizer(tn_call *call, const char *field);

#endif
