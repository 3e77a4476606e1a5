/* What the name of a GGUF file tells: NAME.gguf, or NAME-00002-of-00005.gguf for one of a set. */
#ifndef TN_BASE_GGUF_NAME_H
#define TN_BASE_GGUF_NAME_H

#include "base/file.h"

typedef struct tn_gguf_name {
    tn_str stem;    /* the path up to the end of NAME */
    int32_t number; /* from 1 */
    int32_t count;
    bool numbered;
} tn_gguf_name;

static inline bool tn_is_gguf_name(const char *path) {
    return tn_str_ends_with(tn_str_of(path), tn_str_of(".gguf"));
}

/* For a path that passes that test. */
tn_gguf_name tn_gguf_name_of(const char *path);

/* The path of the file with this number in the same set. */
tn_path tn_gguf_sibling(tn_gguf_name name, int32_t number);

#endif
