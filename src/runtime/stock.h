/* Hands out the numbers below a limit, of pages or slots. Returned ones are reused before new ones,
 * so that memory is touched only as far as it was ever needed at once. */
#ifndef TN_RUNTIME_STOCK_H
#define TN_RUNTIME_STOCK_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct tn_stock {
    int32_t *returned;
    int32_t returned_count;
    int32_t reached; /* no number from here on has been out */
    int32_t limit;
} tn_stock;

static inline bool tn_stock_init(tn_stock *stock, int32_t limit) {
    *stock = (tn_stock){.returned = calloc((size_t)limit, sizeof *stock->returned), .limit = limit};
    return stock->returned != NULL;
}

static inline void tn_stock_free(tn_stock *stock) {
    free(stock->returned);
}

static inline int32_t tn_stock_available(const tn_stock *stock) {
    return stock->returned_count + stock->limit - stock->reached;
}

/* What `reached` will be once `count` more are taken. */
static inline int32_t tn_stock_reach_after(const tn_stock *stock, int32_t count) {
    return stock->reached + (count > stock->returned_count ? count - stock->returned_count : 0);
}

/* One must be available. */
static inline int32_t tn_stock_take(tn_stock *stock) {
    return stock->returned_count > 0 ? stock->returned[--stock->returned_count] : stock->reached++;
}

static inline void tn_stock_return(tn_stock *stock, int32_t number) {
    stock->returned[stock->returned_count++] = number;
}

#endif
