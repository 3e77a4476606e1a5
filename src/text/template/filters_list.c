/* The filters over lists and dicts. */
#include "text/template/builtin.h"

enum {
    KEEPS_PASSING = 1,
    BY_ATTRIBUTE = 2,
};

static tn_py index_or_name(tn_vm *vm, tn_py step) {
    int64_t index = 0;
    for (uint32_t i = 0; i < step.length; i++) {
        tn_vm_spend(vm, 1);
        if (step.data[i] < '0' || step.data[i] > '9' || index > INT32_MAX) {
            return step;
        }
        index = index * 10 + (step.data[i] - '0');
    }
    return step.length > 0 ? tn_py_int(index) : step;
}

/* Follows a path such as "function.name" or "0" into each item of a list. */
static tn_py pick(tn_vm *vm, tn_py list, tn_py path, tn_py fallback) {
    if (!tn_py_is_given(path)) {
        return list;
    }
    const bool is_text = path.kind == PY_STRING;
    const tn_py steps = is_text ? tn_py_split(vm, path, tn_py_word("."), -1, PY_LEFT)
                                : tn_py_array(PY_LIST, &path, 1);
    tn_py *picked = tn_vm_alloc(vm, list.length, sizeof *picked);
    for (uint32_t i = 0; i < list.length; i++) {
        tn_py value = list.items[i];
        for (uint32_t s = 0; s < steps.length; s++) {
            tn_vm_spend(vm, 1);
            value = tn_jinja_item(vm, value, is_text ? index_or_name(vm, steps.items[s]) : path);
            value = value.kind == PY_UNDEFINED && tn_py_is_given(fallback) ? fallback : value;
        }
        picked[i] = value;
    }
    return tn_py_array(PY_LIST, picked, list.length);
}

/* What the items of a list are compared by. */
static tn_py keys_of(tn_vm *vm, tn_py list, tn_py path, tn_py case_sensitive) {
    const tn_py picked = pick(vm, list, path, tn_py_none());
    tn_py keys = tn_py_empty_list();
    for (uint32_t i = 0; i < picked.length; i++) {
        const tn_py key = picked.items[i];
        const bool folds = key.kind == PY_STRING && !tn_py_truth(case_sensitive);
        tn_py_append(vm, &keys, folds ? tn_py_change_case(vm, key, PY_LOWER) : key);
    }
    return keys;
}

static tn_py length(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_int((int64_t)tn_py_length(vm, call->self));
}

static tn_py to_list(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_list(vm, call->self);
}

static tn_py no_item(void) {
    return tn_py_undefined(tn_str_of("[...]"), "is not there, as the sequence is empty");
}

static tn_py first_or_last(tn_vm *vm, const tn_jinja_call *call) {
    const bool last = call->variant;
    if (call->self.kind == PY_STRING) {
        return tn_jinja_item(vm, call->self, tn_py_int(last ? -1 : 0));
    }
    if (call->self.kind == PY_GENERATOR && last) {
        tn_py_refuse(vm, call->self, "a list");
    }
    const tn_py list = tn_py_list(vm, call->self);
    if (list.length == 0) {
        return no_item();
    }
    if (call->self.kind == PY_GENERATOR) {
        call->self.cursor->next -= list.length - 1;
    }
    return list.items[last ? list.length - 1 : 0];
}

static tn_py join(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_join(vm, tn_py_str(vm, tn_py_or(call->argument[0], tn_py_word(""))),
                      pick(vm, tn_py_list(vm, call->self), call->argument[1], tn_py_none()));
}

static tn_py reverse(tn_vm *vm, const tn_jinja_call *call) {
    if (call->self.kind == PY_STRING) {
        return tn_py_slice(vm, call->self, tn_py_none(), tn_py_none(), tn_py_int(-1));
    }
    const tn_py reversed = tn_py_reversed(vm, tn_py_list(vm, call->self));
    return call->self.kind == PY_GENERATOR ? reversed : tn_py_generator(vm, reversed);
}

static tn_py need_items(tn_vm *vm, tn_py dict) {
    if (dict.kind != PY_DICT) {
        tn_py_refuse(vm, dict, "a dict");
    }
    return tn_py_dict_items(vm, dict);
}

static tn_py items(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_generator(vm, call->self.kind == PY_UNDEFINED ? tn_py_empty_list()
                                                               : need_items(vm, call->self));
}

