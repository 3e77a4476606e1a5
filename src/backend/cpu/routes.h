/* Which experts a step's rows take, and the order in which those routes are worked through. */
#ifndef TN_CPU_ROUTES_H
#define TN_CPU_ROUTES_H

#include "backend/cpu/device.h"

typedef struct tn_cpu_route {
    int32_t expert;
    float weight;
    int32_t place; /* in the order of work */
} tn_cpu_route;

/* Routes to one expert, in consecutive places. */
typedef struct tn_cpu_tile {
    int32_t expert;
    int32_t first;
    int32_t count;
} tn_cpu_tile;

/* Each array has room for every route. */
typedef struct tn_cpu_routing {
    tn_cpu_route *routes; /* by row, then by pick */
    int32_t *rows;        /* by place */
    tn_cpu_tile *tiles;
    int32_t tile_count;
} tn_cpu_routing;

/* Picks each row's experts. With a `tile_routes` of 0, routes stay in their order, each a tile.
 * Else they are sorted by expert, and each expert's are cut into equal tiles of at most that many.
 */
void tn_cpu_route_rows(tn_cpu_routing *routing, const tn_cpu_device *device, const tn_op *op,
                       int32_t tile_routes);

#endif
