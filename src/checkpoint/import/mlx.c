/* MLX: `weight` is words of codes, with `scales` and perhaps `biases` for each group. mlx-lm also
 * renames and reshapes some tensors of any model that it converts. */
#include <stdio.h>

#include "checkpoint/import/importer.h"
#include "checkpoint/import/modules.h"

/* MLX's global scale is the largest weight: the product of the largest E4M3 and E2M1. */
#define GLOBAL_SCALE_DIVISOR (448.0f * 6.0f)

static tn_format affine_format(const tn_fields *fields, tn_format floats) {
    const int32_t bits = tn_field_integer(fields, "bits", 4, 1, INT32_MAX);
    const int32_t group = tn_field_integer(fields, "group_size", 64, 1, INT32_MAX);
    if (tn_integer_codes(bits) == TN_CODES_COUNT) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "bits", "is %d; supported are 2 to 6, and 8", bits);
    } else if (group != 32 && group != 64 && group != 128) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "group_size", "is %d; supported are 32, 64 and 128",
                      group);
    } else {
        return TN_QUANTISED(tn_integer_codes(bits), tn_float_scales(floats), TN_SHIFT_OFFSET,
                            group);
    }
    return TN_NO_FORMAT;
}

static tn_format read_format(const tn_fields *fields, tn_format floats) {
    const char *mode = tn_field_among(fields, "mode", "affine", "affine, mxfp4, mxfp8, nvfp4");
    return tn_is_among(mode, "mxfp4") ? TN_MXFP4
           : tn_is_among(mode, "mxfp8")
               ? TN_QUANTISED(TN_CODES_E4M3, TN_SCALES_E8M0, TN_SHIFT_NONE, 32)
           : tn_is_among(mode, "nvfp4") ? TN_NVFP4
                                        : affine_format(fields, floats);
}

/* A module's own member of the config is its settings, or whether it is quantised at all. */
static tn_format format_under(const tn_fields *config, const char *key, tn_format floats) {
    const tn_json *own = key ? tn_json_get(config->object, key) : NULL;
    if (!own || own->kind == TN_JSON_BOOLEAN) {
        return !own || own->boolean ? read_format(config, floats) : TN_NO_FORMAT;
    }
    const tn_fields fields = tn_field_object(config, key);
    return read_format(&fields, floats);
}

static void check(const tn_fields *config) {
    read_format(config, TN_F32);
}

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    const tn_format format = format_under(config, tn_module_key(module, config), module->floats);
    return format != TN_NO_FORMAT && module->columns % tn_group_of(format) == 0 ? format
                                                                                : TN_NO_FORMAT;
}

static void import_weight(tn_import *import) {
    if (!tn_import_ends_with(import, ".weight") || strcmp(import->codes->stored_type, "U32") != 0) {
        return;
    }
    const tn_tensor *found = tn_import_find(import, ".scales");
    const tn_format format =
        format_under(import->config, import->stem, found ? found->format : TN_F32);
    if (format == TN_NO_FORMAT) {
        return;
    }
    const bool affine = tn_shift_of(format) == TN_SHIFT_OFFSET;
    const int32_t group = tn_group_of(format);
    const tn_tensor *scales = tn_import_take(import, ".scales", affine ? TN_FLOAT_TYPES : "U8");
    tn_packed packed;
    if (!scales || !tn_import_begin_rows(&packed, import, tn_code_bits(tn_codes_of(format)))) {
        return;
    }
    const int32_t groups = tn_groups_in(format, packed.columns);
    tn_import_expect_beside(import, scales, packed.height, groups);
    packed.format = format;
    packed.scales = tn_grid_of(scales, &packed, 1, group);
    const tn_tensor *biases =
        affine ? tn_import_take(import, ".biases", scales->stored_type) : NULL;
    if (biases && tn_import_expect_beside(import, biases, packed.height, groups)) {
        packed.shifts = tn_grid_of(biases, &packed, 1, group);
    }
    if (format == TN_NVFP4 && tn_import_find(import, ".global_scale")) {
        tn_import_outers(&packed, import, ".global_scale", GLOBAL_SCALE_DIVISOR);
    }
    tn_import_finish(import, ".weight", &packed, sizeof packed);
}

const tn_container tn_mlx_container = {"mlx", check, format_of, import_weight};

static bool rename_experts(tn_tensor *tensor, tn_arena *arena) {
    static const char *const stacks[] = {".switch_mlp.", ".experts.switch_glu."};
    for (size_t i = 0; i < TN_COUNT(stacks); i++) {
        const char *at = strstr(tensor->name, stacks[i]);
        if (at) {
            const size_t size = strlen(tensor->name) + 1;
            char *name = tn_arena_alloc(arena, size, 1);
            if (!name) {
                return false;
            }
            snprintf(name, size, "%.*s.experts.%s", (int)(at - tensor->name), tensor->name,
                     at + strlen(stacks[i]));
            tensor->name = name;
        }
    }
    return true;
}

void tn_undo_mlx_conventions(tn_tensors *tensors, tine_error *failure) {
    bool moved_taps = false;
    for (size_t i = 0; i < tensors->count; i++) {
        tn_tensor *tensor = &tensors->items[i];
        if (!rename_experts(tensor, &tensors->arena)) {
            (void)TN_FAIL_MEMORY(failure);
            return;
        }
        if (tn_str_ends_with(tn_str_of(tensor->name), tn_str_of("linear_attn.conv1d.weight")) &&
            tensor->rank == 3 && tensor->shape[1] > 1 && tensor->shape[2] == 1) {
            tensor->shape[2] = tensor->shape[1];
            tensor->shape[1] = 1;
            moved_taps = true;
        }
    }
    /* mlx-lm adds the hybrid Qwens' 1 to their norms as it moves the taps, and that is also how it
     * knows that it has. */
    for (size_t i = 0; moved_taps && i < tensors->count; i++) {
        tn_tensor *tensor = &tensors->items[i];
        tensor->has_offset = tn_str_ends_with(tn_str_of(tensor->name), tn_str_of("norm.weight"));
    }
    tn_tensors_sort(tensors, failure);
}
