/* Works out which block each scale covers, and imports weights of small floats. */
#include "checkpoint/import/scaled.h"

tn_block tn_field_block(const tn_fields *fields, const char *key) {
    const tn_json *sizes = tn_field_array(fields, key, TN_JSON_INTEGER);
    if (!sizes) {
        return (tn_block){0};
    }
    const tn_json *items = sizes->items;
    if (sizes->count != 2 || TN_MIN(items[0].integer, items[1].integer) < 1 ||
        TN_MAX(items[0].integer, items[1].integer) > TN_LARGEST_SIZE ||
        items[1].integer % TN_SMALLEST_GROUP != 0) {
        tn_field_fail(fields, TINE_UNSUPPORTED, key, "must be rows, and a multiple of %d columns",
                      TN_SMALLEST_GROUP);
        return (tn_block){0};
    }
    return (tn_block){(int32_t)items[0].integer, (int32_t)items[1].integer};
}

static bool has_blocks_of(const tn_tensor *scales, const tn_packed *packed, tn_block block) {
    const int64_t *last = scales->shape + 1 + packed->stacked;
    return scales->rank == 2 + packed->stacked &&
           last[-1] == TN_DIVIDE_UP(packed->height, block.rows) &&
           last[0] == TN_DIVIDE_UP(packed->columns, block.columns);
}

static tn_block find_block(const tn_import *import, const tn_tensor *scales,
                           const tn_packed *packed, const tn_blocks *blocks) {
    const tn_block row = {1, packed->columns};
    if (tn_tensor_count(scales) == packed->matrices) {
        return (tn_block){packed->height, packed->columns};
    }
    if (!packed->stacked && scales->rank == 1 && scales->shape[0] == packed->height) {
        return row;
    }
    tn_block block = row;
    for (int32_t i = 0; i < blocks->count && !has_blocks_of(scales, packed, block); i++) {
        block = blocks->of[i];
    }
    tn_import_expect_beside(import, scales, TN_DIVIDE_UP(packed->height, block.rows),
                            TN_DIVIDE_UP(packed->columns, block.columns));
    return block;
}

bool tn_import_scales(tn_packed *packed, const tn_import *import, const char *ending,
                      tn_codes codes, const tn_blocks *blocks) {
    const char *types = codes == TN_CODES_E4M3 ? TN_FLOAT_TYPES ", U8, F8_E8M0" : TN_FLOAT_TYPES;
    const tn_tensor *scales = tn_import_take(import, ending, types);
    if (!scales) {
        return false;
    }
    const tn_block block = find_block(import, scales, packed, blocks);
    const tn_scales kind =
        scales->format == TN_NO_FORMAT ? TN_SCALES_E8M0 : tn_float_scales(scales->format);
    packed->scales = tn_grid_of(scales, packed, block.rows, block.columns);
    packed->format =
        TN_QUANTISED(codes, kind, TN_SHIFT_NONE, tn_group_within(block.columns, packed->columns));
    return !tn_import_failed(import);
}

void tn_import_fp8(tn_import *import, const tn_blocks *blocks) {
    if (!tn_import_is_weight(import) || strcmp(import->codes->stored_type, "F8_E4M3") != 0) {
        return;
    }
    /* Despite its name, that one multiplies too. */
    const char *ending = tn_import_find(import, "_scale") ? "_scale" : "_scale_inv";
    tn_packed packed;
    if (tn_import_begin_rows(&packed, import, 8) &&
        tn_import_scales(&packed, import, ending, TN_CODES_E4M3, blocks)) {
        tn_import_finish(import, "", &packed, sizeof packed);
    }
}

void tn_import_fp4(tn_import *import, const char *outer_ending, float outer_divisor) {
    if (!tn_import_is_weight(import) || strcmp(import->codes->stored_type, "U8") != 0) {
        return;
    }
    const tn_tensor *scales = tn_import_take(import, "_scale", "F8_E4M3, U8, F8_E8M0");
    tn_packed packed;
    if (!scales || !tn_import_begin_rows(&packed, import, 4)) {
        return;
    }
    packed.format = strcmp(scales->stored_type, "F8_E4M3") == 0 ? TN_NVFP4 : TN_MXFP4;
    tn_import_expect_beside(import, scales, packed.height,
                            tn_groups_in(packed.format, packed.columns));
    packed.scales = tn_grid_of(scales, &packed, 1, tn_group_of(packed.format));
    if (packed.format == TN_NVFP4) {
        tn_import_outers(&packed, import, outer_ending, outer_divisor);
    }
    tn_import_finish(import, "", &packed, sizeof packed);
}
