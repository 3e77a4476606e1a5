/* The linear op on up to four rows, in one kernel.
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

/* Shared memory is the operand's rows in bfloat16, padded with zeros to whole slabs; the norm's
 * weight, if any; and a sum for each weight row, slab and operand row. */
static __host__ __device__ int operand_pitch(int slabs) {
    return slabs * SLAB_CHUNKS + 4; /* spreads the rows over the banks */
}

static int sums_offset(int slabs, int rows, bool norm) {
    return rows * operand_pitch(slabs) + (norm ? 2 * slabs * SLAB_CHUNKS : 0);
}

/* Kernels are built for 1, 2 and 4. */
static int built_rows(int rows) {
    return rows == 3 ? 4 : rows;
}

extern "C" size_t tn_cuda_matvec_bytes(int32_t rows, int32_t in, int32_t weight_rows, bool norm) {
    const int slabs = TN_DIVIDE_UP(in, SLAB);
    return sums_offset(slabs, built_rows(rows), norm) * sizeof(uint4) +
           sizeof(float) * TN_ROUND_UP(weight_rows, PIECE_ROWS) * slabs * built_rows(rows);
}

/* The threads that read one row of the input, and make that row of the output. */
template <int ROWS>
struct Team {
    static constexpr int SIZE = THREADS / ROWS;

    TN_DEVICE int row() {
        return ROWS == 1 ? 0 : threadIdx.x / SIZE;
    }
    TN_DEVICE int rank() {
        return ROWS == 1 ? threadIdx.x : threadIdx.x % SIZE;
    }
};

/* Fetches the norm's weight, and clears the padding of the team's row. */
template <int ROWS>
TN_DEVICE void await_input(uint4 *operand, Floats *norm_weight, const tn_cuda_linear &linear) {
    for (int chunk = Team<ROWS>::rank(); chunk * CHUNK < TN_ROUND_UP(linear.in, SLAB);
         chunk += Team<ROWS>::SIZE) {
        if (chunk * CHUNK >= linear.in) {
            operand[chunk] = {};
        } else if (linear.norm.weight && Team<ROWS>::row() == 0) {
            copy_async(norm_weight[chunk].at, linear.norm.weight + chunk * CHUNK, 16);
            copy_async(norm_weight[chunk].at + 4, linear.norm.weight + chunk * CHUNK + 4, 16);
        }
    }
    wait_for_copies();
    if (ROWS > 1) {
        __syncthreads();
    }
    wait_for_last_kernel();
}

/* The team's row, with an RMS norm or none. Returns what its products must be multiplied by: the
 * norm's scale waits until then, so that the block has to meet only once. */
template <int ROWS>
TN_DEVICE float make_operand(uint4 *operand, const Floats *norm_weight,
                             const tn_cuda_linear &linear, int source) {
    using Own = Team<ROWS>;
    __shared__ float warp_squares[ROWS][WARPS / ROWS];
    if (linear.norm.kind == TN_NORM_RMS) {
        float squares = 0;
#pragma unroll 1
        for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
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
            warp_squares[Own::row()][Own::rank() / WARP] = squares;
        }
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS / ROWS; warp++) {
            squares += warp_squares[Own::row()][warp];
        }
        return rsqrtf(__fdividef(squares, (float)linear.in) + linear.norm.epsilon);
    }
#pragma unroll 1
    for (int chunk = Own::rank(); chunk * CHUNK < linear.in; chunk += Own::SIZE) {
        copy_async(operand + chunk, Bf16::at(linear.input, source, chunk),
                   min(linear.in - chunk * CHUNK, CHUNK) * sizeof(uint16_t));
    }
    wait_for_copies();
    __syncthreads();
    return 1;
}

