/* The kernel table's entries for the linear op: Tine's own for a few rows and for many, and
 * cuBLASLt between two small kernels. */
#include "backend/cuda/device.h"

enum {
    MOST_MATVEC_OUTPUTS = 128,
    PAIRED_OUTPUTS = 64,
    SMALL_BYTES = 256 << 10, /* of a weight, for each multiprocessor */
    MATVEC_PIECE_ROWS = 8,
    MATVEC_PREFETCH_KB = 32,
    MOST_SPLITS = 16,
    LEAST_SPLIT_COLUMNS = 256,
    WIDENED_BYTES = 128 << 20,
    BLAS_ALIGNED_COLUMNS = TN_CUDA_ALIGNMENT / 2, /* as cuBLASLt takes a matrix to be */
};

tn_cuda_linear tn_cuda_linear_of(const tn_cuda_device *device, const tn_op *op) {
    tn_cuda_matrix output = tn_cuda_value(device, op->output);
    output.data = (char *)output.data + tn_format_bytes(output.format, op->linear.first_column);
    return (tn_cuda_linear){
        .step = device->step,
        .weight = device->weights[op->linear.weight],
        .coding = tn_cuda_weight_coding(device, op->linear.weight),
        .input = tn_cuda_value(device, op->input),
        .residual = tn_cuda_value(device, op->linear.residual),
        .output = output,
        .norm = tn_cuda_norm_of(device, &op->linear.norm),
        .bias = tn_cuda_vector(device, op->linear.bias),
        .rows = tn_cuda_rows(device, op),
        .in = device->program->values[op->input].width,
        .out = tn_linear_width(device->program, &op->linear),
        .activation = op->linear.activation,
        .limit = op->linear.limit,
        .gated = op->linear.gated,
        .gathers = op->linear.gathers,
    };
}

static int32_t weight_rows(const tn_problem *problem) {
    return problem->gated ? 2 * problem->out : problem->out;
}

static size_t row_bytes(const tn_problem *problem) {
    return tn_cuda_row_bytes(problem->format, tn_cuda_pitch(problem->in));
}

static double streaming_seconds(const tn_cuda_device *device, const tn_problem *problem) {
    return tn_cuda_reading_seconds(device, (double)row_bytes(problem) * weight_rows(problem));
}

static double operations(const tn_problem *problem, int32_t rows) {
    return 2.0 * rows * problem->in * weight_rows(problem);
}

/* ---- The operand of a product ---- */

static bool is_legal(const tn_cuda_device *device, const tn_problem *problem) {
    return tn_cuda_takes(problem->format) &&
           (!problem->ordered || problem->in * sizeof(uint16_t) <= device->queue.shared_bytes);
}

/* Whether the input, which is bfloat16 unless it is precise, cannot serve as the operand. */
static bool needs_operand(const tn_problem *problem, tn_format format) {
    return problem->precise_input || problem->gathers || problem->ordered ||
           problem->in % TN_CUDA_CHUNK || format != TN_BF16;
}

static tn_cuda_matrix carve_operand(tn_cuda_carver *carver, const tn_problem *problem,
                                    tn_format format) {
    return tn_cuda_carve_matrix(carver, problem->rows, problem->in, format);
}

/* Fills `operand`, or points it at the input if that will do. */
static tine_status make_operand(tn_cuda_matrix *operand, tn_cuda_device *device, const tn_op *op,
                                const tn_problem *problem, tine_error *error) {
    const tn_cuda_staging staging = {tn_cuda_linear_of(device, op), *operand,
                                     tn_cuda_vector(device, op->linear.order)};
    if (!needs_operand(problem, operand->format)) {
        *operand = staging.linear.input;
        return TINE_OK;
    }
    TN_CUDA_TRY(tn_cuda_launch_operand(&device->queue, &staging));
    return TINE_OK;
}

static double operand_seconds(const tn_cuda_device *device, const tn_problem *problem,
                              tn_format format) {
    const double bytes =
        (double)problem->rows * (4.0 * problem->in + tn_format_bytes(format, problem->in));
    return needs_operand(problem, format)
               ? TN_CUDA_KERNEL_SECONDS + tn_cuda_reading_seconds(device, bytes)
               : 0;
}

