/* Offers tensors to a container, and checks those that it takes. */
#include "checkpoint/import/importer.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum {
    LONGEST_NAME = 512,
    LARGEST_GROUP = 128,
};

/* Tine does not round activations and KV as the quantiser meant, so their scales have no use. */
static bool is_of_activations(const char *name) {
    const char *dot = strrchr(name, '.');
    return tn_str_ends_with(tn_str_of(name), tn_str_of("activation_scale")) ||
           (dot &&
            tn_is_among(dot + 1, "input_scale, input_zero_point, input_global_scale, "
                                 "output_scale, output_zero_point, q_scale, k_scale, v_scale, "
                                 "kv_scale, prob_scale, k_zero_point, v_zero_point"));
}

void tn_import_all(tn_tensors *tensors, const tn_container *container, const tn_fields *config) {
    const char **names = (const char **)calloc(tensors->count + 1, sizeof *names);
    if (!names) {
        (void)TN_FAIL_MEMORY(config->failure);
        return;
    }
    for (size_t i = 0; i < tensors->count && config->failure->status == TINE_OK; i++) {
        tn_tensor *tensor = &tensors->items[i];
        tensor->accounted_for = tensor->accounted_for || is_of_activations(tensor->name);
        if (!tensor->accounted_for) {
            container->import(&(tn_import){tensors, config, tensor, .renamed = &names[i]});
        }
    }
    if (config->failure->status == TINE_OK) {
        for (size_t i = 0; i < tensors->count; i++) {
            tensors->items[i].name = names[i] ? names[i] : tensors->items[i].name;
        }
        tn_tensors_sort(tensors, config->failure);
    }
    free((void *)names);
}

bool tn_is_among(const char *word, const char *words) {
    const size_t length = strlen(word);
    for (const char *at = words; *at; at += strspn(at, ", ")) {
        const size_t own = strcspn(at, ",");
        if (own == length && strncasecmp(at, word, length) == 0) {
            return true;
        }
        at += own;
    }
    return false;
}

const char *tn_field_among(const tn_fields *fields, const char *key, const char *fallback,
                           const char *words) {
    const char *word = tn_field_string(fields, key, fallback);
    if (word != fallback && !tn_is_among(word, words)) {
        tn_field_fail(fields, TINE_UNSUPPORTED, key,
                      "\"%.100s\" is not supported; those that are: %s", word, words);
    }
    return word;
}

tn_codes tn_integer_codes(int64_t bits) {
    return bits == 8                ? TN_CODES_UINT8
           : bits >= 2 && bits <= 6 ? (tn_codes)(TN_CODES_UINT2 + bits - 2)
                                    : TN_CODES_COUNT;
}

int32_t tn_group_within(int64_t block, int64_t columns) {
    int32_t group = LARGEST_GROUP;
    while (block < columns && group >= TN_SMALLEST_GROUP && block % group != 0) {
        group /= 2;
    }
    return group >= TN_SMALLEST_GROUP ? group : 0;
}

tn_scales tn_float_scales(tn_format format) {
    return format == TN_F16 ? TN_SCALES_F16 : format == TN_BF16 ? TN_SCALES_BF16 : TN_SCALES_F32;
}

void tn_import_fail(const tn_import *import, const tn_tensor *tensor, tine_status status,
                    const char *format, ...) {
    if (tn_import_failed(import)) {
        return;
    }
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    tn_error_set(import->config->failure, status, "%s: tensor %.200s %s", tensor->file,
                 tensor->name, cause);
}

bool tn_import_ends_with(tn_import *import, const char *ending) {
    const tn_str name = tn_str_of(import->codes->name);
    if (name.length >= sizeof import->stem || !tn_str_ends_with(name, tn_str_of(ending))) {
        return false;
    }
    const size_t length = name.length - strlen(ending);
    memcpy(import->stem, name.data, length);
    import->stem[length] = '\0';
    return true;
}

bool tn_import_is_weight(const tn_import *import) {
    const tn_str stem = tn_str_of(import->stem);
    return tn_str_ends_with(stem, tn_str_of(".weight")) ||
           tn_str_ends_with(stem, tn_str_of("_proj"));
}

static const char *name_with(char out[LONGEST_NAME], const tn_import *import, const char *ending) {
    snprintf(out, LONGEST_NAME, "%s%s", import->stem, ending);
    return out;
}

