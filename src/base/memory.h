/* Growing arrays, arenas, whole pages from the system, and small integer helpers. */
#ifndef TN_BASE_MEMORY_H
#define TN_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TN_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define TN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TN_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TN_DIVIDE_UP(value, unit) (((value) + (unit)-1) / (unit))
#define TN_ROUND_UP(value, unit) (TN_DIVIDE_UP(value, unit) * (unit))

/* Makes room for `wanted` items in a heap array, at least doubling it. `array_address` points at
 * the array's pointer. On failure it returns false and leaves the array as it was. */
bool tn_grow(void *array_address, size_t *capacity, size_t wanted, size_t item_size);

#define TN_RESERVE(array, capacity, wanted)                                                        \
    ((size_t)(wanted) <= (capacity) || tn_grow(&(array), &(capacity), (wanted), sizeof *(array)))

/* Many allocations that are freed together. Start from {0}. */
typedef struct tn_arena {
    struct tn_arena_block *blocks;
    char *next;
    size_t left;
    size_t total; /* bytes taken from the heap */
} tn_arena;

/* Zeroed and aligned to 16 bytes; NULL if memory is short. */
void *tn_arena_alloc(tn_arena *arena, size_t count, size_t item_size);

/* A copy with a NUL after it; NULL if memory is short. */
char *tn_arena_copy(tn_arena *arena, const void *bytes, size_t length);
void tn_arena_free(tn_arena *arena);

/* Zeroed address space that becomes resident as it is touched; NULL on failure. `huge` asks for
 * huge pages, which stream faster but become resident 2 MB at a time. */
void *tn_pages_reserve(size_t bytes, bool huge);
void tn_pages_free(void *pages, size_t bytes);

#endif