/* ---- A few rows ---- */

/* Shares the outputs evenly among so many blocks for each multiprocessor. */
static int32_t even_outputs(const tn_cuda_device *device, const tn_problem *problem,
                            int32_t blocks) {
    return TN_DIVIDE_UP(problem->out, blocks * device->multiprocessors);
}

/* One block on each multiprocessor leaves room for the next kernel's, which suits a small weight.
 * A quantised one needs the warps of two to decode it. */
static bool is_small(const tn_cuda_device *device, const tn_problem *problem, size_t bytes) {
    return !tn_is_quantised(problem->format) &&
           (even_outputs(device, problem, 1) << problem->gated) * row_bytes(problem) <= bytes;
}

/* A large weight needs two blocks on each to keep memory busy. Short blocks take whole pieces. */
static int32_t paired_outputs(const tn_cuda_device *device, const tn_problem *problem) {
    const int32_t outputs = even_outputs(device, problem, 2);
    const int32_t piece = MATVEC_PIECE_ROWS >> problem->gated;
    const int32_t most = tn_is_quantised(problem->format) ? MOST_MATVEC_OUTPUTS : PAIRED_OUTPUTS;
    return outputs < 3 * piece ? TN_ROUND_UP(outputs, piece) : TN_MIN(outputs, most);
}

static int matvec_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                          const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    const int32_t paired = paired_outputs(device, problem);
    /* A large weight's single blocks time well in a trial, but in a step they crowd together on the
     * multiprocessors that the last kernel leaves first. */
    const int32_t sizes[] = {
        paired, even_outputs(device, problem, is_small(device, problem, SMALL_BYTES) ? 1 : 2)};
    const size_t room =
        problem->rows == 1 ? device->queue.shared_bytes : TN_CUDA_SMALL_SHARED_BYTES;
    /* The kernel would gather an operand that is in order already, along with the residual. */
    const bool legal = problem->rows <= TN_CUDA_MATVEC_ROWS && is_legal(device, problem) &&
                       !(problem->ordered && problem->gathers);
    int count = 0;
    for (size_t i = 0; i < TN_COUNT(sizes) && legal; i++) {
        const int32_t outputs = TN_MIN(sizes[i], MOST_MATVEC_OUTPUTS);
        const bool wanted = (i == 0 || outputs > paired) &&
                            tn_cuda_matvec_bytes(problem->format, problem->rows, problem->in,
                                                 outputs << problem->gated, problem->norm) <= room;
        if (wanted) {
            out[count++] = (tn_config){{outputs, 0}};
        }
        if (wanted && device->queue.can_overlap) {
            out[count++] = (tn_config){{outputs, MATVEC_PREFETCH_KB}};
        }
    }
    return count;
}

/* The configs lie within a few percent of each other. A prefetch pays where each block starts
 * before the last kernel has ended, and so not in a weight that takes many waves of blocks. */
static double matvec_estimate(const void *state, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const int32_t *parameter = choice->config.parameter;
    /* Attention, which gains most from an early start, follows a product that is only normed. */
    const bool before_attention = problem->norm && !problem->activation;
    const bool small = is_small(state, problem, before_attention ? SMALL_BYTES : SMALL_BYTES / 2);
    const bool paired = parameter[0] == paired_outputs(state, problem);
    const bool one_wave = parameter[0] >= even_outputs(state, problem, 2);
    return (streaming_seconds(state, problem) + TN_CUDA_KERNEL_SECONDS +
            0.3e-6 * (problem->rows - 1)) *
           (paired != small ? 1 : 1.04) * ((parameter[1] > 0) == one_wave ? 1 : 1.01);
}

static size_t matvec_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    tn_cuda_carver carver = {0};
    carve_operand(&carver, &choice->problem, TN_BF16);
    return carver.used;
}

static tine_status launch_matvec(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    const int32_t *parameter = choice->config.parameter;
    tn_cuda_matvec matvec = {
        .linear = tn_cuda_linear_of(device, op),
        .block_outputs = parameter[0],
        .prefetch_rows = TN_DIVIDE_UP((size_t)parameter[1] << 10, row_bytes(&choice->problem)),
    };
    if (choice->problem.ordered) {
        matvec.linear.input =
            carve_operand(&(tn_cuda_carver){device->scratch, 0}, &choice->problem, TN_BF16);
        TN_TRY(make_operand(&matvec.linear.input, device, op, &choice->problem, error));
        matvec.linear.norm = (tn_cuda_norm){0};
    }
    TN_CUDA_TRY(tn_cuda_launch_matvec(&device->queue, &matvec));
    return TINE_OK;
}

