/* transformers' FP8: E4M3 with a scale for each block, or for the whole tensor. */
#include "checkpoint/import/modules.h"
#include "checkpoint/import/scaled.h"

static tn_blocks read_blocks(const tn_fields *config) {
    const tn_block block = tn_field_block(config, "weight_block_size");
    return (tn_blocks){{block}, block.rows != 0};
}

static void check(const tn_fields *config) {
    tn_field_among(config, "fmt", "e4m3", "e4m3");
    read_blocks(config);
}

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    if (!tn_is_inner_linear(module) ||
        tn_module_is_listed(module, config, "modules_to_not_convert") ||
        tn_module_is_listed(module, config, "ignored_layers")) {
        return TN_NO_FORMAT;
    }
    const tn_blocks blocks = read_blocks(config);
    const int32_t block = blocks.count ? blocks.of->columns : module->columns;
    const bool powers = tn_is_among(tn_field_string(config, "scale_fmt", ""), "ue8m0");
    return TN_QUANTISED(TN_CODES_E4M3, powers ? TN_SCALES_E8M0 : TN_SCALES_F32, TN_SHIFT_NONE,
                        tn_group_within(block, module->columns));
}

static void import_weight(tn_import *import) {
    const tn_blocks blocks = read_blocks(import->config);
    if (tn_import_ends_with(import, "")) {
        tn_import_fp8(import, &blocks);
    }
}

const tn_container tn_fp8_container = {"fp8", check, format_of, import_weight};
