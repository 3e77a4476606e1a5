/* Stands between the library and the allocator. */
#include "support/failing_memory.h"

#include <stdbool.h>
#include <stddef.h>

/* The linker's --wrap sends the library's calls to these names. */
void *real_malloc(size_t size) __asm__("__real_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__real_calloc");
void *real_realloc(void *old, size_t size) __asm__("__real_realloc");
void *failing_malloc(size_t size) __asm__("__wrap_malloc");
void *failing_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *failing_realloc(void *old, size_t size) __asm__("__wrap_realloc");

long allocations_left = -1;

static bool fails(void) {
    return allocations_left >= 0 && allocations_left-- == 0;
}

void *failing_malloc(size_t size) {
    return fails() ? NULL : real_malloc(size);
}

void *failing_calloc(size_t count, size_t size) {
    return fails() ? NULL : real_calloc(count, size);
}

void *failing_realloc(void *old, size_t size) {
    return fails() ? NULL : real_realloc(old, size);
}
