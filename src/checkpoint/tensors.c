/* Keeps tensors sorted by name, and their files mapped. */
#include "checkpoint/tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"

enum {
    COMPARED_AT_ONCE = 8 << 20,
};

int32_t tn_tensor_item_bytes(const tn_tensor *tensor) {
    static const struct {
        const char *name;
        int32_t bytes;
    } types[] = {
        {"BF16", 2},        {"F16", 2},         {"F32", 4},     {"U8", 1},      {"I8", 1},
        {"U32", 4},         {"I32", 4},         {"F8_E4M3", 1}, {"F8_E8M0", 1}, {"F8_E5M2", 1},
        {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"BOOL", 1},    {"U16", 2},     {"I16", 2},
        {"U64", 8},         {"I64", 8},         {"F64", 8},     {"C64", 8},
    };
    for (size_t i = 0; i < TN_COUNT(types); i++) {
        if (strcmp(tensor->stored_type, types[i].name) == 0) {
            return types[i].bytes;
        }
    }
    return 0;
}

bool tn_tensor_is_zero(const tn_tensor *tensor) {
    size_t zeros = 0;
    while (zeros < tensor->bytes.length && tensor->bytes.data[zeros] == 0) {
        zeros++;
    }
    return zeros == tensor->bytes.length;
}

tn_shape_text tn_shape_name(const int64_t *shape, int32_t rank) {
    tn_shape_text out = {""};
    for (int32_t i = 0; i < rank; i++) {
        const size_t used = strlen(out.text);
        snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return out;
}

tine_status tn_tensors_map(tn_str *out, tn_tensors *tensors, const char *path, tine_error *error) {
    if (!TN_RESERVE(tensors->mappings, tensors->mapping_capacity, tensors->mapping_count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_file_map(out, path, error));
    tensors->mappings[tensors->mapping_count++] = *out;
    return TINE_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const tn_tensor *)a)->name, ((const tn_tensor *)b)->name);
}

tine_status tn_tensors_sort(tn_tensors *tensors, tine_error *error) {
    if (tensors->count > 0) {
        qsort(tensors->items, tensors->count, sizeof *tensors->items, by_name);
    }
    for (size_t i = 1; i < tensors->count; i++) {
        const tn_tensor *tensor = &tensors->items[i];
        if (by_name(tensor - 1, tensor) == 0) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: tensor %s is also in %s", tensor->file,
                           tensor->name, tensor[-1].file);
        }
    }
    return TINE_OK;
}

tn_tensor *tn_tensors_under(const tn_tensors *tensors, const char *prefix) {
    size_t low = 0;
    size_t high = tensors->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (strcmp(tensors->items[middle].name, prefix) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    const bool found =
        low < tensors->count && strncmp(tensors->items[low].name, prefix, strlen(prefix)) == 0;
    return found ? &tensors->items[low] : NULL;
}

tn_tensor *tn_tensors_find(const tn_tensors *tensors, const char *name) {
    tn_tensor *tensor = tn_tensors_under(tensors, name);
    return tensor && strcmp(tensor->name, name) == 0 ? tensor : NULL;
}

bool tn_tensors_equal(const tn_tensor *a, const tn_tensor *b) {
    bool equal = a->source == b->source && strcmp(a->stored_type, b->stored_type) == 0 &&
                 a->rank == b->rank && memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
                 a->bytes.length == b->bytes.length;
    for (size_t at = 0; equal && at < a->bytes.length; at += COMPARED_AT_ONCE) {
        const size_t length = TN_MIN(a->bytes.length - at, COMPARED_AT_ONCE);
        equal = memcmp(a->bytes.data + at, b->bytes.data + at, length) == 0;
        tn_file_release(a->bytes.data + at, length);
        tn_file_release(b->bytes.data + at, length);
    }
    return equal;
}

void tn_tensors_free(tn_tensors *tensors) {
    for (size_t i = 0; i < tensors->mapping_count; i++) {
        tn_file_unmap(&tensors->mappings[i]);
    }
    free(tensors->mappings);
    free(tensors->items);
    tn_arena_free(&tensors->arena);
    *tensors = (tn_tensors){0};
}
