/* Keeps tensors sorted by name, and their files mapped. */
#include "checkpoint/tensors.h"

#include <stdlib.h>

#include "base/file.h"

enum {
    COMPARED_AT_ONCE = 8 << 20,
};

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
