/* The filters that make or change numbers. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/template/builtin.h"

static tn_py with_origin_of(tn_py source, tn_py number) {
    number.from_request = tn_py_is_from_request(source);
    return number;
}

/* The text of a number as C reads it: no spaces around it, and no underscores between digits. */
static const char *plain_digits(tn_vm *vm, tn_py string) {
    const tn_py text = tn_py_strip(vm, string, tn_py_none(), PY_BOTH);
    char *digits = tn_vm_alloc(vm, text.length + 1, 1);
    size_t count = 0;
    tn_vm_spend(vm, text.length);
    for (size_t at = 0; at < text.length; at++) {
        const bool separates = text.data[at] == '_' && at > 0 && at + 1 < text.length &&
                               isxdigit((unsigned char)text.data[at - 1]) &&
                               isxdigit((unsigned char)text.data[at + 1]);
        digits[count] = text.data[at] ? text.data[at] : '?';
        count += !separates;
    }
    digits[count] = '\0';
    return digits;
}

/* Python's float(); PY_ABSENT where that raises. */
static tn_py read_float(tn_vm *vm, tn_py value) {
    if (value.kind == PY_UNDEFINED || tn_py_is_number(value)) {
        return with_origin_of(value, tn_py_float(tn_py_need_real(vm, value)));
    }
    if (value.kind != PY_STRING) {
        return (tn_py){0};
    }
    const char *digits = plain_digits(vm, value);
    char *end = NULL;
    const double real = strtod(digits, &end);
    const bool whole = end > digits && *end == '\0' && !strpbrk(digits, "xX(");
    return whole ? with_origin_of(value, tn_py_float(real)) : (tn_py){0};
}

static tn_py to_float(tn_vm *vm, const tn_jinja_call *call) {
    return tn_py_or(read_float(vm, call->self), tn_py_or(call->argument[0], tn_py_float(0)));
}

static tn_py to_int(tn_vm *vm, const tn_jinja_call *call) {
    if (call->self.kind == PY_STRING) {
        const int64_t base = tn_py_int_or(vm, call->argument[1], 10);
        if (base != 10 && base != 16) {
            tn_vm_lack(vm, "a base other than 10 or 16");
        }
        const char *digits = plain_digits(vm, call->self);
        char *end = NULL;
        errno = 0;
        const int64_t integer = strtoll(digits, &end, (int)base);
        if (end > digits && *end == '\0' && errno == 0) {
            return with_origin_of(call->self, tn_py_int(integer));
        }
    }
    const tn_py number = tn_py_is_number(call->self) ? call->self : read_float(vm, call->self);
    if (number.kind == PY_ABSENT || (number.kind == PY_FLOAT && isnan(number.real))) {
        return tn_py_or(call->argument[0], tn_py_int(0));
    }
    return tn_py_truncate(vm, number);
}

static tn_py absolute(tn_vm *vm, const tn_jinja_call *call) {
    const bool negative = signbit(tn_py_need_real(vm, call->self));
    return tn_py_operate(vm, PY_MULTIPLY, call->self, tn_py_int(negative ? -1 : 1));
}

static tn_py round_number(tn_vm *vm, const tn_jinja_call *call) {
    const double real = tn_py_need_real(vm, call->self);
    const int64_t places = tn_py_int_or(vm, call->argument[0], 0);
    const tn_str method =
        tn_py_text(tn_py_need_string(vm, tn_py_or(call->argument[1], tn_py_word("common"))));
    if (places < 0 || places > 22) {
        tn_vm_lack(vm, "rounding to fewer than 0 or more than 22 places");
    }
    if (tn_str_is(method, "ceil") || tn_str_is(method, "floor")) {
        const double scale = pow(10, (double)places);
        const double whole = tn_str_is(method, "ceil") ? ceil(real * scale) : floor(real * scale);
        return with_origin_of(call->self, tn_py_float((whole + 0.0) / scale));
    }
    if (!tn_str_is(method, "common")) {
        tn_vm_fail(vm, "'round' knows the methods common, ceil and floor");
    }
    if (call->self.kind != PY_FLOAT) {
        return tn_py_truncate(vm, call->self);
    }
    char text[400]; /* printf rounds the exact value, as Python does */
    tn_vm_spend(vm, 64);
    snprintf(text, sizeof text, "%.*f", (int)places, real);
    return with_origin_of(call->self, tn_py_float(strtod(text, NULL)));
}

const tn_jinja_builtin tn_jinja_number_filters[] = {
    TN_BUILTIN("abs", absolute),
    TN_BUILTIN("float", to_float, 0, 0, {"default"}),
    TN_BUILTIN("int", to_int, 0, 0, {"default", "base"}),
    TN_BUILTIN("round", round_number, 0, 0, {"precision", "method"}),
    TN_BUILTIN(NULL),
};
