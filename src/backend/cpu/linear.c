/* The linear op, for any number of rows.
 *
 * The input is first normed and stored as row groups. Then each task multiplies a block of those
 * groups by one of the weight's bands, over all the columns, and finishes that part of the output.
 * A band comes from memory once for a block, and from the core's cache after that. */
#include "backend/cpu/groups.h"
#include "base/system.h"

/* The config's parameters. */
enum {
    BLOCK_GROUPS,
    /* 1: fetch weights ahead of their use. That keeps memory busy during the
     * arithmetic, but where there is little of that, the hardware's own prefetcher does better. */
    FETCHES,
};

typedef struct linear_job {
    tn_cpu_groups groups;
    const tn_cpu_weight *weight;
    tn_cpu_prologue prologue;
    tn_cpu_epilogue epilogue;
    const float *input;
    int32_t pieces; /* that a group is encoded in */
    int32_t blocks;
    int32_t first_band;
    int32_t bands;
    bool fetches;
    float *padded; /* a row for each thread */
} linear_job;

/* Nothing after logits averages their errors out, and their input may have a few channels that are
 * hundreds of times the rest, as GPT-2's has. So 8 bits are too few for it. */
static const tn_cpu_product *product_for(const tn_cpu_device *device, const tn_kernel *kernel,
                                         const tn_problem *problem) {
    const tn_cpu_product_kind *kind = kernel->variant;
    if (*kind == TN_CPU_NATIVE && tn_cpu_has_quads(problem->format) && tn_makes_logits(problem)) {
        return &device->coded->two_terms;
    }
    return tn_cpu_product_of(device, problem->format, *kind);
}

static bool quantises_input(const tn_choice *choice) {
    const tn_cpu_product_kind *kind = choice->kernel->variant;
    return *kind == TN_CPU_NATIVE && tn_is_quantised(choice->problem.format);
}

static void encode_piece(void *context, int32_t task, int32_t thread) {
    const linear_job *job = context;
    const int32_t group = task / job->pieces;
    const tn_cpu_groups *groups = &job->groups;
    const int32_t first = tn_cpu_group_start(groups, group);
    const int32_t end = tn_cpu_group_start(groups, group + 1);
    float *padded = job->padded + thread * tn_cpu_padded_floats(groups->product, groups->columns);
    const tn_step_output *gather = job->epilogue.gather;
    const int32_t stop = first + tn_cpu_cut(end - first, job->pieces, task % job->pieces + 1);
    for (int32_t row = first + tn_cpu_cut(end - first, job->pieces, task % job->pieces); row < stop;
         row++) {
        const size_t source = gather ? gather[row].row : row;
        tn_cpu_encode_row(groups, first, end, row, job->input + source * groups->columns,
                          &job->prologue, padded);
    }
}

static void multiply_block(void *context, int32_t task, int32_t thread) {
    (void)thread;
    const linear_job *job = context;
    const tn_cpu_groups *groups = &job->groups;
    const int32_t band = job->first_band + task % job->bands;
    const int32_t block = task / job->bands;
    const int32_t first_group = tn_cpu_cut(groups->count, job->blocks, block);
    const int32_t passes = tn_cpu_cut(groups->count, job->blocks, block + 1) - first_group;

    _Alignas(TN_CPU_LINE) float sums[TN_CPU_MOST_SUMS];
    for (int32_t pass = 0; pass < passes; pass++) {
        const int32_t first = tn_cpu_group_start(groups, first_group + pass);
        const int32_t end = tn_cpu_group_start(groups, first_group + pass + 1);
        tn_cpu_operands operands = tn_cpu_operands_of(sums, groups, first, end, job->weight, band);
        if (job->fetches) {
            tn_cpu_look_ahead(&operands, groups, job->weight, pass, passes);
        }
        tn_cpu_fetch_epilogue(&job->epilogue, first, end - first, band);
        groups->product->multiply(&operands);
        groups->routines->finish(&job->epilogue, sums, first, end - first, band);
    }
}

