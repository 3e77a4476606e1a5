/* What comes before and after the products of sorted routes. */
#include "backend/cuda/kernels/router.cuh"

/* By a warp. Cuts each expert's list into runs, and leaves the counts at zero. */
TN_DEVICE void list_runs(const tn_cuda_sorting &job, uint32_t *counts) {
    const int lane = threadIdx.x % WARP;
    const int experts = job.router.routed + job.router.row_routes - job.router.top_k;
    int listed = 0;
    for (int first = 0; first < experts; first += WARP) {
        const int expert = first + lane;
        const int count = expert < experts ? atomicExch(counts + expert, 0) : 0;
        const int runs = TN_DIVIDE_UP(count, job.run_routes);
        const int end = listed + warp_prefix_sum(runs);
        for (int i = 0; i < runs; i++) {
            const int done = i * job.run_routes;
            job.routes.runs[end - runs + i] = {expert, expert * job.operand.linear.rows + done,
                                               min(count - done, job.run_routes)};
        }
        listed = __shfl_sync(ALL_LANES, end, WARP - 1);
    }
    if (lane == 0) {
        *job.routes.run_count = listed;
    }
}

/* A block to a row, which it norms and adds to its experts' lists. */
static __global__ void sort(const __grid_constant__ tn_cuda_sorting job) {
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.operand.linear;
    const int row = blockIdx.x;
    const int rows = *job.router.row_count;
    uint32_t *counts = job.counters + 1;
    if (row >= rows) {
        return;
    }
    wait_for_last_kernel();
    if (threadIdx.x * CHUNK < linear.in) {
        prefetch_to_l1(F32::at(linear.input, row, threadIdx.x));
    }
    if (threadIdx.x < WARP) {
        const Route own = pick_routes(job.router, row);
        const int route = row * job.router.row_routes + threadIdx.x;
        if ((int)threadIdx.x < job.router.row_routes) {
            job.routes.lists[own.expert * linear.rows + atomicAdd(counts + own.expert, 1)] = route;
            job.routes.experts[route] = own.expert;
            job.routes.weights[route] = scaled_weight(job.router, own);
        }
    }
    norm_row(
        linear.norm, (const Floats *)linear.norm.weight, linear.in,
        [&](int chunk) { return *F32::at(linear.input, row, chunk); },
        [&](int chunk, const Floats &x) {
            *Bf16::at(job.operand.matrix, row, chunk) = Bf16::encode(x);
        });
    if (is_last_block(job.counters, rows) && threadIdx.x < WARP) {
        list_runs(job, counts);
    }
}

/* A block to a row. */
static __global__ void join(const __grid_constant__ tn_cuda_joining job) {
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int row = blockIdx.x;
    const int first = row * job.routes.row_routes;
    if (row >= *job.row_count) {
        return;
    }
    wait_for_last_kernel();
    for (int chunk = threadIdx.x; chunk * CHUNK < linear.out; chunk += blockDim.x) {
        Floats sum = linear.residual.data ? *F32::at(linear.residual, row, chunk) : Floats{};
#pragma unroll 4
        for (int route = first; route < first + job.routes.row_routes; route++) {
            const Floats y = Bf16::decode(*Bf16::at(linear.input, route, chunk));
            const float weight = job.routes.weights[route];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                sum.at[i] += weight * y.at[i];
            }
        }
        *F32::at(linear.output, row, chunk) = sum;
    }
}

extern "C" cudaError_t tn_cuda_launch_sort(tn_cuda_queue *queue, const tn_cuda_sorting *job) {
    const tn_cuda_linear &linear = job->operand.linear;
    /* Much of a block's time is one warp's pick, so many small blocks beat a few large ones. */
    tn_cuda_grid grid = row_grid(linear.rows, linear.in);
    grid.threads = TN_MIN(grid.threads, 4 * WARP);
    return tn_cuda_launch(queue, (const void *)sort, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_join(tn_cuda_queue *queue, const tn_cuda_joining *job) {
    const tn_cuda_grid grid = row_grid(job->linear.rows, job->linear.out);
    return tn_cuda_launch(queue, (const void *)join, grid, job);
}
