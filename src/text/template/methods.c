/* The methods of strings, lists and dicts. A row with no function is one that would change its
 * object, which the sandbox forbids. */
#include "text/template/builtin.h"

/* Markup's own versions of these methods escape their arguments. */
static tn_py need_plain(tn_vm *vm, tn_py string) {
    if (string.markup) {
        tn_vm_lack(vm, "adding text to a string marked safe with a method");
    }
    return string;
}

static tn_py change_case(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_change_case(vm, call->self, call->variant);
}

static tn_py is_of_class(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_bool(tn_py_string_is(vm, call->self, call->variant));
}

static tn_py strip(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_strip(vm, call->self, call->argument[0], call->variant);
}

static tn_py split(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_split(vm, call->self, call->argument[0], tn_py_int_or(vm, call->argument[1], -1),
                       call->variant);
}

static tn_py split_lines(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_split_lines(vm, call->self, tn_py_truth(call->argument[0]));
}

static tn_py partition(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py whole = call->self;
    const tn_py separator = tn_py_need_string(vm, call->argument[0]);
    const tn_py halves = tn_py_split(vm, whole, separator, 1, call->variant);
    const bool found = halves.length == 2;
    const size_t start = found || call->variant == PY_LEFT ? halves.items[0].length : 0;
    const size_t end = start + (found ? separator.length : 0);
    tn_py *parts = tn_vm_alloc(vm, 3, sizeof *parts);
    parts[0] = tn_py_view(whole, 0, start);
    parts[1] = tn_py_view(whole, start, end - start);
    parts[2] = tn_py_view(whole, end, whole.length - end);
    return tn_py_array(PY_TUPLE, parts, 3);
}

static tn_py replace(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_replace(vm, need_plain(vm, call->self), tn_py_need_string(vm, call->argument[0]),
                         tn_py_need_string(vm, call->argument[1]),
                         tn_py_int_or(vm, call->argument[2], -1));
}

static tn_py join(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py list = tn_py_list(vm, call->argument[0]);
    for (uint32_t i = 0; i < list.length; i++) {
        tn_py_need_string(vm, list.items[i]);
    }
    return tn_py_join(vm, need_plain(vm, call->self), list);
}

/* The part between a search's optional `start` and `end`; none if they leave no place at all. */
static tn_py searched_part(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py whole = call->self;
    const int64_t first = tn_py_int_or(vm, call->argument[1], 0);
    const size_t start = tn_py_offset_of(vm, whole, first);
    const size_t end = tn_py_offset_of(vm, whole, tn_py_int_or(vm, call->argument[2], INT64_MAX));
    if (start > end || (start == whole.length && first > (int64_t)tn_py_length(vm, whole))) {
        return tn_py_none();
    }
    return tn_py_view(whole, start, end - start);
}

static bool has_affix(tn_vm *vm, tn_py string, tn_py affix, tn_py_side side) {
    const tn_str wanted = tn_py_text(tn_py_need_string(vm, affix));
    tn_vm_scan(vm, wanted.length);
    return string.kind == PY_STRING &&
           (side == PY_LEFT ? tn_str_starts_with(tn_py_text(string), wanted)
                            : tn_str_ends_with(tn_py_text(string), wanted));
}

static tn_py has_any_affix(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py part = searched_part(vm, call);
    const tn_py affixes = call->argument[0].kind == PY_TUPLE
                              ? call->argument[0]
                              : tn_py_array(PY_TUPLE, call->argument, 1);
    bool found = false;
    for (uint32_t i = 0; i < affixes.length && !found; i++) {
        found = has_affix(vm, part, affixes.items[i], call->variant);
    }
    return tn_py_bool(found);
}

static tn_py remove_affix(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py affix = call->argument[0];
    const size_t cut = has_affix(vm, call->self, affix, call->variant) ? affix.length : 0;
    return tn_py_view(call->self, call->variant == PY_LEFT ? cut : 0, call->self.length - cut);
}