/* The whole block takes one row after another. */
TN_DEVICE void layer_norm(uint4 *operand, int pitch, const Floats *norm_weight,
                          const tn_cuda_linear &linear) {
#pragma unroll 1
    for (int row = 0; row < linear.rows; row++, operand += pitch) {
        const Floats *input = F32::at(linear.input, source_row(linear, row), 0);
        norm_row(
            linear.norm, norm_weight, linear.in, [&](int chunk) { return input[chunk]; },
            [&](int chunk, const Floats &x) { operand[chunk] = Bf16::encode(x); });
    }
    __syncthreads();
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

    /* The dot product with operand row `member`; `operand` is row group / 2. Tensor cores take a
     * chunk as it is, its even words as row `group` and its odd ones as row group + 8. So an
     * operand row has one column for its even words and one for its odd ones, and the two sums that
     * pair like with like count. */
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

TN_DEVICE void store_output(const tn_cuda_matrix &output, int row, int column, float number) {
    if (output.format == TN_F32) {
        ((float *)F32::at(output, row, 0))[column] = number;
    } else {
        ((uint16_t *)Bf16::at(output, row, 0))[column] = narrow_bf16(number);
    }
}

/* With what would cost registers and divisions worked out by the host. */
struct Job : tn_cuda_matvec {
    int slabs;
    int row_stride; /* from a warp's piece to its next */
    int slab_stride;
    int sums_offset; /* in shared memory, in chunks of the operand */
};

template <typename Reader, int ROWS>
static __global__ void __launch_bounds__(THREADS, 32 / sizeof(typename Reader::Chunk))
    matvec(const __grid_constant__ Job job) {
    using Own = Team<ROWS>;
    extern __shared__ uint4 operand[];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const int warp = threadIdx.x / WARP;
    const int group = threadIdx.x % WARP / 4;
    const int slabs = job.slabs;
    const int first_output = blockIdx.x * job.block_outputs;
    const int outputs = min(job.block_outputs, linear.out - first_output);
    const int rows = outputs << linear.gated;
    const int pitch = operand_pitch(slabs);
    Floats *norm_weight = (Floats *)(operand + ROWS * pitch);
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
    const int source = source_row(linear, min(Own::row(), linear.rows - 1));
    await_input<ROWS>(operand + Own::row() * pitch, norm_weight, linear);
    float scale = 1;
    if (linear.norm.kind == TN_NORM_LAYER) {
        layer_norm(operand, pitch, norm_weight, linear);
        piece.load(linear, first_output, rows); /* again, so that the norm may use its registers */
    } else {
        scale = make_operand<ROWS>(operand + Own::row() * pitch, norm_weight, linear, source);
    }
    const bool finishes = Own::rank() < outputs && Own::row() < linear.rows;
    const Addends addends =
        finishes ? load_addends(linear, source, first_output + Own::rank()) : Addends{};

    while (piece.row - group < rows) {
        const float sum = piece.dot(operand + group / 2 % ROWS * pitch);
        float *place = slab_sums + (piece.row * slabs + piece.slab) * ROWS;
        const bool wraps = piece.slab + job.slab_stride >= slabs;
        piece.row += job.row_stride + (wraps ? PIECE_ROWS : 0);
        piece.slab += job.slab_stride - (wraps ? slabs : 0);
        piece.load(linear, first_output, rows);
        if (threadIdx.x % 4 < ROWS) {
            place[threadIdx.x % ROWS] = sum;
        }
    }
    __syncthreads();

    if (finishes) {
        const float *own = slab_sums + (Own::rank() << linear.gated) * slabs * ROWS + Own::row();
        float product = 0;
        float up = 0;
#pragma unroll 4
        for (int slab = 0; slab < slabs; slab++) {
            product += own[slab * ROWS];
            up += linear.gated ? own[(slabs + slab) * ROWS] : 0;
        }
        store_output(linear.output, Own::row(), first_output + Own::rank(),
                     finish(linear.activation, linear.gated, scale * product, scale * up, addends));
    }
}

extern "C" cudaError_t tn_cuda_launch_matvec(tn_cuda_queue *queue, const tn_cuda_matvec *job) {
    const tn_cuda_linear &linear = job->linear;
    const bool norm = linear.norm.kind != TN_NORM_NONE;
    const int rows = built_rows(linear.rows);
    const tn_cuda_grid grid = {
        {TN_DIVIDE_UP(linear.out, job->block_outputs)},
        THREADS,
        tn_cuda_matvec_bytes(rows, linear.in, job->block_outputs << linear.gated, norm)};
    const auto kernel = with_reader(linear.weight.format, [&](auto reader) {
        using Reader = decltype(reader);
        return rows == 1 ? matvec<Reader, 1> : rows == 2 ? matvec<Reader, 2> : matvec<Reader, 4>;
    });
    const int slabs = TN_DIVIDE_UP(linear.in, SLAB);
    const Job whole = {*job, slabs, WARPS / slabs * PIECE_ROWS, WARPS % slabs,
                       sums_offset(slabs, rows, norm)};
    return tn_cuda_launch(queue, (const void *)kernel, grid, &whole);
}
