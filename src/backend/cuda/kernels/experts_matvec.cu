/* The experts op with each route by itself, in two kernels that stream weights as matvec.cu does.
 *
 * In the first, a block makes a run of one route's inner row. In the second, a block makes a run of
 * a row's outputs from all its routes, whose inner rows lie end to end as one operand. */
#include "backend/cuda/kernels/matvec.cuh"
#include "backend/cuda/kernels/router.cuh"

/* After any table, shared memory is each route's operand, padded to whole slabs; the norm's weight,
 * if any; and a sum for each weight row, route and slab. */
extern "C" size_t tn_cuda_routed_matvec_bytes(tn_format format, int32_t in, int32_t weight_rows,
                                              int32_t routes, bool norm) {
    const size_t slab = slab_columns(format);
    const size_t slabs = TN_DIVIDE_UP(in, slab);
    return table_bytes(format) +
           slabs * (slab * (routes * sizeof(uint16_t) + norm * sizeof(float)) +
                    TN_ROUND_UP(weight_rows, PIECE_ROWS) * routes * sizeof(float));
}

/* With what would cost registers and divisions worked out by the host. A block's pieces go by slab,
 * then by route, then by row. */
struct Job : tn_cuda_routed_matvec {
    int routes;
    int slabs;
    int places; /* a route's slabs, over all the routes */
    int chunks; /* of a route's operand */
    float per_slabs;
    float per_places;

    Job(const tn_cuda_routed_matvec &given, int route_count)
        : tn_cuda_routed_matvec(given), routes(route_count) {
        const int slab = slab_columns(product.linear.weight.format);
        slabs = TN_DIVIDE_UP(product.linear.in, slab);
        places = routes * slabs;
        chunks = slabs * slab / CHUNK;
        per_slabs = 1.0f / (float)slabs;
        per_places = 1.0f / (float)places;
    }

    __device__ int first_output() const {
        return blockIdx.x * block_outputs;
    }
    __device__ int outputs() const {
        return min(block_outputs, product.linear.out - first_output());
    }
    __device__ int rows() const {
        return outputs() << product.linear.gated;
    }
    __device__ int row_in_weight(Route route, int block_row) const {
        return route.expert * product.expert_rows + product.first_row +
               weight_row(product.linear, first_output(), block_row);
    }
};

/* A warp's way through the pieces of a block. */
template <typename Reader>
struct Walk {
    int index;
    Piece<Reader> piece;

    __device__ int first_row(const Job &job) const {
        return quotient(index, job.per_places) * PIECE_ROWS;
    }
    __device__ int place(const Job &job) const {
        return index - quotient(index, job.per_places) * job.places;
    }

    __device__ void load(const Job &job, const Route *routes) {
        const int row = first_row(job) + threadIdx.x % WARP / 4;
        const int route = quotient(place(job), job.per_slabs);
        piece.load(job.product.linear, job.row_in_weight(routes[route], row),
                   place(job) - route * job.slabs, row < job.rows());
    }

    __device__ Walk(const Job &job, const Route *routes) : index(threadIdx.x / WARP) {
        const tn_cuda_linear &linear = job.product.linear;
        load(job, routes);
        for (int route = index; job.prefetches && route < job.routes; route += WARPS) {
            if (threadIdx.x % WARP == 0) {
                prefetch_to_l2(row_of(linear, job.row_in_weight(routes[route], 0)),
                               job.rows() * linear.coding.row_bytes);
            }
        }
    }

    /* Leaves `sums` as [rows, places], for the whole block to see. */
    __device__ void multiply(float *sums, const Job &job, const Route *routes,
                             const uint4 *operand) {
        while (first_row(job) < job.rows()) {
            const float sum = piece.dot(job.product.linear, operand, place(job));
            float *to = sums + (first_row(job) + threadIdx.x % WARP / 4) * job.places + place(job);
            index += WARPS;
            load(job, routes);
            if (threadIdx.x % 4 == 0) {
                *to = sum;
            }
        }
        __syncthreads();
    }
};

