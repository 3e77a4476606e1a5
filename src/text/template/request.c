/* Checks a request and turns it into a template's variables. */
#include "text/template/request.h"

#include "text/template/boundaries.h"
#include "text/template/string_ops.h"

/* The steps that a request earns. Some templates scan all later messages for each message. */
enum {
    STEPS_PER_VALUE = 256,
    STEPS_PER_BYTE = 8,
    STEPS_PER_MESSAGE_PAIR = 16,
};

typedef struct job {
    const tn_chat_renderer *renderer;
    const tn_json *request;
    tn_arena arguments; /* of tool calls, parsed from their text */
} job;

/* These count as the template's own text, so that '<|' + role + '|>' makes a control token. */
static const struct known_role {
    const char *name;
    tn_chat_turn turn;
} known_roles[] = {
    {"user", TURN_USER},           {"assistant", TURN_ASSISTANT}, {"system", TURN_SYSTEM},
    {"developer", TURN_DEVELOPER}, {"tool", TURN_TOOL},           {"function", TURN_TOOL},
    {"ipython", TURN_TOOL},        {"observation", TURN_TOOL},    {"model", TURN_ASSISTANT},
};

static tn_py from_request(tn_py value) {
    value.from_request = ORIGIN_REQUEST;
    return value;
}

static tn_py convert(tn_vm *vm, const tn_json *json, uint8_t origin);

static tn_py convert_array(tn_vm *vm, const tn_json *array, uint8_t origin) {
    tn_py *items = tn_vm_alloc(vm, array->count, sizeof *items);
    for (uint32_t i = 0; i < array->count; i++) {
        items[i] = convert(vm, &array->items[i], origin);
    }
    return tn_py_array(PY_LIST, items, array->count);
}

static void copy_member(tn_vm *vm, tn_py dict, const tn_json *object, uint32_t index,
                        uint8_t origin) {
    tn_py_dict_set(vm, dict.dict, from_request(tn_py_string(object->keys[index])),
                   convert(vm, &object->items[index], origin));
}

static tn_py convert_object(tn_vm *vm, const tn_json *object, uint8_t origin) {
    const tn_py dict = tn_py_new_dict(vm, object->count);
    for (uint32_t i = 0; i < object->count; i++) {
        copy_member(vm, dict, object, i, origin);
    }
    return dict;
}

static tn_py convert(tn_vm *vm, const tn_json *json, uint8_t origin) {
    tn_vm_descend(vm);
    tn_vm_allow(vm, STEPS_PER_VALUE);
    tn_py value = tn_py_none();
    if (json->kind == TN_JSON_STRING || json->kind == TN_JSON_BIG_INTEGER) {
        tn_vm_allow(vm, STEPS_PER_BYTE * json->string.length);
        value = tn_py_string(json->string);
        value.kind = json->kind == TN_JSON_STRING ? PY_STRING : PY_BIG_INT;
    } else if (json->kind == TN_JSON_OBJECT) {
        value = convert_object(vm, json, origin);
    } else if (json->kind == TN_JSON_ARRAY) {
        value = convert_array(vm, json, origin);
    } else if (json->kind == TN_JSON_INTEGER) {
        value = tn_py_int(json->integer);
    } else if (json->kind == TN_JSON_REAL) {
        value = tn_py_float(json->real);
    } else if (json->kind == TN_JSON_BOOLEAN) {
        value = tn_py_bool(json->boolean);
    }
    value.from_request = origin;
    return value;
}

/* PY_ABSENT if it is not there, or `owner` is no dict. */
static tn_py get(tn_vm *vm, tn_py owner, const char *name) {
    const tn_py *value =
        owner.kind == PY_DICT ? tn_py_dict_find(vm, owner.dict, tn_py_word(name)) : NULL;
    return value ? *value : (tn_py){0};
}

static void set(tn_vm *vm, tn_py dict, const char *name, tn_py value) {
    tn_py_dict_set(vm, dict.dict, tn_py_word(name), value);
}

static const char *describe(const tn_json *value) {
    return value ? tn_json_kind_name(value->kind) : "nothing";
}

/* An optional field of the request. */
static const tn_json *get_field(tn_vm *vm, const tn_json *request, const char *name,
                                tn_json_kind kind) {
    const tn_json *value = tn_json_get(request, name);
    if (value && value->kind != kind) {
        tn_vm_fail(vm, "%s: expected %s, found %s", name, tn_json_kind_name(kind), describe(value));
    }
    return value;
}

static const tn_json *get_objects(tn_vm *vm, const tn_json *request, const char *name) {
    const tn_json *array = get_field(vm, request, name, TN_JSON_ARRAY);
    for (uint32_t i = 0; array && i < array->count; i++) {
        if (array->items[i].kind != TN_JSON_OBJECT) {
            tn_vm_fail(vm, "%s[%u]: expected an object, found %s", name, i,
                       describe(&array->items[i]));
        }
    }
    return array;
}