static tn_py sort_dict(tn_vm *vm, const tn_jinja_call *call) {
    const tn_str by =
        tn_py_text(tn_py_need_string(vm, tn_py_or(call->argument[1], tn_py_word("key"))));
    if (!tn_str_is(by, "key") && !tn_str_is(by, "value")) {
        tn_vm_fail(vm, "'dictsort' sorts by key or by value");
    }
    const tn_py pairs = need_items(vm, call->self);
    const tn_py keys = keys_of(vm, pairs, tn_py_int(tn_str_is(by, "value")), call->argument[0]);
    return tn_py_sorted(vm, pairs, keys, tn_py_truth(call->argument[2]));
}

/* Each item's key is a list, with an entry for each of the attributes in "a,b". */
static tn_py sort(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py list = tn_py_list(vm, call->self);
    const tn_py paths = call->argument[2].kind == PY_STRING
                            ? tn_py_split(vm, call->argument[2], tn_py_word(","), -1, PY_LEFT)
                            : tn_py_array(PY_LIST, &call->argument[2], 1);
    tn_py *keys = tn_vm_alloc(vm, (size_t)list.length * (1 + paths.length), sizeof *keys);
    for (size_t p = 0; p < paths.length; p++) {
        const tn_py column = keys_of(vm, list, paths.items[p], call->argument[1]);
        for (size_t i = 0; i < column.length; i++) {
            tn_py *row = keys + list.length + i * paths.length;
            row[p] = column.items[i];
            keys[i] = tn_py_array(PY_LIST, row, paths.length);
        }
    }
    return tn_py_sorted(vm, list, tn_py_array(PY_LIST, keys, list.length),
                        tn_py_truth(call->argument[0]));
}

static tn_py unique(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py list = tn_py_list(vm, call->self);
    const tn_py keys = keys_of(vm, list, call->argument[1], call->argument[0]);
    tn_py_dict *firsts = tn_py_new_dict(vm, list.length).dict;
    for (uint32_t i = 0; i < keys.length; i++) {
        if (!tn_py_dict_find(vm, firsts, keys.items[i])) {
            tn_py_dict_set(vm, firsts, keys.items[i], list.items[i]);
        }
    }
    return tn_py_generator(vm, tn_py_array(PY_LIST, firsts->values, firsts->count));
}

static tn_py extreme(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py list = tn_py_list(vm, call->self);
    const tn_py keys = keys_of(vm, list, call->argument[1], call->argument[0]);
    uint32_t best = 0;
    for (uint32_t i = 1; i < keys.length; i++) {
        best = tn_py_operate(vm, call->variant, keys.items[i], keys.items[best]).integer ? i : best;
    }
    return list.length > 0 ? list.items[best] : no_item();
}

static tn_py sum(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py terms = pick(vm, tn_py_list(vm, call->self), call->argument[0], tn_py_none());
    tn_py total = tn_py_or(call->argument[1], tn_py_int(0));
    if (total.kind == PY_STRING) {
        tn_vm_fail(vm, "'sum' cannot add strings");
    }
    tn_vm_spend(vm, terms.length);
    for (uint32_t i = 0; i < terms.length; i++) {
        total = tn_py_operate(vm, PY_ADD, total, terms.items[i]);
    }
    return total;
}

static tn_py batch(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py list = tn_py_list(vm, call->self);
    const int64_t size = tn_py_need_int(vm, call->argument[0]);
    if (size < 1) {
        tn_vm_lack(vm, "a batch of fewer than one item");
    }
    tn_py batches = tn_py_empty_list();
    for (int64_t at = 0; at < list.length; at += size) {
        tn_py row = tn_py_view(list, (size_t)at, (size_t)TN_MIN(size, list.length - at));
        while (tn_py_is_given(call->argument[1]) && row.length < size) {
            tn_py_append(vm, &row, call->argument[1]);
        }
        tn_py_append(vm, &batches, row);
    }
    return tn_py_generator(vm, batches);
}

