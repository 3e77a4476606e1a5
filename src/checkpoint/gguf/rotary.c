/* Writes rotary parameters, which a GGUF file keeps partly in keys and partly in tensors. */
#include <math.h>

#include "checkpoint/gguf/types.h"
#include "checkpoint/gguf/writer.h"

#define MOST_PAIRS 1024
#define NEVER_TURNS 1e20f

/* Reads what each pair's frequency is divided by. Gives the number of pairs, or 0 after a fault. */
static int32_t read_factors(float out[MOST_PAIRS], tn_gguf_model *model, const char *name) {
    const tn_gguf_tensor *tensor = tn_gguf_find(&model->tensors, "%s", name);
    const int32_t pairs = tn_gguf_read_size(model, "rope.dimension_count", model->head_size) / 2;
    bool usable = tensor && tensor->rank == 1 && tensor->shape[0] == pairs && pairs <= MOST_PAIRS &&
                  !tensor->type->unpack;
    for (int32_t i = 0; usable && i < pairs; i++) {
        const tn_format format = tensor->type->format;
        tn_format_decode(&out[i], tensor->bytes.data + tn_format_bytes(format, i), 1, format);
        usable = out[i] > 0 && isfinite(out[i]);
    }
    if (!usable) {
        tn_gguf_fail_tensor(model, name, "must hold a positive float for each rotary pair");
    }
    return usable ? pairs : 0;
}

static void copy_factors(tn_gguf_model *model, const char *field, const char *name) {
    float factors[MOST_PAIRS];
    const int32_t pairs = read_factors(factors, model, name);
    tn_gguf_open_member(model, field, '[');
    for (int32_t i = 0; i < pairs; i++) {
        tn_buffer_printf(&model->config, "%.0fe-12, ", factors[i] * 1e12);
    }
    tn_gguf_close_member(model, ']');
}

/* Half a column more, so that no rounding takes one away. */
static void put_rotary_part(tn_gguf_model *model, int32_t columns) {
    tn_gguf_put_number(model, "partial_rotary_factor",
                       columns == model->head_size ? 1 : (columns + 0.5) / model->head_size);
}

static void write_yarn(tn_gguf_model *model) {
    tn_gguf_put_text(model, "rope_type", "\"yarn\"");
    tn_gguf_copy_if_set(model, "factor", "rope.scaling.factor");
    tn_gguf_copy_if_set(model, "original_max_position_embeddings",
                        "rope.scaling.original_context_length");
    tn_gguf_copy_if_set(model, "attention_factor", "rope.scaling.yarn_attn_factor");
    tn_gguf_copy_if_set(model, "beta_fast", "rope.scaling.yarn_beta_fast");
    tn_gguf_copy_if_set(model, "beta_slow", "rope.scaling.yarn_beta_slow");
    /* gpt-oss was first published without this key. */
    const bool usual = strcmp(model->architecture->model_type, "gpt_oss") != 0;
    tn_gguf_put_flag(model, "truncate",
                     tn_field_boolean(&model->keys, "rope.scaling.yarn_truncate", usual));
}

void tn_gguf_write_rotary(tn_gguf_model *model, const char *field) {
    const char *key = "rope.scaling.type";
    const char *type = tn_field_string(&model->keys, key, "linear");
    const char *factor_key =
        tn_field_spelling(&model->keys, "rope.scale_linear", "rope.scaling.factor");
    const double factor = tn_field_real(&model->keys, factor_key, 0, 0, 1e6);
    const bool is_linear = strcmp(type, "linear") == 0;
    const bool is_plain = strcmp(type, "none") == 0 || (is_linear && (factor == 0 || factor == 1));
    const char *fixed = "rope_freqs.weight";
    const bool has_fixed = tn_gguf_find(&model->tensors, "%s", fixed);
    tn_gguf_open_member(model, field, '{');
    tn_gguf_copy_if_set(model, "rope_theta", "rope.freq_base");
    put_rotary_part(model, tn_gguf_read_size(model, "rope.dimension_count", model->head_size));
    if (has_fixed && !is_plain) {
        tn_field_fail(&model->keys, TINE_UNSUPPORTED, key, "cannot be combined with %s", fixed);
    } else if (has_fixed) { /* Llama 3's, worked out: the same factors at any length */
        tn_gguf_put_text(model, "rope_type", "\"longrope\"");
        tn_gguf_put_number(model, "attention_factor", 1);
        copy_factors(model, "short_factor", fixed);
        copy_factors(model, "long_factor", fixed);
    } else if (tn_gguf_find(&model->tensors, "rope_factors_long.weight")) {
        tn_gguf_put_text(model, "rope_type", "\"longrope\"");
        tn_gguf_copy_if_set(model, "attention_factor", "rope.scaling.attn_factor");
        tn_gguf_copy_size(model, "original_max_position_embeddings",
                          "rope.scaling.original_context_length");
        copy_factors(model, "short_factor", "rope_factors_short.weight");
        copy_factors(model, "long_factor", "rope_factors_long.weight");
    } else if (strcmp(type, "yarn") == 0) {
        write_yarn(model);
    } else if (is_linear && !is_plain) {
        tn_gguf_put_text(model, "rope_type", "\"linear\"");
        tn_gguf_put_number(model, "factor", factor);
    } else if (!is_plain) {
        tn_field_fail(&model->keys, TINE_UNSUPPORTED, key,
                      "is \"%.100s\"; supported are none, linear, yarn, and longrope with its "
                      "tensors",
                      type);
    }
    tn_gguf_close_member(model, '}');
}

void tn_gguf_write_sliding_rotary(tn_gguf_model *model) {
    tn_gguf_open_member(model, "sliding_attention", '{');
    tn_gguf_put_number(model, "rope_theta",
                       tn_field_real(&model->keys, "rope.freq_base_swa", 1e4, 1, 1e15));
    tn_gguf_close_member(model, '}');
}

/* The pairs that do not turn come last, and have a huge factor. */
void tn_gguf_write_proportional_rotary(tn_gguf_model *model) {
    float factors[MOST_PAIRS];
    const int32_t pairs = read_factors(factors, model, "rope_freqs.weight");
    int32_t turning = 0;
    for (int32_t i = 0; i < pairs; i++) {
        turning += turning == i && factors[i] == 1;
        if (turning <= i && factors[i] < NEVER_TURNS) {
            tn_gguf_fail_tensor(model, "rope_freqs.weight",
                                "must hold ones, and then only huge numbers");
        }
    }
    tn_gguf_open_member(model, "full_attention", '{');
    tn_gguf_put_text(model, "rope_type", "\"proportional\"");
    tn_gguf_copy_if_set(model, "rope_theta", "rope.freq_base");
    put_rotary_part(model, 2 * turning);
    tn_gguf_close_member(model, '}');
}
