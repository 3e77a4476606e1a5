/* Indexing, searching, stripping, splitting and joining of strings. */
#include "text/template/string_ops.h"

void tn_py_copy_origins(char *out, tn_py string) {
    if (string.store) {
        memcpy(out, string.data + string.store->capacity, string.length);
    } else {
        memset(out, string.from_request, string.length);
    }
}

bool tn_py_is_from_request(tn_py value) {
    if (value.kind == PY_STRING && value.store) {
        for (size_t at = 0; at < value.length; at++) {
            if (tn_py_origin(value, at)) {
                return true;
            }
        }
        return false;
    }
    return value.from_request;
}

void tn_py_write(tn_vm *vm, tn_py string) {
    char *origins = tn_vm_write(vm, tn_py_text(string), string.from_request);
    if (string.store) {
        tn_py_copy_origins(origins, string);
    }
}

static bool continues_character(char byte) {
    return (byte & 0xc0) == 0x80;
}

tn_py tn_py_character(tn_py string, size_t offset) {
    size_t end = offset + 1;
    while (end < string.length && continues_character(string.data[end])) {
        end++;
    }
    return tn_py_view(string, offset, end - offset);
}

tn_py tn_py_character_before(tn_py string, size_t offset) {
    size_t start = offset - 1;
    while (start > 0 && continues_character(string.data[start])) {
        start--;
    }
    return tn_py_view(string, start, offset - start);
}

int32_t tn_py_code(tn_py character) {
    int32_t code = (unsigned char)character.data[0];
    if (code >= 0x80) {
        tn_utf8_decode(&code, tn_py_text(character));
    }
    return code;
}

size_t tn_py_count_characters(tn_vm *vm, tn_py string) {
    tn_vm_scan(vm, string.length);
    uint32_t count = 0;
    for (size_t at = 0; at < string.length; at++) {
        count += !continues_character(string.data[at]);
    }
    return count;
}

size_t tn_py_offset_of(tn_vm *vm, tn_py string, int64_t index) {
    if (index >= string.length) {
        return string.length;
    }
    const bool from_end = index < 0;
    size_t offset = from_end ? string.length : 0;
    for (; index > 0 && offset < string.length; index--) {
        offset += tn_py_character(string, offset).length;
    }
    for (; index < 0 && offset > 0; index++) {
        offset -= tn_py_character_before(string, offset).length;
    }
    tn_vm_spend(vm, (from_end ? string.length - offset : offset) / 2);
    return offset;
}

int64_t tn_py_find(tn_vm *vm, tn_py string, tn_py part, bool last) {
    if (!last) {
        const char *found = memmem(string.data, string.length, part.data, part.length);
        tn_vm_scan(vm, found ? (size_t)(found - string.data) + part.length : string.length);
        return found ? found - string.data : -1;
    }
    for (int64_t at = (int64_t)string.length - part.length; at >= 0; at--) {
        tn_vm_scan(vm, part.length);
        if (memcmp(string.data + at, part.data, part.length) == 0) {
            return at;
        }
    }
    return -1;
}

static tn_py outer_character(tn_py string, tn_py_side side) {
    return side == PY_LEFT ? tn_py_character(string, 0)
                           : tn_py_character_before(string, string.length);
}

/* The string without `count` bytes on one side. */
static tn_py drop(tn_py string, size_t count, tn_py_side side) {
    return tn_py_view(string, side == PY_LEFT ? count : 0, string.length - count);
}

static tn_py keep(tn_py string, size_t count, tn_py_side side) {
    return tn_py_view(string, side == PY_LEFT ? 0 : string.length - count, count);
}

/* Drops characters from one side for as long as they are in the set, or are not. */
static tn_py drop_while(tn_vm *vm, tn_py string, tn_py set, bool in_set, tn_py_side side) {
    while (string.length > 0) {
        tn_vm_spend(vm, 1);
        const tn_py outer = outer_character(string, side);
        const bool found = tn_py_is_given(set) ? tn_py_find(vm, set, outer, false) >= 0
                                               : tn_py_code_is(tn_py_code(outer), PY_SPACE);
        if (found != in_set) {
            break;
        }
        string = drop(string, outer.length, side);
    }
    return string;
}

tn_py tn_py_strip(tn_vm *vm, tn_py string, tn_py characters, tn_py_side side) {
    if (tn_py_is_given(characters)) {
        tn_py_need_string(vm, characters);
    }
    if (side & PY_LEFT) {
        string = drop_while(vm, string, characters, true, PY_LEFT);
    }
    return side & PY_RIGHT ? drop_while(vm, string, characters, true, PY_RIGHT) : string;
}

static tn_py split_at_spaces(tn_vm *vm, tn_py rest, int64_t limit, tn_py_side from) {
    tn_py pieces = tn_py_empty_list();
    while ((rest = tn_py_strip(vm, rest, tn_py_none(), from)).length > 0) {
        const size_t left =
            pieces.length == limit ? 0 : drop_while(vm, rest, tn_py_none(), false, from).length;
        tn_py_append(vm, &pieces, keep(rest, rest.length - left, from));
        rest = drop(rest, rest.length - left, from);
    }
    return pieces;
}