static void parse_arguments(tn_vm *vm, job *work, tn_py call) {
    const tn_py function = tn_py_or(get(vm, call, "function"), call);
    const tn_py text = get(vm, function, "arguments");
    if (text.kind != PY_STRING) {
        return;
    }
    const tn_json *parsed = NULL;
    const tine_status status = tn_json_parse(
        &parsed, &work->arguments, text.length > 0 ? tn_py_text(text) : tn_str_of("{}"), NULL);
    if (status == TINE_OUT_OF_MEMORY) {
        tn_vm_fail_memory(vm);
    }
    /* A model may have written anything there, and some templates can print it as it is. */
    if (status == TINE_OK && parsed->kind == TN_JSON_OBJECT) {
        set(vm, function, "arguments", convert(vm, parsed, ORIGIN_REQUEST));
    }
}

static void prepare_calls(tn_vm *vm, job *work, tn_py calls, uint32_t index) {
    if (calls.kind != PY_LIST) {
        tn_vm_fail(vm, "messages[%u].tool_calls: expected an array", index);
    }
    for (uint32_t i = 0; i < calls.length; i++) {
        if (calls.items[i].kind != PY_DICT) {
            tn_vm_fail(vm, "messages[%u].tool_calls[%u]: expected an object", index, i);
        }
        if (!work->renderer->habits.needs_arguments_as_text) {
            parse_arguments(vm, work, calls.items[i]);
        }
    }
}

static tn_py join_parts(tn_vm *vm, tn_py parts, uint32_t index) {
    tn_py texts = tn_py_empty_list();
    for (uint32_t i = 0; i < parts.length; i++) {
        const tn_py text = get(vm, parts.items[i], "text");
        if (text.kind != PY_STRING) {
            tn_vm_fail(vm, "messages[%u].content[%u]: this model's template takes only text parts",
                       index, i);
        }
        tn_py_append(vm, &texts, text);
    }
    return tn_py_join(vm, from_request(tn_py_word("\n")), texts);
}

static tn_py as_parts(tn_vm *vm, tn_py text) {
    const tn_py part = tn_py_new_dict(vm, 2);
    set(vm, part, "type", tn_py_word("text"));
    set(vm, part, "text", text);
    tn_py parts = tn_py_empty_list();
    tn_py_append(vm, &parts, part);
    return parts;
}

/* A tool's result may be any JSON, which the template then prints. */
static bool is_tool_data(tn_vm *vm, tn_py content) {
    return content.kind != PY_LIST ||
           (content.length > 0 && get(vm, content.items[0], "type").kind != PY_STRING);
}

static void check_parts(tn_vm *vm, tn_py parts, uint32_t index) {
    if (parts.kind != PY_LIST) {
        tn_vm_fail(vm, "messages[%u].content: expected a string or an array of parts", index);
    }
    for (uint32_t i = 0; i < parts.length; i++) {
        const tn_py part = parts.items[i];
        if (part.kind != PY_DICT) {
            tn_vm_fail(vm, "messages[%u].content[%u]: expected an object", index, i);
        }
        if (tn_py_equal(vm, get(vm, part, "type"), tn_py_word("text")) &&
            get(vm, part, "text").kind != PY_STRING) {
            tn_vm_fail(vm, "messages[%u].content[%u].text: expected a string", index, i);
        }
    }
}

static void prepare_content(tn_vm *vm, const tn_chat_habits *all_habits, tn_py message,
                            tn_chat_turn turn, uint32_t index) {
    const tn_chat_content_habits habits = all_habits->content[turn];
    tn_py content = get(vm, message, "content");
    if (!tn_py_is_given(content)) {
        if (!(content.kind == PY_NONE ? habits.refuses_null : habits.refuses_absence)) {
            return;
        }
        content = tn_py_word("");
    }
    if (content.kind == PY_STRING) {
        set(vm, message, "content", habits.needs_parts ? as_parts(vm, content) : content);
    } else if (turn != TURN_TOOL || !is_tool_data(vm, content)) {
        check_parts(vm, content, index);
        set(vm, message, "content", habits.needs_string ? join_parts(vm, content, index) : content);
    }
}

static void copy_if_lacking(tn_vm *vm, tn_py message, const char *wanted, const char *other) {
    const tn_py value = get(vm, message, other);
    if (value.kind == PY_STRING && !tn_py_is_given(get(vm, message, wanted))) {
        set(vm, message, wanted, value);
    }
}

/* NULL if it is not a known one. */
static const struct known_role *find_role(tn_vm *vm, const tn_json *role, uint32_t index) {
    if (!tn_json_is(role, TN_JSON_STRING)) {
        tn_vm_fail(vm, "messages[%u].role: expected a string, found %s", index, describe(role));
    }
    for (size_t i = 0; i < TN_COUNT(known_roles); i++) {
        if (tn_str_is(role->string, known_roles[i].name)) {
            return &known_roles[i];
        }
    }
    return NULL;
}

