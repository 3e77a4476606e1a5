/* compressed-tensors: integers, packed or in bytes, and small floats, by groups of modules. */
#include "checkpoint/import/modules.h"
#include "checkpoint/import/scaled.h"

#define FORMATS                                                                                    \
    "pack-quantized, int-quantized, float-quantized, naive-quantized, nvfp4-pack-quantized, "      \
    "mxfp4-pack-quantized, mxfp8-quantized, mixed-precision, dense"

typedef struct settings {
    tn_codes codes; /* TN_CODES_COUNT: the group leaves weights alone */
    tn_block block; /* with no rows, a scale covers a row or more */
    bool symmetric;
} settings;

static uint32_t count_groups(const tn_fields *config) {
    const tn_fields groups = tn_field_object(config, "config_groups");
    return groups.object ? groups.object->count : 0;
}

static tn_fields group_at(const tn_fields *config, uint32_t index) {
    const tn_fields groups = tn_field_object(config, "config_groups");
    return tn_field_object(&groups, groups.object->keys[index].data);
}

static settings read_settings(const tn_fields *group) {
    const tn_fields weights = tn_field_object(group, "weights");
    if (!weights.object) {
        return (settings){.codes = TN_CODES_COUNT};
    }
    const int32_t bits = tn_field_integer(&weights, "num_bits", 8, 1, INT32_MAX);
    const bool floats = tn_is_among(tn_field_among(&weights, "type", "int", "int, float"), "float");
    const int32_t size = tn_field_integer(&weights, "group_size", -1, -1, TN_LARGEST_SIZE);
    const settings out = {
        .codes = !floats     ? tn_integer_codes(bits)
                 : bits == 4 ? TN_CODES_E2M1
                 : bits == 8 ? TN_CODES_E4M3
                             : TN_CODES_COUNT,
        .block = size > 0 ? (tn_block){1, size} : tn_field_block(&weights, "block_structure"),
        .symmetric = tn_field_boolean(&weights, "symmetric", true),
    };
    if (out.codes == TN_CODES_COUNT) {
        tn_field_fail(&weights, TINE_UNSUPPORTED, "num_bits", "is %d; supported are %s", bits,
                      floats ? "4 and 8" : "2 to 6, and 8");
    } else if (size > 0 && size % TN_SMALLEST_GROUP != 0) {
        tn_field_fail(&weights, TINE_UNSUPPORTED, "group_size",
                      "is %d; it must be a multiple of %d", size, TN_SMALLEST_GROUP);
    } else if (floats && !out.symmetric) {
        tn_field_fail(&weights, TINE_UNSUPPORTED, "symmetric", "must be true for floats");
    } else {
        return out;
    }
    return (settings){.codes = TN_CODES_COUNT};
}

static void check(const tn_fields *config) {
    tn_field_among(config, "format", "dense", FORMATS);
    const tn_fields sparsity = tn_field_object(config, "sparsity_config");
    tn_field_among(&sparsity, "format", "dense", "dense");
    const tn_fields transforms = tn_field_object(config, "transform_config");
    if (count_groups(&transforms) > 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, "transform_config", "is not supported");
    }
    if (count_groups(config) > TN_MAX_BLOCKS) {
        tn_field_fail(config, TINE_UNSUPPORTED, "config_groups", "has more than %d groups",
                      TN_MAX_BLOCKS);
    }
    for (uint32_t i = 0; i < count_groups(config); i++) {
        const tn_fields group = group_at(config, i);
        tn_field_among(&group, "format", "dense", FORMATS);
        read_settings(&group);
    }
}

/* A group that names the module comes before one that names its class. */
static settings settings_of(const tn_fields *config, const tn_module *module) {
    const bool is_linear = tn_is_inner_linear(module) || module->role == TN_ROLE_HEAD;
    const bool is_table = module->role == TN_ROLE_TABLE || module->role == TN_ROLE_TIED;
    const tn_module of_class = {.name = is_linear ? "Linear" : is_table ? "Embedding" : ""};
    const tn_module *const names[] = {module, &of_class};
    for (size_t pass = 0; pass < TN_COUNT(names); pass++) {
        for (uint32_t i = 0; i < count_groups(config); i++) {
            const tn_fields group = group_at(config, i);
            if (tn_module_is_listed(names[pass], &group, "targets")) {
                return read_settings(&group);
            }
        }
    }
    return (settings){.codes = TN_CODES_COUNT};
}

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    const settings own = settings_of(config, module);
    if (own.codes == TN_CODES_COUNT || tn_module_is_listed(module, config, "ignore")) {
        return TN_NO_FORMAT;
    }
    const int32_t block = own.block.rows ? own.block.columns : module->columns;
    if (own.codes == TN_CODES_E2M1) {
        return block == tn_group_of(TN_MXFP4) ? TN_MXFP4 : TN_NVFP4;
    }
    const bool is_mx = own.codes == TN_CODES_E4M3 && own.block.rows == 1 && block == 32;
    return TN_QUANTISED(own.codes, is_mx ? TN_SCALES_E8M0 : tn_float_scales(module->floats),
                        own.symmetric ? TN_SHIFT_NONE : TN_SHIFT_ZERO,
                        tn_group_within(block, module->columns));
}

