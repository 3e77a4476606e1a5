/* The binary operators. */
#include <math.h>

#include "text/template/string_ops.h"

static int64_t multiply(tn_vm *vm, int64_t a, int64_t b) {
    int64_t product = 0;
    if (__builtin_mul_overflow(a, b, &product)) {
        tn_vm_lack(vm, "arithmetic beyond 64 bits");
    }
    return product;
}

static int64_t raise_to(tn_vm *vm, int64_t base, int64_t exponent) {
    if (exponent == 0) {
        return 1;
    }
    const int64_t root = raise_to(vm, base, exponent / 2);
    return multiply(vm, multiply(vm, root, root), exponent % 2 ? base : 1);
}

static int64_t on_integers(tn_vm *vm, tn_py_operator operation, int64_t a, int64_t b) {
    if (operation == PY_MULTIPLY || operation == PY_POWER) {
        return operation == PY_POWER ? raise_to(vm, a, b) : multiply(vm, a, b);
    }
    if (operation == PY_ADD || operation == PY_SUBTRACT) {
        int64_t sum = 0;
        if (operation == PY_ADD ? __builtin_add_overflow(a, b, &sum)
                                : __builtin_sub_overflow(a, b, &sum)) {
            tn_vm_lack(vm, "arithmetic beyond 64 bits");
        }
        return sum;
    }
    if (b == 0) {
        tn_vm_fail(vm, "division by zero");
    }
    if (b == -1) { /* C's division would trap on the lowest integer */
        return operation == PY_MODULO ? 0 : multiply(vm, a, b);
    }
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return operation == PY_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
}

static double divide_reals(tn_vm *vm, tn_py_operator operation, double a, double b) {
    if (b == 0) {
        tn_vm_fail(vm, "division by zero");
    }
    if (operation == PY_DIVIDE) {
        return a / b;
    }
    const double rest = fmod(a, b);
    const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    if (operation == PY_MODULO) {
        return copysign(rounded_up ? rest + b : rest, b);
    }
    const double quotient = (a - rest) / b - rounded_up; /* whole, but for rounding error */
    return copysign(floor(quotient) + (quotient - floor(quotient) > 0.5), a / b);
}

static double on_reals(tn_vm *vm, tn_py_operator operation, double a, double b) {
    switch (operation) {
    case PY_ADD:
        return a + b;
    case PY_SUBTRACT:
        return a - b;
    case PY_MULTIPLY:
        return a * b;
    case PY_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b))) {
            tn_vm_lack(vm, "the power %g ** %g, which no float holds,", a, b);
        }
        return pow(a, b);
    default:
        return divide_reals(vm, operation, a, b);
    }
}

static tn_py on_numbers(tn_vm *vm, tn_py_operator operation, tn_py a, tn_py b) {
    const bool real = a.kind == PY_FLOAT || b.kind == PY_FLOAT || operation == PY_DIVIDE ||
                      (operation == PY_POWER && tn_py_need_int(vm, b) < 0);
    tn_py result =
        real ? tn_py_float(on_reals(vm, operation, tn_py_need_real(vm, a), tn_py_need_real(vm, b)))
             : tn_py_int(on_integers(vm, operation, tn_py_need_int(vm, a), tn_py_need_int(vm, b)));
    result.from_request = a.from_request || b.from_request;
    return result;
}

static bool is_run(tn_py value) {
    return value.kind == PY_STRING || tn_py_is_array(value);
}

static tn_py add_runs(tn_vm *vm, tn_py a, tn_py b) {
    if (!a.markup && !b.markup) {
        return tn_py_concat(vm, a, b);
    }
    tn_py sum = tn_py_concat(vm, tn_py_escape_html(vm, a), tn_py_escape_html(vm, b));
    sum.markup = true;
    return sum;
}

static tn_py calculate(tn_vm *vm, tn_py_operator operation, tn_py a, tn_py b) {
    static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (operation == PY_ADD && a.kind == b.kind && is_run(a)) {
        return add_runs(vm, a, b);
    }
    if (tn_py_is_number(a) && tn_py_is_number(b)) {
        return on_numbers(vm, operation, a, b);
    }
    if (operation == PY_MULTIPLY && is_run(a) && tn_py_is_integer(b)) {
        return tn_py_repeat(vm, a, b.integer);
    }
    if (operation == PY_MULTIPLY && is_run(b) && tn_py_is_integer(a)) {
        return tn_py_repeat(vm, b, a.integer);
    }
    if (operation == PY_MODULO && a.kind == PY_STRING) {
        return tn_py_percent_format(vm, a, b);
    }
    if (a.kind == PY_UNDEFINED || b.kind == PY_UNDEFINED) {
        tn_py_refuse(vm, a.kind == PY_UNDEFINED ? a : b, "an operand");
    }
    tn_vm_fail(vm, "cannot apply %s to %s and %s", symbols[operation], tn_py_type_name(a),
               tn_py_type_name(b));
}

static bool contains(tn_vm *vm, tn_py whole, tn_py item) {
    if (whole.kind == PY_STRING) {
        return tn_py_find(vm, whole, tn_py_need_string(vm, item), false) >= 0;
    }
    if (whole.kind == PY_DICT) {
        return tn_py_dict_find(vm, whole.dict, item) != NULL;
    }
    const tn_py list = tn_py_list(vm, whole);
    for (uint32_t i = 0; i < list.length; i++) {
        if (tn_py_equal(vm, list.items[i], item)) {
            if (whole.kind == PY_GENERATOR) {
                whole.cursor->next -= list.length - (i + 1);
            }
            return true;
        }
    }
    return false;
}

tn_py tn_py_operate(tn_vm *vm, tn_py_operator operation, tn_py a, tn_py b) {
    switch (operation) {
    case PY_JOIN:
        a.markup = b.markup = false;
        return tn_py_concat(vm, tn_py_str(vm, a), tn_py_str(vm, b));
    case PY_EQUAL:
    case PY_NOT_EQUAL:
        return tn_py_bool(tn_py_equal(vm, a, b) == (operation == PY_EQUAL));
    case PY_LESS:
    case PY_LESS_EQUAL:
        return tn_py_bool(tn_py_less(vm, a, b) ||
                          (operation == PY_LESS_EQUAL && tn_py_equal(vm, a, b)));
    case PY_GREATER:
    case PY_GREATER_EQUAL:
        return tn_py_bool(tn_py_less(vm, b, a) ||
                          (operation == PY_GREATER_EQUAL && tn_py_equal(vm, a, b)));
    case PY_IN:
    case PY_NOT_IN:
        return tn_py_bool(contains(vm, b, a) == (operation == PY_IN));
    default:
        return calculate(vm, operation, a, b);
    }
}
