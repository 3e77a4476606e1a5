/* Typed fields of a request. A field that is absent or null leaves `out` as it was. */
#ifndef TN_SERVER_FIELDS_H
#define TN_SERVER_FIELDS_H

#include "server/call.h"

/* `value` may be NULL. */
bool tn_expect_kind(tn_call *call, const char *field, const tn_json *value, tn_json_kind kind);

bool tn_read_flag(bool *out, tn_call *call, const tn_json *object, const char *field);
bool tn_read_real(float *out, tn_call *call, const char *field);
bool tn_read_integer(int32_t *out, tn_call *call, const char *field, int32_t least, int32_t most);

/* Selects the model that "model" names. */
bool tn_read_model(tn_call *call);

/* Makes a prompt of an array of token ids. */
bool tn_read_tokens(tine_prompt *out, tn_call *call, const char *field, const tn_json *array);

/* Tokenises a text, with the tokens that the tokenizer adds unless "add_special_tokens" is false.
 * The ids last as long as the call. */
bool tn_read_text(tine_prompt *out, tn_call *call, const char *field, tn_str text);

/* The chat that the whole body describes. */
bool tn_read_chat(tine_prompt *out, tn_call *call);

/* As tine_tokenize, except that what it gives lasts as long as the call and is not to be freed. */
bool tn_call_tokenize(tine_encoding *out, tn_call *call, const tine_prompt *prompt);

/* The text of a prompt of ids, which lasts as long as the call, unless it is too long an answer. */
bool tn_call_detokenize(tn_str *out, tn_call *call, const tine_prompt *prompt);

void tn_append_tokens(tn_buffer *out, const int32_t *tokens, size_t count);

#endif
