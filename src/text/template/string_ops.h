/* Python's strings: valid UTF-8, indexed by character, with each byte's origin carried along. */
#ifndef TN_TEMPLATE_STRING_OPS_H
#define TN_TEMPLATE_STRING_OPS_H

#include "text/template/value.h"

/* ---- string_ops.c ---- */

static inline bool tn_py_origin(tn_py string, size_t offset) {
    return string.store ? string.data[string.store->capacity + offset] : string.from_request;
}

void tn_py_copy_origins(char *out, tn_py string);

/* Whether any of a value, be it a string or not, came from the request. */
bool tn_py_is_from_request(tn_py value);

/* Appends a string to the output. */
void tn_py_write(tn_vm *vm, tn_py string);

/* The character that starts at a byte offset, as a string and as a code point. */
tn_py tn_py_character(tn_py string, size_t offset);
int32_t tn_py_code(tn_py character);

/* The character that ends at a byte offset. */
tn_py tn_py_character_before(tn_py string, size_t offset);
size_t tn_py_count_characters(tn_vm *vm, tn_py string);

/* The byte offset of a character's index, which counts from the end if negative; clamped. */
size_t tn_py_offset_of(tn_vm *vm, tn_py string, int64_t index);

/* The byte offset of the first or last `part`, or -1. */
int64_t tn_py_find(tn_vm *vm, tn_py string, tn_py part, bool last);

typedef enum tn_py_side {
    PY_LEFT = 1,
    PY_RIGHT = 2,
    PY_BOTH = 3,
} tn_py_side;

/* Whitespace, unless `characters` is given. */
tn_py tn_py_strip(tn_vm *vm, tn_py string, tn_py characters, tn_py_side side);

/* At whitespace, unless `separator` is given. A negative `limit` is none. */
tn_py tn_py_split(tn_vm *vm, tn_py string, tn_py separator, int64_t limit, tn_py_side from);
tn_py tn_py_split_lines(tn_vm *vm, tn_py string, bool keep_ends);
tn_py tn_py_replace(tn_vm *vm, tn_py string, tn_py old, tn_py replacement, int64_t limit);

/* Prints each item of `list`, with `separator` between. */
tn_py tn_py_join(tn_vm *vm, tn_py separator, tn_py list);
tn_py tn_py_repeat(tn_vm *vm, tn_py run, int64_t count);

/* Adds `fill` on the given side, up to `width` characters. */
tn_py tn_py_pad(tn_vm *vm, tn_py string, int64_t width, tn_py fill, tn_py_side side);

/* Puts `fill` after a number's sign, if it has one, up to `width` characters. */
tn_py tn_py_pad_number(tn_vm *vm, tn_py string, int64_t width, tn_py fill);

/* ---- unicode.c ---- */

typedef enum tn_py_class {
    PY_SPACE,
    PY_ALPHA,
    PY_DIGIT,
    PY_ALPHANUMERIC,
    PY_LOWERCASE,
    PY_UPPERCASE,
    PY_PRINTABLE,
} tn_py_class;

bool tn_py_code_is(int32_t code, tn_py_class wanted);

/* str.isspace, str.islower and the like. */
bool tn_py_string_is(tn_vm *vm, tn_py string, tn_py_class wanted);

typedef enum tn_py_case {
    PY_LOWER,
    PY_UPPER,
    PY_CAPITALIZE,
    PY_TITLE,       /* str.title: a word is a run of letters */
    PY_JINJA_TITLE, /* the filter: a word follows a space, a hyphen or an opening bracket */
} tn_py_case;

tn_py tn_py_change_case(tn_vm *vm, tn_py string, tn_py_case change);

/* ---- print.c ---- */

/* Append str(value) and repr(value) to the output. */
void tn_py_print(tn_vm *vm, tn_py value);
void tn_py_print_repr(tn_vm *vm, tn_py value);

/* str(value). A string is returned as it is. */
tn_py tn_py_str(tn_vm *vm, tn_py value);

/* Puts the text that stands for `code` in `out` and returns true, or returns false to keep it. */
typedef bool tn_py_escaper(char out[static 16], int32_t code);

/* Writes a string. An escape has the origin of the character that it stands for. */
void tn_py_write_escaped(tn_vm *vm, tn_py string, tn_py_escaper *escape);

/* Python's \x, \u or \U escape, whichever is shortest. */
void tn_py_spell_code(char out[static 16], int32_t code);

/* str(value) with HTML's special characters escaped, unless it is markup already. */
tn_py tn_py_escape_html(tn_vm *vm, tn_py value);

/* ---- format.c ---- */

tn_py tn_py_percent_format(tn_vm *vm, tn_py format, tn_py arguments);
tn_py tn_py_brace_format(tn_vm *vm, tn_py format, tn_py positional, const tn_py_dict *keywords);

#endif
