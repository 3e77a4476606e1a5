/* Typed, range-checked reads from an object of a config file. */
#ifndef TN_CHECKPOINT_FIELDS_H
#define TN_CHECKPOINT_FIELDS_H

#include "base/json.h"

/* The first failure is kept, naming the file and the field. A read that fails gives a harmless
 * value within its range, so a reader checks once, at its end. Null counts as absent. */
typedef struct tn_fields {
    const tn_json *object; /* NULL: every field is absent */
    const char *file;
    char prefix[96]; /* "rope_scaling.", for messages */
    tine_error *failure;
} tn_fields;

/* As the fallback of a field that must be there. */
#define TN_REQUIRED INT32_MIN

TN_PRINTF(4)
void tn_field_fail(const tn_fields *fields, tine_status status, const char *key, const char *format,
                   ...);

bool tn_field_is_set(const tn_fields *fields, const char *key);
bool tn_field_is_null(const tn_fields *fields, const char *key);

/* The name under which to read a field that has two: `preferred`, if that is set. */
const char *tn_field_spelling(const tn_fields *fields, const char *key, const char *preferred);

/* The range does not bind the fallback. */
int32_t tn_field_integer(const tn_fields *fields, const char *key, int32_t fallback, int32_t lowest,
                         int32_t highest);
double tn_field_real(const tn_fields *fields, const char *key, double fallback, double lowest,
                     double highest);
bool tn_field_boolean(const tn_fields *fields, const char *key, bool fallback);

/* Required if `fallback` is NULL. */
const char *tn_field_string(const tn_fields *fields, const char *key, const char *fallback);

/* NULL if absent. Its items are all of `kind`; TN_JSON_REAL stands for any number. */
const tn_json *tn_field_array(const tn_fields *fields, const char *key, tn_json_kind kind);
tn_fields tn_field_object(const tn_fields *fields, const char *key);

#endif
