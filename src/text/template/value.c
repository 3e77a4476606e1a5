/* Types, truth, equality and order of values. */
#include "text/template/value.h"

#include <math.h>
#include <stdlib.h>

const char *tn_py_type_name(tn_py value) {
    static const char *const names[] = {
        [PY_ABSENT] = "nothing",
        [PY_UNDEFINED] = "an undefined value",
        [PY_NONE] = "none",
        [PY_BOOL] = "a boolean",
        [PY_INT] = "an integer",
        [PY_BIG_INT] = "a huge integer",
        [PY_FLOAT] = "a float",
        [PY_STRING] = "a string",
        [PY_LIST] = "a list",
        [PY_TUPLE] = "a tuple",
        [PY_RANGE] = "a range",
        [PY_KEYS] = "a dict's keys",
        [PY_VALUES] = "a dict's values",
        [PY_ITEMS] = "a dict's items",
        [PY_DICT] = "a dict",
        [PY_GENERATOR] = "a generator",
        [PY_LOOP] = "a loop",
        [PY_NAMESPACE] = "a namespace",
        [PY_CYCLER] = "a cycler",
        [PY_MACRO] = "a macro",
        [PY_FUNCTION] = "a function",
    };
    return names[value.kind];
}

void tn_py_refuse(tn_vm *vm, tn_py value, const char *wanted) {
    if (value.kind == PY_UNDEFINED) {
        tn_vm_fail(vm, "'%.*s' %s", TN_STR_ARGS(tn_py_text(value)), value.why);
    }
    tn_vm_fail(vm, "expected %s, found %s", wanted, tn_py_type_name(value));
}

int64_t tn_py_need_int(tn_vm *vm, tn_py value) {
    if (value.kind == PY_BIG_INT) {
        tn_vm_lack(vm, "arithmetic beyond 64 bits");
    }
    if (!tn_py_is_integer(value)) {
        tn_py_refuse(vm, value, "an integer");
    }
    return value.integer;
}

int64_t tn_py_int_or(tn_vm *vm, tn_py value, int64_t if_not_given) {
    return tn_py_is_given(value) ? tn_py_need_int(vm, value) : if_not_given;
}

double tn_py_need_real(tn_vm *vm, tn_py value) {
    if (!tn_py_is_number(value)) {
        tn_py_refuse(vm, value, "a number");
    }
    if (value.kind == PY_BIG_INT) {
        tn_vm_spend(vm, value.length);
        return strtod(value.data, NULL);
    }
    return value.kind == PY_FLOAT ? value.real : (double)value.integer;
}

tn_py tn_py_need_string(tn_vm *vm, tn_py value) {
    if (value.kind != PY_STRING) {
        tn_py_refuse(vm, value, "a string");
    }
    return value;
}

tn_py tn_py_truncate(tn_vm *vm, tn_py number) {
    if (number.kind == PY_BIG_INT) {
        return number;
    }
    if (number.kind == PY_FLOAT && !(fabs(number.real) < 0x1p63)) {
        tn_vm_lack(vm, "arithmetic beyond 64 bits");
    }
    number.integer = number.kind == PY_FLOAT ? (int64_t)number.real : tn_py_need_int(vm, number);
    number.kind = PY_INT;
    return number;
}

bool tn_py_truth(tn_py value) {
    if (tn_py_is_integer(value)) {
        return value.integer != 0;
    }
    if (value.kind == PY_FLOAT) {
        return value.real != 0;
    }
    if (value.kind == PY_DICT) {
        return value.dict->count > 0;
    }
    if (value.kind >= PY_STRING && value.kind <= PY_ITEMS) {
        return value.length > 0;
    }
    return value.kind > PY_NONE;
}

static int compare_text(tn_vm *vm, tn_py a, tn_py b) {
    const size_t shared = TN_MIN(a.length, b.length);
    tn_vm_scan(vm, shared);
    const int order = memcmp(a.data, b.data, shared);
    return order != 0 ? order : (a.length > b.length) - (a.length < b.length);
}

/* Has the sign of a - b, or is NaN. */
static double compare_numbers(tn_vm *vm, tn_py a, tn_py b) {
    if (tn_py_is_integer(a) && tn_py_is_integer(b)) {
        return (a.integer > b.integer) - (a.integer < b.integer);
    }
    const double x = tn_py_need_real(vm, a);
    const double y = tn_py_need_real(vm, b);
    if (x != y) {
        return x - y;
    }
    if (a.kind == PY_BIG_INT && b.kind == PY_BIG_INT) {
        const double size =
            a.length == b.length ? compare_text(vm, a, b) : (double)a.length - b.length;
        return x < 0 ? -size : size;
    }
    return 0;
}

/* How many items at the start of two sequences are equal. */
static size_t count_equal(tn_vm *vm, tn_py a, tn_py b) {
    size_t count = 0;
    while (count < a.length && count < b.length &&
           tn_py_equal(vm, tn_py_at(a, count), tn_py_at(b, count))) {
        count++;
    }
    return count;
}

static bool dicts_equal(tn_vm *vm, const tn_py_dict *a, const tn_py_dict *b) {
    bool equal = a->count == b->count;
    for (uint32_t i = 0; equal && a != b && i < a->count; i++) {
        const tn_py *other = tn_py_dict_find(vm, b, a->keys[i]);
        equal = other && tn_py_equal(vm, a->values[i], *other);
    }
    return equal;
}

bool tn_py_equal(tn_vm *vm, tn_py a, tn_py b) {
    tn_vm_descend(vm);
    if (tn_py_is_number(a) && tn_py_is_number(b)) {
        return compare_numbers(vm, a, b) == 0;
    }
    if (a.kind != b.kind) {
        return false;
    }
    switch (a.kind) {
    case PY_UNDEFINED:
    case PY_NONE:
        return true;
    case PY_STRING:
        return a.length == b.length && compare_text(vm, a, b) == 0;
    case PY_LIST:
    case PY_TUPLE:
    case PY_RANGE:
        return a.length == b.length && count_equal(vm, a, b) == a.length;
    case PY_DICT:
        return dicts_equal(vm, a.dict, b.dict);
    case PY_KEYS:
    case PY_VALUES:
    case PY_ITEMS:
        tn_vm_lack(vm, "comparing %s", tn_py_type_name(a));
    default:
        return a.data == b.data;
    }
}

bool tn_py_less(tn_vm *vm, tn_py a, tn_py b) {
    tn_vm_descend(vm);
    if (tn_py_is_number(a) && tn_py_is_number(b)) {
        return compare_numbers(vm, a, b) < 0;
    }
    if (a.kind == PY_STRING && b.kind == PY_STRING) {
        return compare_text(vm, a, b) < 0;
    }
    if (a.kind != b.kind || !tn_py_is_array(a)) {
        tn_vm_fail(vm, "cannot order %s and %s", tn_py_type_name(a), tn_py_type_name(b));
    }
    const size_t same = count_equal(vm, a, b);
    return same < b.length && (same == a.length || tn_py_less(vm, a.items[same], b.items[same]));
}
