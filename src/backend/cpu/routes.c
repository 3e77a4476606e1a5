/* Picks experts by their scores, and sorts the routes. */
#include "backend/cpu/routes.h"

#include <math.h>

typedef struct picking {
    const tn_cpu_device *device;
    const tn_op *op;
    tn_cpu_route *routes;
} picking;

/* Keeps the best so far in falling order. An expert enters once at most, whatever its score. */
static void pick_best(tn_cpu_route *out, const float *scores, const tn_experts *experts) {
    for (int32_t expert = 0; expert < experts->routed; expert++) {
        int32_t at = TN_MIN(expert, experts->top_k);
        for (; at > 0 && scores[expert] > scores[out[at - 1].expert]; at--) {
            if (at < experts->top_k) {
                out[at] = out[at - 1];
            }
        }
        if (at < experts->top_k) {
            out[at].expert = expert;
        }
    }
}

static void weigh_picks(tn_cpu_route *picks, const float *scores, const float *scales,
                        const tn_experts *experts) {
    const float highest = scores[picks[0].expert];
    float total = 0;
    for (int32_t i = 0; i < (experts->renormalises ? experts->top_k : experts->routed); i++) {
        total += expf(scores[experts->renormalises ? picks[i].expert : i] - highest);
    }
    for (tn_cpu_route *pick = picks; pick < picks + experts->top_k; pick++) {
        pick->weight = expf(scores[pick->expert] - highest) / total;
        pick->weight *= scales ? scales[pick->expert] : 1;
    }
}

static void route_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const picking *job = context;
    const tn_experts *experts = &job->op->experts;
    const float *scores = tn_cpu_row(job->device, job->op, experts->scores, row);
    tn_cpu_route *picks = job->routes + row * (experts->top_k + experts->shared);
    if (experts->top_k > 0) {
        pick_best(picks, scores, experts);
        weigh_picks(picks, scores, tn_cpu_vector(job->device, experts->scales), experts);
    }
    if (experts->shared) {
        picks[experts->top_k].expert = experts->routed;
        picks[experts->top_k].weight = 1 / (1 + expf(-scores[experts->routed]));
    }
}

static void keep_order(tn_cpu_routing *routing, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        routing->routes[i].place = i;
        routing->tiles[routing->tile_count++] = (tn_cpu_tile){routing->routes[i].expert, i, 1};
    }
}

static void sort_by_expert(tn_cpu_routing *routing, int32_t count, int32_t experts,
                           int32_t tile_routes) {
    int32_t next[TN_MAX_EXPERTS + 1] = {0}; /* first how many routes, then the next free place */
    for (int32_t i = 0; i < count; i++) {
        next[routing->routes[i].expert]++;
    }
    for (int32_t expert = 0, first = 0; expert < experts; expert++) {
        const int32_t taken = next[expert];
        const int32_t tiles = TN_DIVIDE_UP(taken, tile_routes);
        for (int32_t tile = 0; tile < tiles; tile++) {
            const int32_t start = tn_cpu_cut(taken, tiles, tile);
            routing->tiles[routing->tile_count++] =
                (tn_cpu_tile){expert, first + start, tn_cpu_cut(taken, tiles, tile + 1) - start};
        }
        next[expert] = first;
        first += taken;
    }
    for (int32_t i = 0; i < count; i++) {
        routing->routes[i].place = next[routing->routes[i].expert]++;
    }
}

void tn_cpu_route_rows(tn_cpu_routing *routing, const tn_cpu_device *device, const tn_op *op,
                       int32_t tile_routes) {
    const tn_experts *experts = &op->experts;
    const int32_t rows = tn_cpu_rows(device, op);
    const int32_t each = experts->top_k + experts->shared;
    tn_pool_run(device->pool, rows, route_row, &(picking){device, op, routing->routes});
    routing->tile_count = 0;
    if (tile_routes == 0) {
        keep_order(routing, rows * each);
    } else {
        sort_by_expert(routing, rows * each, experts->routed + experts->shared, tile_routes);
    }
    for (int32_t i = 0; i < rows * each; i++) {
        routing->rows[routing->routes[i].place] = i / each;
    }
}
