/* NVIDIA's ModelOpt: NVFP4 and FP8, or each in some layers. */
#include "checkpoint/import/modules.h"
#include "checkpoint/import/scaled.h"

#define FP4_NAMES "NVFP4, W4A16_NVFP4"
#define FP8_NAMES "FP8, FP8_PER_CHANNEL_PER_TOKEN"

static tn_format named_format(const tn_fields *fields) {
    const char *name =
        tn_field_among(fields, "quant_algo", "", FP4_NAMES ", " FP8_NAMES ", MIXED_PRECISION");
    return tn_is_among(name, FP4_NAMES) ? TN_NVFP4
           : tn_is_among(name, FP8_NAMES)
               ? TN_QUANTISED(TN_CODES_E4M3, TN_SCALES_F32, TN_SHIFT_NONE, 128)
               : TN_NO_FORMAT;
}

static void check(const tn_fields *config) {
    named_format(config);
    const tn_fields layers = tn_field_object(config, "quantized_layers");
    for (uint32_t i = 0; layers.object && i < layers.object->count; i++) {
        const tn_fields own = tn_field_object(&layers, layers.object->keys[i].data);
        named_format(&own);
    }
}

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    const tn_fields layers = tn_field_object(config, "quantized_layers");
    const char *key = tn_module_key(module, &layers);
    if (key) {
        const tn_fields own = tn_field_object(&layers, key);
        return named_format(&own);
    }
    const bool taken = (tn_is_inner_linear(module) || module->role == TN_ROLE_HEAD) &&
                       !tn_module_is_listed(module, config,
                                            tn_field_spelling(config, "exclude_modules", "ignore"));
    return taken ? named_format(config) : TN_NO_FORMAT;
}

static void import_weight(tn_import *import) {
    if (tn_import_ends_with(import, "")) {
        tn_import_fp8(import, &(tn_blocks){0});
        tn_import_fp4(import, "_scale_2", 1);
    }
}

const tn_container tn_modelopt_container = {"modelopt", check, format_of, import_weight};