static tn_py prepare_message(tn_vm *vm, job *work, const tn_json *json, uint32_t index) {
    const tn_chat_habits *habits = &work->renderer->habits;
    const struct known_role *role = find_role(vm, tn_json_get(json, "role"), index);
    tn_chat_turn turn = role ? role->turn : TURN_USER;
    const tn_py message = from_request(tn_py_new_dict(vm, json->count));
    for (uint32_t i = 0; i < json->count; i++) {
        /* Clients send null or [] for no calls, but templates ask only whether the key is there. */
        const tn_json *value = &json->items[i];
        const bool empty =
            value->kind == TN_JSON_NULL || (value->kind == TN_JSON_ARRAY && value->count == 0);
        if (!empty || !tn_str_is(json->keys[i], "tool_calls")) {
            copy_member(vm, message, json, i, tn_message_origin(index, turn));
        }
    }
    if (role) {
        set(vm, message, "role", tn_py_word(role->name));
    }
    const tn_py calls = get(vm, message, "tool_calls");
    if (calls.kind != PY_ABSENT) {
        prepare_calls(vm, work, calls, index);
        turn = turn == TURN_ASSISTANT ? TURN_CALLS : turn;
    }
    prepare_content(vm, habits, message, turn, index);
    if (habits->reads_reasoning) {
        copy_if_lacking(vm, message, "reasoning", "reasoning_content");
    }
    if (habits->reads_reasoning_content) {
        copy_if_lacking(vm, message, "reasoning_content", "reasoning");
    }
    return message;
}

static tn_py prepare_messages(tn_vm *vm, job *work) {
    const tn_json *array = get_objects(vm, work->request, "messages");
    if (!array || array->count == 0) {
        tn_vm_fail(vm, "messages: expected at least one message");
    }
    tn_vm_allow(vm, (uint64_t)array->count * array->count * STEPS_PER_MESSAGE_PAIR);
    tn_py *messages = tn_vm_alloc(vm, array->count, sizeof *messages);
    for (uint32_t i = 0; i < array->count; i++) {
        messages[i] = prepare_message(vm, work, &array->items[i], i);
    }
    return from_request(tn_py_array(PY_LIST, messages, array->count));
}

static void add_keywords(tn_vm *vm, tn_py variables, const tn_json *keywords) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt",
                                           "chat_template", "continue_final_message"};
    for (uint32_t k = 0; keywords && k < keywords->count; k++) {
        for (size_t i = 0; i < TN_COUNT(reserved); i++) {
            if (tn_str_is(keywords->keys[k], reserved[i])) {
                tn_vm_fail(vm, "chat_template_kwargs.%s: this cannot be set here", reserved[i]);
            }
        }
        copy_member(vm, variables, keywords, k, ORIGIN_REQUEST);
    }
}

static void render(tn_vm *vm, void *argument) {
    job *work = argument;
    const tn_chat_renderer *renderer = work->renderer;
    if (!tn_json_is(work->request, TN_JSON_OBJECT)) {
        tn_vm_fail(vm, "the request: expected an object, found %s", describe(work->request));
    }
    const tn_py variables = tn_py_new_dict(vm, renderer->token_count + 8);
    for (size_t i = 0; i < renderer->token_count; i++) {
        const tn_chat_token token = renderer->tokens[i];
        tn_py_dict_set(vm, variables.dict, tn_py_string(token.name),
                       token.text.data ? tn_py_string(token.text)
                                       : tn_py_undefined(token.name, "is undefined"));
    }
    set(vm, variables, "messages", prepare_messages(vm, work));
    const tn_json *tools = get_objects(vm, work->request, "tools");
    set(vm, variables, "tools", tools ? convert(vm, tools, ORIGIN_REQUEST) : tn_py_none());
    set(vm, variables, "documents", tn_py_none());
    const tn_json *prompts = get_field(vm, work->request, "add_generation_prompt", TN_JSON_BOOLEAN);
    set(vm, variables, "add_generation_prompt", tn_py_bool(!prompts || prompts->boolean));
    add_keywords(vm, variables,
                 get_field(vm, work->request, "chat_template_kwargs", TN_JSON_OBJECT));
    tn_jinja_render(vm, renderer->root, variables.dict);
}

tine_status tn_chat_render_request(tn_vm *vm, const tn_chat_renderer *renderer,
                                   const tn_json *request, tine_error *error) {
    job work = {.renderer = renderer, .request = request};
    const tine_status status = tn_vm_run(vm, render, &work, TINE_INVALID_ARGUMENT, error);
    tn_arena_free(&work.arguments);
    return status;
}
