/* Python's str and repr. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/template/string_ops.h"

/* digits * 10^exponent */
typedef struct decimal {
    int64_t digits;
    int exponent;
} decimal;

static bool reads_back_as(decimal number, double real) {
    char text[40];
    snprintf(text, sizeof text, "%" PRId64 "e%d", number.digits, number.exponent);
    return strtod(text, NULL) == real;
}

/* The fewest digits that identify a finite number that is not negative. */
static decimal shortest_decimal(tn_vm *vm, double real) {
    /* Up to 15 digits always survive a normal double, so fewer show as trailing zeros. */
    for (int places = isnormal(real) ? 14 : 0;; places++) {
        tn_vm_spend(vm, 64);
        char text[40];
        snprintf(text, sizeof text, "%.*e", places, real);
        decimal number = {0};
        const char *next = text;
        for (; *next != 'e'; next++) {
            number.digits = *next == '.' ? number.digits : number.digits * 10 + (*next - '0');
        }
        number.exponent = (int)strtol(next + 1, NULL, 10) - places;
        /* At a power of two the gap above is wider, so the nearest may fail and the next hold. */
        for (int tries = 0; tries < 2; tries++, number.digits++) {
            if (reads_back_as(number, real)) {
                for (; number.digits > 0 && number.digits % 10 == 0; number.digits /= 10) {
                    number.exponent++;
                }
                return number;
            }
        }
    }
}