/* Applies to `subject` the filter or test that the first argument names, with the others. */
static tn_py run_named(tn_vm *vm, bool is_filter, tn_py subject, tn_jinja_arguments given) {
    const tn_py name = tn_py_need_string(vm, given.positional.items[0]);
    const tn_jinja_builtin *builtin =
        is_filter ? tn_jinja_find_filter(tn_py_text(name)) : tn_jinja_find_test(tn_py_text(name));
    if (!builtin) {
        tn_jinja_lack_builtin(vm, is_filter, name);
    }
    tn_vm_spend(vm, 4);
    given.positional = tn_py_view(given.positional, 1, given.positional.length - 1);
    return tn_jinja_run(vm, builtin, subject, &given);
}

static tn_py map(tn_vm *vm, const tn_jinja_call *call) {
    tn_py mapped = tn_py_empty_list();
    if (!tn_py_truth(call->self)) {
        return tn_py_generator(vm, mapped);
    }
    const tn_py list = tn_py_list(vm, call->self);
    if (call->given.positional.length == 0) {
        const tn_py_dict *keywords = call->given.keywords;
        const tn_py *path = tn_py_dict_find(vm, keywords, tn_py_word("attribute"));
        const tn_py *fallback = tn_py_dict_find(vm, keywords, tn_py_word("default"));
        if (!path || keywords->count > (fallback ? 2 : 1)) {
            tn_vm_fail(vm, "'map' needs a filter's name, or else an attribute and a default");
        }
        return tn_py_generator(vm, pick(vm, list, *path, fallback ? *fallback : tn_py_none()));
    }
    for (uint32_t i = 0; i < list.length; i++) {
        tn_py_append(vm, &mapped, run_named(vm, true, list.items[i], call->given));
    }
    return tn_py_generator(vm, mapped);
}

static tn_py select_items(tn_vm *vm, const tn_jinja_call *call) {
    tn_py kept = tn_py_empty_list();
    if (!tn_py_truth(call->self)) {
        return tn_py_generator(vm, kept);
    }
    const tn_py list = tn_py_list(vm, call->self);
    tn_py subjects = list;
    tn_jinja_arguments test = call->given;
    if (call->variant & BY_ATTRIBUTE) {
        if (test.positional.length == 0) {
            tn_vm_fail(vm, "the name of an attribute to select by is missing");
        }
        subjects = pick(vm, list, test.positional.items[0], tn_py_none());
        test.positional = tn_py_view(test.positional, 1, test.positional.length - 1);
    }
    tn_vm_spend(vm, list.length);
    for (uint32_t i = 0; i < list.length; i++) {
        const tn_py subject = subjects.items[i];
        const tn_py verdict =
            test.positional.length ? run_named(vm, false, subject, test) : subject;
        if (tn_py_truth(verdict) == (call->variant & KEEPS_PASSING)) {
            tn_py_append(vm, &kept, list.items[i]);
        }
    }
    return tn_py_generator(vm, kept);
}

const tn_jinja_builtin tn_jinja_list_filters[] = {
    TN_BUILTIN("batch", batch, 0, 1, {"linecount", "fill_with"}),
    TN_BUILTIN("count", length),
    TN_BUILTIN("dictsort", sort_dict, 0, 0, {"case_sensitive", "by", "reverse"}),
    TN_BUILTIN("first", first_or_last, false),
    TN_BUILTIN("items", items),
    TN_BUILTIN("join", join, 0, 0, {"d", "attribute"}),
    TN_BUILTIN("last", first_or_last, true),
    TN_BUILTIN("length", length),
    TN_BUILTIN("list", to_list),
    TN_BUILTIN("map", map, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN("max", extreme, PY_GREATER, 0, {"case_sensitive", "attribute"}),
    TN_BUILTIN("min", extreme, PY_LESS, 0, {"case_sensitive", "attribute"}),
    TN_BUILTIN("reject", select_items, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN("rejectattr", select_items, BY_ATTRIBUTE, TN_JINJA_VARIADIC),
    TN_BUILTIN("reverse", reverse),
    TN_BUILTIN("select", select_items, KEEPS_PASSING, TN_JINJA_VARIADIC),
    TN_BUILTIN("selectattr", select_items, KEEPS_PASSING | BY_ATTRIBUTE, TN_JINJA_VARIADIC),
    TN_BUILTIN("sort", sort, 0, 0, {"reverse", "case_sensitive", "attribute"}),
    TN_BUILTIN("sum", sum, 0, 0, {"attribute", "start"}),
    TN_BUILTIN("unique", unique, 0, 0, {"case_sensitive", "attribute"}),
    TN_BUILTIN(NULL),
};
