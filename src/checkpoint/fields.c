/* Reads config fields, and words what is wrong with them. */
#include "checkpoint/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void tn_field_fail(const tn_fields *fields, tine_status status, const char *key, const char *format,
                   ...) {
    if (fields->failure->status != TINE_OK) {
        return;
    }
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    tn_error_set(fields->failure, status, "%s: %s%s %s", fields->file, fields->prefix, key, cause);
}

bool tn_field_is_set(const tn_fields *fields, const char *key) {
    return tn_json_get(fields->object, key) != NULL;
}

bool tn_field_is_null(const tn_fields *fields, const char *key) {
    for (uint32_t i = 0; fields->object && i < fields->object->count; i++) {
        if (tn_str_is(fields->object->keys[i], key)) {
            return fields->object->items[i].kind == TN_JSON_NULL;
        }
    }
    return false;
}

const char *tn_field_spelling(const tn_fields *fields, const char *key, const char *preferred) {
    return tn_field_is_set(fields, preferred) ? preferred : key;
}

static bool is_of_kind(const tn_json *value, tn_json_kind kind) {
    double number = 0;
    return kind == TN_JSON_REAL ? tn_json_number(&number, value) : value->kind == kind;
}

static const char *wanted_name(tn_json_kind kind) {
    return kind == TN_JSON_REAL ? "a number" : tn_json_kind_name(kind);
}

static const tn_json *find(const tn_fields *fields, const char *key, tn_json_kind kind,
                           bool required) {
    const tn_json *value = tn_json_get(fields->object, key);
    if (!value && required) {
        tn_field_fail(fields, TINE_BAD_FILE, key, "is missing");
    } else if (value && !is_of_kind(value, kind)) {
        tn_field_fail(fields, TINE_BAD_FILE, key, "must be %s, not %s", wanted_name(kind),
                      tn_json_kind_name(value->kind));
        return NULL;
    }
    return value;
}

double tn_field_real(const tn_fields *fields, const char *key, double fallback, double lowest,
                     double highest) {
    const bool required = fallback == TN_REQUIRED;
    double number = required ? lowest : fallback;
    if (tn_json_number(&number, find(fields, key, TN_JSON_REAL, required)) &&
        !(number >= lowest && number <= highest)) {
        tn_field_fail(fields, TINE_BAD_FILE, key, "is %.15g; it must be from %.15g to %.15g",
                      number, lowest, highest);
        return lowest;
    }
    return number;
}

int32_t tn_field_integer(const tn_fields *fields, const char *key, int32_t fallback, int32_t lowest,
                         int32_t highest) {
    const double number = tn_field_real(fields, key, fallback, lowest, highest);
    if (number != floor(number)) {
        tn_field_fail(fields, TINE_BAD_FILE, key, "is %.15g; it must be a whole number", number);
    }
    return (int32_t)number;
}

bool tn_field_boolean(const tn_fields *fields, const char *key, bool fallback) {
    const tn_json *value = find(fields, key, TN_JSON_BOOLEAN, false);
    return value ? value->boolean : fallback;
}

const char *tn_field_string(const tn_fields *fields, const char *key, const char *fallback) {
    const tn_json *value = find(fields, key, TN_JSON_STRING, !fallback);
    if (value) {
        return value->string.data;
    }
    return fallback ? fallback : "";
}

const tn_json *tn_field_array(const tn_fields *fields, const char *key, tn_json_kind kind) {
    const tn_json *array = find(fields, key, TN_JSON_ARRAY, false);
    for (uint32_t i = 0; array && i < array->count; i++) {
        if (!is_of_kind(&array->items[i], kind)) {
            tn_field_fail(fields, TINE_BAD_FILE, key, "item %u must be %s, not %s", i,
                          wanted_name(kind), tn_json_kind_name(array->items[i].kind));
            return NULL;
        }
    }
    return array;
}

tn_fields tn_field_object(const tn_fields *fields, const char *key) {
    tn_fields inner = *fields;
    inner.object = find(fields, key, TN_JSON_OBJECT, false);
    const size_t used = strlen(inner.prefix);
    snprintf(inner.prefix + used, sizeof inner.prefix - used, "%s.", key);
    return inner;
}
