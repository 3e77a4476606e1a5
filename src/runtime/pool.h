/* Hands out the numbers below a limit, of pages or slots. Returned ones are reused before new ones,
 * so that memory is touched only as far as it was ever needed at once. */
#ifndef TN_RUNTIME_POOL_H
#define TN_RUNTIME_POOL_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct tn_pool {
    int32_t *returned;
    int32_t returned_count;
    int32_t reached; /* no number from here on has been out */
    int32_t limit;
} tn_pool;

static inline bool tn_pool_init(tn_pool *pool, int32_t limit) {
    *pool = (tn_pool){.returned = calloc((size_t)limit, sizeof *pool->returned), .limit = limit};
    return pool->returned != NULL;
}

static inline void tn_pool_free(tn_pool *pool) {
    free(pool->returned);
}

static inline int32_t tn_pool_available(const tn_pool *pool) {
    return pool->returned_count + pool->limit - pool->reached;
}

/* What `reached` will be once `count` more are taken. */
static inline int32_t tn_pool_reach_after(const tn_pool *pool, int32_t count) {
    return pool->reached + (count > pool->returned_count ? count - pool->returned_count : 0);
}

/* One must be available. */
static inline int32_t tn_pool_take(tn_pool *pool) {
    return pool->returned_count > 0 ? pool->returned[--pool->returned_count] : pool->reached++;
}

static inline void tn_pool_return(tn_pool *pool, int32_t number) {
    pool->returned[pool->returned_count++] = number;
}

#endif
