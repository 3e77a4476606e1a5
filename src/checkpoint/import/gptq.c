/* GPTQ and AWQ: `qweight`, `qzeros` and `scales`, all stored with the outputs along their rows. */
#include "checkpoint/import/importer.h"
#include "checkpoint/import/modules.h"

typedef struct settings {
    int32_t bits; /* 0: the module stays float */
    int32_t group;
    bool symmetric;
    bool act_order;
} settings;

static settings read_settings(const tn_fields *fields, settings usual, bool is_awq) {
    const settings out = {
        tn_field_integer(fields, "bits", usual.bits, 1, INT32_MAX),
        tn_field_integer(fields, "group_size", usual.group, -1, INT32_MAX),
        !is_awq && tn_field_boolean(fields, "sym", usual.symmetric),
        tn_field_boolean(fields, "desc_act", usual.act_order),
    };
    if (out.bits != 4 && (is_awq || (out.bits != 2 && out.bits != 8))) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "bits", "is %d; %s", out.bits,
                      is_awq ? "it must be 4" : "supported are 2, 4 and 8");
    } else if (out.group != -1 && (out.group == 0 || out.group % TN_SMALLEST_GROUP != 0)) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "group_size",
                      "is %d; it must be -1 or a multiple of %d", out.group, TN_SMALLEST_GROUP);
    } else {
        return out;
    }
    return (settings){0};
}

static settings common_settings(const tn_fields *config, bool is_awq) {
    return read_settings(config, (settings){.bits = 4, .group = 128}, is_awq);
}

/* `dynamic` has expressions for keys, after "-:" if they leave modules float, or perhaps "+:". */
static settings settings_of(const tn_fields *config, const tn_module *module, bool is_awq) {
    const settings common = common_settings(config, is_awq);
    const tn_fields dynamic = tn_field_object(config, "dynamic");
    for (uint32_t i = 0; dynamic.object && i < dynamic.object->count; i++) {
        const char *key = dynamic.object->keys[i].data;
        const bool excludes = strncmp(key, "-:", 2) == 0;
        const char *expression = excludes || strncmp(key, "+:", 2) == 0 ? key + 2 : key;
        if (tn_module_matches(module, expression, config, "dynamic")) {
            if (excludes) {
                return (settings){0};
            }
            const tn_fields own = tn_field_object(&dynamic, key);
            return read_settings(&own, common, is_awq);
        }
    }
    return common;
}

static int32_t block_of(settings own, int32_t columns) {
    return own.group < 0 ? columns : TN_MIN(own.group, columns);
}

static tn_format format_with(settings own, tn_format scales, int32_t columns) {
    return TN_QUANTISED(tn_integer_codes(own.bits), tn_float_scales(scales),
                        own.symmetric ? TN_SHIFT_NONE : TN_SHIFT_ZERO,
                        tn_group_within(block_of(own, columns), columns));
}

static tn_format planned_format(const tn_fields *config, const tn_module *module, bool is_awq) {
    const bool taken = tn_is_inner_linear(module) ||
                       (module->role == TN_ROLE_HEAD && tn_field_boolean(config, "lm_head", false));
    const settings own = taken && !tn_module_is_listed(module, config, "modules_to_not_convert")
                             ? settings_of(config, module, is_awq)
                             : (settings){0};
    return own.bits ? format_with(own, TN_F16, module->columns) : TN_NO_FORMAT;
}

static const char *gptq_version(const tn_fields *config) {
    const char *key = tn_field_spelling(config, "format", "checkpoint_format");
    return tn_field_among(config, key, "gptq", "gptq, gptq_v2");
}

/* A word with `value` in the place of each code. */
static uint32_t repeated(uint32_t value, int32_t bits) {
    return value * (UINT32_MAX / ((1u << bits) - 1));
}

/* Symmetric codes are centred whichever version stored their zero points, and some published
 * configs name the wrong one. */
static void check_centred(const tn_import *import, const tn_tensor *zeros, int32_t bits) {
    const uint32_t middle = 1u << (bits - 1);
    const uint32_t first = tn_load_item(zeros->bytes.data, 0, 4);
    bool centred = first == repeated(middle, bits) || first == repeated(middle - 1, bits);
    for (size_t i = 0; i < zeros->bytes.length / 4; i++) {
        centred &= tn_load_item(zeros->bytes.data, i, 4) == first;
    }
    tn_file_release(zeros->bytes.data, zeros->bytes.length);
    if (!centred) {
        tn_import_fail(import, zeros, TINE_BAD_FILE,
                       "has zero points off the middle, but the config says sym");
    }
}