tn_tensor *tn_import_find(const tn_import *import, const char *ending) {
    char name[LONGEST_NAME];
    return tn_tensors_find(import->tensors, name_with(name, import, ending));
}

const tn_tensor *tn_import_take(const tn_import *import, const char *ending, const char *types) {
    tn_tensor *tensor = tn_import_find(import, ending);
    if (!tensor) {
        char name[LONGEST_NAME];
        tn_import_fail(import, import->codes, TINE_BAD_FILE, "needs %s, which is missing",
                       name_with(name, import, ending));
        return NULL;
    }
    tensor->accounted_for = true;
    return tn_import_expect_type(import, tensor, types) ? tensor : NULL;
}

bool tn_import_expect_type(const tn_import *import, const tn_tensor *tensor, const char *types) {
    if (!tn_is_among(tensor->stored_type, types) || !tn_tensor_item_bytes(tensor)) {
        tn_import_fail(import, tensor, TINE_UNSUPPORTED, "has dtype %.40s, and not %s",
                       tensor->stored_type, types);
    }
    return !tn_import_failed(import);
}

bool tn_import_expect_shape(const tn_import *import, const tn_tensor *tensor, int32_t rank,
                            const int64_t *shape) {
    if (tensor->rank != rank || memcmp(tensor->shape, shape, rank * sizeof *shape) != 0) {
        tn_import_fail(import, tensor, TINE_BAD_FILE,
                       "has shape [%s], but its quantisation and its other tensors call for [%s]",
                       tn_shape_name(tensor->shape, tensor->rank).text,
                       tn_shape_name(shape, rank).text);
    }
    return !tn_import_failed(import);
}

bool tn_import_expect_count(const tn_import *import, const tn_tensor *tensor, int64_t count) {
    return tn_tensor_count(tensor) == count ? !tn_import_failed(import)
                                            : tn_import_expect_shape(import, tensor, 1, &count);
}

bool tn_import_begin(tn_packed *out, const tn_import *import, int64_t matrices, int64_t height,
                     int64_t columns) {
    const int64_t count = matrices == TN_LONE ? 1 : matrices;
    if (TN_MIN(count, TN_MIN(height, columns)) < 1 ||
        TN_MAX(count, TN_MAX(height, columns)) > TN_LARGEST_SIZE) {
        tn_import_fail(import, import->codes, TINE_BAD_FILE, "is empty, or too large a matrix");
    } else if (columns % TN_CODE_BLOCK != 0) {
        tn_import_fail(import, import->codes, TINE_UNSUPPORTED,
                       "has rows of %" PRId64 " weights; a quantised row needs a multiple of %d",
                       columns, TN_CODE_BLOCK);
    }
    *out = (tn_packed){
        .source = {.read_codes = tn_packed_read, .release = tn_packed_release},
        .stacked = matrices != TN_LONE,
        .matrices = (int32_t)count,
        .height = (int32_t)height,
        .columns = (int32_t)columns,
        .codes = import->codes->bytes,
    };
    return !tn_import_failed(import);
}

bool tn_import_begin_rows(tn_packed *out, const tn_import *import, int32_t bits) {
    const tn_tensor *codes = import->codes;
    const int64_t *last = codes->shape + (codes->rank == 3 ? 2 : 1);
    const int64_t row_bits = TN_MIN(*last, INT32_MAX) * 8 * tn_tensor_item_bytes(codes);
    if ((codes->rank != 2 && codes->rank != 3) || row_bits % bits != 0) {
        tn_import_fail(import, codes, TINE_BAD_FILE,
                       "has shape [%s], which is no matrix of %d-bit codes",
                       tn_shape_name(codes->shape, codes->rank).text, bits);
    }
    return tn_import_begin(out, import, codes->rank == 3 ? codes->shape[0] : TN_LONE, last[-1],
                           row_bits / bits);
}

bool tn_import_expect_beside(const tn_import *import, const tn_tensor *tensor, int64_t height,
                             int64_t width) {
    const int32_t rank = import->codes->rank == 2 ? 2 : 3;
    const int64_t shape[] = {import->codes->shape[0], height, width};
    return tn_import_expect_shape(import, tensor, rank, shape + 3 - rank);
}

