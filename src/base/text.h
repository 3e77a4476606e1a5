/* Counted strings, growing byte buffers and UTF-8. */
#ifndef TN_BASE_TEXT_H
#define TN_BASE_TEXT_H

#include <string.h>

#include "base/error.h"

/* Borrowed bytes. They may hold NULs. */
typedef struct tn_str {
    const char *data;
    size_t length;
} tn_str;

/* For "%.*s" in a message; long text is cut so that the cause still fits. */
#define TN_STR_ARGS(text) (int)((text).length < 200 ? (text).length : 200), (text).data

static inline tn_str tn_str_of(const char *text) {
    return (tn_str){text, strlen(text)};
}

static inline tn_str tn_str_after(tn_str text, size_t skipped) {
    return (tn_str){text.data + skipped, text.length - skipped};
}

static inline bool tn_str_equal(tn_str a, tn_str b) {
    return a.length == b.length && (a.length == 0 || memcmp(a.data, b.data, a.length) == 0);
}

static inline bool tn_str_is(tn_str text, const char *other) {
    return tn_str_equal(text, tn_str_of(other));
}

static inline bool tn_str_starts_with(tn_str text, tn_str start) {
    return text.length >= start.length && tn_str_equal((tn_str){text.data, start.length}, start);
}

static inline bool tn_str_ends_with(tn_str text, tn_str end) {
    return text.length >= end.length &&
           tn_str_equal(tn_str_after(text, text.length - end.length), end);
}

/* Heap bytes, followed by a NUL once there are any. Start from {0}. When memory runs out, `failed`
 * is set and later appends do nothing, so a writer checks once, at its end. */
typedef struct tn_buffer {
    char *data;
    size_t length;
    size_t capacity;
    bool failed;
} tn_buffer;

/* Lengthens the buffer and returns the new, unwritten bytes; NULL once it has failed. */
char *tn_buffer_extend(tn_buffer *buffer, size_t length);
void tn_buffer_append(tn_buffer *buffer, tn_str text);
void tn_buffer_append_code(tn_buffer *buffer, int32_t code_point);
TN_PRINTF(2) void tn_buffer_printf(tn_buffer *buffer, const char *format, ...);
void tn_buffer_truncate(tn_buffer *buffer, size_t length);
void tn_buffer_free(tn_buffer *buffer);

static inline tn_str tn_buffer_str(const tn_buffer *buffer) {
    return (tn_str){buffer->data ? buffer->data : "", buffer->length};
}

/* Reads the first character and returns its length in bytes; 0 if it is cut or not UTF-8. */
size_t tn_utf8_decode(int32_t *code_point, tn_str text);

/* How many bytes at the start of `text` are whole, valid characters. */
size_t tn_utf8_valid_length(tn_str text);

/* Fails with TINE_INVALID_ARGUMENT, naming `what` and the offset, unless `text` is UTF-8. */
tine_status tn_utf8_check(tn_str text, const char *what, tine_error *error);

/* Drops the byte order mark that Windows programs put before UTF-8. */
tn_str tn_utf8_skip_mark(tn_str text);

#endif
