/* The linear op on one row, in one kernel.
 *
 * A block makes a run of outputs. Its weights are cut into pieces of 8 rows by one slab of columns,
 * which its warps take in turn. A warp always has its next piece on the way, and asks for its first
 * before it waits for the input, so memory stays busy from one kernel to the next. Two blocks fit
 * on a multiprocessor for that reason. */
#include "backend/cuda/kernels/linear.cuh"

constexpr int PIECE_ROWS = 8;
constexpr int SLAB = TN_CUDA_MATVEC_SLAB;
constexpr int SLAB_CHUNKS = SLAB / CHUNK;
constexpr int LANE_CHUNKS = SLAB_CHUNKS / 4;
constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;

/* Shared memory is the operand in bfloat16, padded with zeros to whole slabs; the norm's weight, if
 * any; and a sum for each slab and weight row. */
extern "C" size_t tn_cuda_matvec_bytes(int32_t in, int32_t weight_rows, bool norm) {
    const size_t floats = (norm ? SLAB : 0) + TN_ROUND_UP(weight_rows, PIECE_ROWS);
    return TN_DIVIDE_UP(in, SLAB) * (SLAB * sizeof(uint16_t) + floats * sizeof(float));
}

/* Each thread fetches the chunks that norm_row would give it, and clears the operand's padding. */
TN_DEVICE void await_input(uint4 *operand, Floats *norm_weight, const tn_cuda_linear &linear) {
    for (int chunk = threadIdx.x; chunk * CHUNK < TN_ROUND_UP(linear.in, SLAB); chunk += THREADS) {
        if (chunk * CHUNK >= linear.in) {
            operand[chunk] = {};
        } else if (linear.norm.weight) {
            copy_async(norm_weight[chunk].at, linear.norm.weight + chunk * CHUNK, 16);
            copy_async(norm_weight[chunk].at + 4, linear.norm.weight + chunk * CHUNK + 4, 16);
        }
    }
    wait_for_copies();
    wait_for_last_kernel();
}

/* With an RMS norm or none. Returns what the products must be multiplied by: the norm's scale waits
 * until then, so that the block has to meet only once. */
TN_DEVICE float make_operand(uint4 *operand, const Floats *norm_weight,
                             const tn_cuda_linear &linear, int source) {
    __shared__ float warp_squares[WARPS];
    if (linear.norm.kind == TN_NORM_RMS) {
        float squares = 0;
#pragma unroll 1
        for (int chunk = threadIdx.x; chunk * CHUNK < linear.in; chunk += THREADS) {
            Floats x = *F32::at(linear.input, source, chunk);
            const Floats factors = norm_weight[chunk];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] = chunk * CHUNK + i < linear.in ? x.at[i] : 0;
                squares += x.at[i] * x.at[i];
                x.at[i] *= factors.at[i];
            }
            operand[chunk] = Bf16::encode(x);
        }
        squares = warp_reduce<Sum>(squares);
        if (threadIdx.x % WARP == 0) {
            warp_squares[threadIdx.x / WARP] = squares;
        }
        __syncthreads();
        squares = 0;
#pragma unroll
        for (unsigned warp = 0; warp < WARPS; warp++) {
            squares += warp_squares[warp];
        }
        return rsqrtf(__fdividef(squares, (float)linear.in) + linear.norm.epsilon);
    }
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk * CHUNK < linear.in; chunk += THREADS) {
        copy_async(operand + chunk, Bf16::at(linear.input, source, chunk),
                   min(linear.in - chunk * CHUNK, CHUNK) * sizeof(uint16_t));
    }
    wait_for_copies();
    __syncthreads();
    return 1;
}

/* A lane has row `group` of a piece, and every fourth chunk from `member` on. */
template <typename Reader>
struct Piece {
    int row;
    int slab;
    typename Reader::Chunk chunks[LANE_CHUNKS];

    __device__ void load(const tn_cuda_linear &linear, int first_output, int rows) {
        const int first = slab * SLAB_CHUNKS + threadIdx.x % 4;
        const int columns = row < rows ? linear.in - first * CHUNK : 0;
        const auto *from = Reader::at(linear.weight, weight_row(linear, first_output, row), first);
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            chunks[i] = Reader::stream(from + 4 * i, 4 * i * CHUNK < columns);
        }
    }

    /* The row's dot product, in each of its four lanes. Tensor cores take a chunk as it is, its
     * even words as row `group` and its odd ones as row group + 8. So even columns get the
     * operand's even words and odd columns its odd ones, and the two sums that pair like with like
     * count. */
    __device__ float dot(const uint4 *operand) const {
        const uint32_t *words = (const uint32_t *)(operand + slab * SLAB_CHUNKS + threadIdx.x % 4) +
                                threadIdx.x / 4 % 2;
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
#pragma unroll
            for (int term = 0; term < Reader::TERMS; term++) {
                multiply_tiles(sums[i % 2], bf16_term<Reader>(chunks[i], term), words[16 * i],
                               words[16 * i + 2]);
            }
        }
        return (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
    }
};