static tn_py find(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py sought = tn_py_need_string(vm, call->argument[0]);
    const tn_py part = searched_part(vm, call);
    const int64_t at =
        part.kind == PY_STRING ? tn_py_find(vm, part, sought, call->variant == PY_RIGHT) : -1;
    if (at < 0) {
        return tn_py_int(-1);
    }
    const tn_py before = tn_py_view(call->self, 0, (size_t)(part.data + at - call->self.data));
    return tn_py_int((int64_t)tn_py_length(vm, before));
}

static tn_py find_or_fail(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py index = find(vm, call);
    if (index.integer < 0) {
        tn_vm_fail(vm, "'index' did not find the text");
    }
    return index;
}

static tn_py count_text(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py sought = tn_py_need_string(vm, call->argument[0]);
    const tn_py part = searched_part(vm, call);
    if (part.kind != PY_STRING) {
        return tn_py_int(0);
    }
    return tn_py_int(sought.length == 0 ? (int64_t)tn_py_length(vm, part) + 1
                                        : tn_py_split(vm, part, sought, -1, PY_LEFT).length - 1);
}

static tn_py pad(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py fill = tn_py_need_string(vm, tn_py_or(call->argument[1], tn_py_word(" ")));
    if (tn_py_length(vm, fill) != 1) {
        tn_vm_fail(vm, "the fill must be one character");
    }
    return tn_py_pad(vm, need_plain(vm, call->self), tn_py_need_int(vm, call->argument[0]), fill,
                     call->variant);
}

static tn_py pad_with_zeros(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_pad_number(vm, need_plain(vm, call->self), tn_py_need_int(vm, call->argument[0]),
                            tn_py_word("0"));
}

static tn_py format(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_brace_format(vm, call->self, call->given.positional, call->given.keywords);
}

const tn_jinja_builtin tn_jinja_string_methods[] = {
    TN_BUILTIN("capitalize", change_case, PY_CAPITALIZE),
    TN_POSITIONAL("center", pad, PY_BOTH, 1, {"width", "fillchar"}),
    TN_POSITIONAL("count", count_text, 0, 1, {"sub", "start", "end"}),
    TN_POSITIONAL("endswith", has_any_affix, PY_RIGHT, 1, {"suffix", "start", "end"}),
    TN_POSITIONAL("find", find, PY_LEFT, 1, {"sub", "start", "end"}),
    TN_BUILTIN("format", format, 0, TN_JINJA_VARIADIC),
    TN_POSITIONAL("index", find_or_fail, PY_LEFT, 1, {"sub", "start", "end"}),
    TN_BUILTIN("isalnum", is_of_class, PY_ALPHANUMERIC),
    TN_BUILTIN("isalpha", is_of_class, PY_ALPHA),
    TN_BUILTIN("isdecimal", is_of_class, PY_DIGIT),
    TN_BUILTIN("isdigit", is_of_class, PY_DIGIT),
    TN_BUILTIN("islower", is_of_class, PY_LOWERCASE),
    TN_BUILTIN("isspace", is_of_class, PY_SPACE),
    TN_BUILTIN("isupper", is_of_class, PY_UPPERCASE),
    TN_POSITIONAL("join", join, 0, 1, {"iterable"}),
    TN_POSITIONAL("ljust", pad, PY_RIGHT, 1, {"width", "fillchar"}),
    TN_BUILTIN("lower", change_case, PY_LOWER),
    TN_POSITIONAL("lstrip", strip, PY_LEFT, 0, {"chars"}),
    TN_POSITIONAL("partition", partition, PY_LEFT, 1, {"sep"}),
    TN_POSITIONAL("removeprefix", remove_affix, PY_LEFT, 1, {"prefix"}),
    TN_POSITIONAL("removesuffix", remove_affix, PY_RIGHT, 1, {"suffix"}),
    TN_POSITIONAL("replace", replace, 0, 2, {"old", "new", "count"}),
    TN_POSITIONAL("rfind", find, PY_RIGHT, 1, {"sub", "start", "end"}),
    TN_POSITIONAL("rindex", find_or_fail, PY_RIGHT, 1, {"sub", "start", "end"}),
    TN_POSITIONAL("rjust", pad, PY_LEFT, 1, {"width", "fillchar"}),
    TN_POSITIONAL("rpartition", partition, PY_RIGHT, 1, {"sep"}),
    TN_BUILTIN("rsplit", split, PY_RIGHT, 0, {"sep", "maxsplit"}),
    TN_POSITIONAL("rstrip", strip, PY_RIGHT, 0, {"chars"}),
    TN_BUILTIN("split", split, PY_LEFT, 0, {"sep", "maxsplit"}),
    TN_BUILTIN("splitlines", split_lines, 0, 0, {"keepends"}),
    TN_POSITIONAL("startswith", has_any_affix, PY_LEFT, 1, {"prefix", "start", "end"}),
    TN_POSITIONAL("strip", strip, PY_BOTH, 0, {"chars"}),
    TN_BUILTIN("title", change_case, PY_TITLE),
    TN_BUILTIN("upper", change_case, PY_UPPER),
    TN_POSITIONAL("zfill", pad_with_zeros, 0, 1, {"width"}),
    TN_BUILTIN(NULL),
};

