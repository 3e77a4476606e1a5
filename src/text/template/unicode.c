/* Character classes and changes of case, as Python's strings have them. */
#include <utf8proc.h>

#include "text/template/string_ops.h"

enum {
    CAPITAL_DOTTED_I = 0x130,
    COMBINING_DOT = 0x307,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3a3,
    SMALL_IOTA = 0x3b9,
    FINAL_SIGMA = 0x3c2,
    LONGEST_FOLD = 4,
};

static bool is_between(int32_t value, int32_t first, int32_t last) {
    return value >= first && value <= last;
}

bool tn_py_code_is(int32_t code, tn_py_class wanted) {
    const int category = utf8proc_category(code);
    const bool letter = is_between(category, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
    const bool separator = is_between(category, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
    switch (wanted) {
    case PY_SPACE:
        return separator || is_between(code, '\t', '\r') || is_between(code, 0x1c, 0x1f) ||
               code == 0x85;
    case PY_ALPHA:
        return letter;
    case PY_DIGIT:
        return category == UTF8PROC_CATEGORY_ND;
    case PY_ALPHANUMERIC:
        return letter || is_between(category, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
    case PY_LOWERCASE:
        return category == UTF8PROC_CATEGORY_LL;
    case PY_UPPERCASE:
        return category == UTF8PROC_CATEGORY_LU;
    default:
        /* A character that utf8proc does not know is most likely one newer than its tables. */
        return code == ' ' || !(separator || category >= UTF8PROC_CATEGORY_CC ||
                                (code & 0xfffe) == 0xfffe || is_between(code, 0xfdd0, 0xfdef));
    }
}

static bool is_cased(int32_t code) {
    return is_between(utf8proc_category(code), UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

bool tn_py_string_is(tn_vm *vm, tn_py string, tn_py_class wanted) {
    const bool of_case = wanted == PY_LOWERCASE || wanted == PY_UPPERCASE;
    bool any = false;
    for (size_t at = 0; at < string.length;) {
        tn_vm_spend(vm, 1);
        const tn_py character = tn_py_character(string, at);
        const int32_t code = tn_py_code(character);
        if (tn_py_code_is(code, wanted)) {
            any = true;
        } else if (!of_case || is_cased(code)) {
            return false;
        }
        at += character.length;
    }
    return any;
}

static bool is_ignored_by_case(int32_t code) {
    const int category = utf8proc_category(code);
    return code == '\'' || code == '.' || code == ':' || code == 0xb7 || code == 0x2019 ||
           category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK;
}

/* Whether a word goes on, to one side of a byte offset. */
static bool has_letter_beside(tn_py string, size_t at, tn_py_side side) {
    while (side == PY_LEFT ? at > 0 : at < string.length) {
        const tn_py next =
            side == PY_LEFT ? tn_py_character_before(string, at) : tn_py_character(string, at);
        if (!is_ignored_by_case(tn_py_code(next))) {
            return is_cased(tn_py_code(next));
        }
        at = side == PY_LEFT ? at - next.length : at + next.length;
    }
    return false;
}

static void write_lower(tn_vm *vm, tn_py string, size_t at) {
    const tn_py character = tn_py_character(string, at);
    const int32_t code = tn_py_code(character);
    const bool ends_word = code == CAPITAL_SIGMA && has_letter_beside(string, at, PY_LEFT) &&
                           !has_letter_beside(string, at + character.length, PY_RIGHT);
    tn_vm_put_code(vm, ends_word ? FINAL_SIGMA : utf8proc_tolower(code), tn_py_origin(string, at));
    if (code == CAPITAL_DOTTED_I) {
        tn_vm_put_code(vm, COMBINING_DOT, tn_py_origin(string, at));
    }
}

/* A letter whose capital is several, such as a ligature, is one that folds to several. */
static void write_upper(tn_vm *vm, int32_t code, bool title, bool from_request) {
    int32_t folded[LONGEST_FOLD] = {code};
    utf8proc_ssize_t count = 1;
    if (code >= 0x80 && !tn_py_code_is(code, PY_UPPERCASE)) {
        count = utf8proc_decompose_char(code, folded, LONGEST_FOLD, UTF8PROC_CASEFOLD, NULL);
    }
    const bool has_title = utf8proc_category(utf8proc_totitle(code)) == UTF8PROC_CATEGORY_LT;
    if (count < 2 || count > LONGEST_FOLD || (title && has_title)) {
        tn_vm_put_code(vm, title ? utf8proc_totitle(code) : utf8proc_toupper(code), from_request);
        return;
    }
    if (title && folded[count - 1] == SMALL_IOTA) {
        folded[count - 1] = IOTA_BELOW;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        const bool lower = title && i > 0 && is_cased(folded[0]);
        tn_vm_put_code(vm, lower ? folded[i] : utf8proc_toupper(folded[i]), from_request);
    }
}

static bool is_raised_after(int32_t code, tn_py_case change) {
    if (change == PY_JINJA_TITLE) {
        return tn_py_code_is(code, PY_SPACE) || (code > 0 && code < 0x80 && strchr("-({[<", code));
    }
    return change == PY_TITLE ? !is_cased(code) : change == PY_UPPER;
}

tn_py tn_py_change_case(tn_vm *vm, tn_py string, tn_py_case change) {
    const size_t start = vm->text.length;
    bool raised = change != PY_LOWER;
    for (size_t at = 0; at < string.length;) {
        const tn_py character = tn_py_character(string, at);
        const int32_t code = tn_py_code(character);
        if (raised) {
            write_upper(vm, code, change == PY_TITLE || change == PY_CAPITALIZE,
                        tn_py_origin(string, at));
        } else {
            write_lower(vm, string, at);
        }
        raised = is_raised_after(code, change);
        at += character.length;
    }
    tn_py changed = tn_py_take(vm, start);
    changed.markup = string.markup && change != PY_JINJA_TITLE;
    return changed;
}
