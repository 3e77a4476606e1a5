/* gpt-oss's own: experts as `_blocks` of 32 E2M1 codes, with their `_scales`. */
#include "checkpoint/import/importer.h"
#include "checkpoint/import/modules.h"

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    const bool taken = module->role == TN_ROLE_EXPERT &&
                       !tn_module_is_listed(module, config, "modules_to_not_convert");
    return taken ? TN_MXFP4 : TN_NO_FORMAT;
}

static void import_weight(tn_import *import) {
    if (!tn_import_ends_with(import, "_blocks")) {
        return;
    }
    const tn_tensor *codes = import->codes;
    const int64_t *sizes = codes->shape;
    const int64_t shape[] = {sizes[0], sizes[1], sizes[2], TN_CODE_BLOCK / 2};
    const tn_tensor *scales = tn_import_take(import, "_scales", "U8");
    tn_packed packed;
    if (scales && tn_import_expect_type(import, codes, "U8") &&
        tn_import_expect_shape(import, codes, 4, shape) &&
        tn_import_expect_shape(import, scales, 3, shape) &&
        tn_import_begin(&packed, import, sizes[0], sizes[1],
                        TN_MIN(sizes[2], INT32_MAX) * TN_CODE_BLOCK)) {
        packed.format = TN_MXFP4;
        packed.scales = tn_grid_of(scales, &packed, 1, TN_CODE_BLOCK);
        tn_import_finish(import, "", &packed, sizeof packed);
    }
}

const tn_container tn_mxfp4_container = {"mxfp4", NULL, format_of, import_weight};
