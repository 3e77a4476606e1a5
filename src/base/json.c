/* Parses JSON with json-c and copies it into a plain tree.
 *
 * json-c cuts a key at \u0000 and clamps integers beyond 64 bits. Both are disguised on the way in
 * and restored on the way out.
 */
#include "base/json.h"

#include <errno.h>
#include <json-c/json.h>
#include <stdlib.h>

#include "base/file.h"

/* An overlong NUL: never part of valid UTF-8, and, padded, as long as the escape it replaces. */
#define DISGUISED_NUL "\xc0\xc0\xc0\xc0\xc0\xc0"
#define ESCAPED_NUL "\\u0000"
/* Makes a long integer a real, whose text json-c keeps. */
#define INTEGER_MARK "E+000000"

enum {
    ESCAPE_LENGTH = 6,
    ALWAYS_FITTING_DIGITS = 18,
};

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_in_number(char c) {
    return is_digit(c) || c == '-' || c == '+' || c == '.' || c == 'e' || c == 'E';
}

static void disguise(tn_buffer *out, tn_str text) {
    size_t copied = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.length; at++) {
        const char c = text.data[at];
        if (c == '"') {
            in_string = !in_string;
        } else if (in_string && c == '\\') {
            if (tn_str_starts_with(tn_str_after(text, at), tn_str_of(ESCAPED_NUL))) {
                tn_buffer_append(out, (tn_str){text.data + copied, at - copied});
                tn_buffer_append(out, tn_str_of(DISGUISED_NUL));
                copied = at + ESCAPE_LENGTH;
            }
            at++;
        } else if (!in_string && is_digit(c)) {
            const size_t start = at;
            bool integer = true;
            while (at + 1 < text.length && is_in_number(text.data[at + 1])) {
                integer = is_digit(text.data[++at]) && integer;
            }
            if (integer && at + 1 - start > ALWAYS_FITTING_DIGITS) {
                tn_buffer_append(out, (tn_str){text.data + copied, at + 1 - copied});
                tn_buffer_append(out, tn_str_of(INTEGER_MARK));
                copied = at + 1;
            }
        }
    }
    tn_buffer_append(out, tn_str_after(text, copied));
}

static bool copy_string(tn_str *out, tn_arena *arena, tn_str text) {
    char *copy = tn_arena_alloc(arena, text.length + 1, 1);
    if (!copy) {
        return false;
    }
    size_t length = 0;
    for (size_t at = 0; at < text.length; length++) {
        const bool nul = text.data[at] == DISGUISED_NUL[0];
        copy[length] = nul ? '\0' : text.data[at];
        at += nul ? ESCAPE_LENGTH : 1;
    }
    *out = (tn_str){copy, length};
    return true;
}

static bool copy_real(tn_json *out, tn_arena *arena, json_object *source) {
    const char *written = json_object_get_userdata(source);
    tn_str digits = tn_str_of(written ? written : "");
    if (!tn_str_ends_with(digits, tn_str_of(INTEGER_MARK)) || strchr(digits.data, '.')) {
        *out = (tn_json){.kind = TN_JSON_REAL, .real = json_object_get_double(source)};
        return true;
    }
    digits.length -= strlen(INTEGER_MARK);
    errno = 0;
    *out = (tn_json){.kind = TN_JSON_INTEGER, .integer = strtoll(digits.data, NULL, 10)};
    if (errno != ERANGE) {
        return true;
    }
    out->kind = TN_JSON_BIG_INTEGER;
    return copy_string(&out->string, arena, digits);
}

static bool copy_value(tn_json *out, tn_arena *arena, json_object *source);

static bool copy_array(tn_json *out, tn_arena *arena, json_object *source) {
    const size_t count = json_object_array_length(source);
    tn_json *items = tn_arena_alloc(arena, count, sizeof *items);
    *out = (tn_json){.kind = TN_JSON_ARRAY, .count = (uint32_t)count, .items = items};
    bool copied = items != NULL;
    for (size_t i = 0; copied && i < count; i++) {
        copied = copy_value(&items[i], arena, json_object_array_get_idx(source, i));
    }
    return copied;
}

