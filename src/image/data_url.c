/* Decodes base64 in either alphabet, with or without padding and line breaks. */
#include "image/data_url.h"

#include <strings.h>

#define SCHEME "data:"
#define ENCODING ";base64"

enum {
    SKIPPED = 64,
    INVALID
};

static void list_digits(uint8_t values[256]) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    memset(values, INVALID, 256);
    for (uint8_t i = 0; alphabet[i]; i++) {
        values[(uint8_t)alphabet[i]] = i;
    }
    values['+'] = values['-'] = 62;
    values['/'] = values['_'] = 63;
    values['\n'] = values['\r'] = SKIPPED;
}

static tine_status decode(tn_str *out, tn_arena *arena, tn_str text, tine_error *error) {
    while (text.length > 0 && strchr("=\r\n", text.data[text.length - 1])) {
        text.length--;
    }
    uint8_t *bytes = tn_arena_alloc(arena, text.length / 4 + 1, 3);
    if (!bytes) {
        return TN_FAIL_MEMORY(error);
    }
    uint8_t values[256];
    list_digits(values);
    size_t length = 0;
    uint32_t bits = 0;
    int held = 0;
    for (size_t at = 0; at < text.length; at++) {
        const uint8_t value = values[(uint8_t)text.data[at]];
        if (value == INVALID) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "the URL's data is not base64: see byte %zu after the comma", at + 1);
        }
        if (value != SKIPPED) {
            bits = bits << 6 | value;
            held += 6;
        }
        if (held >= 8) {
            held -= 8;
            bytes[length++] = (uint8_t)(bits >> held);
        }
    }
    *out = (tn_str){(const char *)bytes, length};
    return TINE_OK;
}

tine_status tn_data_url_read(tn_str *out, tn_arena *arena, tn_str url, tine_error *error) {
    const char *comma = memchr(url.data, ',', url.length);
    const size_t head = comma ? (size_t)(comma - url.data) : 0;
    if (head < strlen(SCHEME ENCODING) || strncasecmp(url.data, SCHEME, strlen(SCHEME)) != 0 ||
        strncasecmp(comma - strlen(ENCODING), ENCODING, strlen(ENCODING)) != 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the URL must hold the image, as \"data:image/jpeg;base64,...\"; Tine "
                       "fetches no URL and opens no path");
    }
    return decode(out, arena, tn_str_after(url, head + 1), error);
}
