/* The header of one GGUF file: its metadata and its list of tensors. */
#ifndef TN_GGUF_HEADER_H
#define TN_GGUF_HEADER_H

#include "checkpoint/fields.h"
#include "checkpoint/tensors.h"

/* It borrows the mapped file and its path. */
typedef struct tn_gguf_header {
    const char *path;
    tn_str file;
    uint64_t key_count;
    uint64_t tensor_count;
    size_t tensors_at;
} tn_gguf_header;

/* Checks that the metadata is whole. Allocates nothing. */
tine_status tn_gguf_header_read(tn_gguf_header *out, tn_str file, const char *path,
                                tine_error *error);

/* The keys that start with `prefix`, without it. They live in `arena`. */
tn_fields tn_gguf_fields(const tn_gguf_header *header, const char *prefix, tn_arena *arena,
                         tine_error *failure);

/* A tensor as it is stored. Its shape is in transformers' order, with the columns last. */
typedef struct tn_gguf_tensor {
    const char *name;
    const char *file;
    const struct tn_gguf_type *type;
    int32_t rank;
    int64_t shape[4];
    tn_str bytes;
} tn_gguf_tensor;

/* Start from {0}; free `items`. */
typedef struct tn_gguf_tensors {
    tn_gguf_tensor *items;
    size_t count;
    size_t capacity;
} tn_gguf_tensors;

/* Appends the file's tensors, with their names in `arena`. */
tine_status tn_gguf_list_tensors(tn_gguf_tensors *out, const tn_gguf_header *header,
                                 tn_arena *arena, tine_error *error);

/* Sorts them by name, for tn_gguf_find, and refuses a name that is there twice. */
tine_status tn_gguf_sort(tn_gguf_tensors *tensors, tine_error *error);
TN_PRINTF(2)
const tn_gguf_tensor *tn_gguf_find(const tn_gguf_tensors *tensors, const char *format, ...);

#endif