static tn_py count_items(tn_vm *vm, const tn_jinja_call *call) {
    int64_t count = 0;
    for (uint32_t i = 0; i < call->self.length; i++) {
        count += tn_py_equal(vm, call->self.items[i], call->argument[0]);
    }
    return tn_py_int(count);
}

static tn_py find_item(tn_vm *vm, const tn_jinja_call *call) {
    for (uint32_t i = 0; i < call->self.length; i++) {
        if (tn_py_equal(vm, call->self.items[i], call->argument[0])) {
            return tn_py_int(i);
        }
    }
    tn_vm_fail(vm, "'index' did not find the item");
}

/* Nothing can change a list or a dict, so a copy may be the thing itself. */
static tn_py copy(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    return call->self;
}

const tn_jinja_builtin tn_jinja_array_methods[] = {
    TN_BUILTIN("copy", copy),
    TN_POSITIONAL("count", count_items, 0, 1, {"value"}),
    TN_POSITIONAL("index", find_item, 0, 1, {"value"}),
    TN_BUILTIN("append"),
    TN_BUILTIN("clear"),
    TN_BUILTIN("extend"),
    TN_BUILTIN("insert"),
    TN_BUILTIN("pop"),
    TN_BUILTIN("remove"),
    TN_BUILTIN("reverse"),
    TN_BUILTIN("sort"),
    TN_BUILTIN(NULL),
};

static tn_py get(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py *value = tn_py_dict_find(vm, call->self.dict, call->argument[0]);
    return value ? *value : tn_py_or(call->argument[1], tn_py_none());
}

static tn_py view(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py_dict *dict = call->self.dict;
    const tn_py *items = call->variant == PY_KEYS     ? dict->keys
                         : call->variant == PY_VALUES ? dict->values
                                                      : tn_py_dict_items(vm, call->self).items;
    return tn_py_array(call->variant, items, dict->count);
}

const tn_jinja_builtin tn_jinja_dict_methods[] = {
    TN_BUILTIN("copy", copy),
    TN_POSITIONAL("get", get, 0, 1, {"key", "default"}),
    TN_BUILTIN("items", view, PY_ITEMS),
    TN_BUILTIN("keys", view, PY_KEYS),
    TN_BUILTIN("values", view, PY_VALUES),
    TN_BUILTIN("clear"),
    TN_BUILTIN("pop"),
    TN_BUILTIN("popitem"),
    TN_BUILTIN("setdefault"),
    TN_BUILTIN("update"),
    TN_BUILTIN(NULL),
};
