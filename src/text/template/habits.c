/* Learns which shapes of a message a template reads, by rendering small chats once, at load. */
#include "text/template/request.h"

enum {
    STEPS_PER_TRIAL = 200000,
};

#define USER(content) "{\"role\":\"user\"" content "}"
#define ASSISTANT(content) ",{\"role\":\"assistant\"" content "}"
#define TOOL_ROUND(content, result)                                                                \
    ASSISTANT(content ",\"tool_calls\":[{\"id\":\"abc123xyz\",\"type\":\"function\",\"function\":" \
                      "{\"name\":\"f\",\"arguments\":\"{\\\"a\\\":\\\"3713\\\"}\"}}]")             \
    ",{\"role\":\"tool\",\"name\":\"f\",\"tool_call_id\":\"abc123xyz\"" result "}"
#define HI ",\"content\":\"Hi\""

/* The content on trial goes at each @. Templates treat past turns apart from the latest, so the
 * assistant's are tried as both. */
static const char *const chats[TURN_KINDS] = {
    [TURN_USER] = USER("@"),
    [TURN_SYSTEM] = "{\"role\":\"system\"@}," USER(HI),
    [TURN_DEVELOPER] = "{\"role\":\"developer\"@}," USER(HI),
    [TURN_ASSISTANT] = USER(HI) ASSISTANT("@") "," USER(HI) ASSISTANT("@"),
    [TURN_CALLS] = USER(HI) TOOL_ROUND("@", HI) ASSISTANT(HI) "," USER(HI) TOOL_ROUND("@", HI),
    [TURN_TOOL] = USER(HI) TOOL_ROUND(",\"content\":null", "@"),
};

static const char tools[] =
    ",\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"f\",\"description\":\"F\","
    "\"parameters\":{\"type\":\"object\",\"required\":[\"a\"],"
    "\"properties\":{\"a\":{\"type\":\"string\",\"description\":\"A\"}}}}}]";

static const char as_string[] = ",\"content\":\"1711 2712\"";
static const char as_parts[] = ",\"content\":[{\"type\":\"text\",\"text\":\"1711\"},"
                               "{\"type\":\"text\",\"text\":\"2712\"}]";
static const char as_null[] = ",\"content\":null";

typedef struct learner {
    tn_chat_renderer *renderer;
    bool with_tools;
    bool out_of_memory;
} learner;

typedef struct outcome {
    bool renders;
    bool shows_content; /* all of it, and not as a printed list */
    bool shows_none;
    bool shows_arguments; /* and not as a printed dict */
} outcome;

static bool shows(const tn_vm *vm, const char *request_text) {
    const tn_str text = tn_buffer_str(&vm->text);
    const size_t length = strlen(request_text);
    for (size_t at = 0; at < text.length; at++) {
        const char *found = memmem(text.data + at, text.length - at, request_text, length);
        if (!found) {
            break;
        }
        at = (size_t)(found - text.data);
        if (vm->origins.data[at]) {
            return true;
        }
    }
    return false;
}

static outcome try_content(learner *state, tn_chat_turn turn, const char *content) {
    tn_buffer text = {0};
    tn_buffer_append(&text, tn_str_of("{\"messages\":["));
    for (const char *next = chats[turn]; *next; next++) {
        tn_buffer_append(&text, *next == '@' ? tn_str_of(content) : (tn_str){next, 1});
    }
    tn_buffer_printf(&text, "]%s}", state->with_tools ? tools : "");
    tn_arena arena = {0};
    tn_vm vm = {.steps = TN_VM_BASIC_STEPS - STEPS_PER_TRIAL};
    const tn_json *request = NULL;
    tine_status status = text.failed ? TINE_OUT_OF_MEMORY
                                     : tn_json_parse(&request, &arena, tn_buffer_str(&text), NULL);
    if (status == TINE_OK) {
        status = tn_chat_render_request(&vm, state->renderer, request, NULL);
    }
    outcome result = {.renders = status == TINE_OK};
    if (result.renders) {
        result.shows_content = shows(&vm, "1711") && shows(&vm, "2712") && !shows(&vm, "text");
        result.shows_none = shows(&vm, "None");
        result.shows_arguments = shows(&vm, "3713") && !shows(&vm, "{'a': '3713'}");
    }
    state->out_of_memory = state->out_of_memory || status == TINE_OUT_OF_MEMORY;
    tn_vm_free(&vm);
    tn_arena_free(&arena);
    tn_buffer_free(&text);
    return result;
}

/* Some templates print calls only when there is no content, and some fail on just that. */
static bool shows_arguments(learner *state, bool as_text) {
    state->renderer->habits.needs_arguments_as_text = as_text;
    return try_content(state, TURN_CALLS, as_null).shows_arguments ||
           try_content(state, TURN_CALLS, as_string).shows_arguments ||
           try_content(state, TURN_CALLS, as_parts).shows_arguments;
}

/* The user's turn comes first. Its habits hold for the others until they are tried, and where
 * their trials say nothing, as when a template refuses the role. */
static void learn_turn(learner *state, tn_chat_turn turn) {
    tn_chat_habits *habits = &state->renderer->habits;
    tn_chat_content_habits learnt = habits->content[turn];
    habits->content[turn] = (tn_chat_content_habits){0};
    if (turn == TURN_CALLS) {
        const bool as_text = !shows_arguments(state, false) && shows_arguments(state, true);
        habits->needs_arguments_as_text = as_text;
    }
    const outcome string = try_content(state, turn, as_string);
    const outcome parts = try_content(state, turn, as_parts);
    if (string.shows_content || parts.shows_content) {
        learnt.needs_parts = !string.shows_content;
        learnt.needs_string = !parts.shows_content;
    }
    if (string.renders || parts.renders) {
        const outcome null = try_content(state, turn, as_null);
        learnt.refuses_null = !null.renders || null.shows_none;
        learnt.refuses_absence = !try_content(state, turn, "").renders;
    }
    for (size_t i = turn; i < (turn == TURN_USER ? TURN_KINDS : turn + 1); i++) {
        habits->content[i] = learnt;
    }
}

static bool mentions(tn_str source, const char *name) {
    const size_t length = strlen(name);
    for (const char *found = NULL; (found = memmem(source.data, source.length, name, length));) {
        source = tn_str_after(source, (size_t)(found - source.data) + length);
        if (!tn_str_starts_with(source, tn_str_of("_"))) {
            return true;
        }
    }
    return false;
}

tine_status tn_chat_learn_habits(tn_chat_renderer *renderer, tn_str source, bool with_tools,
                                 tine_error *error) {
    learner state = {.renderer = renderer, .with_tools = with_tools};
    renderer->habits = (tn_chat_habits){
        .reads_reasoning = mentions(source, "reasoning"),
        .reads_reasoning_content = mentions(source, "reasoning_content"),
    };
    for (tn_chat_turn turn = TURN_USER; turn < TURN_KINDS; turn++) {
        learn_turn(&state, turn);
    }
    return state.out_of_memory ? TN_FAIL_MEMORY(error) : TINE_OK;
}
