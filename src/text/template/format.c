/* Python's two ways to format: "%s" % x and "{}".format(x). */
#include <inttypes.h>
#include <math.h>

#include "text/template/builtin.h"

enum {
    MOST_DECIMALS = 100,
};

/* What both notations can say of one field. */
typedef struct field {
    tn_py fill;
    char align; /* <, >, ^, or = for between the sign and the digits; 0 for the default */
    char sign;  /* + or a space before a number that is not negative; or 0 */
    int64_t width;
    int64_t precision; /* -1 if none */
    char type;
} field;

static char take_one_of(tn_py *rest, const char *choices) {
    if (rest->length == 0 || rest->data[0] == '\0' || !strchr(choices, rest->data[0])) {
        return 0;
    }
    const char taken = rest->data[0];
    *rest = tn_py_view(*rest, 1, rest->length - 1);
    return taken;
}

/* Takes all that comes before one of `stops`, or before the end. */
static tn_py take_until(tn_vm *vm, tn_py *rest, const char *stops) {
    size_t length = 0;
    while (length < rest->length && !(rest->data[length] && strchr(stops, rest->data[length]))) {
        length++;
    }
    tn_vm_spend(vm, length);
    const tn_py taken = tn_py_view(*rest, 0, length);
    *rest = tn_py_view(*rest, length, rest->length - length);
    return taken;
}

static int64_t take_number(tn_vm *vm, tn_py *rest) {
    int64_t number = 0;
    for (char digit = 0; (digit = take_one_of(rest, "0123456789"));) {
        number = number * 10 + (digit - '0');
        tn_vm_check_length(vm, (size_t)number);
    }
    return number;
}

static void take_width_and_precision(tn_vm *vm, field *how, tn_py *rest) {
    how->width = take_number(vm, rest);
    how->precision = take_one_of(rest, ".") ? take_number(vm, rest) : -1;
}

static void print_real(tn_vm *vm, const field *how, tn_py number) {
    const int decimals = how->precision < 0 ? 6 : (int)how->precision;
    const double real = tn_py_need_real(vm, number);
    if (how->type == 'e') {
        tn_vm_printf(vm, number.from_request, "%.*e", decimals, real);
    } else if (how->type == 'g') {
        tn_vm_printf(vm, number.from_request, "%.*g", decimals, real);
    } else {
        const bool percent = how->type == '%';
        tn_vm_printf(vm, number.from_request, "%.*f%s", decimals, percent ? real * 100 : real,
                     percent ? "%" : "");
    }
}

static tn_py format_number(tn_vm *vm, const field *how, tn_py number) {
    const size_t start = vm->text.length;
    const bool is_real = how->type && strchr("efg%", how->type);
    if (how->precision > (is_real ? MOST_DECIMALS : -1)) {
        tn_vm_lack(vm, "a precision of %" PRId64 " in this format", how->precision);
    }
    if (how->sign && !signbit(tn_py_need_real(vm, number))) {
        tn_vm_put_code(vm, how->sign, number.from_request);
    }
    if (is_real) {
        print_real(vm, how, number);
    } else if (how->type == 'x') {
        const int64_t integer = tn_py_need_int(vm, number);
        tn_vm_printf(vm, number.from_request, "%s%" PRIx64, integer < 0 ? "-" : "",
                     integer < 0 ? -(uint64_t)integer : (uint64_t)integer);
    } else if (number.kind != PY_FLOAT) {
        tn_py_print(vm, tn_py_truncate(vm, number));
    } else if (how->type == 0) {
        tn_py_print(vm, number);
    } else {
        tn_py_refuse(vm, number, "an integer");
    }
    return tn_py_take(vm, start);
}

static void write_field(tn_vm *vm, const field *how, tn_py value) {
    const bool is_text = how->type == 's' || (how->type == 0 && value.kind == PY_STRING);
    tn_py text = is_text ? tn_py_need_string(vm, value) : format_number(vm, how, value);
    if (is_text && how->sign) {
        tn_vm_fail(vm, "a string's format cannot have a sign");
    }
    if (is_text && how->precision >= 0) {
        text = tn_py_view(text, 0, tn_py_offset_of(vm, text, how->precision));
    }
    if (how->align == '=' && !is_text) {
        if (how->sign == ' ') {
            tn_vm_lack(vm, "a space for a sign, with padding after it,");
        }
        text = tn_py_pad_number(vm, text, how->width, how->fill);
    } else if (how->align == '^') {
        const int64_t length = (int64_t)tn_py_count_characters(vm, text);
        text = tn_py_pad(vm, text, (how->width + length) / 2, how->fill, PY_LEFT);
    }
    const bool to_right = how->align == '>' || (how->align == 0 && !is_text);
    tn_py_write(vm, tn_py_pad(vm, text, how->width, how->fill, to_right ? PY_LEFT : PY_RIGHT));
}

static tn_py convert(tn_vm *vm, tn_py value, char conversion) {
    if (conversion != 'r') {
        return tn_py_str(vm, value);
    }
    const size_t start = vm->text.length;
    tn_py_print_repr(vm, value);
    return tn_py_take(vm, start);
}

static void refuse_markup(tn_vm *vm, tn_py format) {
    if (format.markup) {
        tn_vm_lack(vm, "formatting with a string marked safe");
    }
}