const tn_kernel tn_cuda_matvec_kernel = {
    .name = "matvec",
    .op = TN_OP_LINEAR,
    .parameter_names = {"block_outputs", "prefetch_kb"},
    .configs = matvec_configs,
    .estimate = matvec_estimate,
    .scratch = matvec_scratch,
    .launch = launch_matvec,
};

/* ---- Tine's own matrix product ---- */

static int64_t tile_count(const tn_problem *problem, int32_t tile_rows) {
    return (int64_t)TN_DIVIDE_UP(problem->rows, tile_rows) *
           TN_DIVIDE_UP(weight_rows(problem), TN_CUDA_MATMUL_WEIGHT_ROWS(tile_rows));
}

static int matmul_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                          const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    static const struct {
        int32_t tile_rows;
        int32_t least_rows;
        int32_t most_rows;
        int32_t stages[2];
    } tiles[] = {{16, 1, 16, {4, 8}},
                 {32, 17, 32, {4, 8}},
                 {64, 33, 256, {4, 8}},
                 {128, 65, INT32_MAX, {2, 3}}};
    const int32_t most_splits = TN_MIN(TN_DIVIDE_UP(problem->in, LEAST_SPLIT_COLUMNS), MOST_SPLITS);
    int count = 0;
    for (size_t i = 0; i < TN_COUNT(tiles); i++) {
        const int32_t tile_rows = tiles[i].tile_rows;
        /* A quantised weight's tallest tile serves for any number of rows. */
        const bool fits =
            problem->rows >= tiles[i].least_rows && is_legal(device, problem) &&
            (tn_is_quantised(problem->format)
                 ? tile_rows == 64 || (tile_rows < 64 && problem->rows <= tiles[i].most_rows)
                 : problem->rows <= tiles[i].most_rows);
        const size_t stage_bytes =
            tn_cuda_matmul_stage_bytes(tile_rows, (tn_format)problem->format);
        /* As many splits as give each multiprocessor so many blocks. */
        int32_t last = 0;
        for (int32_t blocks = 1; blocks <= 3; blocks++) {
            const int64_t even = blocks * device->multiprocessors / tile_count(problem, tile_rows);
            const int32_t splits = TN_MAX(TN_MIN(even, most_splits), 1);
            for (size_t depth = 0; depth < TN_COUNT(tiles[i].stages); depth++) {
                const int32_t stages = tiles[i].stages[depth];
                if (fits && splits > last && stages * stage_bytes <= device->queue.shared_bytes) {
                    out[count++] = (tn_config){{tile_rows, splits, stages}};
                }
            }
            last = splits;
        }
    }
    return count;
}

static double matmul_estimate(const void *state, const tn_choice *choice) {
    const tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const int32_t tile_rows = choice->config.parameter[0];
    const int32_t splits = choice->config.parameter[1];
    const double blocks = (double)tile_count(problem, tile_rows) * splits;
    const int32_t stages = choice->config.parameter[2];
    const double per_multiprocessor = blocks / device->multiprocessors;
    const size_t ring_bytes =
        stages * tn_cuda_matmul_stage_bytes(tile_rows, (tn_format)problem->format);
    /* It takes about two blocks on each multiprocessor to keep it busy, and they must fit there. */
    const double fitting = (double)(size_t)(device->queue.shared_bytes / ring_bytes);
    const double busy = fmin(0.55 + 0.3 * fmin(per_multiprocessor, fitting), 1) *
                        fmin(per_multiprocessor / 0.7, 1) * (stages == 2 || stages == 4 ? 0.97 : 1);
    const double arithmetic = operations(problem, TN_ROUND_UP(problem->rows, tile_rows)) *
                              (problem->format == TN_BF16         ? 1
                               : tn_is_quantised(problem->format) ? 1.2
                                                                  : 2) /
                              (tn_cuda_tensor_rate(device) * (tile_rows > 64 ? 0.35 : 0.25));
    return operand_seconds(device, problem, TN_BF16) + TN_CUDA_KERNEL_SECONDS +
           fmax(1.08 * streaming_seconds(device, problem), arithmetic) / busy +
           (splits > 1
                ? (tile_rows > 32 ? 3e-6 : 0.5e-6) * per_multiprocessor + 6e-9 * splits * tile_rows
                : 0);
}

