/* transformers' tojson filter, which is Python's json.dumps. */
#include <math.h>
#include <stdio.h>

#include "text/template/builtin.h"

typedef struct style {
    tn_py_escaper *escape;
    tn_py indent; /* none for a single line */
    tn_py after_item;
    tn_py after_key;
    bool sorts_keys;
} style;

static bool escape_controls(char out[static 16], int32_t code) {
    static const char controls[] = "\"\\\b\f\n\r\t";
    if (code >= 0x20 && code != '"' && code != '\\') {
        return false;
    }
    const char *named = memchr(controls, code, sizeof controls - 1);
    if (named) {
        memcpy(out, (char[]){'\\', "\"\\bfnrt"[named - controls], '\0'}, 3);
    } else {
        snprintf(out, 16, "\\u%04x", (uint16_t)code);
    }
    return true;
}

static bool escape_beyond_ascii(char out[static 16], int32_t code) {
    if (code > 0xffff) {
        snprintf(out, 16, "\\u%04x\\u%04x", (uint16_t)(0xd7c0 + (code >> 10)),
                 (uint16_t)(0xdc00 + (code & 0x3ff)));
    } else if (code >= 0x7f) {
        snprintf(out, 16, "\\u%04x", (uint16_t)code);
    }
    return code >= 0x7f || escape_controls(out, code);
}

static void write_scalar(tn_vm *vm, tn_py value, const char *wanted) {
    if (value.kind == PY_NONE || value.kind == PY_BOOL) {
        tn_vm_put(vm,
                  value.kind == PY_NONE ? "null"
                  : value.integer       ? "true"
                                        : "false",
                  value.from_request);
    } else if (value.kind == PY_FLOAT && !isfinite(value.real)) {
        tn_vm_put(vm,
                  isnan(value.real) ? "NaN"
                  : value.real < 0  ? "-Infinity"
                                    : "Infinity",
                  value.from_request);
    } else if (tn_py_is_number(value)) {
        tn_py_print(vm, value);
    } else {
        tn_py_refuse(vm, value, wanted);
    }
}

/* A string, or a key of any kind. */
static void write_quoted(tn_vm *vm, const style *how, tn_py value) {
    const bool origin = tn_py_is_from_request(value);
    tn_vm_put(vm, "\"", origin);
    if (value.kind == PY_STRING) {
        tn_py_write_escaped(vm, value, how->escape);
    } else {
        write_scalar(vm, value, "a key that JSON can hold");
    }
    tn_vm_put(vm, "\"", origin);
}

static void start_line(tn_vm *vm, const style *how, int depth) {
    if (how->indent.kind == PY_STRING) {
        tn_vm_put(vm, "\n", false);
        for (int i = 0; i < depth; i++) {
            tn_py_write(vm, how->indent);
        }
    }
}

static void write_value(tn_vm *vm, const style *how, tn_py value, int depth);

static void write_container(tn_vm *vm, const style *how, tn_py container, int depth) {
    const bool is_dict = container.kind == PY_DICT;
    tn_py members = tn_py_list(vm, container);
    if (is_dict && how->sorts_keys) {
        members = tn_py_sorted(vm, members, members, false);
    }
    tn_vm_put(vm, is_dict ? "{" : "[", container.from_request);
    for (uint32_t i = 0; i < members.length; i++) {
        if (i > 0) {
            tn_py_write(vm, how->after_item);
        }
        start_line(vm, how, depth + 1);
        tn_py member = members.items[i];
        if (is_dict) {
            write_quoted(vm, how, member);
            tn_py_write(vm, how->after_key);
            member =
                how->sorts_keys ? tn_jinja_item(vm, container, member) : container.dict->values[i];
        }
        write_value(vm, how, member, depth + 1);
    }
    if (members.length > 0) {
        start_line(vm, how, depth);
    }
    tn_vm_put(vm, is_dict ? "}" : "]", container.from_request);
}

static void write_value(tn_vm *vm, const style *how, tn_py value, int depth) {
    tn_vm_descend(vm);
    if (value.kind == PY_STRING) {
        write_quoted(vm, how, value);
    } else if (value.kind == PY_DICT || tn_py_is_array(value)) {
        write_container(vm, how, value, depth);
    } else {
        write_scalar(vm, value, "something that JSON can hold");
    }
}

tn_py tn_jinja_tojson(tn_vm *vm, const tn_jinja_call *call) {
    style how = {
        .escape = tn_py_truth(call->argument[0]) ? escape_beyond_ascii : escape_controls,
        .indent = call->argument[1],
        .after_item = tn_py_word(tn_py_is_given(call->argument[1]) ? "," : ", "),
        .after_key = tn_py_word(": "),
        .sorts_keys = tn_py_truth(call->argument[3]),
    };
    if (tn_py_is_given(how.indent) && how.indent.kind != PY_STRING) {
        how.indent = tn_py_repeat(vm, tn_py_word(" "), tn_py_need_int(vm, how.indent));
    }
    if (tn_py_is_given(call->argument[2])) {
        const tn_py separators = tn_py_list(vm, call->argument[2]);
        if (separators.length != 2) {
            tn_vm_fail(vm, "'tojson' needs two separators");
        }
        how.after_item = tn_py_need_string(vm, separators.items[0]);
        how.after_key = tn_py_need_string(vm, separators.items[1]);
    }
    const size_t start = vm->text.length;
    write_value(vm, &how, call->self, 0);
    return tn_py_take(vm, start);
}