static field take_percent_field(tn_vm *vm, tn_py *rest) {
    field how = {.fill = tn_py_word(" "), .align = '>'};
    bool zeros = false;
    for (char flag = 0; (flag = take_one_of(rest, "-+ 0"));) {
        zeros = zeros || flag == '0';
        how.align = flag == '-' ? '<' : how.align;
        how.sign = flag == '+' || (flag == ' ' && !how.sign) ? flag : how.sign;
    }
    take_width_and_precision(vm, &how, rest);
    how.type = take_one_of(rest, "srdixefg");
    if (!how.type) {
        tn_vm_lack(vm, "the %% format at '%.*s'", TN_STR_ARGS(tn_py_text(*rest)));
    }
    if (zeros && how.align == '>' && how.type != 's' && how.type != 'r') {
        how.fill = tn_py_word("0");
        how.align = '=';
    }
    return how;
}

tn_py tn_py_percent_format(tn_vm *vm, tn_py format, tn_py arguments) {
    refuse_markup(vm, format);
    const size_t start = vm->text.length;
    const tn_py values =
        arguments.kind == PY_TUPLE ? arguments : tn_py_array(PY_TUPLE, &arguments, 1);
    uint32_t used = 0;
    for (tn_py rest = format;;) {
        tn_py_write(vm, take_until(vm, &rest, "%"));
        const tn_py percent = tn_py_view(rest, 0, 1);
        if (!take_one_of(&rest, "%")) {
            break;
        }
        if (take_one_of(&rest, "%")) {
            tn_py_write(vm, percent);
            continue;
        }
        const tn_py *value = used < values.length ? &values.items[used] : NULL;
        used++;
        if (take_one_of(&rest, "(")) {
            const tn_py key = take_until(vm, &rest, ")");
            const bool closed = take_one_of(&rest, ")");
            value = closed && arguments.kind == PY_DICT ? tn_py_dict_find(vm, arguments.dict, key)
                                                        : NULL;
        }
        field how = take_percent_field(vm, &rest);
        if (!value) {
            tn_vm_fail(vm, "a %% format lacks an argument");
        }
        if (how.type == 's' || how.type == 'r') {
            const tn_py text = convert(vm, *value, how.type);
            how.type = 's';
            how.sign = 0;
            write_field(vm, &how, text);
        } else {
            write_field(vm, &how, strchr("di", how.type) ? tn_py_truncate(vm, *value) : *value);
        }
    }
    /* Python takes anything with items for a mapping, which may go unused. */
    const bool has_items = arguments.kind == PY_DICT || arguments.kind == PY_LIST ||
                           arguments.kind == PY_RANGE || arguments.kind == PY_UNDEFINED;
    if (used < values.length && !has_items) {
        tn_vm_fail(vm, "a %% format has arguments left over");
    }
    return tn_py_take(vm, start);
}

static field read_brace_field(tn_vm *vm, tn_py spec) {
    field how = {.fill = tn_py_character(spec, 0)};
    tn_py rest = tn_py_view(spec, how.fill.length, spec.length - how.fill.length);
    how.align = take_one_of(&rest, "<>^=");
    const bool has_fill = how.align != 0;
    if (!has_fill) {
        rest = spec;
        how.fill = tn_py_word(" ");
        how.align = take_one_of(&rest, "<>^=");
    }
    how.sign = take_one_of(&rest, "+ ");
    if (!has_fill && take_one_of(&rest, "0")) {
        how.fill = tn_py_word("0");
        how.align = how.align ? how.align : '=';
    }
    take_width_and_precision(vm, &how, &rest);
    how.type = take_one_of(&rest, "sdxefg%");
    if (rest.length > 0) {
        tn_vm_lack(vm, "the format '%.*s'", TN_STR_ARGS(tn_py_text(spec)));
    }
    return how;
}

/* Reads a field's name, and finds its argument. */
static tn_py take_argument(tn_vm *vm, tn_py *rest, tn_py positional, const tn_py_dict *keywords,
                           uint32_t *next_index) {
    const tn_py name = take_until(vm, rest, "!:}.[");
    tn_py after_digits = name;
    int64_t index = take_number(vm, &after_digits);
    index = name.length == 0 ? (*next_index)++ : index;
    const tn_py *found = after_digits.length > 0     ? tn_py_dict_find(vm, keywords, name)
                         : index < positional.length ? &positional.items[index]
                                                     : NULL;
    if (!found) {
        tn_vm_fail(vm, "'format' has no argument for {%.*s}", TN_STR_ARGS(tn_py_text(name)));
    }
    return *found;
}

tn_py tn_py_brace_format(tn_vm *vm, tn_py format, tn_py positional, const tn_py_dict *keywords) {
    refuse_markup(vm, format);
    const size_t start = vm->text.length;
    uint32_t next_index = 0;
    for (tn_py rest = format;;) {
        tn_py_write(vm, take_until(vm, &rest, "{}"));
        const tn_py brace = tn_py_view(rest, 0, 1);
        const char opener = take_one_of(&rest, "{}");
        if (!opener) {
            return tn_py_take(vm, start);
        }
        if (take_one_of(&rest, opener == '{' ? "{" : "}")) {
            tn_py_write(vm, brace);
            continue;
        }
        if (opener == '}') {
            tn_vm_fail(vm, "a format has a single '}'");
        }
        tn_py value = take_argument(vm, &rest, positional, keywords, &next_index);
        const char conversion = take_one_of(&rest, "!") ? take_one_of(&rest, "sr") : 0;
        const tn_py spec = take_one_of(&rest, ":") ? take_until(vm, &rest, "}") : tn_py_word("");
        if (!take_one_of(&rest, "}")) {
            tn_vm_lack(vm, "the format field that ends at '%.*s'", TN_STR_ARGS(tn_py_text(rest)));
        }
        value = conversion ? convert(vm, value, conversion) : value;
        if (spec.length == 0) {
            tn_py_print(vm, value);
        } else {
            const field how = read_brace_field(vm, spec);
            write_field(vm, &how, value);
        }
    }
}
