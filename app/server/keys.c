/* Reads API keys, and compares them in constant time. No message here quotes one. */
#include "server/keys.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

enum {
    LARGEST_FILE = 1 << 20
};

struct tn_api_key {
    unsigned char digest[SHA256_DIGEST_LENGTH];
};

static tn_str trim(tn_str text) {
    while (text.length > 0 && isspace((unsigned char)text.data[0])) {
        text = tn_str_after(text, 1);
    }
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1])) {
        text.length--;
    }
    return text;
}

static tine_status add_key(tn_api_keys *keys, tn_str key, const char *source, tine_error *error) {
    bool printable = key.length > 0;
    for (size_t i = 0; i < key.length; i++) {
        printable = printable && isgraph((unsigned char)key.data[i]);
    }
    if (!printable) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "%s: a key must be printable ASCII, with no spaces", source);
    }
    if (!TN_RESERVE(keys->items, keys->capacity, keys->count + 1) ||
        !SHA256((const unsigned char *)key.data, key.length, keys->items[keys->count].digest)) {
        return TN_FAIL_MEMORY(error);
    }
    keys->count++;
    return TINE_OK;
}

/* A source with no key is an error: its owner believes that the server is locked. */
static tine_status add_list(tn_api_keys *keys, tn_str list, char separator, const char *source,
                            tine_error *error) {
    const size_t before = keys->count;
    while (list.length > 0) {
        const char *end = memchr(list.data, separator, list.length);
        const size_t length = end ? (size_t)(end - list.data) : list.length;
        const tn_str key = trim((tn_str){list.data, length});
        if (key.length > 0 && !(separator == '\n' && key.data[0] == '#')) {
            TN_TRY(add_key(keys, key, source, error));
        }
        list = tn_str_after(list, length + (end != NULL));
    }
    if (keys->count == before) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s holds no key", source);
    }
    return TINE_OK;
}

/* By reading rather than mapping, as a secret often comes through a pipe. */
static tine_status read_file(tn_buffer *out, const char *path, tine_error *error) {
    char *room = tn_buffer_extend(out, LARGEST_FILE + 1);
    if (!room) {
        return TN_FAIL_MEMORY(error);
    }
    FILE *file = fopen(path, "rb");
    if (!file) {
        return tn_fail_with_errno(path, error);
    }
    tn_buffer_truncate(out, fread(room, 1, LARGEST_FILE + 1, file));
    const tine_status status = ferror(file) ? tn_fail_with_errno(path, error) : TINE_OK;
    fclose(file);
    TN_TRY(status);
    if (out->length > LARGEST_FILE) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s is too large for a list of keys", path);
    }
    return tn_utf8_check(tn_buffer_str(out), path, error);
}

static tine_status add_file(tn_api_keys *keys, const char *path, tine_error *error) {
    tn_buffer text = {0};
    tine_status status = read_file(&text, path, error);
    if (status == TINE_OK) {
        status = add_list(keys, tn_utf8_skip_mark(tn_buffer_str(&text)), '\n', path, error);
    }
    tn_buffer_free(&text);
    return status;
}

tine_status tn_api_keys_gather(tn_api_keys *out, const tn_server_options *options,
                               tine_error *error) {
    *out = (tn_api_keys){0};
    for (size_t i = 0; i < options->keys.count; i++) {
        TN_TRY(add_key(out, trim(tn_str_of(options->keys.items[i])), "--api-key", error));
    }
    for (size_t i = 0; i < options->key_files.count; i++) {
        TN_TRY(add_file(out, options->key_files.items[i], error));
    }
    const char *listed = getenv(TN_KEY_VARIABLE);
    return listed && listed[0] ? add_list(out, tn_str_of(listed), ',', TN_KEY_VARIABLE, error)
                               : TINE_OK;
}

size_t tn_api_keys_find(const tn_api_keys *keys, tn_str offered) {
    struct tn_api_key key;
    if (!SHA256((const unsigned char *)offered.data, offered.length, key.digest)) {
        return 0;
    }
    size_t found = 0;
    for (size_t i = 0; i < keys->count; i++) {
        const size_t same = CRYPTO_memcmp(key.digest, keys->items[i].digest, sizeof key) == 0;
        found = same * (i + 1) + (1 - same) * found;
    }
    return found;
}

void tn_api_keys_free(tn_api_keys *keys) {
    free(keys->items);
    *keys = (tn_api_keys){0};
}