static size_t lay_out_matmul(tn_cuda_matmul *out, char *scratch, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    tn_cuda_carver carver = {scratch, 0};
    out->tile_rows = choice->config.parameter[0];
    out->splits = choice->config.parameter[1];
    out->stages = choice->config.parameter[2];
    out->operand = carve_operand(&carver, problem, TN_BF16);
    out->partials = tn_cuda_carve(
        &carver, out->splits > 1 ? out->splits * tile_count(problem, out->tile_rows) : 0,
        sizeof(float) * out->tile_rows * TN_CUDA_MATMUL_WEIGHT_ROWS(out->tile_rows));
    return carver.used;
}

static size_t matmul_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    tn_cuda_matmul matmul;
    return lay_out_matmul(&matmul, NULL, choice);
}

static tine_status launch_matmul(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_matmul matmul = {tn_cuda_linear_of(device, op), .counters = device->counters};
    lay_out_matmul(&matmul, device->scratch, choice);
    TN_TRY(make_operand(&matmul.operand, device, op, &choice->problem, error));
    TN_CUDA_TRY(tn_cuda_launch_matmul(&device->queue, &matmul));
    return TINE_OK;
}

const tn_kernel tn_cuda_matmul_kernel = {
    .name = "matmul",
    .splits = TN_SPLITS_PROLOGUE,
    .op = TN_OP_LINEAR,
    .parameter_names = {"tile_rows", "splits", "stages"},
    .configs = matmul_configs,
    .estimate = matmul_estimate,
    .scratch = matmul_scratch,
    .launch = launch_matmul,
};

/* ---- cuBLASLt ---- */

static int blas_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                        const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    if (!device->blas || problem->rows < (tn_is_quantised(problem->format) ? 64 : 8) ||
        !is_legal(device, problem) || (problem->gated && problem->out % TN_CUDA_CHUNK)) {
        return 0;
    }
    int count = 0;
    for (int32_t rank = 0; rank < TN_CUDA_BLAS_RANKS; rank++) {
        out[count++] = (tn_config){{rank, 1}};
    }
    if (problem->gated &&
        problem->out % BLAS_ALIGNED_COLUMNS == 0) { /* gate and up as separate products */
        out[count++] = (tn_config){{0, 2}};
    }
    return count;
}

/* Not float16, whose range a product may pass. */
static tn_format product_format(const tn_problem *problem) {
    return tn_cuda_blas_format(problem->format) == TN_BF16 && !problem->precise ? TN_BF16 : TN_F32;
}

/* Whether cuBLASLt cannot make the output itself. */
static bool needs_finish(const tn_problem *problem) {
    return problem->bias || problem->activation || problem->gated ||
           (problem->residual && problem->gathers) ||
           problem->first_column % BLAS_ALIGNED_COLUMNS ||
           (product_format(problem) == TN_F32 && !problem->precise);
}

static double blas_estimate(const void *state, const tn_choice *choice) {
    const tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const double rate = tn_cuda_tensor_rate(device) * (problem->format == TN_F32 ? 0.4 : 0.85);
    const double product_bytes =
        (double)problem->rows *
        (double)tn_format_bytes(product_format(problem), weight_rows(problem));
    const double finish =
        TN_CUDA_KERNEL_SECONDS + tn_cuda_reading_seconds(device, 1.5 * product_bytes);
    const tn_format format = tn_cuda_blas_format(problem->format);
    const double reading = tn_cuda_reading_seconds(
        device, (double)tn_format_bytes(format, problem->in) * weight_rows(problem));
    const double widening = format != problem->format ? 2 * TN_CUDA_KERNEL_SECONDS + reading +
                                                            streaming_seconds(device, problem)
                                                      : 0;
    return operand_seconds(device, problem, format) + widening +
           fmax(1.08 * reading, operations(problem, problem->rows) / rate) *
               (1 + 0.02 * choice->config.parameter[0]) +
           2.5 * TN_CUDA_KERNEL_SECONDS * choice->config.parameter[1] +
           (needs_finish(problem) ? finish : 0);
}

