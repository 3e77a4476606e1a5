/* JSON as a plain, immutable tree. json-c does the parsing, and nothing else includes it. */
#ifndef TN_BASE_JSON_H
#define TN_BASE_JSON_H

#include "base/memory.h"
#include "base/text.h"

#define TN_JSON_MAX_DEPTH 128
#define TN_JSON_MAX_BYTES (256 << 20)

typedef enum tn_json_kind {
    TN_JSON_NULL,
    TN_JSON_BOOLEAN,
    TN_JSON_INTEGER,
    TN_JSON_BIG_INTEGER, /* beyond int64_t: `string` has its digits */
    TN_JSON_REAL,        /* written with a point or an exponent */
    TN_JSON_STRING,
    TN_JSON_ARRAY,
    TN_JSON_OBJECT
} tn_json_kind;

/* Strings and keys are valid UTF-8, may hold NULs, and are followed by one. */
typedef struct tn_json {
    tn_json_kind kind;
    uint32_t count; /* of an array's or an object's items; otherwise 0 */
    union {
        bool boolean;
        int64_t integer;
        double real;
        tn_str string;
        struct {
            const struct tn_json *items;
            const tn_str *keys; /* an object's, in the order written */
        };
    };
} tn_json;

/* The tree lives in `arena`. Bad text is TINE_BAD_FILE, with its line and column. */
tine_status tn_json_parse(const tn_json **out, tn_arena *arena, tn_str text, tine_error *error);

/* Parses a file that must hold an object. Errors name the path. */
tine_status tn_json_load(const tn_json **out, tn_arena *arena, const char *path, tine_error *error);

/* The same for `folder`/`name`, except that a file that is not there gives NULL. */
tine_status tn_json_load_optional(const tn_json **out, tn_arena *arena, const char *folder,
                                  const char *name, tine_error *error);

/* A member, by linear search; NULL if it is absent or null, or `object` is NULL or no object. */
const tn_json *tn_json_get(const tn_json *object, const char *key);

static inline bool tn_json_is(const tn_json *value, tn_json_kind kind) {
    return value && value->kind == kind;
}

/* Reads any kind of number; false for anything else, and for NULL. */
bool tn_json_number(double *out, const tn_json *value);

/* "a string", "an array", ..., for messages. */
const char *tn_json_kind_name(tn_json_kind kind);

/* Appends `text` as a JSON string, quotes included. */
void tn_json_quote(tn_buffer *out, tn_str text);

#endif