static tn_py split_at(tn_vm *vm, tn_py rest, tn_py separator, int64_t limit, tn_py_side from) {
    if (tn_py_need_string(vm, separator).length == 0) {
        tn_vm_fail(vm, "cannot split at an empty separator");
    }
    tn_py pieces = tn_py_empty_list();
    while (pieces.length != limit) {
        const int64_t at = tn_py_find(vm, rest, separator, from == PY_RIGHT);
        if (at < 0) {
            break;
        }
        const size_t length = (size_t)(from == PY_LEFT ? at : rest.length - at - separator.length);
        tn_py_append(vm, &pieces, keep(rest, length, from));
        rest = drop(rest, length + separator.length, from);
    }
    tn_py_append(vm, &pieces, rest);
    return pieces;
}

tn_py tn_py_split(tn_vm *vm, tn_py string, tn_py separator, int64_t limit, tn_py_side from) {
    const tn_py pieces = tn_py_is_given(separator) ? split_at(vm, string, separator, limit, from)
                                                   : split_at_spaces(vm, string, limit, from);
    return from == PY_LEFT ? pieces : tn_py_reversed(vm, pieces);
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

tn_py tn_py_split_lines(tn_vm *vm, tn_py string, bool keep_ends) {
    tn_vm_spend(vm, string.length / 2);
    tn_py lines = tn_py_empty_list();
    size_t start = 0;
    for (size_t at = 0, next = 0; at < string.length; at = next) {
        const tn_py character = tn_py_character(string, at);
        next = at + character.length;
        if (ends_line(tn_py_code(character))) {
            next += string.data[at] == '\r' && next < string.length && string.data[next] == '\n';
            tn_py_append(vm, &lines, tn_py_view(string, start, (keep_ends ? next : at) - start));
            start = next;
        }
    }
    if (start < string.length) {
        tn_py_append(vm, &lines, drop(string, start, PY_LEFT));
    }
    return lines;
}

tn_py tn_py_replace(tn_vm *vm, tn_py string, tn_py old, tn_py replacement, int64_t limit) {
    const size_t start = vm->text.length;
    for (int64_t done = 0; done != limit; done++) {
        int64_t at = tn_py_find(vm, string, old, false);
        if (old.length == 0 && done > 0) { /* it matches once between each two characters */
            at = string.length > 0 ? (int64_t)tn_py_character(string, 0).length : -1;
        }
        if (at < 0) {
            break;
        }
        tn_py_write(vm, keep(string, (size_t)at, PY_LEFT));
        tn_py_write(vm, replacement);
        string = drop(string, (size_t)at + old.length, PY_LEFT);
    }
    string.markup = false;
    return tn_py_concat(vm, tn_py_take(vm, start), string);
}

tn_py tn_py_join(tn_vm *vm, tn_py separator, tn_py list) {
    const size_t start = vm->text.length;
    for (uint32_t i = 0; i < list.length; i++) {
        if (i > 0) {
            tn_py_write(vm, separator);
        }
        tn_py_print(vm, list.items[i]);
    }
    return tn_py_take(vm, start);
}

tn_py tn_py_repeat(tn_vm *vm, tn_py run, int64_t count) {
    tn_py repeated = tn_py_view(run, 0, 0);
    if (run.length == 0 || count <= 0) {
        return repeated;
    }
    tn_vm_check_length(vm, (size_t)TN_MIN(count, INT32_MAX) * run.length);
    for (int bit = 63 - __builtin_clzll((uint64_t)count); bit >= 0; bit--) {
        repeated = tn_py_concat(vm, repeated, repeated);
        if (count >> bit & 1) {
            repeated = tn_py_concat(vm, repeated, run);
        }
    }
    repeated.markup = run.markup;
    return repeated;
}

tn_py tn_py_pad(tn_vm *vm, tn_py string, int64_t width, tn_py fill, tn_py_side side) {
    const int64_t length = (int64_t)tn_py_count_characters(vm, string);
    const int64_t missing = TN_MAX(width, length) - length;
    int64_t left = side == PY_LEFT ? missing : 0;
    if (side == PY_BOTH) {
        left = missing / 2 + (missing & width & 1); /* where str.center puts an odd one */
    }
    tn_py padded = tn_py_concat(vm, tn_py_repeat(vm, fill, left), string);
    padded = tn_py_concat(vm, padded, tn_py_repeat(vm, fill, missing - left));
    padded.markup = string.markup;
    return padded;
}

tn_py tn_py_pad_number(tn_vm *vm, tn_py string, int64_t width, tn_py fill) {
    const bool has_sign = string.length > 0 && (string.data[0] == '-' || string.data[0] == '+');
    const tn_py digits = drop(string, has_sign, PY_LEFT);
    return tn_py_concat(vm, keep(string, has_sign, PY_LEFT),
                        tn_py_pad(vm, digits, TN_MAX(width, 0) - has_sign, fill, PY_LEFT));
}
