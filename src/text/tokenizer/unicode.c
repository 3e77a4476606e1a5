/* Character classes and the byte-level alphabet. */
#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include "text/tokenizer/unicode_age.h"

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

bool tn_char_is_space(int32_t code) {
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (code <= 0x3000 && in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP));
}

bool tn_char_is_number(int32_t code) {
    return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

/* The next four go by older versions of Unicode. The single codes have changed category since. */

bool tn_char_is_punctuation(int32_t code) {
    const utf8proc_category_t last = code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO;
    return (in_categories(code, UTF8PROC_CATEGORY_PC, last) && !tn_char_is_after_unicode_8(code)) ||
           code == 0x166d || code == 0x111c9;
}

bool tn_char_is_mark(int32_t code) {
    return (in_categories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME) &&
            !tn_char_is_after_unicode_9(code)) ||
           code == 0x1cf2 || code == 0x1cf3;
}

bool tn_char_is_nonspacing_mark(int32_t code) {
    return (in_categories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN) &&
            !tn_char_is_after_unicode_8(code)) ||
           code == 0x1734;
}

bool tn_char_is_other(int32_t code) {
    return in_categories(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) &&
           !tn_char_is_after_unicode_8(code);
}

size_t tn_skip_spaces(tn_str text, size_t at) {
    for (size_t next = at; at < text.length && tn_char_is_space(tn_char_next(text, &next));) {
        at = next;
    }
    return at;
}

size_t tn_skip_spaces_back(tn_str text, size_t at) {
    while (at > 0) {
        const size_t start = tn_char_start(text, at);
        if (!tn_char_is_space(tn_char_next(text, &(size_t){start}))) {
            break;
        }
        at = start;
    }
    return at;
}

/* A byte that is printable in Latin-1 spells itself. The rest follow U+0100, in order. */
enum {
    FIRST_FOR_LOW = 0x100,                 /* bytes 0x00 to 0x20 */
    FIRST_FOR_HIGH = FIRST_FOR_LOW + 0x21, /* bytes 0x7f to 0xa0 */
    FOR_SOFT_HYPHEN = FIRST_FOR_HIGH + 0x22,
    SOFT_HYPHEN = 0xad,
};

static int32_t spelling_of(int byte) {
    if (byte <= 0x20) {
        return FIRST_FOR_LOW + byte;
    }
    if (byte >= 0x7f && byte <= 0xa0) {
        return FIRST_FOR_HIGH + byte - 0x7f;
    }
    return byte == SOFT_HYPHEN ? FOR_SOFT_HYPHEN : byte;
}

size_t tn_bytes_spell(char *out, tn_str bytes) {
    char *next = out;
    for (size_t i = 0; i < bytes.length; i++) {
        const int32_t code = spelling_of((uint8_t)bytes.data[i]);
        if (code < 0x80) {
            *next++ = (char)code;
        } else {
            *next++ = (char)(0xc0 | code >> 6);
            *next++ = (char)(0x80 | (code & 0x3f));
        }
    }
    return (size_t)(next - out);
}

int tn_byte_spelt_by(int32_t code) {
    if (code < FIRST_FOR_LOW) {
        return spelling_of(code) == code ? code : -1;
    }
    if (code < FIRST_FOR_HIGH) {
        return code - FIRST_FOR_LOW;
    }
    if (code < FOR_SOFT_HYPHEN) {
        return code - FIRST_FOR_HIGH + 0x7f;
    }
    return code == FOR_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}
