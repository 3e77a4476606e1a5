/* Made-up routing for trials of an experts op: seeded, and skewed as a trained router's is. */
#ifndef TN_TUNE_ROUTES_H
#define TN_TUNE_ROUTES_H

#include "base/memory.h"
#include "program/program.h"

typedef struct tn_routes {
    const tn_experts *experts;
    int32_t rows;
    int32_t reached; /* of the routed experts */
    int32_t *picks;  /* [rows, top_k], each below `reached` */
    int32_t *order;  /* the routed experts, shuffled */
    float *scores;   /* [rows, routed + shared] */
} tn_routes;

/* The routed experts that `rows` reach when they pick among `pool` of them, at least top_k. */
int32_t tn_experts_reached(const tn_experts *experts, int32_t rows, int32_t pool);

bool tn_draw_routes(tn_routes *out, tn_arena *arena, const tn_experts *experts, int32_t rows,
                    int32_t pool);

/* Whether the next turn reaches none of the last one's experts. */
static inline bool tn_routes_can_move(const tn_routes *routes) {
    return routes->reached > 0 && 2 * routes->reached <= routes->experts->routed;
}

/* Scores that make the rows take their routes. Every turn is the same work, on other experts. */
const float *tn_scores_of_turn(const tn_routes *routes, int32_t turn);

#endif
