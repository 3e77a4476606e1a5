/* The functions that Jinja and transformers give every template. */
#include <time.h>

#include "text/template/builtin.h"

enum {
    LONGEST_RANGE = 100000, /* as in Jinja's sandbox */
    LONGEST_DIRECTIVE = 8,
};

static tn_py range(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py *given = call->argument;
    const bool has_start = given[1].kind != PY_ABSENT;
    const tn_py start = has_start ? given[0] : tn_py_int(0);
    const int64_t first = tn_py_need_int(vm, start);
    const int64_t stop = tn_py_need_int(vm, given[has_start]);
    const int64_t step = tn_py_need_int(vm, tn_py_or(given[2], tn_py_int(1)));
    if (step == 0) {
        tn_vm_fail(vm, "a range's step cannot be zero");
    }
    /* -(first - stop) // step, rounded up; the operators refuse what would overflow. */
    const tn_py span = tn_py_operate(vm, PY_SUBTRACT, tn_py_int(first), tn_py_int(stop));
    const int64_t negated_count = tn_py_operate(vm, PY_FLOOR_DIVIDE, span, tn_py_int(step)).integer;
    if (negated_count < -LONGEST_RANGE) {
        tn_vm_fail(vm, "the limit of %d numbers in a range is reached", LONGEST_RANGE);
    }
    return (tn_py){.kind = PY_RANGE,
                   .from_request = start.from_request || given[2].from_request,
                   .length = (uint32_t)-TN_MIN(negated_count, 0),
                   .integer = first,
                   .step = step};
}

/* dict(...) and namespace(...): a dict or a list of pairs, then keywords. */
static tn_py make_mapping(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py positional = call->given.positional;
    if (positional.length > 1) {
        tn_vm_fail(vm, "a dict or a namespace takes at most one positional argument");
    }
    tn_py mapping = tn_py_new_dict(vm, 4);
    const tn_py source = positional.length > 0 ? positional.items[0] : tn_py_empty_list();
    if (source.kind == PY_UNDEFINED) {
        tn_py_refuse(vm, source, "a dict");
    }
    const tn_py pairs =
        source.kind == PY_DICT ? tn_py_dict_items(vm, source) : tn_py_list(vm, source);
    for (uint32_t i = 0; i < pairs.length; i++) {
        const tn_py pair = tn_py_list(vm, pairs.items[i]);
        if (pair.length != 2) {
            tn_vm_fail(vm, "a dict is made of pairs");
        }
        tn_py_dict_set(vm, mapping.dict, pair.items[0], pair.items[1]);
    }
    tn_py_dict_update(vm, mapping.dict, call->given.keywords);
    mapping.kind = (uint8_t)call->variant;
    return mapping;
}

static tn_py make_cycler(tn_vm *vm, const tn_jinja_call *call) {
    if (call->given.positional.length == 0) {
        tn_vm_fail(vm, "'cycler' needs something to cycle through");
    }
    tn_py cycler = tn_py_generator(vm, call->given.positional);
    cycler.kind = PY_CYCLER;
    return cycler;
}

static tn_py move_cycler(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    tn_py_cursor *cursor = call->self.cursor;
    const bool resets = call->variant;
    const tn_py current = cursor->list.items[cursor->next];
    cursor->next = resets ? 0 : (cursor->next + 1) % cursor->list.length;
    return resets ? tn_py_none() : current;
}

static tn_py call_joiner(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    tn_py_cursor *cursor = call->self.cursor;
    const bool used = cursor->next;
    cursor->next = true;
    return used ? cursor->list.items[0] : tn_py_word("");
}

static tn_py make_joiner(tn_vm *vm, const tn_jinja_call *call) {
    static const tn_jinja_builtin joiner = TN_BUILTIN("joiner", call_joiner);
    tn_py separator = tn_py_empty_list();
    tn_py_append(vm, &separator, tn_py_or(call->argument[0], tn_py_word(", ")));
    return tn_jinja_bind(vm, &joiner, tn_py_generator(vm, separator));
}

static tn_py raise_exception(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py message = tn_py_str(vm, call->argument[0]);
    tn_vm_fail(vm, "%.*s", (int)message.length, message.data);
}

/* Python's datetime fills in %f itself, and has no zone to give for %z and %Z. */
static void write_time(tn_vm *vm, tn_py directive, const struct tm *local, long nanoseconds) {
    const bool origin = tn_py_is_from_request(directive);
    char pattern[LONGEST_DIRECTIVE + 1] = {0};
    memcpy(pattern, directive.data, directive.length);
    if (strcmp(pattern, "%f") == 0) {
        tn_vm_printf(vm, origin, "%06ld", nanoseconds / 1000);
    } else if (strcmp(pattern, "%z") != 0 && strcmp(pattern, "%Z") != 0) {
        char text[64];
        tn_vm_spend(vm, 16);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
        tn_vm_write(vm, (tn_str){text, strftime(text, sizeof text, pattern, local)}, origin);
#pragma GCC diagnostic pop
    }
}

static tn_py strftime_now(tn_vm *vm, const tn_jinja_call *call) {
    tn_py rest = tn_py_need_string(vm, call->argument[0]);
    struct timespec now = {0};
    struct tm local = {0};
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    const size_t start = vm->text.length;
    for (int64_t at = 0; (at = tn_py_find(vm, rest, tn_py_word("%"), false)) >= 0;) {
        tn_py_write(vm, tn_py_view(rest, 0, (size_t)at));
        size_t end = (size_t)at + 1;
        while (end < rest.length && end < (size_t)at + 3 && strchr("-_0^#EO", rest.data[end])) {
            end++;
        }
        end += end < rest.length ? tn_py_character(rest, end).length : 0;
        write_time(vm, tn_py_view(rest, (size_t)at, end - (size_t)at), &local, now.tv_nsec);
        rest = tn_py_view(rest, end, rest.length - end);
    }
    tn_py_write(vm, rest);
    return tn_py_take(vm, start);
}

const tn_jinja_builtin tn_jinja_cycler_methods[] = {
    TN_BUILTIN("next", move_cycler, false),
    TN_BUILTIN("reset", move_cycler, true),
    TN_BUILTIN(NULL),
};

const tn_jinja_builtin tn_jinja_globals[] = {
    TN_BUILTIN("cycler", make_cycler, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN("dict", make_mapping, PY_DICT, TN_JINJA_VARIADIC),
    TN_BUILTIN("joiner", make_joiner, 0, 0, {"sep"}),
    TN_BUILTIN("namespace", make_mapping, PY_NAMESPACE, TN_JINJA_VARIADIC),
    TN_BUILTIN("raise_exception", raise_exception, 0, 1, {"message"}),
    TN_POSITIONAL("range", range, 0, 1, {"start", "stop", "step"}),
    TN_BUILTIN("strftime_now", strftime_now, 0, 1, {"format"}),
    TN_BUILTIN(NULL),
};
