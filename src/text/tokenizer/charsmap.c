/* SentencePiece's precompiled normaliser. The blob is the trie's size in bytes, the trie in the
 * layout of darts-clone, and the replacements. */
#include "text/tokenizer/charsmap.h"

#include <utf8proc.h>

#define VALUE_FLAG 0x80000000U /* the unit is a replacement's offset, not a node */
#define HAS_VALUE 0x100U

enum {
    LONGEST_WHOLE_GRAPHEME = 5
}; /* in bytes; longer ones are mapped character by character */

static uint32_t read_word(const uint8_t *bytes) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* Past the end lies a unit that is no node. */
static uint32_t unit_at(const tn_charsmap *map, size_t index) {
    return index < map->unit_count ? read_word(map->units + 4 * index) : UINT32_MAX;
}

static size_t children_of(size_t index, uint32_t unit) {
    return index ^ ((size_t)(unit >> 10) << (unit & 0x200 ? 8 : 0));
}

/* Returns how many bytes it wrote, or SIZE_MAX. */
static size_t decode_base64(uint8_t *out, tn_str text) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    while (text.length > 0 && text.data[text.length - 1] == '=') {
        text.length--;
    }
    size_t length = 0;
    uint32_t bits = 0;
    for (size_t i = 0; i < text.length; i++) {
        const char *digit = text.data[i] ? strchr(digits, text.data[i]) : NULL;
        if (!digit) {
            return SIZE_MAX;
        }
        bits = bits << 6 | (uint32_t)(digit - digits);
        if (i % 4 > 0) {
            out[length++] = (uint8_t)(bits >> (6 - i % 4 * 2));
        }
    }
    return length;
}

static bool values_are_sound(const tn_charsmap *map) {
    for (size_t i = 0; i < map->unit_count; i++) {
        const uint32_t unit = unit_at(map, i);
        if ((unit & (VALUE_FLAG | HAS_VALUE)) == HAS_VALUE) {
            const size_t offset = unit_at(map, children_of(i, unit)) & ~VALUE_FLAG;
            if (offset > map->replacements.length ||
                tn_is_continuation(map->replacements.data[offset])) {
                return false;
            }
        }
    }
    return true;
}

tine_status tn_charsmap_load(tn_charsmap *map, tn_arena *arena, tn_str base64, tine_error *error) {
    uint8_t *blob = tn_arena_alloc(arena, base64.length + 1, 1); /* so a NUL follows it */
    if (!blob) {
        return TN_FAIL_MEMORY(error);
    }
    const size_t length = decode_base64(blob, base64);
    if (length == SIZE_MAX) {
        return TN_FAIL(error, TINE_BAD_FILE, "precompiled_charsmap is not base64");
    }
    const size_t trie_bytes = length >= 4 ? read_word(blob) : 0;
    if (trie_bytes == 0 || trie_bytes % 4 != 0 || trie_bytes > length - 4) {
        return TN_FAIL(error, TINE_BAD_FILE, "precompiled_charsmap has a wrong size for its trie");
    }
    *map = (tn_charsmap){
        .units = blob + 4,
        .unit_count = trie_bytes / 4,
        .replacements = {(const char *)blob + 4 + trie_bytes, length - 4 - trie_bytes},
    };
    if (tn_utf8_valid_length(map->replacements) < map->replacements.length ||
        !values_are_sound(map)) {
        return TN_FAIL(error, TINE_BAD_FILE, "precompiled_charsmap has a damaged replacement");
    }
    return TINE_OK;
}

/* The replacement of the shortest key that starts `text`, or NULL. */
static const char *look_up(const tn_charsmap *map, tn_str text) {
    size_t index = children_of(0, unit_at(map, 0));
    for (size_t i = 0; i < text.length && text.data[i] != '\0'; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        const uint32_t unit = unit_at(map, index ^ byte);
        if ((unit & (VALUE_FLAG | 0xff)) != byte) {
            break;
        }
        index = children_of(index ^ byte, unit);
        if (unit & HAS_VALUE) {
            return map->replacements.data + (unit_at(map, index) & ~VALUE_FLAG);
        }
    }
    return NULL;
}

static bool replace(tn_rewriter *rewriter, const tn_charsmap *map, size_t start, size_t end) {
    const char *replacement = look_up(map, tn_slice(rewriter->source.text, start, end));
    if (replacement) {
        tn_rewrite(rewriter, start, end, tn_str_of(replacement));
        /* To the tokenizers library, what follows a dropped first character is still first. */
        tn_traced *source = &rewriter->source;
        if (rewriter->draft->text.length == 0 && end == source->lead && end < source->text.length) {
            source->lead += tn_char_length(source->text.data[end]);
        }
    }
    return replacement != NULL;
}

static size_t grapheme_end(tn_str text, size_t at) {
    int32_t state = 0;
    int32_t previous = tn_char_next(text, &at);
    while (at < text.length) {
        size_t next = at;
        const int32_t code = tn_char_next(text, &next);
        const bool plain = (previous | code) < 0x80 && previous != '\r';
        if (plain || utf8proc_grapheme_break_stateful(previous, code, &state)) {
            break;
        }
        previous = code;
        at = next;
    }
    return at;
}

/* This follows the tokenizers library, where SentencePiece itself takes the longest key. */
void tn_charsmap_apply(tn_rewriter *rewriter, const tn_charsmap *map) {
    const tn_str text = rewriter->source.text;
    for (size_t at = 0; at < text.length;) {
        const size_t end = grapheme_end(text, at);
        const bool several = end - at > tn_char_length(text.data[at]);
        if (several && end - at <= LONGEST_WHOLE_GRAPHEME && replace(rewriter, map, at, end)) {
            at = end;
        }
        while (at < end) {
            const size_t next = at + tn_char_length(text.data[at]);
            replace(rewriter, map, at, next);
            at = next;
        }
    }
}
