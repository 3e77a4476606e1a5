/* The arguments and launchers of the experts op's kernels. A row's routes are its picks, the shared
 * expert last, and route k of row r is number r * row_routes + k. */
#ifndef TN_CUDA_LAUNCH_EXPERTS_H
#define TN_CUDA_LAUNCH_EXPERTS_H

#include "backend/cuda/kernels/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tn_cuda_router {
    const int32_t *row_count; /* in the step's header */
    tn_cuda_matrix scores;
    const float *scales; /* may be NULL */
    int32_t routed;
    int32_t top_k;
    int32_t row_routes;
    bool renormalises;
} tn_cuda_router;

/* A linear op whose weight and bias are those of a route's expert. Unless it joins a row's routes,
 * its output has a row for each route, in bfloat16. */
typedef struct tn_cuda_routed {
    tn_cuda_linear linear;
    int32_t expert_rows; /* of the weight, from one expert to the next */
    int32_t first_row;   /* within an expert's */
} tn_cuda_routed;

/* ---- Each route by itself. Every block picks its row's experts again. ---- */

typedef struct tn_cuda_routed_matvec {
    tn_cuda_router router;
    tn_cuda_routed product;
    int32_t block_outputs; /* at most 128 */
    bool prefetches;       /* all its weights into L2 at once; not if gated */
} tn_cuda_routed_matvec;

/* A block's share of shared memory, if it takes so many routes. */
size_t tn_cuda_routed_matvec_bytes(tn_format format, int32_t in, int32_t weight_rows,
                                   int32_t routes, bool norm);

/* From the stream, through its norm. */
cudaError_t tn_cuda_launch_spread_matvec(tn_cuda_queue *queue, const tn_cuda_routed_matvec *job);

/* From a row for each route to the op's output. It reads the scores early, so it must come after
 * the kernel above, which lets no other start until they are ready. */
cudaError_t tn_cuda_launch_joining_matvec(tn_cuda_queue *queue, const tn_cuda_routed_matvec *job);

/* ---- Routes sorted by expert. Their order within one varies, and no result depends on it. ---- */

/* Some of one expert's routes. */
typedef struct tn_cuda_route_run {
    int32_t expert;
    int32_t first; /* in `lists` */
    int32_t count;
} tn_cuda_route_run;

typedef struct tn_cuda_routes {
    int32_t *lists; /* [experts, rows]: each one's routes */
    float *weights; /* these two by route */
    int32_t *experts;
    tn_cuda_route_run *runs;
    int32_t *run_count;
    int32_t most_runs;
    int32_t row_routes;
} tn_cuda_routes;

typedef struct tn_cuda_sorting {
    tn_cuda_router router;
    tn_cuda_staging operand; /* the normed stream */
    tn_cuda_routes routes;
    int32_t run_routes; /* the most in a run */
    uint32_t *counters;
} tn_cuda_sorting;

cudaError_t tn_cuda_launch_sort(tn_cuda_queue *queue, const tn_cuda_sorting *job);

/* A block takes a run, a tile at a time. Input and output are padded with zeros. */
typedef struct tn_cuda_routed_matmul {
    tn_cuda_routed product;
    tn_cuda_routes routes;
    bool input_by_route; /* else by row */
    int32_t tile_rows;   /* these two as in tn_cuda_matmul */
    int32_t stages;
} tn_cuda_routed_matmul;

cudaError_t tn_cuda_launch_routed_matmul(tn_cuda_queue *queue, const tn_cuda_routed_matmul *job);

/* Only on compute capability 9.0, for bfloat16 and quantised formats. Its tiles have 128 rows. */
cudaError_t tn_cuda_launch_routed_hopper(tn_cuda_queue *queue, const tn_cuda_routed_matmul *job);

/* output = residual + the weighted sum of a row's routes in the input */
typedef struct tn_cuda_joining {
    const int32_t *row_count;
    tn_cuda_linear linear;
    tn_cuda_routes routes;
} tn_cuda_joining;

cudaError_t tn_cuda_launch_join(tn_cuda_queue *queue, const tn_cuda_joining *job);

#ifdef __cplusplus
}
#endif

#endif
