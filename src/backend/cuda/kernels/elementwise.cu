/* The merge and gate ops. A thread takes a chunk at a time. */
#include "backend/cuda/kernels/linear.cuh"

/* A norm of the block's run of a row, once its scale is known. */
struct Scaling {
    const Floats *weight;
    float scale;

    /* `load(chunk)` gives the run. */
    template <typename Load>
    __device__ Scaling(const tn_cuda_norm &norm, int width, Load load)
        : weight((const Floats *)norm.weight), scale(1) {
        if (!weight) {
            return;
        }
        float squares = 0;
        for (int chunk = threadIdx.x; chunk * CHUNK < width; chunk += blockDim.x) {
            const Floats x = load(chunk);
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                squares += chunk * CHUNK + i < width ? x.at[i] * x.at[i] : 0;
            }
        }
        scale = rsqrtf(__fdividef(block_reduce<Sum>(squares, 0.0f), (float)width) + norm.epsilon);
    }

    /* sum + norm(x) */
    __device__ Floats add(Floats sum, const Floats &x, int chunk) const {
        const Floats factors = weight ? weight[chunk] : Floats{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            sum.at[i] += x.at[i] * scale * factors.at[i];
        }
        return sum;
    }
};

/* A block to a run of a row. What it reads again is in its L1 cache. */
static __global__ void merge(const __grid_constant__ tn_cuda_merge job) {
    let_next_kernel_start();
    const int width = job.norm_width;
    const int runs = job.width / width;
    const int row = blockIdx.x / runs;
    const int first = blockIdx.x % runs * (width / CHUNK);
    if (row >= *job.row_count) {
        return;
    }
    const int source = job.gathered ? job.gathered[row].row : row;
    const float *weight = threadIdx.x == 0   ? job.norm.weight
                          : threadIdx.x == 1 ? job.other_norm.weight
                                             : job.sum_norm.weight;
    if (blockIdx.x == 0 && threadIdx.x < 3 && weight) {
        prefetch_to_l2(weight, TN_ROUND_UP(width, CHUNK) * sizeof(float));
    }
    wait_for_last_kernel();
    const auto input = [&](int chunk) { return load_chunk(job.input, row, first + chunk); };
    const auto other = [&](int chunk) { return load_chunk(job.other, row, first + chunk); };
    const auto store = [&](const Scaling &last, auto load) {
        for (int chunk = threadIdx.x; chunk * CHUNK < width; chunk += blockDim.x) {
            Floats y = job.residual.data ? *F32::at(job.residual, source, first + chunk) : Floats{};
            y = last.add(y, load(chunk), chunk);
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                y.at[i] *= job.scale;
            }
            *F32::at(job.output, row, first + chunk) = y;
        }
    };
    if (threadIdx.x * CHUNK < width) { /* so that all are on their way at once */
        if (job.residual.data) {
            prefetch_to_l1(F32::at(job.residual, source, first + threadIdx.x));
        }
        if (job.norm.weight) {
            prefetch_to_l1(job.norm.weight + threadIdx.x * CHUNK);
        }
    }
    const Scaling own(job.norm, width, input);
    if (!job.other.data) {
        store(own, input);
        return;
    }
    const Scaling others(job.other_norm, width, other);
    const auto sum = [&](int chunk) {
        return others.add(own.add({}, input(chunk), chunk), other(chunk), chunk);
    };
    store(Scaling(job.sum_norm, width, sum), sum);
}

/* A block to a row. The gates need not start on a chunk, so they are read one by one. */
static __global__ void gate(const __grid_constant__ tn_cuda_gate job) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    if (row >= *job.row_count) {
        return;
    }
    const int source = job.gathered ? job.gathered[row].row : row;
    wait_for_last_kernel();
    for (int chunk = threadIdx.x; chunk * CHUNK < job.width; chunk += blockDim.x) {
        Floats x = Bf16::decode(*Bf16::at(job.input, row, chunk));
        Floats gates;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            const int column = job.first_column + min(chunk * CHUNK + i, job.width - 1);
            gates.at[i] = load_number(job.gates, source, column);
        }
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            x.at[i] *= activate(job.activation, 0, gates.at[i]);
        }
        *Bf16::at(job.output, row, chunk) = Bf16::encode(x);
    }
}

extern "C" cudaError_t tn_cuda_launch_merge(tn_cuda_queue *queue, const tn_cuda_merge *job) {
    const tn_cuda_grid grid = row_grid(job->rows * (job->width / job->norm_width), job->norm_width);
    return tn_cuda_launch(queue, (const void *)merge, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_gate(tn_cuda_queue *queue, const tn_cuda_gate *job) {
    return tn_cuda_launch(queue, (const void *)gate, row_grid(job->rows, job->width), job);
}
