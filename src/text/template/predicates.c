/* Jinja's tests: what may follow `is`. */
#include "text/template/builtin.h"

#define KIND(kind) (1 << (kind))

enum {
    INTEGERS = KIND(PY_INT) | KIND(PY_BIG_INT),
    NUMBERS = INTEGERS | KIND(PY_BOOL) | KIND(PY_FLOAT),
    /* To Jinja, a sequence is anything with a length and items. */
    SEQUENCES = KIND(PY_UNDEFINED) | KIND(PY_STRING) | KIND(PY_LIST) | KIND(PY_TUPLE) |
                KIND(PY_RANGE) | KIND(PY_DICT),
    CALLABLES = KIND(PY_UNDEFINED) | KIND(PY_LOOP) | KIND(PY_MACRO) | KIND(PY_FUNCTION),
};

static tn_py is_of_kind(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    return tn_py_bool(call->variant & KIND(call->self.kind));
}

static tn_py is_iterable(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    return tn_py_bool(tn_py_is_iterable(call->self));
}

static tn_py is_boolean_value(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    return tn_py_bool(call->self.kind == PY_BOOL && call->self.integer == call->variant);
}

static tn_py is_escaped(tn_vm *vm, const tn_jinja_call *call) {
    (void)vm;
    return tn_py_bool(call->self.markup);
}

static tn_py is_in_case(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_bool(tn_py_string_is(vm, tn_py_str(vm, call->self), call->variant));
}

static tn_py leaves_remainder(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py divisor = tn_py_or(call->argument[0], tn_py_int(2));
    return tn_py_operate(vm, PY_EQUAL, tn_py_operate(vm, PY_MODULO, call->self, divisor),
                         tn_py_int(call->variant));
}

static tn_py compares(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_operate(vm, call->variant, call->self, call->argument[0]);
}

static tn_py is_same_as(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py other = call->argument[0];
    if (call->self.kind != other.kind || !tn_py_equal(vm, call->self, other)) {
        return tn_py_bool(false);
    }
    if (other.kind == PY_DICT) {
        return tn_py_bool(call->self.dict == other.dict);
    }
    if (other.kind < PY_NONE || other.kind > PY_INT) { /* it depends on Python's own sharing */
        tn_vm_lack(vm, "'sameas' between %s and its equal", tn_py_type_name(other));
    }
    return tn_py_bool(true);
}

const tn_jinja_builtin tn_jinja_tests[] = {
    TN_BUILTIN("boolean", is_of_kind, KIND(PY_BOOL)),
    TN_BUILTIN("callable", is_of_kind, CALLABLES),
    TN_BUILTIN("defined", is_of_kind, ~KIND(PY_UNDEFINED)),
    TN_BUILTIN("divisibleby", leaves_remainder, 0, 1, {"num"}),
    TN_BUILTIN("escaped", is_escaped),
    TN_BUILTIN("even", leaves_remainder, 0),
    TN_BUILTIN("false", is_boolean_value, false),
    TN_BUILTIN("float", is_of_kind, KIND(PY_FLOAT)),
    TN_BUILTIN("in", compares, PY_IN, 1, {"seq"}),
    TN_BUILTIN("integer", is_of_kind, INTEGERS),
    TN_BUILTIN("iterable", is_iterable),
    TN_BUILTIN("lower", is_in_case, PY_LOWERCASE),
    TN_BUILTIN("mapping", is_of_kind, KIND(PY_DICT)),
    TN_BUILTIN("none", is_of_kind, KIND(PY_NONE)),
    TN_BUILTIN("number", is_of_kind, NUMBERS),
    TN_BUILTIN("odd", leaves_remainder, 1),
    TN_BUILTIN("sameas", is_same_as, 0, 1, {"other"}),
    TN_BUILTIN("sequence", is_of_kind, SEQUENCES),
    TN_BUILTIN("string", is_of_kind, KIND(PY_STRING)),
    TN_BUILTIN("true", is_boolean_value, true),
    TN_BUILTIN("undefined", is_of_kind, KIND(PY_UNDEFINED)),
    TN_BUILTIN("upper", is_in_case, PY_UPPERCASE),
    TN_BUILTIN("==", compares, PY_EQUAL, 1, {"b"}),
    TN_BUILTIN("eq", compares, PY_EQUAL, 1, {"b"}),
    TN_BUILTIN("equalto", compares, PY_EQUAL, 1, {"b"}),
    TN_BUILTIN("!=", compares, PY_NOT_EQUAL, 1, {"b"}),
    TN_BUILTIN("ne", compares, PY_NOT_EQUAL, 1, {"b"}),
    TN_BUILTIN("<", compares, PY_LESS, 1, {"b"}),
    TN_BUILTIN("lt", compares, PY_LESS, 1, {"b"}),
    TN_BUILTIN("lessthan", compares, PY_LESS, 1, {"b"}),
    TN_BUILTIN("<=", compares, PY_LESS_EQUAL, 1, {"b"}),
    TN_BUILTIN("le", compares, PY_LESS_EQUAL, 1, {"b"}),
    TN_BUILTIN(">", compares, PY_GREATER, 1, {"b"}),
    TN_BUILTIN("gt", compares, PY_GREATER, 1, {"b"}),
    TN_BUILTIN("greaterthan", compares, PY_GREATER, 1, {"b"}),
    TN_BUILTIN(">=", compares, PY_GREATER_EQUAL, 1, {"b"}),
    TN_BUILTIN("ge", compares, PY_GREATER_EQUAL, 1, {"b"}),
    TN_BUILTIN(NULL),
};
