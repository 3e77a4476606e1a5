/* The filters that make or change text, and `default`. */
#include "text/template/builtin.h"

static tn_py or_default(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    const bool lacking = call->self.kind == PY_UNDEFINED ||
                         (tn_py_truth(call->argument[1]) && !tn_py_truth(call->self));
    return lacking ? tn_py_or(call->argument[0], tn_py_word("")) : call->self;
}

static tn_py to_string(tn_vm *vm, const tn_jinja_call *call) {
    tn_py string = tn_py_str(vm, call->self);
    string.markup = string.markup || call->variant;
    return string;
}

static tn_py escape(tn_vm *vm, const tn_jinja_call *call) {
    tn_py value = call->self;
    value.markup = value.markup && !call->variant;
    return tn_py_escape_html(vm, value);
}

static tn_py change_case(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_change_case(vm, tn_py_str(vm, call->self), call->variant);
}

static tn_py trim(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_strip(vm, tn_py_str(vm, call->self), call->argument[0], PY_BOTH);
}

static tn_py replace(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_replace(vm, tn_py_str(vm, call->self), tn_py_str(vm, call->argument[0]),
                         tn_py_str(vm, call->argument[1]), tn_py_int_or(vm, call->argument[2], -1));
}

static tn_py center(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_pad(vm, tn_py_str(vm, call->self), tn_py_int_or(vm, call->argument[0], 80),
                     tn_py_word(" "), PY_BOTH);
}

static tn_py indent(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py width = tn_py_or(call->argument[0], tn_py_int(4));
    const tn_py margin = width.kind == PY_STRING
                             ? width
                             : tn_py_repeat(vm, tn_py_word(" "), tn_py_need_int(vm, width));
    const tn_py ended = tn_py_concat(vm, tn_py_need_string(vm, call->self), tn_py_word("\n"));
    const tn_py lines = tn_py_split_lines(vm, ended, false);
    const size_t start = vm->text.length;
    for (uint32_t i = 0; i < lines.length; i++) {
        const tn_py line = lines.items[i];
        if (i > 0) { /* the newline has the origin of the one that it replaces */
            tn_vm_put(vm, "\n", tn_py_origin(ended, (size_t)(line.data - ended.data) - 1));
        }
        if (i == 0 ? tn_py_truth(call->argument[1])
                   : line.length > 0 || tn_py_truth(call->argument[2])) {
            tn_py_write(vm, margin);
        }
        tn_py_write(vm, line);
    }
    tn_py indented = tn_py_take(vm, start);
    indented.markup = call->self.markup;
    return indented;
}

static tn_py truncate_text(tn_vm *vm, const tn_jinja_call *call) {
    const int64_t length = tn_py_int_or(vm, call->argument[0], 255);
    const tn_py ending = tn_py_need_string(vm, tn_py_or(call->argument[2], tn_py_word("...")));
    const int64_t leeway = tn_py_int_or(vm, call->argument[3], 5);
    const int64_t ending_length = (int64_t)tn_py_length(vm, ending);
    if (length < ending_length || leeway < 0) {
        tn_vm_fail(vm, "'truncate' got a length below its ending's, or a negative leeway");
    }
    if ((int64_t)tn_py_length(vm, call->self) - length <= leeway) {
        return call->self;
    }
    tn_py kept = tn_py_need_string(vm, call->self);
    kept = tn_py_view(kept, 0, tn_py_offset_of(vm, kept, length - ending_length));
    const int64_t space = tn_py_find(vm, kept, tn_py_word(" "), true);
    if (space >= 0 && !tn_py_truth(call->argument[1])) {
        kept = tn_py_view(kept, 0, (size_t)space);
    }
    return tn_py_operate(vm, PY_ADD, kept, ending);
}

static tn_py count_words(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py characters = tn_py_list(vm, tn_py_str(vm, call->self));
    int64_t count = 0;
    bool was_in_word = false;
    for (uint32_t i = 0; i < characters.length; i++) {
        const int32_t code = tn_py_code(characters.items[i]);
        const bool in_word = code == '_' || tn_py_code_is(code, PY_ALPHANUMERIC);
        count += in_word && !was_in_word;
        was_in_word = in_word;
    }
    return tn_py_int(count);
}

static tn_py format(tn_vm *vm, const tn_jinja_call *call) {
    tn_py arguments = call->given.positional;
    arguments.kind = PY_TUPLE;
    if (call->given.keywords) {
        if (arguments.length > 0) {
            tn_vm_fail(vm, "'format' takes positional or keyword arguments, not both");
        }
        arguments = (tn_py){.kind = PY_DICT, .dict = call->given.keywords};
    }
    return tn_py_percent_format(vm, tn_py_str(vm, call->self), arguments);
}

const tn_jinja_builtin tn_jinja_text_filters[] = {
    TN_BUILTIN("capitalize", change_case, PY_CAPITALIZE),
    TN_BUILTIN("center", center, 0, 0, {"width"}),
    TN_BUILTIN("d", or_default, 0, 0, {"default_value", "boolean"}),
    TN_BUILTIN("default", or_default, 0, 0, {"default_value", "boolean"}),
    TN_BUILTIN("e", escape),
    TN_BUILTIN("escape", escape),
    TN_BUILTIN("forceescape", escape, true),
    TN_BUILTIN("format", format, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN("indent", indent, 0, 0, {"width", "first", "blank"}),
    TN_BUILTIN("lower", change_case, PY_LOWER),
    TN_BUILTIN("replace", replace, 0, 2, {"old", "new", "count"}),
    TN_BUILTIN("safe", to_string, true),
    TN_BUILTIN("string", to_string),
    TN_BUILTIN("title", change_case, PY_JINJA_TITLE),
    TN_BUILTIN("tojson", tn_jinja_tojson, 0, 0,
               {"ensure_ascii", "indent", "separators", "sort_keys"}),
    TN_BUILTIN("trim", trim, 0, 0, {"chars"}),
    TN_BUILTIN("truncate", truncate_text, 0, 0, {"length", "killwords", "end", "leeway"}),
    TN_BUILTIN("upper", change_case, PY_UPPER),
    TN_BUILTIN("wordcount", count_words),
    TN_BUILTIN(NULL),
};
