/* Finds built-in functions by name, and matches arguments to their parameters. */
#include "text/template/builtin.h"

const tn_jinja_builtin *tn_jinja_find(const tn_jinja_builtin *table, tn_str name) {
    for (; name.length > 0 && table->name; table++) {
        if (table->name[0] == name.data[0] && tn_str_is(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

const tn_jinja_builtin *tn_jinja_find_filter(tn_str name) {
    const tn_jinja_builtin *found = tn_jinja_find(tn_jinja_text_filters, name);
    found = found ? found : tn_jinja_find(tn_jinja_list_filters, name);
    return found ? found : tn_jinja_find(tn_jinja_number_filters, name);
}

const tn_jinja_builtin *tn_jinja_find_test(tn_str name) {
    return tn_jinja_find(tn_jinja_tests, name);
}

const tn_jinja_builtin *tn_jinja_find_method(tn_py_kind owner, tn_str name) {
    switch (owner) {
    case PY_STRING:
        return tn_jinja_find(tn_jinja_string_methods, name);
    case PY_LIST:
    case PY_TUPLE:
        return tn_jinja_find(tn_jinja_array_methods, name);
    case PY_DICT:
        return tn_jinja_find(tn_jinja_dict_methods, name);
    case PY_LOOP:
        return tn_jinja_find(tn_jinja_loop_methods, name);
    case PY_CYCLER:
        return tn_jinja_find(tn_jinja_cycler_methods, name);
    default:
        return NULL;
    }
}

void tn_jinja_lack_builtin(tn_vm *vm, bool is_filter, tn_py name) {
    tn_vm_lack(vm, "the %s '%.*s'", is_filter ? "filter" : "test", TN_STR_ARGS(tn_py_text(name)));
}

static void match_arguments(tn_vm *vm, const tn_jinja_builtin *builtin, tn_jinja_call *call) {
    const tn_py positional = call->given.positional;
    const tn_py_dict *keywords = call->given.keywords;
    size_t count = 0;
    while (count < TN_JINJA_MAX_PARAMETERS && builtin->parameters[count]) {
        count++;
    }
    if (positional.length > count) {
        tn_vm_fail(vm, "'%s' takes at most %zu arguments", builtin->name, count);
    }
    for (size_t i = 0; i < positional.length; i++) {
        call->argument[i] = positional.items[i];
    }
    for (uint32_t k = 0; keywords && k < keywords->count; k++) {
        const tn_str name = tn_py_text(tn_py_need_string(vm, keywords->keys[k]));
        size_t i = positional.length;
        while (i < count && !tn_str_is(name, builtin->parameters[i])) {
            i++;
        }
        if (i == count || builtin->refuses_keywords) {
            tn_vm_fail(vm, "'%s' got an unexpected argument '%.*s'", builtin->name,
                       TN_STR_ARGS(name));
        }
        call->argument[i] = keywords->values[k];
    }
    for (int i = 0; i < builtin->required; i++) {
        if (call->argument[i].kind == PY_ABSENT) {
            tn_vm_fail(vm, "'%s' needs the argument '%s'", builtin->name, builtin->parameters[i]);
        }
    }
}

tn_py tn_jinja_run(tn_vm *vm, const tn_jinja_builtin *builtin, tn_py self,
                   const tn_jinja_arguments *given) {
    tn_vm_descend(vm);
    tn_jinja_call call = {.variant = builtin->variant, .self = self, .given = *given};
    if (builtin->required != TN_JINJA_VARIADIC) {
        match_arguments(vm, builtin, &call);
    }
    return builtin->run(vm, &call);
}

tn_py tn_jinja_bind(tn_vm *vm, const tn_jinja_builtin *method, tn_py self) {
    tn_py *kept = tn_vm_alloc(vm, 1, sizeof *kept);
    *kept = self;
    return (tn_py){.kind = PY_FUNCTION, .builtin = method, .self = kept};
}
