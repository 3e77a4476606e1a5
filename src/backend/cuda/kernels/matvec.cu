/* The linear op on up to four rows, in one kernel.
 *
 * A block makes a run of outputs. Its weights are cut into pieces of 8 rows by one slab of columns,
 * which its warps take in turn. A warp always has its next piece on the way, and asks for its first
 * before it waits for the input, so memory stays busy from one kernel to the next. Two blocks fit
 * on a multiprocessor for that reason. */
#include "backend/cuda/kernels/matvec.cuh"

/* After any table, shared memory is the operand's rows in bfloat16, padded with zeros to whole
 * slabs; the norm's weight, if any; and a sum for each weight row, slab and operand row. */
static __host__ __device__ int operand_pitch(int chunks) {
    return chunks + 4; /* spreads the rows over the banks */
}

static int sums_offset(int chunks, int rows, bool norm) {
    return rows * operand_pitch(chunks) + (norm ? 2 * chunks : 0);
}

/* Kernels are built for 1, 4 and, in the float formats, 2. */
static int built_rows(tn_format format, int rows) {
    return rows == 1 || (rows == 2 && !tn_is_quantised(format)) ? rows : 4;
}

extern "C" size_t tn_cuda_matvec_bytes(tn_format format, int32_t rows, int32_t in,
                                       int32_t weight_rows, bool norm) {
    const int slabs = TN_DIVIDE_UP(in, slab_columns(format));
    rows = built_rows(format, rows);
    return table_bytes(format) +
           sums_offset(slabs * slab_columns(format) / CHUNK, rows, norm) * sizeof(uint4) +
           sizeof(float) * TN_ROUND_UP(weight_rows, PIECE_ROWS) * slabs * rows;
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

/* With what would cost registers and divisions worked out by the host. */
struct Job : tn_cuda_matvec {
    int slabs;
    int row_stride; /* from a warp's piece to its next */
    int slab_stride;
    int sums_offset; /* in shared memory, in chunks of the operand */
};

template <typename Reader, int ROWS>
static __global__ void __launch_bounds__(THREADS, Piece<Reader>::RESIDENT)
    matvec(const __grid_constant__ Job job) {
    using Own = Team<ROWS>;
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    uint4 *operand = Piece<Reader>::set_up(linear);
    const int warp = threadIdx.x / WARP;
    const int group = threadIdx.x % WARP / 4;
    const int slabs = job.slabs;
    const int first_output = blockIdx.x * job.block_outputs;
    const int outputs = min(job.block_outputs, linear.out - first_output);
    const int rows = outputs << linear.gated;
    const int pitch = operand_pitch(slabs * Piece<Reader>::COLUMNS / CHUNK);
    Floats *norm_weight = (Floats *)(operand + ROWS * pitch);
    float *slab_sums = (float *)(operand + job.sums_offset);

    Piece<Reader> piece;
    int row = warp / slabs * PIECE_ROWS + group;
    int slab = warp % slabs;
    const auto load = [&] {
        piece.load(linear, weight_row(linear, first_output, row), slab, row < rows);
    };
    load();
    const int ahead = job.row_stride + threadIdx.x;
    if ((int)threadIdx.x < job.prefetch_rows && ahead < rows) {
        prefetch_to_l2(row_of(linear, weight_row(linear, first_output, ahead)),
                       linear.coding.row_bytes);
    }
    const int source = source_row(linear, min(Own::row(), linear.rows - 1));
    await_input<ROWS>(operand + Own::row() * pitch, slabs * Piece<Reader>::COLUMNS, norm_weight,
                      linear);
    float scale = 1;
    if (linear.norm.kind == TN_NORM_LAYER) {
        layer_norm(operand, pitch, norm_weight, linear);
        load(); /* again, so that the norm may use its registers */
    } else {
        scale = make_operand<ROWS>(operand + Own::row() * pitch, norm_weight, linear, source);
    }
    const bool finishes = Own::rank() < outputs && Own::row() < linear.rows;
    const Addends addends =
        finishes ? load_addends(linear, source, first_output + Own::rank()) : Addends{};

    while (row - group < rows) {
        const float sum = piece.dot(linear, operand + group / 2 % ROWS * pitch, slab);
        float *place = slab_sums + (row * slabs + slab) * ROWS;
        const bool wraps = slab + job.slab_stride >= slabs;
        row += job.row_stride + (wraps ? PIECE_ROWS : 0);
        slab += job.slab_stride - (wraps ? slabs : 0);
        load();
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
        for (int i = 0; i < slabs; i++) {
            product += own[i * ROWS];
            up += linear.gated ? own[(slabs + i) * ROWS] : 0;
        }
        store_output(linear.output, Own::row(), first_output + Own::rank(),
                     finish(linear, linear.activation, scale * product, scale * up, addends));
    }
}

extern "C" cudaError_t tn_cuda_launch_matvec(tn_cuda_queue *queue, const tn_cuda_matvec *job) {
    const tn_cuda_linear &linear = job->linear;
    const bool norm = linear.norm.kind != TN_NORM_NONE;
    const int rows = built_rows(linear.weight.format, linear.rows);
    const tn_cuda_grid grid = {{TN_DIVIDE_UP(linear.out, job->block_outputs)},
                               THREADS,
                               tn_cuda_matvec_bytes(linear.weight.format, rows, linear.in,
                                                    job->block_outputs << linear.gated, norm)};
    const auto kernel = with_weight_reader(linear.weight.format, [&](auto reader) {
        using Reader = decltype(reader);
        return rows == 1 ? matvec<Reader, 1> : rows == 2 ? matvec < Reader,
               Reader::CODED ? 4 : 2 > : matvec<Reader, 4>;
    });
    const int slab = slab_columns(linear.weight.format);
    const int slabs = TN_DIVIDE_UP(linear.in, slab);
    const Job whole = {*job, slabs, WARPS / slabs * PIECE_ROWS, WARPS % slabs,
                       sums_offset(slabs * slab / CHUNK, rows, norm)};
    return tn_cuda_launch(queue, (const void *)kernel, grid, &whole);
}