static bool copy_object(tn_json *out, tn_arena *arena, json_object *source) {
    const size_t count = (size_t)json_object_object_length(source);
    tn_json *items = tn_arena_alloc(arena, count, sizeof *items);
    tn_str *keys = tn_arena_alloc(arena, count, sizeof *keys);
    *out = (tn_json){.kind = TN_JSON_OBJECT, .count = (uint32_t)count, .items = items};
    out->keys = keys;
    bool copied = items && keys;
    struct json_object_iterator member = json_object_iter_begin(source);
    for (size_t i = 0; copied && i < count; i++) {
        copied = copy_string(&keys[i], arena, tn_str_of(json_object_iter_peek_name(&member))) &&
                 copy_value(&items[i], arena, json_object_iter_peek_value(&member));
        json_object_iter_next(&member);
    }
    return copied;
}

static bool copy_value(tn_json *out, tn_arena *arena, json_object *source) {
    switch (json_object_get_type(source)) {
    case json_type_boolean:
        *out = (tn_json){.kind = TN_JSON_BOOLEAN, .boolean = json_object_get_boolean(source)};
        return true;
    case json_type_int:
        *out = (tn_json){.kind = TN_JSON_INTEGER, .integer = json_object_get_int64(source)};
        return true;
    case json_type_double:
        return copy_real(out, arena, source);
    case json_type_string:
        *out = (tn_json){.kind = TN_JSON_STRING};
        return copy_string(
            &out->string, arena,
            (tn_str){json_object_get_string(source), (size_t)json_object_get_string_len(source)});
    case json_type_array:
        return copy_array(out, arena, source);
    case json_type_object:
        return copy_object(out, arena, source);
    default:
        *out = (tn_json){.kind = TN_JSON_NULL};
        return true;
    }
}

static tine_status fail_at(tn_str text, size_t offset, const char *cause, tine_error *error) {
    size_t line = 1;
    size_t line_start = 0;
    offset = TN_MIN(offset, text.length);
    for (size_t at = 0; at < offset; at++) {
        if (text.data[at] == '\n') {
            line++;
            line_start = at + 1;
        }
    }
    return TN_FAIL(error, TINE_BAD_FILE, "bad JSON at line %zu, column %zu: %s", line,
                   offset - line_start + 1, cause);
}

/* `text` is followed by a NUL, which tells json-c that a bare number has ended. */
static tine_status parse_disguised(tn_json *out, tn_arena *arena, tn_str text, tine_error *error) {
    json_tokener *parser = json_tokener_new_ex(TN_JSON_MAX_DEPTH);
    if (!parser) {
        return TN_FAIL_MEMORY(error);
    }
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    json_object *root = json_tokener_parse_ex(parser, text.data, (int)text.length + 1);
    const enum json_tokener_error outcome = json_tokener_get_error(parser);
    const size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    tine_status status = TINE_OK;
    if (outcome != json_tokener_success) {
        status = fail_at(text, end, json_tokener_error_desc(outcome), error);
    } else if (end < text.length) {
        status = fail_at(text, end, "text after the value", error);
    } else if (!copy_value(out, arena, root)) {
        status = TN_FAIL_MEMORY(error);
    }
    json_object_put(root);
    return status;
}

tine_status tn_json_parse(const tn_json **out, tn_arena *arena, tn_str text, tine_error *error) {
    if (text.length > TN_JSON_MAX_BYTES) {
        return TN_FAIL(error, TINE_BAD_FILE, "%zu bytes of JSON; the limit is %d", text.length,
                       TN_JSON_MAX_BYTES);
    }
    tine_error cause;
    if (tn_utf8_check(text, "the JSON", &cause) != TINE_OK) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s", cause.message);
    }
    tn_buffer disguised = {0};
    disguise(&disguised, tn_utf8_skip_mark(text));
    tn_json *root = tn_arena_alloc(arena, 1, sizeof *root);
    const tine_status status = root && !disguised.failed
                                   ? parse_disguised(root, arena, tn_buffer_str(&disguised), error)
                                   : TN_FAIL_MEMORY(error);
    tn_buffer_free(&disguised);
    *out = root;
    return status;
}