static void print_float(tn_vm *vm, double real, bool origin) {
    if (!isfinite(real)) {
        tn_vm_put(vm, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf", origin);
        return;
    }
    const decimal number = shortest_decimal(vm, fabs(real));
    const char *zeros = "0000000000000000";
    char digits[24];
    const int count = snprintf(digits, sizeof digits, "%" PRId64, number.digits);
    const int point = count + number.exponent;
    tn_vm_put(vm, signbit(real) ? "-" : "", origin);
    if (point > 16 || point < -3) {
        tn_vm_printf(vm, origin, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1,
                     point - 1);
    } else if (point <= 0) {
        tn_vm_printf(vm, origin, "0.%.*s%s", -point, zeros, digits);
    } else if (point >= count) {
        tn_vm_printf(vm, origin, "%s%.*s.0", digits, point - count, zeros);
    } else {
        tn_vm_printf(vm, origin, "%.*s.%s", point, digits, digits + point);
    }
}

void tn_py_write_escaped(tn_vm *vm, tn_py string, tn_py_escaper *escape) {
    tn_vm_spend(vm, string.length / 2);
    size_t written = 0;
    for (size_t at = 0, length = 0; at < string.length; at += length) {
        int32_t code = (unsigned char)string.data[at];
        length = code < 0x80 ? 1 : tn_utf8_decode(&code, tn_str_after(tn_py_text(string), at));
        length = TN_MAX(length, 1);
        char replacement[16];
        if (escape(replacement, code)) {
            tn_py_write(vm, tn_py_view(string, written, at - written));
            tn_vm_put(vm, replacement, tn_py_origin(string, at));
            written = at + length;
        }
    }
    tn_py_write(vm, tn_py_view(string, written, string.length - written));
}

void tn_py_spell_code(char out[static 16], int32_t code) {
    if (code <= 0xff) {
        snprintf(out, 16, "\\x%02x", (unsigned)code);
    } else if (code <= 0xffff) {
        snprintf(out, 16, "\\u%04x", (unsigned)code);
    } else {
        snprintf(out, 16, "\\U%08x", (unsigned)code);
    }
}

static bool escape_in_double_quotes(char out[static 16], int32_t code) {
    if (code == '\\' || code == '\n' || code == '\r' || code == '\t') {
        memcpy(out, code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "\\\\", 3);
        return true;
    }
    if (tn_py_code_is(code, PY_PRINTABLE)) {
        return false;
    }
    tn_py_spell_code(out, code);
    return true;
}

static bool escape_in_single_quotes(char out[static 16], int32_t code) {
    if (code == '\'') {
        memcpy(out, "\\'", 3);
        return true;
    }
    return escape_in_double_quotes(out, code);
}

static void print_quoted(tn_vm *vm, tn_py string) {
    const bool doubled =
        memchr(string.data, '\'', string.length) && !memchr(string.data, '"', string.length);
    const char *quote = doubled ? "\"" : "'";
    const bool origin = tn_py_is_from_request(string);
    tn_vm_put(vm, string.markup ? "Markup(" : "", origin);
    tn_vm_put(vm, quote, origin);
    tn_py_write_escaped(vm, string, doubled ? escape_in_double_quotes : escape_in_single_quotes);
    tn_vm_put(vm, quote, origin);
    tn_vm_put(vm, string.markup ? ")" : "", origin);
}

static void print_items(tn_vm *vm, tn_py list, const char *opening, const char *closing) {
    tn_vm_put(vm, opening, list.from_request);
    for (uint32_t i = 0; i < list.length; i++) {
        tn_vm_put(vm, i > 0 ? ", " : "", list.from_request);
        tn_py_print_repr(vm, list.items[i]);
    }
    tn_vm_put(vm, closing, list.from_request);
}

static void print_dict(tn_vm *vm, tn_py dict) {
    tn_vm_put(vm, "{", dict.from_request);
    for (uint32_t i = 0; i < dict.dict->count; i++) {
        tn_vm_put(vm, i > 0 ? ", " : "", dict.from_request);
        tn_py_print_repr(vm, dict.dict->keys[i]);
        tn_vm_put(vm, ": ", dict.from_request);
        tn_py_print_repr(vm, dict.dict->values[i]);
    }
    tn_vm_put(vm, "}", dict.from_request);
}

void tn_py_print_repr(tn_vm *vm, tn_py value) {
    static const char *const views[] = {"dict_keys([", "dict_values([", "dict_items(["};
    tn_vm_descend(vm);
    switch (value.kind) {
    case PY_UNDEFINED:
        tn_vm_put(vm, "Undefined", false);
        break;
    case PY_NONE:
        tn_vm_put(vm, "None", value.from_request);
        break;
    case PY_BOOL:
        tn_vm_put(vm, value.integer ? "True" : "False", value.from_request);
        break;
    case PY_INT:
        tn_vm_printf(vm, value.from_request, "%" PRId64, value.integer);
        break;
    case PY_BIG_INT:
        tn_vm_write(vm, tn_py_text(value), value.from_request);
        break;
    case PY_FLOAT:
        print_float(vm, value.real, value.from_request);
        break;
    case PY_STRING:
        print_quoted(vm, value);
        break;
    case PY_LIST:
        print_items(vm, value, "[", "]");
        break;
    case PY_TUPLE:
        print_items(vm, value, "(", value.length == 1 ? ",)" : ")");
        break;
    case PY_KEYS:
    case PY_VALUES:
    case PY_ITEMS:
        print_items(vm, value, views[value.kind - PY_KEYS], "])");
        break;
    case PY_DICT:
        print_dict(vm, value);
        break;
    default: /* Python prints an address for most of these */
        tn_vm_lack(vm, "printing %s", tn_py_type_name(value));
    }
}

void tn_py_print(tn_vm *vm, tn_py value) {
    if (value.kind == PY_STRING) {
        tn_py_write(vm, value);
    } else if (value.kind != PY_UNDEFINED) {
        tn_py_print_repr(vm, value);
    }
}

tn_py tn_py_str(tn_vm *vm, tn_py value) {
    if (value.kind == PY_STRING) {
        return value;
    }
    const size_t start = vm->text.length;
    tn_py_print(vm, value);
    return tn_py_take(vm, start);
}

static bool escape_for_html(char out[static 16], int32_t code) {
    if (code == '"' || code == '\'') {
        snprintf(out, 16, "&#%d;", code);
    } else if (code == '&' || code == '<' || code == '>') {
        snprintf(out, 16, "&%s;", code == '&' ? "amp" : code == '<' ? "lt" : "gt");
    } else {
        return false;
    }
    return true;
}

tn_py tn_py_escape_html(tn_vm *vm, tn_py value) {
    if (value.markup) {
        return value;
    }
    const size_t start = vm->text.length;
    tn_py_write_escaped(vm, tn_py_str(vm, value), escape_for_html);
    tn_py escaped = tn_py_take(vm, start);
    escaped.markup = true;
    return escaped;
}