/* A quantised weight is widened in equal slices, each of which is a product. */
static int32_t slice_rows(const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const int32_t rows = tn_cuda_pitch(weight_rows(problem)) / choice->config.parameter[1];
    const size_t bytes = tn_format_bytes(TN_BF16, problem->in) * rows;
    const int32_t slices =
        tn_is_quantised(problem->format) ? TN_DIVIDE_UP(bytes, WIDENED_BYTES) : 1;
    return slices > 1 ? TN_ROUND_UP(TN_DIVIDE_UP(rows, slices), BLAS_ALIGNED_COLUMNS) : rows;
}

typedef struct blas_room {
    void *workspace;
    tn_cuda_matrix operand;
    tn_cuda_matrix result;
    tn_cuda_matrix widened;
    size_t bytes;
} blas_room;

static blas_room lay_out_product(char *scratch, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    tn_cuda_carver carver = {scratch, 0};
    blas_room room;
    room.workspace = tn_cuda_carve(&carver, TN_CUDA_BLAS_WORKSPACE, 1);
    room.operand = carve_operand(&carver, problem, tn_cuda_blas_format(problem->format));
    room.result = tn_cuda_carve_matrix(&carver, needs_finish(problem) ? problem->rows : 0,
                                       weight_rows(problem), product_format(problem));
    room.widened = tn_cuda_carve_matrix(
        &carver, tn_is_quantised(problem->format) ? slice_rows(choice) : 0, problem->in, TN_BF16);
    room.bytes = carver.used;
    return room;
}

static size_t blas_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    return lay_out_product(NULL, choice).bytes;
}

static tine_status launch_blas(void *state, const tn_op *op, const tn_choice *choice,
                               tine_error *error) {
    tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const tn_cuda_linear linear = tn_cuda_linear_of(device, op);
    const blas_room room = lay_out_product(device->scratch, choice);
    const size_t rows = tn_cuda_pitch(weight_rows(problem));
    tn_cuda_product product = {.weight = linear.weight,
                               .result = needs_finish(problem) ? room.result : linear.output,
                               .addend = needs_finish(problem) ? NULL : linear.residual.data,
                               .operand = room.operand,
                               .rows = linear.rows,
                               .rank = choice->config.parameter[0],
                               .workspace = room.workspace};
    TN_TRY(make_operand(&product.operand, device, op, problem, error));
    for (size_t first = 0; first < rows; first += slice_rows(choice)) {
        const size_t skipped = tn_format_bytes(product.result.format, first);
        tn_cuda_product part = product;
        part.out = (int32_t)TN_MIN(rows - first, (size_t)slice_rows(choice));
        part.weight.data = (char *)part.weight.data + first * row_bytes(problem);
        part.result.data = (char *)part.result.data + skipped;
        part.addend = part.addend ? (const char *)part.addend + skipped : NULL;
        if (tn_is_quantised(problem->format)) {
            tn_cuda_staging widening = {linear, .matrix = room.widened};
            widening.linear.weight = part.weight;
            widening.linear.out = part.out;
            TN_CUDA_TRY(tn_cuda_launch_widen(&device->queue, &widening));
            part.weight = room.widened;
        }
        TN_TRY(tn_cuda_multiply(device, &part, error));
    }
    if (needs_finish(problem)) {
        const tn_cuda_staging staging = {linear, .matrix = product.result};
        TN_CUDA_TRY(tn_cuda_launch_finish(&device->queue, &staging));
    }
    return TINE_OK;
}

const tn_kernel tn_cuda_blas_kernel = {
    .name = "cublaslt",
    .splits = TN_SPLITS_PROLOGUE | TN_SPLITS_EPILOGUE,
    .op = TN_OP_LINEAR,
    .parameter_names = {"rank", "products"},
    .configs = blas_configs,
    .estimate = blas_estimate,
    .scratch = blas_scratch,
    .launch = launch_blas,
    .setup_seconds = 0.005,
};
