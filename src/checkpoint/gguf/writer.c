/* Reads keys and writes members. */
#include "checkpoint/gguf/writer.h"

#include <math.h>

void tn_gguf_put_number(tn_gguf_model *model, const char *field, double value) {
    /* Digits and an exponent, as a decimal point would depend on the locale. */
    const int shift = value == floor(value) ? 0 : 14 - (int)floor(log10(fabs(value)));
    tn_buffer_printf(&model->config, "\"%s\": %.0f", field, value * pow(10, shift));
    if (shift != 0) {
        tn_buffer_printf(&model->config, "e%d", -shift);
    }
    tn_buffer_printf(&model->config, ", ");
}

void tn_gguf_put_text(tn_gguf_model *model, const char *field, const char *json) {
    tn_buffer_printf(&model->config, "\"%s\": %s, ", field, json);
}

void tn_gguf_put_flag(tn_gguf_model *model, const char *field, bool value) {
    tn_gguf_put_text(model, field, value ? "true" : "false");
}

void tn_gguf_open_member(tn_gguf_model *model, const char *field, char bracket) {
    tn_buffer_printf(&model->config, "\"%s\": %c", field, bracket);
}

void tn_gguf_close_member(tn_gguf_model *model, char bracket) {
    if (tn_str_ends_with(tn_buffer_str(&model->config), tn_str_of(", "))) {
        tn_buffer_truncate(&model->config, model->config.length - 2);
    }
    tn_buffer_printf(&model->config, "%c, ", bracket);
}

int32_t tn_gguf_read_size(const tn_gguf_model *model, const char *key, int32_t fallback) {
    return tn_field_integer(&model->keys, key, fallback, 1, TN_GGUF_MOST_SIZE);
}

int32_t tn_gguf_read_layer_size(const tn_gguf_model *model, const char *key, int32_t layer,
                                int32_t fallback) {
    const tn_json *sizes = tn_json_get(model->keys.object, key);
    if (!tn_json_is(sizes, TN_JSON_ARRAY)) {
        return tn_gguf_read_size(model, key, fallback);
    }
    const tn_json *size = (uint32_t)layer < sizes->count ? &sizes->items[layer] : NULL;
    if (!tn_json_is(size, TN_JSON_INTEGER) || size->integer < 1 ||
        size->integer > TN_GGUF_MOST_SIZE) {
        tn_field_fail(&model->keys, TINE_BAD_FILE, key, "has no usable size for layer %d", layer);
        return 1;
    }
    return (int32_t)size->integer;
}

void tn_gguf_copy_size(tn_gguf_model *model, const char *field, const char *key) {
    tn_gguf_put_number(model, field, tn_gguf_read_layer_size(model, key, 0, TN_REQUIRED));
}

void tn_gguf_copy_if_set(tn_gguf_model *model, const char *field, const char *key) {
    if (tn_field_is_set(&model->keys, key)) {
        tn_gguf_put_number(model, field, tn_field_real(&model->keys, key, 0, 0, 1e15));
    }
}

bool tn_gguf_copy_or_null(tn_gguf_model *model, const char *field, const char *key) {
    const double value = tn_field_real(&model->keys, key, 0, 0, 1 << 30);
    if (value != 0) {
        tn_gguf_put_number(model, field, value);
    } else {
        tn_gguf_put_text(model, field, "null");
    }
    return value != 0;
}

bool tn_gguf_has_tensor(const tn_gguf_model *model, int32_t layer, const char *name) {
    return tn_gguf_find(&model->tensors, "blk.%d.%s", layer, name) != NULL;
}

void tn_gguf_fail_tensor(tn_gguf_model *model, const char *name, const char *fault) {
    if (model->failure.status == TINE_OK) {
        tn_error_set(&model->failure, TINE_BAD_FILE, "%s: tensor %s %s", model->header.path, name,
                     fault);
    }
}

void tn_gguf_copy_rows(tn_gguf_model *model, const char *field, const char *name) {
    const tn_gguf_tensor *table = tn_gguf_find(&model->tensors, "%s", name);
    if (table) {
        tn_gguf_put_number(model, field, (double)table->shape[0]);
    } else {
        tn_gguf_fail_tensor(model, name, "is missing");
    }
}
