/* Renders a chat-completions request with one template, in the shapes that the template reads. */
#ifndef TN_TEMPLATE_REQUEST_H
#define TN_TEMPLATE_REQUEST_H

#include "base/json.h"
#include "text/template/syntax.h"

typedef enum tn_chat_turn {
    TURN_USER, /* or any role not below */
    TURN_SYSTEM,
    TURN_DEVELOPER,
    TURN_ASSISTANT,
    TURN_CALLS, /* the assistant's, with tool calls */
    TURN_TOOL,
    TURN_KINDS,
} tn_chat_turn;

/* The shapes of `content` that a template would fail on, drop, or print as Python. */
typedef struct tn_chat_content_habits {
    bool needs_parts;
    bool needs_string;
    bool refuses_null;
    bool refuses_absence;
} tn_chat_content_habits;

typedef struct tn_chat_habits {
    tn_chat_content_habits content[TURN_KINDS];
    bool needs_arguments_as_text;
    bool reads_reasoning;
    bool reads_reasoning_content;
} tn_chat_habits;

typedef struct tn_chat_token {
    tn_str name;
    tn_str text; /* has no data where a file says null */
} tn_chat_token;

typedef struct tn_chat_renderer {
    const tn_jinja_node *root;
    const tn_chat_token *tokens;
    size_t token_count;
    tn_chat_habits habits;
} tn_chat_renderer;

/* Leaves the prompt in the machine's output. */
tine_status tn_chat_render_request(tn_vm *vm, const tn_chat_renderer *renderer,
                                   const tn_json *request, tine_error *error);

/* Fills in `habits` by rendering small chats. It fails only if memory is short. */
tine_status tn_chat_learn_habits(tn_chat_renderer *renderer, tn_str source, bool with_tools,
                                 tine_error *error);

#endif