/* AutoGPTQ gives a bias of zeros to a layer that has none. */
static void excuse_empty_bias(const tn_import *import) {
    tn_tensor *bias = tn_import_find(import, ".bias");
    if (bias && tn_tensor_is_zero(bias)) {
        bias->accounted_for = true;
    }
}

static tn_grid transposed_grid(const tn_tensor *tensor, int32_t block) {
    return (tn_grid){tensor->bytes, tn_tensor_item_bytes(tensor),   1, block,
                     .row_step = 1, .column_step = tensor->shape[1]};
}

static void import_weight(tn_import *import, bool is_awq) {
    if (!tn_import_ends_with(import, ".qweight")) {
        return;
    }
    const tn_tensor *codes = import->codes;
    const tn_module module = {.name = import->stem};
    const settings own = settings_of(import->config, &module, is_awq);
    const tn_tensor *scales = tn_import_take(import, ".scales", TN_FLOAT_TYPES);
    const tn_tensor *zeros = tn_import_take(import, ".qzeros", "I32");
    if (!own.bits) {
        tn_import_fail(import, codes, TINE_BAD_FILE, "is quantised, but the config leaves it out");
    }
    if (!own.bits || !scales || !zeros || !tn_import_expect_type(import, codes, "I32") ||
        !tn_import_expect_shape(import, codes, 2, codes->shape)) {
        return;
    }
    const int64_t in_word = 32 / own.bits;
    const int64_t lines = TN_MIN(codes->shape[0], INT32_MAX);
    const int64_t words = TN_MIN(codes->shape[1], INT32_MAX);
    tn_packed packed;
    if (!tn_import_begin(&packed, import, TN_LONE, is_awq ? words * in_word : words,
                         is_awq ? lines : lines * in_word)) {
        return;
    }
    const int32_t block = block_of(own, packed.columns);
    const int64_t groups = TN_DIVIDE_UP(packed.columns, block);
    if (!tn_import_expect_beside(import, scales, groups, packed.height) ||
        !tn_import_expect_beside(import, zeros, groups, TN_DIVIDE_UP(packed.height, in_word))) {
        return;
    }
    packed.format = format_with(own, scales->format, packed.columns);
    packed.layout = is_awq ? TN_LAYOUT_AWQ : TN_LAYOUT_GPTQ;
    packed.scales = transposed_grid(scales, block);
    packed.shifts = transposed_grid(zeros, block);
    if (!is_awq) {
        /* The first version takes 1 from each zero point by subtracting from the whole word. */
        const bool lowered = tn_is_among(gptq_version(import->config), "gptq");
        packed.added_to_zeros = repeated(lowered, own.bits);
        if (own.act_order && groups > 1 &&
            !tn_field_boolean(import->config, "static_groups", false)) {
            tn_import_take(import, ".g_idx", "I32");
        }
        tn_import_order(&packed, import, ".g_idx");
        excuse_empty_bias(import);
    }
    if (own.symmetric) {
        check_centred(import, zeros, own.bits);
    }
    tn_import_finish(import, ".weight", &packed, sizeof packed);
}

static void check_gptq(const tn_fields *config) {
    common_settings(config, false);
    gptq_version(config);
    if (tn_field_boolean(config, "is_marlin_format", false)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "is_marlin_format", "is not supported");
    }
}

static tn_format gptq_format(const tn_fields *config, const tn_module *module) {
    return planned_format(config, module, false);
}

static void import_gptq(tn_import *import) {
    import_weight(import, false);
}

static void check_awq(const tn_fields *config) {
    common_settings(config, true);
    tn_field_among(config, tn_field_spelling(config, "format", "version"), "gemm", "gemm");
    if (tn_is_among(tn_field_string(config, "backend", ""), "llm-awq")) {
        tn_field_fail(config, TINE_UNSUPPORTED, "backend", "\"llm-awq\" is not supported");
    }
}

static tn_format awq_format(const tn_fields *config, const tn_module *module) {
    return planned_format(config, module, true);
}

static void import_awq(tn_import *import) {
    import_weight(import, true);
}

const tn_container tn_gptq_container = {"gptq", check_gptq, gptq_format, import_gptq};
const tn_container tn_awq_container = {"awq", check_awq, awq_format, import_awq};