static void multiply(const tn_cpu_device *device, linear_job *job) {
    const tn_cpu_slice *slice = &device->slice;
    const int32_t all = job->weight->band_count;
    const int32_t band_columns = job->epilogue.gated ? TN_CPU_BAND / 2 : TN_CPU_BAND;
    job->first_band = slice->first_column / band_columns;
    job->bands = slice->columns > 0 ? slice->columns / band_columns : all;
    const double start = job->bands < all ? tn_seconds() : 0;
    tn_pool_run(device->pool, job->blocks * job->bands, multiply_block, job);
    if (job->bands < all) {
        *slice->skipped_seconds += (tn_seconds() - start) * (all - job->bands) / job->bands;
    }
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const tn_linear *linear = &op->linear;
    const tn_cpu_product *product = product_for(device, choice->kernel, &choice->problem);
    const int32_t rows = tn_cpu_rows(device, op);
    float *words = (float *)device->scratch.start;
    linear_job job = {
        .groups = tn_cpu_groups_of(device, product, choice->problem.format, words, rows,
                                   choice->problem.in),
        .weight = &device->weights[linear->weight],
        .prologue = {tn_cpu_bind_norm(device, &linear->norm), tn_cpu_vector(device, linear->order)},
        .input = tn_cpu_value(device, op->input),
        .fetches = choice->config.parameter[FETCHES],
        .padded = words + rows * tn_cpu_row_words(product, choice->problem.in),
    };
    job.epilogue = (tn_cpu_epilogue){
        .output = tn_cpu_value(device, op->output) + linear->first_column,
        .width = choice->problem.out,
        .stride = device->program->values[op->output].width,
        .bias = tn_cpu_vector(device, linear->bias),
        .residual = tn_cpu_value(device, linear->residual),
        .gather = linear->gathers ? device->step->outputs : NULL,
        .activation = linear->activation,
        .limit = linear->limit,
        .gated = linear->gated,
    };
    job.blocks = TN_DIVIDE_UP(job.groups.count, choice->config.parameter[BLOCK_GROUPS]);
    job.pieces = TN_DIVIDE_UP(rows, job.groups.count * device->routines->group_rows);
    tn_pool_run(device->pool, job.groups.count * job.pieces, encode_piece, &job);
    multiply(device, &job);
    return TINE_OK;
}

static size_t scratch(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_cpu_product *product = product_for(device, choice->kernel, &choice->problem);
    return sizeof(float) * (choice->problem.rows * tn_cpu_row_words(product, choice->problem.in) +
                            device->threads * tn_cpu_padded_floats(product, choice->problem.in));
}

static int32_t bands_in(const tn_problem *problem) {
    return TN_DIVIDE_UP(problem->out * (problem->gated ? 2 : 1), TN_CPU_BAND);
}

static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    const tn_cpu_device *device = state;
    if (!product_for(device, kernel, problem)) {
        return 0;
    }
    const int32_t groups = TN_DIVIDE_UP(problem->rows, tn_cpu_group_rows(device, problem->format));
    int count = 0;
    out[count++] = (tn_config){{[BLOCK_GROUPS] = groups, [FETCHES] = 1}};
    /* Quantised weights have larger groups, and too much to unpack to go without fetching. */
    const bool coded = tn_is_quantised(problem->format);
    if (groups <= 2 && !coded) {
        out[count++] = (tn_config){{[BLOCK_GROUPS] = groups, [FETCHES] = 0}};
    }
    /* The smallest blocks only make more tasks, where there are too few for the threads. */
    const int32_t smallest = bands_in(problem) < 4 * device->threads ? 2 : 8;
    for (int32_t block = coded ? 4 : 32; block >= (coded ? 1 : smallest); block /= coded ? 2 : 4) {
        if (block < groups) {
            out[count++] = (tn_config){{[BLOCK_GROUPS] = block, [FETCHES] = 1}};
        }
    }
    return count;
}

static double estimate(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_problem *problem = &choice->problem;
    const tn_cpu_product *product = product_for(device, choice->kernel, problem);
    const int32_t groups = TN_DIVIDE_UP(problem->rows, tn_cpu_group_rows(device, problem->format));
    const int32_t blocks = TN_DIVIDE_UP(groups, choice->config.parameter[BLOCK_GROUPS]);
    const int32_t bands = bands_in(problem);
    const double rows = (double)problem->rows / blocks;
    const double band_bytes = (double)tn_format_bytes(problem->format, problem->in) * TN_CPU_BAND;
    const double block_bytes = rows * tn_cpu_row_chunks(product, problem->in) * TN_CPU_LINE;

    double task = tn_cpu_task_seconds(product, rows * TN_CPU_BAND * problem->in, band_bytes,
                                      choice->config.parameter[FETCHES]);
    if (!choice->config.parameter[FETCHES] &&
        problem->rows > tn_cpu_one_pass_rows(device, problem->format)) {
        task *= 1.3; /* memory is idle in every pass but the first */
    }
    if (groups > 1 && block_bytes + 2 * band_bytes > TN_CPU_OWN_CACHE_BYTES) {
        /* The block is read again for each band, from a cache that has less room for each core. */
        const bool shared = block_bytes <= TN_CPU_SHARED_CACHE_BYTES;
        task += block_bytes / TN_CPU_MEMORY_BYTES_A_SECOND / (shared ? 8 : 2);
    }
    const int32_t turns = TN_DIVIDE_UP(blocks * bands, device->threads);
    return turns * task;
}

#define LINEAR_KERNEL(kernel_name, kind)                                                           \
    {                                                                                              \
        .name = (kernel_name), .op = TN_OP_LINEAR, .parameter_names = {"block_groups", "fetches"}, \
        .variant = &(const tn_cpu_product_kind){kind}, .configs = configs, .estimate = estimate,   \
        .scratch = scratch, .launch = launch, .splits = TN_SPLITS_PROLOGUE,                        \
        .quantises_input = quantises_input,                                                        \
    }

const tn_kernel tn_cpu_widened_linear_kernel = LINEAR_KERNEL("linear_widened", TN_CPU_WIDENED);
const tn_kernel tn_cpu_native_linear_kernel = LINEAR_KERNEL("linear_native", TN_CPU_NATIVE);
