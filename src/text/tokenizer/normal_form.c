/* Unicode's normal forms, one cluster at a time. utf8proc decomposes and composes; the marks are
 * ordered here, because its own ordering takes quadratic time on a long run of them. */
#include "text/tokenizer/normal_form.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/tokenizer/unicode_age.h"

enum {
    LONGEST_DECOMPOSITION = 18
};

/* A character and those after it that may reorder or compose with it, decomposed. */
typedef struct cluster {
    int32_t *codes;
    size_t count;
    size_t capacity;
    size_t start; /* in the source */
    bool may_change;
    uint64_t *keys; /* for sorting */
    size_t key_capacity;
} cluster;

static int combining_class(int32_t code) {
    const int value = utf8proc_get_property(code)->combining_class;
    return value != 0 && tn_char_is_after_unicode_9(code) ? 0 : value;
}

static bool continues_cluster(int32_t code) {
    const bool vowel_jamo = code >= 0x1161 && code <= 0x1175;
    const bool final_jamo = code >= 0x11a8 && code <= 0x11c2;
    return code >= 0x300 && (vowel_jamo || final_jamo || tn_char_is_mark(code));
}

static int compare_keys(const void *a, const void *b) {
    const uint64_t left = *(const uint64_t *)a;
    const uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class. A key is the class, the position, then the character. */
static bool sort_marks(cluster *c, int32_t *marks, size_t count) {
    enum {
        CODE_BITS = 21
    };
    if (!TN_RESERVE(c->keys, c->key_capacity, count)) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        c->keys[i] =
            (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << CODE_BITS | marks[i];
    }
    qsort(c->keys, count, sizeof *c->keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        marks[i] = (int32_t)(c->keys[i] & ((1 << CODE_BITS) - 1));
    }
    return true;
}

/* Writes the cluster, which ends at `end` in the source, and empties it. */
static bool flush(cluster *c, tn_rewriter *rewriter, tn_normal_form form, size_t end) {
    if (c->may_change) {
        for (size_t first = 0; first < c->count; first++) {
            size_t last = first;
            while (last < c->count && combining_class(c->codes[last]) != 0) {
                last++;
            }
            if (last - first > 1 && !sort_marks(c, c->codes + first, last - first)) {
                return false;
            }
            first = last;
        }
        const utf8proc_option_t options = form.composed ? UTF8PROC_COMPOSE | UTF8PROC_STABLE : 0;
        const tn_str text = {(const char *)c->codes,
                             (size_t)utf8proc_reencode(c->codes, (ssize_t)c->count, options)};
        if (!tn_str_equal(text, tn_slice(rewriter->source.text, c->start, end))) {
            tn_rewrite(rewriter, c->start, end, text);
        }
    }
    c->count = 0;
    c->start = end;
    c->may_change = false;
    return true;
}

static bool normalize(cluster *c, tn_rewriter *rewriter, tn_normal_form form) {
    const tn_str text = rewriter->source.text;
    const utf8proc_option_t options =
        UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0);
    for (size_t at = 0; at < text.length;) {
        const size_t start = at;
        int32_t code = tn_char_next(text, &at);
        int32_t parts[LONGEST_DECOMPOSITION] = {code};
        size_t count = 1;
        if (code >= 0x80) {
            count = (size_t)utf8proc_decompose_char(code, parts, TN_COUNT(parts), options, NULL);
        }
        if (parts[0] != code && tn_char_is_after_unicode_9(code)) {
            parts[0] = code;
            count = 1;
        }
        if (!continues_cluster(parts[0]) && !flush(c, rewriter, form, start)) {
            return false;
        }
        /* Of a run of ASCII, only the last character can change. */
        while (code < 0x80 && at < text.length && (uint8_t)text.data[at] < 0x80) {
            c->start = at;
            code = parts[0] = (uint8_t)text.data[at++];
        }
        /* One more, for the NUL that utf8proc_reencode writes. */
        if (!TN_RESERVE(c->codes, c->capacity, c->count + count + 1)) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            c->codes[c->count++] = parts[i];
        }
        c->may_change = c->count > 1 || parts[0] != code;
    }
    return flush(c, rewriter, form, text.length);
}

tine_status tn_normal_form_apply(tn_rewriter *rewriter, tn_normal_form form, tine_error *error) {
    cluster c = {0};
    const bool done = normalize(&c, rewriter, form);
    free(c.codes);
    free(c.keys);
    return done ? TINE_OK : TN_FAIL_MEMORY(error);
}