tine_status tn_json_load(const tn_json **out, tn_arena *arena, const char *path,
                         tine_error *error) {
    tn_str text;
    TN_TRY(tn_file_map(&text, path, error));
    tine_status status = tn_json_parse(out, arena, text, error);
    tn_file_unmap(&text);
    if (status == TINE_OK && (*out)->kind != TN_JSON_OBJECT) {
        status = TN_FAIL(error, TINE_BAD_FILE, "expected a JSON object, found %s",
                         tn_json_kind_name((*out)->kind));
    }
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", path);
    }
    return status;
}

tine_status tn_json_load_optional(const tn_json **out, tn_arena *arena, const char *folder,
                                  const char *name, tine_error *error) {
    tn_path path;
    *out = NULL;
    TN_TRY(tn_path_join(&path, folder, name, error));
    return tn_path_exists(path.text) ? tn_json_load(out, arena, path.text, error) : TINE_OK;
}

const tn_json *tn_json_get(const tn_json *object, const char *key) {
    if (!tn_json_is(object, TN_JSON_OBJECT)) {
        return NULL;
    }
    const tn_str wanted = tn_str_of(key);
    for (uint32_t i = 0; i < object->count; i++) {
        if (tn_str_equal(object->keys[i], wanted)) {
            return object->items[i].kind == TN_JSON_NULL ? NULL : &object->items[i];
        }
    }
    return NULL;
}

bool tn_json_number(double *out, const tn_json *value) {
    if (tn_json_is(value, TN_JSON_INTEGER)) {
        *out = (double)value->integer;
    } else if (tn_json_is(value, TN_JSON_BIG_INTEGER)) {
        *out = strtod(value->string.data, NULL);
    } else if (tn_json_is(value, TN_JSON_REAL)) {
        *out = value->real;
    } else {
        return false;
    }
    return true;
}

const char *tn_json_kind_name(tn_json_kind kind) {
    static const char *const names[] = {
        [TN_JSON_NULL] = "null",          [TN_JSON_BOOLEAN] = "a boolean",
        [TN_JSON_INTEGER] = "an integer", [TN_JSON_BIG_INTEGER] = "a huge integer",
        [TN_JSON_REAL] = "a real number", [TN_JSON_STRING] = "a string",
        [TN_JSON_ARRAY] = "an array",     [TN_JSON_OBJECT] = "an object",
    };
    return names[kind];
}

static bool needs_escapes(tn_str text) {
    bool found = false;
    for (size_t at = 0; !found && at < text.length; at++) {
        found = (unsigned char)text.data[at] < ' ' || text.data[at] == '"' || text.data[at] == '\\';
    }
    return found;
}

void tn_json_quote(tn_buffer *out, tn_str text) {
    if (!needs_escapes(text)) { /* as with most tokens, which a server quotes one by one */
        tn_buffer_append(out, tn_str_of("\""));
        tn_buffer_append(out, text);
        tn_buffer_append(out, tn_str_of("\""));
        return;
    }
    json_object *string = text.length < INT32_MAX / 8
                              ? json_object_new_string_len(text.data, (int)text.length)
                              : NULL;
    tn_str quoted = {0};
    if (string) {
        quoted.data = json_object_to_json_string_length(string, JSON_C_TO_STRING_NOSLASHESCAPE,
                                                        &quoted.length);
    }
    out->failed = out->failed || !quoted.data;
    tn_buffer_append(out, quoted);
    json_object_put(string);
}