TN_DEVICE Addends load_addends(const tn_cuda_linear &linear, int source, int column) {
    Addends addends = {};
    if (linear.bias) {
        addends.bias = linear.bias[column];
        addends.up_bias = linear.gated ? linear.bias[linear.out + column] : 0;
    }
    if (linear.residual.data) {
        addends.residual = ((const float *)F32::at(linear.residual, source, 0))[column];
    }
    return addends;
}

TN_DEVICE void store_output(const tn_cuda_matrix &output, int column, float number) {
    if (output.format == TN_F32) {
        ((float *)output.data)[column] = number;
    } else {
        ((uint16_t *)output.data)[column] = narrow_bf16(number);
    }
}

/* With what would cost registers and divisions worked out by the host. */
struct Job : tn_cuda_matvec {
    int slabs;
    int row_stride; /* from a warp's piece to its next */
    int slab_stride;
    int sums_offset; /* in shared memory, in chunks of the operand */
};

template <typename Reader>
static __global__ void __launch_bounds__(THREADS, 32 / sizeof(typename Reader::Chunk))
    matvec(const __grid_constant__ Job job) {
    extern __shared__ uint4 operand[];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int warp = threadIdx.x / WARP;
    const int group = threadIdx.x % WARP / 4;
    const int slabs = job.slabs;
    const int first_output = blockIdx.x * job.block_outputs;
    const int outputs = min(job.block_outputs, linear.out - first_output);
    const int rows = outputs << linear.gated;
    Floats *norm_weight = (Floats *)(operand + slabs * SLAB_CHUNKS);
    float *slab_sums = (float *)(operand + job.sums_offset);

    Piece<Reader> piece;
    piece.row = warp / slabs * PIECE_ROWS + group;
    piece.slab = warp % slabs;
    piece.load(linear, first_output, rows);
    const int ahead = job.row_stride + threadIdx.x;
    if ((int)threadIdx.x < job.prefetch_rows && ahead < rows) {
        prefetch_to_l2(Reader::at(linear.weight, weight_row(linear, first_output, ahead), 0),
                       linear.weight.pitch / CHUNK * sizeof piece.chunks[0]);
    }
    const int source = source_row(linear, 0);
    await_input(operand, norm_weight, linear);
    float scale = 1;
    if (linear.norm.kind == TN_NORM_LAYER) {
        norm_row(
            linear.norm, norm_weight, linear.in,
            [&](int chunk) { return *F32::at(linear.input, source, chunk); },
            [&](int chunk, const Floats &x) { operand[chunk] = Bf16::encode(x); });
        piece.load(linear, first_output, rows); /* again, so that the norm may use its registers */
        __syncthreads();
    } else {
        scale = make_operand(operand, norm_weight, linear, source);
    }
    const bool finishes = (int)threadIdx.x < outputs;
    const Addends addends =
        finishes ? load_addends(linear, source, first_output + threadIdx.x) : Addends{};

    while (piece.row - group < rows) {
        const float sum = piece.dot(operand);
        float *place = slab_sums + piece.row * slabs + piece.slab;
        const bool wraps = piece.slab + job.slab_stride >= slabs;
        piece.row += job.row_stride + (wraps ? PIECE_ROWS : 0);
        piece.slab += job.slab_stride - (wraps ? slabs : 0);
        piece.load(linear, first_output, rows);
        if (threadIdx.x % 4 == 0) {
            *place = sum;
        }
    }
    __syncthreads();

    if (finishes) {
        const float *own = slab_sums + (threadIdx.x << linear.gated) * slabs;
        float product = 0;
        float up = 0;
#pragma unroll 4
        for (int slab = 0; slab < slabs; slab++) {
            product += own[slab];
            up += linear.gated ? own[slabs + slab] : 0;
        }
        store_output(linear.output, first_output + threadIdx.x,
                     finish(linear.activation, linear.gated, scale * product, scale * up, addends));
    }
}

extern "C" cudaError_t tn_cuda_launch_matvec(tn_cuda_queue *queue, const tn_cuda_matvec *job) {
    const tn_cuda_linear &linear = job->linear;
    const tn_cuda_grid grid = {{TN_DIVIDE_UP(linear.out, job->block_outputs)},
                               THREADS,
                               tn_cuda_matvec_bytes(linear.in, job->block_outputs << linear.gated,
                                                    linear.norm.kind != TN_NORM_NONE)};
    const void *kernel = with_reader(
        linear.weight.format, [](auto reader) { return (const void *)matvec<decltype(reader)>; });
    const int slabs = TN_DIVIDE_UP(linear.in, SLAB);
    const Job whole = {*job, slabs, WARPS / slabs * PIECE_ROWS, WARPS % slabs,
                       slabs * SLAB_CHUNKS * (linear.norm.weight ? 3 : 1)};
    return tn_cuda_launch(queue, kernel, grid, &whole);
}
