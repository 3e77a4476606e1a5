/* The public structs that start with their size, and so may grow between releases. */
#ifndef TN_RUNTIME_SIZED_H
#define TN_RUNTIME_SIZED_H

#include "base/memory.h"
#include "base/text.h"

/* Gives the caller's struct, which is `size` bytes, as much of ours as it has room for. */
static inline void tn_sized_export(void *theirs, size_t size, const void *ours, size_t our_size) {
    if (size >= sizeof size) {
        memcpy(theirs, ours, TN_MIN(size, our_size));
        memcpy(theirs, &size, sizeof size);
    }
}

/* Lays the caller's struct over ours, which holds the defaults. */
static inline tine_status tn_sized_import(void *ours, size_t our_size, const void *theirs,
                                          const char *name, tine_error *error) {
    size_t size = 0;
    memcpy(&size, theirs, sizeof size);
    if (size < sizeof size || size > our_size) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the %s has size %zu, and this library's has %zu: start from %s_init", name,
                       size, our_size, name);
    }
    memcpy(ours, theirs, size);
    return TINE_OK;
}

#endif
