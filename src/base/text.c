/* Growing byte buffers and UTF-8. */
#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"

char *tn_buffer_extend(tn_buffer *buffer, size_t length) {
    if (buffer->failed || length >= SIZE_MAX - buffer->length ||
        !TN_RESERVE(buffer->data, buffer->capacity, buffer->length + length + 1)) {
        buffer->failed = true;
        return NULL;
    }
    char *added = buffer->data + buffer->length;
    buffer->length += length;
    added[length] = '\0';
    return added;
}

void tn_buffer_append(tn_buffer *buffer, tn_str text) {
    char *added = tn_buffer_extend(buffer, text.length);
    if (added && text.length > 0) {
        memcpy(added, text.data, text.length);
    }
}

void tn_buffer_append_code(tn_buffer *buffer, int32_t code_point) {
    utf8proc_uint8_t bytes[4];
    const size_t length = (size_t)utf8proc_encode_char(code_point, bytes);
    tn_buffer_append(buffer, (tn_str){(const char *)bytes, length});
}

void tn_buffer_printf(tn_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *added = tn_buffer_extend(buffer, length < 0 ? SIZE_MAX : (size_t)length);
    if (added) {
        va_start(arguments, format);
        vsnprintf(added, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
}

void tn_buffer_truncate(tn_buffer *buffer, size_t length) {
    if (length < buffer->length) {
        buffer->length = length;
        buffer->data[length] = '\0';
    }
}

void tn_buffer_free(tn_buffer *buffer) {
    free(buffer->data);
    *buffer = (tn_buffer){0};
}

size_t tn_utf8_decode(int32_t *code_point, tn_str text) {
    const utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text.data,
                                                     (utf8proc_ssize_t)text.length, code_point);
    return length > 0 ? (size_t)length : 0;
}

size_t tn_utf8_valid_length(tn_str text) {
    size_t at = 0;
    while (at < text.length) {
        int32_t code = 0;
        const bool ascii = (unsigned char)text.data[at] < 0x80;
        const size_t length = ascii ? 1 : tn_utf8_decode(&code, tn_str_after(text, at));
        if (length == 0) {
            break;
        }
        at += length;
    }
    return at;
}

tine_status tn_utf8_check(tn_str text, const char *what, tine_error *error) {
    const size_t valid = tn_utf8_valid_length(text);
    if (valid == text.length) {
        return TINE_OK;
    }
    if (tn_str_starts_with(text, tn_str_of("\xff\xfe")) ||
        tn_str_starts_with(text, tn_str_of("\xfe\xff"))) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is UTF-16; save it as UTF-8", what);
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is not UTF-8: byte 0x%02x at offset %zu", what,
                   (unsigned char)text.data[valid], valid);
}

tn_str tn_utf8_skip_mark(tn_str text) {
    const tn_str mark = tn_str_of("\xef\xbb\xbf");
    return tn_str_starts_with(text, mark) ? tn_str_after(text, mark.length) : text;
}
