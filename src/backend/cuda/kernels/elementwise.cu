/* The ops that take a row at a time, and have no matrix. A thread mostly takes a chunk. */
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

/* A block to a row. */
static __global__ void merge_layer_norm(const __grid_constant__ tn_cuda_merge job) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    if (row >= *job.row_count) {
        return;
    }
    const int source = job.gathered ? job.gathered[row].row : row;
    wait_for_last_kernel();
    norm_row(
        job.norm, (const Floats *)job.norm.weight, job.width,
        [&](int chunk) { return load_chunk(job.input, row, chunk); },
        [&](int chunk, const Floats &x) {
            Floats y = job.residual.data ? *F32::at(job.residual, source, chunk) : Floats{};
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                y.at[i] = job.scale * (y.at[i] + x.at[i]);
            }
            *F32::at(job.output, row, chunk) = y;
        });
}

TN_DEVICE Floats look_up(const tn_cuda_row_op &job, int row, int chunk) {
    Floats sum = job.input.data ? *F32::at(job.input, row, chunk) : Floats{};
#pragma unroll
    for (int entry = 0; entry < TN_LOOKUPS; entry++) {
        const float weight = job.lookups[row].weights[entry];
        const Floats x =
            weight != 0 ? load_chunk(job.table, job.lookups[row].rows[entry], chunk) : Floats{};
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            sum.at[i] += weight * x.at[i];
        }
    }
    return sum;
}

TN_DEVICE Floats mean_of_span(const tn_cuda_row_op &job, int index, int chunk) {
    const int span = max(job.outputs[index].span, 1);
    const int first = job.outputs[index].row - span + 1;
    Floats sum = {};
#pragma unroll 4
    for (int row = first; row < first + span; row++) {
        const Floats x = *F32::at(job.input, max(row, 0), chunk);
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            sum.at[i] += x.at[i];
        }
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        sum.at[i] /= (float)span;
    }
    return sum;
}

/* Joined rows need not start on a chunk. */
TN_DEVICE Floats join(const tn_cuda_row_op &job, int index, int chunk) {
    const int width = job.width / job.joins;
    const int first = job.outputs[index].row - job.joins + 1;
    Floats x;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const int column = min(chunk * CHUNK + i, job.width - 1);
        x.at[i] = load_number(job.input, max(first + column / width, 0), column % width);
    }
    return x;
}

/* A NaN stays one. */
TN_DEVICE Floats adjust(const tn_cuda_row_op &job, int row, int chunk) {
    Floats x = load_chunk(job.input, row, chunk);
    const auto apply = [&](const float *first, const float *second, auto change) {
        if (first) {
            const Floats a = ((const Floats *)first)[chunk];
            const Floats b = ((const Floats *)second)[chunk];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] = change(x.at[i], a.at[i], b.at[i]);
            }
        }
    };
    apply(job.shifts, job.scales,
          [](float y, float shift, float scale) { return (y - shift) * scale; });
    apply(job.lows, job.highs, [](float y, float low, float high) {
        return y < low ? low : y > high ? high : y;
    });
    return x;
}

/* A block to a row. */
template <Floats MAKE(const tn_cuda_row_op &, int, int)>
static __global__ void make_rows(const __grid_constant__ tn_cuda_row_op job) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    if (row >= *job.row_count) {
        return;
    }
    wait_for_last_kernel();
    for (int chunk = threadIdx.x; chunk * CHUNK < job.width; chunk += blockDim.x) {
        store_chunk(job.output, row, chunk, MAKE(job, row, chunk));
    }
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
    const auto kernel = job->norm.kind == TN_NORM_LAYER ? merge_layer_norm : merge;
    return tn_cuda_launch(queue, (const void *)kernel, grid, job);
}

extern "C" cudaError_t tn_cuda_launch_row_op(tn_cuda_queue *queue, const tn_cuda_row_op *job,
                                             tn_op_kind kind) {
    const auto kernel = kind == TN_OP_LOOKUP   ? make_rows<look_up>
                        : kind == TN_OP_ADJUST ? make_rows<adjust>
                        : job->joins > 0       ? make_rows<join>
                                               : make_rows<mean_of_span>;
    return tn_cuda_launch(queue, (const void *)kernel, row_grid(job->rows, job->width), job);
}

extern "C" cudaError_t tn_cuda_launch_gate(tn_cuda_queue *queue, const tn_cuda_gate *job) {
    return tn_cuda_launch(queue, (const void *)gate, row_grid(job->rows, job->width), job);
}