/* The grid is [runs of outputs, a row's routes, rows]. */
template <typename Reader>
static __global__ void __launch_bounds__(THREADS, Piece<Reader>::RESIDENT)
    spread(const __grid_constant__ Job job) {
    __shared__ Route route;
    const tn_cuda_linear &linear = job.product.linear;
    const int row = blockIdx.z;
    if (row >= *job.router.row_count) {
        return;
    }
    uint4 *operand = Piece<Reader>::set_up(linear);
    const int chunks = job.chunks;
    Floats *norm_weight = (Floats *)(operand + chunks);
    float *sums = (float *)(norm_weight + chunks);

    await_input<1>(operand, chunks * CHUNK, norm_weight, linear);
    let_next_kernel_start();
    if (threadIdx.x / WARP == WARPS - 1) { /* it has least to do with the operand */
        const Route own = pick_routes(job.router, row);
        if (threadIdx.x % WARP == blockIdx.y) {
            route = own;
        }
    }
    const float scale = make_operand<1>(operand, norm_weight, linear, row);
    Walk<Reader> walk(job, &route);
    const bool finishes = (int)threadIdx.x < job.outputs();
    const int own_row = threadIdx.x << linear.gated;
    Addends addends = {};
    if (finishes && linear.bias) {
        addends.bias = linear.bias[job.row_in_weight(route, own_row)];
        addends.up_bias = linear.bias[job.row_in_weight(route, own_row + linear.gated)];
    }
    walk.multiply(sums, job, &route, operand);
    if (finishes) {
        float product = 0;
        float up = 0;
        for (int slab = 0; slab < job.slabs; slab++) {
            product += sums[own_row * job.slabs + slab];
            up += sums[(own_row + linear.gated) * job.slabs + slab];
        }
        store_output(linear.output, row * gridDim.y + blockIdx.y, job.first_output() + threadIdx.x,
                     finish(linear, linear.activation, scale * product, scale * up, addends));
    }
}

/* The grid is [runs of outputs, rows]. Four lanes finish an output. */
template <typename Reader>
static __global__ void __launch_bounds__(THREADS, Piece<Reader>::RESIDENT)
    join(const __grid_constant__ Job job) {
    __shared__ Route routes[TN_MAX_ROUTES];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.product.linear;
    const int row = blockIdx.y;
    const int count = job.routes;
    if (row >= *job.router.row_count) {
        return;
    }
    uint4 *operand = Piece<Reader>::set_up(linear);
    if (threadIdx.x < WARP) {
        const Route own = pick_routes(job.router, row);
        routes[threadIdx.x] = {own.expert, scaled_weight(job.router, own)};
    }
    __syncthreads();
    Walk<Reader> walk(job, routes);
    const int chunks = job.chunks;
    float *sums = (float *)(operand + count * chunks);
    const int output = min((int)threadIdx.x / 4, job.outputs() - 1);
    const int column = job.first_output() + output;
    float total = 0;
    for (int route = threadIdx.x % 4; linear.bias && route < count; route += 4) {
        total += routes[route].weight * linear.bias[job.row_in_weight(routes[route], output)];
    }

    wait_for_last_kernel();
    for (int i = threadIdx.x; i < count * chunks; i += THREADS) {
        const int left = min(linear.in - i % chunks * CHUNK, CHUNK);
        copy_async(operand + i,
                   Bf16::at(linear.input, row * count + i / chunks, left > 0 ? i % chunks : 0),
                   max(left, 0) * sizeof(uint16_t));
    }
    if (linear.residual.data && threadIdx.x % 4 == 0) {
        total += ((const float *)F32::at(linear.residual, row, 0))[column];
    }
    wait_for_copies();
    __syncthreads();
    walk.multiply(sums, job, routes, operand);
    if ((int)threadIdx.x / WARP * 8 >= job.outputs()) {
        return;
    }
    for (int route = threadIdx.x % 4; route < count; route += 4) {
        float product = 0;
        for (int slab = 0; slab < job.slabs; slab++) {
            product += sums[(output * count + route) * job.slabs + slab];
        }
        total += routes[route].weight * product;
    }
    total = row_reduce<Sum>(total);
    if (threadIdx.x % 4 == 0 && (int)threadIdx.x / 4 < job.outputs()) {
        ((float *)F32::at(linear.output, row, 0))[column] = total;
    }
}

extern "C" cudaError_t tn_cuda_launch_spread_matvec(tn_cuda_queue *queue,
                                                    const tn_cuda_routed_matvec *job) {
    const tn_cuda_linear &linear = job->product.linear;
    const tn_cuda_grid grid = {
        {TN_DIVIDE_UP(linear.out, job->block_outputs), job->router.row_routes, linear.rows},
        THREADS,
        tn_cuda_routed_matvec_bytes(linear.weight.format, linear.in,
                                    job->block_outputs << linear.gated, 1, true)};
    const auto kernel = with_weight_reader(
        linear.weight.format, [](auto reader) { return (const void *)spread<decltype(reader)>; });
    const Job whole(*job, 1);
    return tn_cuda_launch(queue, kernel, grid, &whole);
}

extern "C" cudaError_t tn_cuda_launch_joining_matvec(tn_cuda_queue *queue,
                                                     const tn_cuda_routed_matvec *job) {
    const tn_cuda_linear &linear = job->product.linear;
    const tn_cuda_grid grid = {{TN_DIVIDE_UP(linear.out, job->block_outputs), linear.rows},
                               THREADS,
                               tn_cuda_routed_matvec_bytes(linear.weight.format, linear.in,
                                                           job->block_outputs,
                                                           job->router.row_routes, false)};
    const auto kernel = with_weight_reader(
        linear.weight.format, [](auto reader) { return (const void *)join<decltype(reader)>; });
    const Job whole(*job, job->router.row_routes);
    return tn_cuda_launch(queue, kernel, grid, &whole);
}
