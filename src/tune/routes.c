/* Draws the experts that a trial's rows pick, and the scores that make them do so. */
#include "tune/routes.h"

#include <math.h>

enum {
    PICK_SEED = 1,
    ORDER_SEED = 2,
    SCORE_SEED = 3,
};

/* Popularity falls evenly on a log scale, by this factor from the first expert to the last. That
 * makes the first about three times as busy as the mean. */
#define SKEW 16.0
/* Of a picked expert's score. Scores are otherwise between -1 and 1. */
#define LEAD 4.0f

/* A place in the order of popularity. */
static int32_t draw_rank(uint64_t route, int32_t pool) {
    const double uniform = ldexp((double)(tn_random(PICK_SEED, route) >> 32), -32);
    return (int32_t)(pool * -log(1 - uniform * (1 - 1 / SKEW)) / log(SKEW));
}

/* Numbers the experts in the order in which they are first reached. `picks` may be NULL. */
static int32_t draw_picks(int32_t *picks, int32_t top_k, int32_t rows, int32_t pool) {
    int32_t numbers[TN_MAX_EXPERTS];
    int32_t rows_until[TN_MAX_EXPERTS] = {0}; /* the last one that picked it, counted from 1 */
    int32_t reached = 0;
    for (int32_t route = 0; route < rows * top_k; route++) {
        const int32_t row = route / top_k + 1;
        int32_t rank = draw_rank(route, pool);
        while (rows_until[rank] == row) {
            rank = (rank + 1) % pool;
        }
        if (rows_until[rank] == 0) {
            numbers[rank] = reached++;
        }
        rows_until[rank] = row;
        if (picks) {
            picks[route] = numbers[rank];
        }
    }
    return reached;
}

int32_t tn_experts_reached(const tn_experts *experts, int32_t rows, int32_t pool) {
    return draw_picks(NULL, experts->top_k, rows, pool);
}

bool tn_draw_routes(tn_routes *out, tn_arena *arena, const tn_experts *experts, int32_t rows,
                    int32_t pool) {
    const size_t width = (size_t)experts->routed + experts->shared;
    *out = (tn_routes){
        .experts = experts,
        .rows = rows,
        .picks = tn_arena_alloc(arena, (size_t)rows * experts->top_k, sizeof *out->picks),
        .order = tn_arena_alloc(arena, experts->routed, sizeof *out->order),
        .scores = tn_arena_alloc(arena, rows * width, sizeof *out->scores),
    };
    if (!out->picks || !out->order || !out->scores) {
        return false;
    }
    out->reached = draw_picks(out->picks, experts->top_k, rows, pool);
    for (int32_t i = 0; i < experts->routed; i++) {
        const uint64_t other = tn_random(ORDER_SEED, i) % (uint64_t)(i + 1);
        out->order[i] = out->order[other];
        out->order[other] = i;
    }
    return true;
}

const float *tn_scores_of_turn(const tn_routes *routes, int32_t turn) {
    const tn_experts *experts = routes->experts;
    const size_t width = (size_t)experts->routed + experts->shared;
    for (size_t i = 0; i < routes->rows * width; i++) {
        routes->scores[i] = tn_seeded_value((tn_seeded){SCORE_SEED, 0, 1}, i);
    }
    for (int32_t route = 0; route < routes->rows * experts->top_k; route++) {
        const int64_t place = routes->picks[route] + (int64_t)turn * routes->reached;
        float *row = routes->scores + route / experts->top_k * width;
        row[routes->order[place % experts->routed]] += LEAD;
    }
    return routes->scores;
}
