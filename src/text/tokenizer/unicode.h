/* Characters of text that is known to be UTF-8: their classes, and the byte-level alphabet. */
#ifndef TN_TOKENIZER_UNICODE_H
#define TN_TOKENIZER_UNICODE_H

#include "base/text.h"

static inline tn_str tn_slice(tn_str text, size_t start, size_t end) {
    return (tn_str){text.data + start, end - start};
}

static inline bool tn_is_continuation(char byte) {
    return ((uint8_t)byte & 0xc0) == 0x80;
}

static inline size_t tn_char_length(char first_byte) {
    const uint8_t byte = (uint8_t)first_byte;
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

/* Reads the character at `*at` and moves past it. It checks nothing, unlike tn_utf8_decode. */
static inline int32_t tn_char_next(tn_str text, size_t *at) {
    int32_t code = (uint8_t)text.data[*at];
    const size_t end = *at + tn_char_length(text.data[*at]);
    if (code >= 0x80) {
        code &= 0x7f >> (end - *at);
        for (size_t i = *at + 1; i < end; i++) {
            code = code << 6 | (text.data[i] & 0x3f);
        }
    }
    *at = end;
    return code;
}

/* Where the character that ends at `end` starts. */
static inline size_t tn_char_start(tn_str text, size_t end) {
    do {
        end--;
    } while (tn_is_continuation(text.data[end]));
    return end;
}

typedef bool (*tn_char_class)(int32_t code);

bool tn_char_is_space(int32_t code);
bool tn_char_is_number(int32_t code);
bool tn_char_is_punctuation(int32_t code); /* with every ASCII symbol */
bool tn_char_is_mark(int32_t code);
bool tn_char_is_nonspacing_mark(int32_t code);
bool tn_char_is_other(int32_t code); /* control, format or private use */

/* The other end of the white space that starts, or ends, at `at`. */
size_t tn_skip_spaces(tn_str text, size_t at);
size_t tn_skip_spaces_back(tn_str text, size_t at);

/* Byte-level vocabularies spell each byte as one printable character. `out` needs twice the
 * room of `bytes`; the length written is returned. */
size_t tn_bytes_spell(char *out, tn_str bytes);
int tn_byte_spelt_by(int32_t code); /* -1 if none */

#endif
