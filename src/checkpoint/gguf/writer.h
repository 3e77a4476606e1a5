/* Writes a model's config. Each member is followed by a comma, which the closing bracket takes
 * back. A `field` is the config's, and a `key` is one of the architecture's own in the file. */
#ifndef TN_GGUF_WRITER_H
#define TN_GGUF_WRITER_H

#include "checkpoint/gguf/model.h"

#define TN_GGUF_MOST_SIZE (1 << 24)

void tn_gguf_put_number(tn_gguf_model *model, const char *field, double value);
void tn_gguf_put_text(tn_gguf_model *model, const char *field, const char *json);
void tn_gguf_put_flag(tn_gguf_model *model, const char *field, bool value);
void tn_gguf_open_member(tn_gguf_model *model, const char *field, char bracket);
void tn_gguf_close_member(tn_gguf_model *model, char bracket);
int32_t tn_gguf_read_size(const tn_gguf_model *model, const char *key, int32_t fallback);

/* A key that has one size, or one for each layer. */
int32_t tn_gguf_read_layer_size(const tn_gguf_model *model, const char *key, int32_t layer,
                                int32_t fallback);

void tn_gguf_copy_size(tn_gguf_model *model, const char *field, const char *key);
void tn_gguf_copy_if_set(tn_gguf_model *model, const char *field, const char *key);

/* A key that is absent or 0 turns its feature off. */
bool tn_gguf_copy_or_null(tn_gguf_model *model, const char *field, const char *key);

bool tn_gguf_has_tensor(const tn_gguf_model *model, int32_t layer, const char *name);
void tn_gguf_fail_tensor(tn_gguf_model *model, const char *name, const char *fault);
void tn_gguf_copy_rows(tn_gguf_model *model, const char *field, const char *name);

/* Rotary parameters: the usual ones, those of Gemma's layers with a window, and those of Gemma 4's
 * other layers. */
void tn_gguf_write_rotary(tn_gguf_model *model, const char *field);
void tn_gguf_write_sliding_rotary(tn_gguf_model *model);
void tn_gguf_write_proportional_rotary(tn_gguf_model *model);

#endif
