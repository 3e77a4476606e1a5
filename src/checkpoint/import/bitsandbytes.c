/* bitsandbytes' NF4 and FP4. Blocks run through the matrix as if it were one row, and each has an
 * `absmax`, which may be quantised in its turn. A tensor of JSON describes the weight. */
#include <math.h>

#include "checkpoint/import/importer.h"
#include "checkpoint/import/modules.h"

enum {
    USUAL_BLOCK = 64,
    NESTED_CODES = 256,
    LONGEST_STATE = 4096,
};

/* The scales of `packed` are `absmax`. If it has `outers`, those are the nested scales. */
typedef struct blocks {
    tn_packed packed;
    int32_t size;
    int32_t nested_size;
    float nested_offset;
    const char *nested_values;
} blocks;

static uint32_t scale_of(const blocks *from, size_t block) {
    const tn_packed *packed = &from->packed;
    if (!from->nested_values) {
        return tn_load_item(packed->scales.bytes.data, block, 4);
    }
    const uint32_t code = tn_load_item(packed->scales.bytes.data, block, 1);
    const uint32_t outer = tn_load_item(packed->outers.bytes.data, block / from->nested_size, 4);
    const float product =
        tn_float_from_bits(tn_load_item(from->nested_values, code, 4)) * tn_float_from_bits(outer);
    return tn_bits_from_float(product + from->nested_offset);
}

static void read_blocks(tn_coded out, const tn_source *source, size_t first_row, size_t rows) {
    const blocks *from = (const blocks *)source;
    const size_t group = (size_t)tn_group_of(from->packed.format);
    const size_t groups = from->packed.columns / group;
    const size_t in_block = from->size / group;
    tn_packed_read_codes(out.codes, &from->packed, first_row, rows);
    for (size_t i = 0; i < rows * groups; i++) {
        out.factors[i] = (tn_factors){.scale = scale_of(from, (first_row * groups + i) / in_block)};
    }
}

/* A group lies within both a block and a row. */
static tn_format format_with(const char *type, int32_t block, int32_t columns) {
    const int32_t group =
        TN_MIN(tn_group_within(block, INT64_MAX), tn_group_within(columns, INT64_MAX));
    return TN_QUANTISED(tn_is_among(type, "nf4") ? TN_CODES_NF4 : TN_CODES_FP4, TN_SCALES_F32,
                        TN_SHIFT_NONE, group);
}

static const char *type_in(const tn_fields *config) {
    return tn_field_among(config, "bnb_4bit_quant_type", "fp4", "nf4, fp4");
}

static void check(const tn_fields *config) {
    type_in(config);
    if (tn_field_boolean(config, "load_in_8bit", false)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "load_in_8bit",
                      "is not supported; of bitsandbytes, only NF4 and FP4 are");
    }
}

static tn_format format_of(const tn_fields *config, const tn_module *module) {
    const bool taken =
        tn_is_inner_linear(module) && !tn_module_is_listed(module, config, "llm_int8_skip_modules");
    return taken ? format_with(type_in(config), USUAL_BLOCK, module->columns) : TN_NO_FORMAT;
}

/* Messages name the tensor as they would a file. */
static tn_fields read_state(const tn_import *import, const char *ending) {
    const tn_tensor *text = tn_import_take(import, ending, "U8");
    tn_fields state = {.file = text ? text->name : "", .failure = import->config->failure};
    if (text &&
        (text->bytes.length > LONGEST_STATE ||
         tn_json_parse(&state.object, &import->tensors->arena, text->bytes, NULL) != TINE_OK ||
         state.object->kind != TN_JSON_OBJECT)) {
        tn_import_fail(import, text, TINE_BAD_FILE, "is not a short JSON object");
        state.object = NULL;
    }
    return state;
}

static const tn_tensor *take_counted(const tn_import *import, const char *ending, const char *type,
                                     int64_t count) {
    const tn_tensor *tensor = tn_import_take(import, ending, type);
    return tensor && tn_import_expect_count(import, tensor, count) ? tensor : NULL;
}

static void check_values(const tn_import *import, tn_codes codes) {
    const tn_tensor *values = take_counted(import, ".quant_map", "F32", 16);
    for (size_t i = 0; values && i < 16; i++) {
        const float value = tn_float_from_bits(tn_load_item(values->bytes.data, i, 4));
        if (!(fabsf(value - tn_code_table(codes)[i]) < 1e-6f)) {
            tn_import_fail(import, values, TINE_UNSUPPORTED, "has other values than its type's");
        }
    }
}

static void take_scales(blocks *to, const tn_import *import, const tn_fields *state) {
    tn_packed *packed = &to->packed;
    const int64_t count = TN_DIVIDE_UP((int64_t)packed->height * packed->columns, to->size);
    const bool nested = tn_field_is_set(state, "nested_blocksize");
    const tn_tensor *scales = take_counted(import, ".absmax", nested ? "U8" : "F32", count);
    packed->scales = (tn_grid){scales ? scales->bytes : (tn_str){0}, .block_columns = to->size};
    if (nested) {
        to->nested_size =
            tn_field_integer(state, "nested_blocksize", TN_REQUIRED, 1, TN_LARGEST_SIZE);
        to->nested_offset = (float)tn_field_real(state, "nested_offset", TN_REQUIRED, -1e30, 1e30);
        const tn_tensor *outers =
            take_counted(import, ".nested_absmax", "F32", TN_DIVIDE_UP(count, to->nested_size));
        const tn_tensor *values = take_counted(import, ".nested_quant_map", "F32", NESTED_CODES);
        if (outers && values) {
            packed->outers.bytes = outers->bytes;
            to->nested_values = values->bytes.data;
        }
    }
}

static void import_weight(tn_import *import) {
    static const char *const endings[] = {".quant_state.bitsandbytes__fp4",
                                          ".quant_state.bitsandbytes__nf4"};
    if (!tn_import_ends_with(import, "") || !tn_import_is_weight(import)) {
        return;
    }
    const bool is_nf4 = tn_import_find(import, endings[1]);
    if (!is_nf4 && !tn_import_find(import, endings[0])) {
        return;
    }
    const tn_fields state = read_state(import, endings[is_nf4]);
    const char *type = tn_field_among(&state, "quant_type", NULL, is_nf4 ? "nf4" : "fp4");
    const tn_json *shape = tn_field_array(&state, "shape", TN_JSON_INTEGER);
    if (!shape || shape->count != 2) {
        tn_field_fail(&state, TINE_UNSUPPORTED, "shape", "must be that of a matrix");
        return;
    }
    blocks made = {.size = tn_field_integer(&state, "blocksize", TN_REQUIRED, 1, TN_LARGEST_SIZE)};
    tn_packed *packed = &made.packed;
    if (!tn_import_begin(packed, import, TN_LONE, shape->items[0].integer,
                         shape->items[1].integer)) {
        return;
    }
    /* The bytes may be stored under any dtype. */
    if (packed->codes.length != (size_t)packed->height * packed->columns / 2) {
        tn_import_fail(import, import->codes, TINE_BAD_FILE,
                       "has %zu bytes, but its quant_state says that it is [%d, %d]",
                       packed->codes.length, packed->height, packed->columns);
    }
    packed->source.read_codes = read_blocks;
    packed->layout = TN_LAYOUT_HIGH_FIRST;
    packed->format = format_with(type, made.size, packed->columns);
    check_values(import, tn_codes_of(packed->format));
    take_scales(&made, import, &state);
    tn_import_finish(import, "", packed, sizeof made);
}

const tn_container tn_bitsandbytes_container = {"bitsandbytes", check, format_of, import_weight};
