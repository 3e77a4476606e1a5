/* Reads typed fields of tokenizer.json. */
#include "text/tokenizer/fields.h"

#include <inttypes.h>

tine_status tn_field_expect(const tn_json *value, tn_json_kind kind, const char *name,
                            tine_error *error) {
    if (!value) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s is missing", name);
    }
    if (value->kind != kind) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s must be %s, not %s", name, tn_json_kind_name(kind),
                       tn_json_kind_name(value->kind));
    }
    return TINE_OK;
}

tine_status tn_field_require(const tn_json **out, const tn_json *object, const char *key,
                             tn_json_kind kind, tine_error *error) {
    *out = tn_json_get(object, key);
    return tn_field_expect(*out, kind, key, error);
}

tine_status tn_field_flag(bool *out, const tn_json *object, const char *key, tine_error *error) {
    const tn_json *value = tn_json_get(object, key);
    if (value) {
        TN_TRY(tn_field_expect(value, TN_JSON_BOOLEAN, key, error));
        *out = value->boolean;
    }
    return TINE_OK;
}

tine_status tn_field_optional_text(tn_str *out, const tn_json *object, const char *key,
                                   tine_error *error) {
    const tn_json *value = tn_json_get(object, key);
    if (value) {
        TN_TRY(tn_field_expect(value, TN_JSON_STRING, key, error));
        *out = value->string;
    }
    return TINE_OK;
}

tine_status tn_field_text(tn_str *out, tn_arena *arena, const tn_json *object, const char *key,
                          tine_error *error) {
    const tn_json *value = NULL;
    TN_TRY(tn_field_require(&value, object, key, TN_JSON_STRING, error));
    const tn_str text = value->string;
    *out = (tn_str){tn_arena_copy(arena, text.data, text.length), text.length};
    return out->data ? TINE_OK : TN_FAIL_MEMORY(error);
}

tine_status tn_field_character(tn_str *out, tn_arena *arena, const tn_json *object, const char *key,
                               tine_error *error) {
    TN_TRY(tn_field_text(out, arena, object, key, error));
    int32_t code = 0;
    if (out->length == 0 || tn_utf8_decode(&code, *out) != out->length) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s must be one character, not \"%.*s\"", key,
                       TN_STR_ARGS(*out));
    }
    return TINE_OK;
}

tine_status tn_field_index(int32_t *out, const tn_json *value, int32_t limit, const char *name,
                           tine_error *error) {
    TN_TRY(tn_field_expect(value, TN_JSON_INTEGER, name, error));
    if (value->integer < 0 || value->integer >= limit) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s is %" PRId64 ", outside 0 to %d", name,
                       value->integer, limit - 1);
    }
    *out = (int32_t)value->integer;
    return TINE_OK;
}

tine_status tn_field_choice(int *out, const tn_json *object, const char *key,
                            const char *const *names, tine_error *error) {
    const tn_json *value = NULL;
    TN_TRY(tn_field_require(&value, object, key, TN_JSON_STRING, error));
    for (int i = 0; names[i]; i++) {
        if (tn_str_is(value->string, names[i])) {
            *out = i;
            return TINE_OK;
        }
    }
    return TN_FAIL(error, TINE_UNSUPPORTED, "%s \"%.*s\" is not supported", key,
                   TN_STR_ARGS(value->string));
}

/* `room` is how many more steps are allowed. Sequences count, which bounds the recursion. */
static tine_status read_steps(void *part, const tn_json *step, const tn_part_syntax *syntax,
                              int *room, tine_error *error) {
    if (--*room < 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "more than %d steps", TN_MAX_STEPS);
    }
    TN_TRY(tn_field_expect(step, TN_JSON_OBJECT, "a step", error));
    const tn_json *name = tn_json_get(step, "type");
    if (tn_json_is(name, TN_JSON_STRING) && tn_str_is(name->string, "Sequence")) {
        const tn_json *list = NULL;
        TN_TRY(tn_field_require(&list, step, syntax->sequence_key, TN_JSON_ARRAY, error));
        for (uint32_t i = 0; i < list->count; i++) {
            TN_TRY(read_steps(part, &list->items[i], syntax, room, error));
        }
        return TINE_OK;
    }
    int type = 0;
    TN_TRY(tn_field_choice(&type, step, "type", syntax->types, error));
    const tine_status status = syntax->read_step(part, type, step, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", syntax->types[type]);
    }
    return status;
}

tine_status tn_field_steps(void *part, const tn_json *root, const tn_part_syntax *syntax,
                           tine_error *error) {
    const tn_json *step = tn_json_get(root, syntax->key);
    int room = TN_MAX_STEPS;
    const tine_status status = step ? read_steps(part, step, syntax, &room, error) : TINE_OK;
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", syntax->key);
    }
    return status;
}
