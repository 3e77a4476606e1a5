/* Growing arrays, arenas and whole pages. */
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ARENA_ALIGNMENT = 16,
    SMALLEST_BLOCK = 4096,
    LARGEST_BLOCK = 1 << 20,
    HUGE_PAGE = 2 << 20,
};

struct tn_arena_block {
    struct tn_arena_block *previous;
    _Alignas(ARENA_ALIGNMENT) char bytes[];
};

bool tn_grow(void *array_address, size_t *capacity, size_t wanted, size_t item_size) {
    if (wanted <= *capacity) {
        return true;
    }
    const size_t count = TN_MAX(wanted, TN_MAX(*capacity * 2, 8));
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, item_size, &bytes)) {
        return false;
    }
    void *array = NULL;
    memcpy(&array, array_address, sizeof array);
    array = realloc(array, bytes);
    if (!array) {
        return false;
    }
    memcpy(array_address, &array, sizeof array);
    *capacity = count;
    return true;
}

void *tn_arena_alloc(tn_arena *arena, size_t count, size_t item_size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, item_size, &bytes) || bytes > SIZE_MAX / 2) {
        return NULL;
    }
    bytes = TN_ROUND_UP(TN_MAX(bytes, 1), ARENA_ALIGNMENT);
    if (bytes > arena->left) {
        const size_t usual = TN_MIN(TN_MAX(arena->total, SMALLEST_BLOCK), LARGEST_BLOCK);
        const size_t block_bytes = TN_MAX(bytes, usual);
        struct tn_arena_block *block = calloc(1, sizeof *block + block_bytes);
        if (!block) {
            return NULL;
        }
        block->previous = arena->blocks;
        arena->blocks = block;
        arena->total += block_bytes;
        if (bytes >= usual) {
            return block->bytes; /* keep filling the block before it */
        }
        arena->next = block->bytes;
        arena->left = block_bytes;
    }
    void *result = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return result;
}

char *tn_arena_copy(tn_arena *arena, const void *bytes, size_t length) {
    char *copy = tn_arena_alloc(arena, length + 1, 1);
    if (copy && length > 0) {
        memcpy(copy, bytes, length);
    }
    return copy;
}

void tn_arena_free(tn_arena *arena) {
    while (arena->blocks) {
        struct tn_arena_block *block = arena->blocks;
        arena->blocks = block->previous;
        free(block);
    }
    *arena = (tn_arena){0};
}

static size_t whole_pages(size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return TN_ROUND_UP(TN_MAX(bytes, 1), page);
}

void *tn_pages_reserve(size_t bytes, bool huge) {
    bytes = whole_pages(bytes);
    const size_t slack = huge ? HUGE_PAGE : 0;
    char *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        return NULL;
    }
    if (huge) { /* a huge page needs an aligned address */
        const size_t before = -(uintptr_t)start % HUGE_PAGE;
        munmap(start, before);
        munmap(start + before + bytes, slack - before);
        start += before;
    }
    madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return start;
}

void tn_pages_free(void *pages, size_t bytes) {
    if (pages) {
        munmap(pages, whole_pages(bytes));
    }
}
