/* Reads typed fields of tokenizer.json. Errors name the field; callers add what holds it. */
#ifndef TN_TOKENIZER_FIELDS_H
#define TN_TOKENIZER_FIELDS_H

#include "base/json.h"

/* The most steps in one part of the pipeline. */
#define TN_MAX_STEPS 32

/* Fails unless `value`, which may be NULL, is of that kind. */
tine_status tn_field_expect(const tn_json *value, tn_json_kind kind, const char *name,
                            tine_error *error);
tine_status tn_field_require(const tn_json **out, const tn_json *object, const char *key,
                             tn_json_kind kind, tine_error *error);

/* These two leave `out` as it is if the field is absent or null. */
tine_status tn_field_flag(bool *out, const tn_json *object, const char *key, tine_error *error);
tine_status tn_field_optional_text(tn_str *out, const tn_json *object, const char *key,
                                   tine_error *error);

/* A string that must be there, copied into `arena`. */
tine_status tn_field_text(tn_str *out, tn_arena *arena, const tn_json *object, const char *key,
                          tine_error *error);
/* The same, of exactly one character. */
tine_status tn_field_character(tn_str *out, tn_arena *arena, const tn_json *object, const char *key,
                               tine_error *error);

/* `value` must be an integer from 0 to `limit` - 1. */
tine_status tn_field_index(int32_t *out, const tn_json *value, int32_t limit, const char *name,
                           tine_error *error);

/* The position of a string field's value among `names`, which end with NULL. */
tine_status tn_field_choice(int *out, const tn_json *object, const char *key,
                            const char *const *names, tine_error *error);

/* Reads a step whose "type" is types[type]. */
typedef tine_status (*tn_step_reader)(void *part, int type, const tn_json *step, tine_error *error);

typedef struct tn_part_syntax {
    const char *key;          /* in the file's root */
    const char *sequence_key; /* where a Sequence lists its steps */
    const char *const *types; /* ends with NULL */
    tn_step_reader read_step;
} tn_part_syntax;

/* Reads each step of one part of the pipeline, in order, with Sequences flattened. */
tine_status tn_field_steps(void *part, const tn_json *root, const tn_part_syntax *syntax,
                           tine_error *error);

#endif