tn_grid tn_grid_of(const tn_tensor *tensor, const tn_packed *packed, int32_t block_rows,
                   int32_t block_columns) {
    return (tn_grid){
        .bytes = tensor->bytes,
        .item_bytes = tn_tensor_item_bytes(tensor),
        .block_rows = block_rows,
        .block_columns = block_columns,
        .matrix_step = tn_tensor_count(tensor) / packed->matrices,
        .row_step = TN_DIVIDE_UP(packed->columns, block_columns),
        .column_step = 1,
    };
}

void tn_import_outers(tn_packed *packed, const tn_import *import, const char *ending,
                      float divisor) {
    const tn_tensor *outers = tn_import_take(import, ending, "F32");
    if (outers && tn_import_expect_count(import, outers, packed->matrices)) {
        packed->outers = tn_grid_of(outers, packed, packed->height, packed->columns);
        packed->outer_divisor = divisor;
    }
}

/* A counting sort. `filled` is zeroed, and has a number for each group. */
static void sort_columns(int32_t *order, int32_t *filled, const tn_import *import,
                         const tn_tensor *groups, const tn_packed *packed) {
    const int32_t size = packed->scales.block_columns;
    const int32_t count = TN_DIVIDE_UP(packed->columns, size);
    for (int32_t column = 0; column < packed->columns; column++) {
        const int32_t group = (int32_t)tn_load_item(groups->bytes.data, column, 4);
        if (group < 0 || group >= count) {
            tn_import_fail(import, groups, TINE_BAD_FILE,
                           "puts column %d in group %d, but there are %d groups", column, group,
                           count);
            return;
        }
        const int32_t place = group * size + filled[group]++;
        if (filled[group] > size || place >= packed->columns) {
            tn_import_fail(import, groups, TINE_BAD_FILE,
                           "puts too many columns in group %d, for groups of %d", group, size);
            return;
        }
        order[place] = column;
    }
}

void tn_import_order(tn_packed *packed, const tn_import *import, const char *ending) {
    const tn_tensor *groups =
        tn_import_find(import, ending) ? tn_import_take(import, ending, "I32") : NULL;
    if (!groups || !tn_import_expect_count(import, groups, packed->columns)) {
        return;
    }
    const int32_t size = packed->scales.block_columns;
    bool trivial = true;
    for (int32_t first = 0, group = 0; trivial && first < packed->columns; first += size, group++) {
        for (int32_t column = first; column < TN_MIN(first + size, packed->columns); column++) {
            trivial &= tn_load_item(groups->bytes.data, column, 4) == (uint32_t)group;
        }
    }
    if (!trivial) {
        const size_t count = packed->columns + TN_DIVIDE_UP(packed->columns, size);
        int32_t *order = tn_arena_alloc(&import->tensors->arena, count, sizeof *order);
        if (!order) {
            (void)TN_FAIL_MEMORY(import->config->failure);
            return;
        }
        sort_columns(order, order + packed->columns, import, groups, packed);
        packed->source.order = order;
    }
    tn_file_release(groups->bytes.data, groups->bytes.length);
}

void tn_import_finish(const tn_import *import, const char *ending, const tn_packed *packed,
                      size_t size) {
    if (!tn_group_of(packed->format)) {
        tn_import_fail(import, import->codes, TINE_UNSUPPORTED,
                       "has groups of %d weights; a group needs a multiple of %d",
                       packed->scales.block_columns, TN_SMALLEST_GROUP);
    }
    if (tn_import_failed(import)) {
        return;
    }
    char name[LONGEST_NAME];
    name_with(name, import, ending);
    tn_arena *arena = &import->tensors->arena;
    tn_source *source = tn_arena_alloc(arena, 1, size);
    *import->renamed = tn_arena_copy(arena, name, strlen(name));
    if (!source || !*import->renamed) {
        (void)TN_FAIL_MEMORY(import->config->failure);
        return;
    }
    tn_tensor *weight = import->codes;
    const int64_t shape[] = {packed->matrices, packed->height, packed->columns};
    weight->rank = 2 + packed->stacked;
    memset(weight->shape, 0, sizeof weight->shape);
    memcpy(weight->shape, shape + !packed->stacked, weight->rank * sizeof *shape);
    weight->format = packed->format;
    weight->bytes = (tn_str){0};
    weight->source = memcpy(source, packed, size);
}