/* What any of the groups allows. Tensors say for themselves which of those they are in. */
typedef struct allowed {
    tn_blocks blocks;
    bool symmetric_integers;
} allowed;

static allowed read_allowed(const tn_fields *config) {
    allowed out = {0};
    for (uint32_t i = 0; i < count_groups(config); i++) {
        const tn_fields group = group_at(config, i);
        const settings own = read_settings(&group);
        out.blocks.of[out.blocks.count] = own.block;
        out.blocks.count += own.block.rows != 0;
        out.symmetric_integers |= own.symmetric && own.codes <= TN_CODES_UINT8;
    }
    return out;
}

static bool begin_packed(tn_packed *out, tn_codes *codes, const tn_import *import) {
    const tn_tensor *words = import->codes;
    const tn_tensor *shape = tn_import_take(import, "_shape", "I64, I32");
    if (!shape || !tn_import_expect_count(import, shape, words->rank) ||
        !tn_import_begin_rows(out, import, 1)) {
        return false;
    }
    int64_t sizes[3] = {0};
    const size_t item = (size_t)tn_tensor_item_bytes(shape);
    for (int32_t i = 0; i < words->rank; i++) {
        memcpy(&sizes[i], shape->bytes.data + i * item, item);
    }
    const int32_t last = words->rank - 1;
    const int64_t row_bits = out->columns;
    const bool fills = sizes[last] > 0 && row_bits % sizes[last] == 0;
    *codes = tn_integer_codes(fills ? row_bits / sizes[last] : 0);
    if (*codes == TN_CODES_COUNT || memcmp(sizes, words->shape, last * sizeof *sizes) != 0) {
        tn_import_fail(import, shape, TINE_BAD_FILE,
                       "says [%s], which words of shape [%s] do not hold as whole codes",
                       tn_shape_name(sizes, words->rank).text,
                       tn_shape_name(words->shape, words->rank).text);
    }
    return tn_import_begin(out, import, out->stacked ? out->matrices : TN_LONE, out->height,
                           sizes[last]);
}

static void import_zeros(tn_packed *packed, const tn_import *import) {
    const tn_tensor *zeros = tn_import_take(import, "_zero_point", "I8, I32");
    if (!zeros) {
        return;
    }
    const tn_grid *scales = &packed->scales;
    const tn_format format = packed->format;
    if (tn_tensor_item_bytes(zeros) == 1) {
        tn_import_expect_count(import, zeros, scales->matrix_step * packed->matrices);
    } else {
        const int32_t words = TN_DIVIDE_UP(packed->height * tn_code_bits(tn_codes_of(format)), 32);
        tn_import_expect_beside(import, zeros, words, scales->row_step);
    }
    packed->shifts = tn_grid_of(zeros, packed, scales->block_rows, scales->block_columns);
    packed->format =
        TN_QUANTISED(tn_codes_of(format), tn_scales_of(format), TN_SHIFT_ZERO, tn_group_of(format));
}

static void import_integers(tn_import *import, const allowed *rules, bool in_words) {
    tn_packed packed;
    tn_codes codes = TN_CODES_UINT8;
    const bool begun =
        in_words ? begin_packed(&packed, &codes, import) : tn_import_begin_rows(&packed, import, 8);
    if (!begun || !tn_import_scales(&packed, import, "_scale", codes, &rules->blocks)) {
        return;
    }
    packed.layout = in_words ? TN_LAYOUT_ROWS : TN_LAYOUT_SIGNED;
    if (!rules->symmetric_integers || tn_import_find(import, "_zero_point")) {
        import_zeros(&packed, import);
    }
    tn_import_order(&packed, import, "_g_idx");
    tn_import_finish(import, "", &packed, sizeof packed);
}

static void import_weight(tn_import *import) {
    const char *type = import->codes->stored_type;
    const bool is_packed = tn_import_ends_with(import, "_packed");
    if (import->codes->format != TN_NO_FORMAT || (!is_packed && !tn_import_ends_with(import, "")) ||
        !tn_import_is_weight(import)) {
        return;
    }
    const allowed rules = read_allowed(import->config);
    if (strcmp(type, is_packed ? "I32" : "I8") == 0) {
        import_integers(import, &rules, is_packed);
    } else if (is_packed) {
        tn_import_expect_type(import, import->codes, "I32, U8");
        tn_import_fp4(import, "_global_scale", 0);
    } else {
        tn_import_fp8(import, &rules.blocks);
    }
}

const tn_container tn_compressed_container = {"compressed-tensors", check, format_of,
                                              import_weight};
