/* Attributes and items, as Jinja's immutable sandbox gives them. */
#include "text/template/interpreter.h"

static bool is_one_of(tn_str name, const char *words) {
    for (size_t length = 0; *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (tn_str_equal(name, (tn_str){words, length})) {
            return true;
        }
    }
    return false;
}

static const char *methods_lacking(tn_py_kind owner) {
    if (owner == PY_STRING) {
        return "casefold encode expandtabs format_map isascii isidentifier isnumeric isprintable "
               "istitle maketrans swapcase translate";
    }
    return owner == PY_RANGE ? "count index start step stop" : "";
}

/* What Python would give as an attribute; PY_ABSENT if nothing. */
static tn_py find_attribute(tn_vm *vm, tn_py whole, tn_py name) {
    const tn_str text = tn_py_text(name);
    const tn_jinja_builtin *method = tn_jinja_find_method(whole.kind, text);
    if (method) {
        return method->run ? tn_jinja_bind(vm, method, whole)
                           : tn_py_undefined(text, "is forbidden, as it changes its object");
    }
    if (whole.kind == PY_NAMESPACE && !tn_str_starts_with(text, tn_str_of("_"))) {
        const tn_py *value = tn_py_dict_find(vm, whole.dict, name);
        return value ? *value : (tn_py){0};
    }
    if (whole.kind == PY_LOOP) {
        return tn_jinja_loop_attribute(vm, whole.loop, text);
    }
    if (whole.kind == PY_CYCLER && tn_str_is(text, "current")) {
        return whole.cursor->list.items[whole.cursor->next];
    }
    if (is_one_of(text, methods_lacking(whole.kind))) {
        tn_vm_lack(vm, "the method '%.*s'", TN_STR_ARGS(text));
    }
    return (tn_py){0};
}

static tn_py find_character(tn_vm *vm, tn_py string, int64_t index) {
    const size_t edge = tn_py_offset_of(vm, string, index + (index < 0));
    if (index >= 0) {
        return edge < string.length ? tn_py_character(string, edge) : (tn_py){0};
    }
    const size_t end = index == -1 ? string.length : edge;
    return end > 0 ? tn_py_character_before(string, end) : (tn_py){0};
}

static tn_py find_item(tn_vm *vm, tn_py whole, tn_py key) {
    if (whole.kind == PY_UNDEFINED) {
        tn_py_refuse(vm, whole, "something with items");
    }
    if (whole.kind == PY_DICT && tn_py_is_hashable(vm, key)) {
        const tn_py *value = tn_py_dict_find(vm, whole.dict, key);
        return value ? *value : (tn_py){0};
    }
    if (!tn_py_is_integer(key) || whole.kind < PY_STRING || whole.kind > PY_RANGE) {
        return (tn_py){0};
    }
    if (whole.kind == PY_STRING) {
        return find_character(vm, whole, key.integer);
    }
    const int64_t index = key.integer + (key.integer < 0 ? whole.length : 0);
    return index >= 0 && index < whole.length ? tn_py_at(whole, (size_t)index) : (tn_py){0};
}

static tn_py missing(tn_py key) {
    return tn_py_undefined(key.kind == PY_STRING ? tn_py_text(key) : tn_str_of("[...]"),
                           "is not there");
}

tn_py tn_jinja_attribute(tn_vm *vm, tn_py whole, tn_py name) {
    const tn_py attribute = find_attribute(vm, whole, name);
    return attribute.kind != PY_ABSENT ? attribute
                                       : tn_py_or(find_item(vm, whole, name), missing(name));
}

tn_py tn_jinja_item(tn_vm *vm, tn_py whole, tn_py key) {
    tn_py found = find_item(vm, whole, key);
    if (found.kind == PY_ABSENT && key.kind == PY_STRING) {
        found = find_attribute(vm, whole, key);
    }
    return tn_py_or(found, missing(key));
}
