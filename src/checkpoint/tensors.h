/* The tensors of a checkpoint, by name, whatever container they came from. */
#ifndef TN_CHECKPOINT_TENSORS_H
#define TN_CHECKPOINT_TENSORS_H

#include "base/memory.h"
#include "base/text.h"
#include "format/weight.h"

#define TN_MAX_RANK 8

typedef struct tn_tensor {
    const char *name;
    const char *file;
    const char *stored_type; /* as the container names it */
    tn_format format;        /* TN_NO_FORMAT if Tine has none for the type */
    int32_t rank;
    int64_t shape[TN_MAX_RANK];
    tn_str bytes; /* in the mapped file */
    /* An importer puts one such tensor, of the weight's own name and shape, in place of those that
     * hold it. Its rows run through all sizes but the last, and it has no `bytes`. A matrix is then
     * [out, in], even in a family that stores its floats the other way round. */
    const tn_source *source;
    bool has_offset; /* a norm's weight, with the 1 added that its family would add */
    bool accounted_for;
} tn_tensor;

/* Of a safetensors dtype; 0 if it is unknown, or smaller than a byte. */
int32_t tn_tensor_item_bytes(const tn_tensor *tensor);

/* The items of a tensor whose dtype has such a size. */
static inline int64_t tn_tensor_count(const tn_tensor *tensor) {
    return (int64_t)tensor->bytes.length / TN_MAX(tn_tensor_item_bytes(tensor), 1);
}

bool tn_tensor_is_zero(const tn_tensor *tensor);

typedef struct tn_shape_text {
    char text[24 * TN_MAX_RANK];
} tn_shape_text;

/* Such as "3, 4". */
tn_shape_text tn_shape_name(const int64_t *shape, int32_t rank);

/* Start from {0}. */
typedef struct tn_tensors {
    tn_arena arena;
    tn_tensor *items; /* by name, once sorted */
    size_t count;
    size_t capacity;
    tn_str *mappings;
    size_t mapping_count;
    size_t mapping_capacity;
} tn_tensors;

/* Maps a file for as long as the tensors live. */
tine_status tn_tensors_map(tn_str *out, tn_tensors *tensors, const char *path, tine_error *error);

/* Called once all are added. Refuses a name that is there twice. */
tine_status tn_tensors_sort(tn_tensors *tensors, tine_error *error);

/* The first tensor whose name starts with `prefix`; the others follow it. NULL if none does. */
tn_tensor *tn_tensors_under(const tn_tensors *tensors, const char *prefix);
tn_tensor *tn_tensors_find(const tn_tensors *tensors, const char *name);

/* Whether two hold the same type, shape and bytes. Neither stays resident. Tensors with a source
 * are equal only if it is the same one. */
bool tn_tensors_equal(const tn_tensor *a, const tn_tensor *b);
void tn_tensors_free(tn_tensors *tensors);

#endif
