/* The kernel table's entries for the experts op: each route by itself, and three ways with routes
 * sorted by expert. */
#include "backend/cuda/device.h"

enum {
    MOST_UNSORTED_ROUTES = 512,
    MOST_BLOCK_OUTPUTS = 128,
    PIECE_ROWS = 8,
    HOPPER_STAGES = 0, /* stands for the kernel with warpgroup products, which has its own ring */
};

/* What lies between the op's input and its output. */
typedef struct stages {
    tn_cuda_matrix inner;  /* by route */
    tn_cuda_matrix halves; /* by route: gate, then up, if they are separate products */
} stages;

static stages carve_stages(tn_cuda_carver *carver, const tn_problem *problem, bool separate) {
    const size_t routes = tn_routes_of(problem);
    stages out;
    out.inner = tn_cuda_carve_matrix(carver, routes, problem->inner, TN_BF16);
    out.halves = tn_cuda_carve_matrix(carver, separate ? routes : 0, 2 * out.inner.pitch, TN_BF16);
    return out;
}

tn_cuda_router tn_cuda_router_of(const tn_cuda_device *device, const tn_op *op) {
    const tn_experts *own = &op->experts;
    return (tn_cuda_router){
        .row_count = tn_cuda_row_count(device, op),
        .scores = tn_cuda_value(device, own->scores),
        .scales = tn_cuda_vector(device, own->scales),
        .routed = own->routed,
        .top_k = own->top_k,
        .row_routes = own->top_k + own->shared,
        .renormalises = own->renormalises,
    };
}

tn_cuda_routed tn_cuda_up_of(const tn_cuda_device *device, const tn_op *op) {
    const tn_program *program = device->program;
    const tn_cuda_linear linear = {
        .weight = device->weights[op->experts.up],
        .coding = tn_cuda_weight_coding(device, op->experts.up),
        .input = tn_cuda_value(device, op->input),
        .norm = tn_cuda_norm_of(device, &op->experts.norm),
        .bias = tn_cuda_vector(device, op->experts.up_bias),
        .rows = tn_cuda_rows(device, op),
        .in = program->values[op->input].width,
        .out = program->weights[op->experts.down].columns,
        .activation = op->experts.activation,
        .limit = op->experts.limit,
        .gated = true,
    };
    return (tn_cuda_routed){linear, .expert_rows = 2 * linear.out};
}

tn_cuda_routed tn_cuda_down_of(const tn_cuda_device *device, const tn_op *op) {
    const tn_program *program = device->program;
    const tn_cuda_linear linear = {
        .weight = device->weights[op->experts.down],
        .coding = tn_cuda_weight_coding(device, op->experts.down),
        .residual = tn_cuda_value(device, op->experts.residual),
        .output = tn_cuda_value(device, op->output),
        .bias = tn_cuda_vector(device, op->experts.down_bias),
        .rows = tn_cuda_rows(device, op),
        .in = program->weights[op->experts.down].columns,
        .out = program->values[op->output].width,
    };
    return (tn_cuda_routed){linear, .expert_rows = linear.out};
}

static tn_cuda_routed up_of(const tn_cuda_device *device, const tn_op *op, const stages *between) {
    tn_cuda_routed up = tn_cuda_up_of(device, op);
    up.linear.output = between->inner;
    return up;
}

static tn_cuda_routed down_of(const tn_cuda_device *device, const tn_op *op,
                              const stages *between) {
    tn_cuda_routed down = tn_cuda_down_of(device, op);
    down.linear.input = between->inner;
    return down;
}

/* The gate's product alone, or the up's. */
static tn_cuda_routed half_of(tn_cuda_routed up, const stages *between, int32_t half) {
    up.first_row = half * up.linear.out;
    up.linear.activation = TN_ACTIVATION_NONE;
    up.linear.gated = false;
    up.linear.output = between->halves;
    up.linear.output.data = (uint16_t *)between->halves.data + half * between->inner.pitch;
    return up;
}

static cudaError_t launch_activation(tn_cuda_device *device, tn_cuda_routed up,
                                     const stages *between, const tn_problem *problem) {
    up.linear.rows *= problem->top_k;
    up.linear.bias = NULL;
    return tn_cuda_launch_finish(&device->queue,
                                 &(tn_cuda_staging){up.linear, .matrix = between->halves});
}

static double expert_seconds(const tn_cuda_device *device, const tn_problem *problem) {
    const double up = 2.0 * problem->inner * (double)tn_format_bytes(problem->format, problem->in);
    const double down =
        problem->out * (double)tn_format_bytes(problem->down_format, problem->inner);
    return tn_cuda_reading_seconds(device, up + down);
}

static bool has_formats(const tn_problem *problem) {
    return tn_cuda_takes(problem->format) && tn_cuda_takes(problem->down_format);
}

/* ---- Unsorted ---- */

enum {
    PRODUCTS,
    UP_OUTPUTS,
    DOWN_OUTPUTS,
    PREFETCHES,
};

/* Whole pieces, for about so many blocks on each multiprocessor. */
static int32_t outputs_for(const tn_cuda_device *device, int32_t width, int64_t copies,
                           int32_t blocks, int32_t piece) {
    const int64_t each = TN_MAX(blocks * device->multiprocessors / copies, 1);
    return TN_MIN(TN_ROUND_UP(TN_DIVIDE_UP(width, each), piece), MOST_BLOCK_OUTPUTS);
}

static bool fits(const tn_cuda_device *device, const tn_problem *problem, const tn_config *config) {
    const tn_format format = (tn_format)problem->format;
    const size_t up = tn_cuda_routed_matvec_bytes(format, problem->in,
                                                  2 * config->parameter[UP_OUTPUTS], 1, true);
    const size_t down =
        tn_cuda_routed_matvec_bytes(problem->down_format, problem->inner,
                                    config->parameter[DOWN_OUTPUTS], problem->top_k, false);
    return !problem->ordered && has_formats(problem) &&
           TN_MAX(up, down) <= device->queue.shared_bytes;
}

static int unsorted_configs(tn_config out[TN_MAX_CONFIGS], const void *state,
                            const tn_kernel *kernel, const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    /* Blocks on each multiprocessor stand in for the outputs. The first is the usual best. */
    static const tn_config wanted[] = {{{1, 2, 2, 1}}, {{1, 2, 2, 0}}, {{1, 1, 1, 1}},
                                       {{1, 1, 1, 0}}, {{1, 2, 1, 1}}, {{2, 2, 2, 0}}};
    const int64_t routes = tn_routes_of(problem);
    int count = 0;
    for (size_t i = 0; i < TN_COUNT(wanted) && routes <= MOST_UNSORTED_ROUTES; i++) {
        tn_config config = wanted[i];
        int32_t *parameter = config.parameter;
        parameter[UP_OUTPUTS] =
            outputs_for(device, problem->inner, routes, parameter[UP_OUTPUTS], PIECE_ROWS / 2);
        parameter[DOWN_OUTPUTS] =
            outputs_for(device, problem->out, problem->rows, parameter[DOWN_OUTPUTS], PIECE_ROWS);
        parameter[PREFETCHES] &= device->queue.can_overlap && problem->rows == 1;
        bool is_new = fits(device, problem, &config);
        for (int before = 0; before < count; before++) {
            is_new = is_new && memcmp(&out[before], &config, sizeof config) != 0;
        }
        out[count] = config;
        count += is_new;
    }
    return count;
}

static double sorted_seconds(const tn_cuda_device *device, const tn_problem *problem);

/* By the rule, it is the choice below TN_SORTED_ROUTES and only there. */
static double unsorted_estimate(const void *state, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const double own =
        (double)tn_routes_of(problem) * expert_seconds(state, problem) + 3 * TN_CUDA_KERNEL_SECONDS;
    const double sorted = sorted_seconds(state, problem);
    return (tn_routes_of(problem) < TN_SORTED_ROUTES ? fmin(own, 0.99 * sorted)
                                                     : fmax(own, 1.5 * sorted)) +
           2 * TN_CUDA_KERNEL_SECONDS * (choice->config.parameter[PRODUCTS] - 1);
}

static size_t unsorted_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    tn_cuda_carver carver = {0};
    carve_stages(&carver, &choice->problem, choice->config.parameter[PRODUCTS] > 1);
    return carver.used;
}

static tine_status launch_unsorted(void *state, const tn_op *op, const tn_choice *choice,
                                   tine_error *error) {
    tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const int32_t *parameter = choice->config.parameter;
    const bool separate = parameter[PRODUCTS] > 1;
    const stages between = carve_stages(&(tn_cuda_carver){device->scratch, 0}, problem, separate);
    const tn_cuda_routed up = up_of(device, op, &between);
    tn_cuda_routed_matvec job = {tn_cuda_router_of(device, op),
                                 .block_outputs = parameter[UP_OUTPUTS]};
    for (int32_t half = 0; half < parameter[PRODUCTS]; half++) {
        job.product = separate ? half_of(up, &between, half) : up;
        TN_CUDA_TRY(tn_cuda_launch_spread_matvec(&device->queue, &job));
    }
    if (separate) {
        TN_CUDA_TRY(launch_activation(device, up, &between, problem));
    }
    job.product = down_of(device, op, &between);
    job.block_outputs = parameter[DOWN_OUTPUTS];
    job.prefetches = parameter[PREFETCHES];
    TN_CUDA_TRY(tn_cuda_launch_joining_matvec(&device->queue, &job));
    return TINE_OK;
}

const tn_kernel tn_cuda_unsorted_kernel = {
    .name = "unsorted",
    .op = TN_OP_EXPERTS,
    .parameter_names = {"products", "up_outputs", "down_outputs", "prefetches"},
    .configs = unsorted_configs,
    .estimate = unsorted_estimate,
    .scratch = unsorted_scratch,
    .launch = launch_unsorted,
};

/* ---- Sorted ---- */

enum {
    TILE_ROWS,
    STAGES,
};

typedef struct sorting_variant {
    bool separate; /* gate, up and the activation are three kernels */
    bool grouped;  /* a block takes all of an expert's routes, and not one tile of them */
} sorting_variant;

static double routes_each(const tn_problem *problem) {
    return (double)tn_routes_of(problem) / problem->experts;
}

/* The best comes first. Only the plain way is offered with more than one. */
static int sorted_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                          const tn_problem *problem) {
    const tn_cuda_device *device = state;
    const sorting_variant *way = kernel->variant;
    const tn_format format = (tn_format)problem->format;
    const double each = routes_each(problem);
    if (!has_formats(problem) ||
        (problem->rows == 1 && unsorted_configs(out, state, kernel, problem) > 0)) {
        return 0;
    }
    const tn_format down = problem->down_format;
    const bool coded = tn_is_quantised(format) || tn_is_quantised(down);
    const bool hopper = device->is_hopper && tn_cuda_blas_format(format) == TN_BF16 &&
                        tn_cuda_blas_format(down) == TN_BF16;
    const struct {
        bool wanted;
        tn_config config;
    } ranked[] = {
        {hopper && each >= 16, {{128, HOPPER_STAGES}}},
        {each > 48 && !coded, {{128, 3}}},
        {each > 48 && !coded, {{128, 2}}},
        {each > 8 && (each <= 128 || coded), {{64, 4}}},
        {each <= 32, {{16, coded ? 8 : 4}}},
        {each <= 32, {{16, coded ? 4 : 8}}},
        {each <= 8 && problem->rows > 16, {{64, 4}}},
        {hopper && each < 16 && problem->rows > 16, {{128, HOPPER_STAGES}}},
    };
    int count = 0;
    for (size_t i = 0; i < TN_COUNT(ranked); i++) {
        const int32_t *parameter = ranked[i].config.parameter;
        const size_t bytes =
            parameter[STAGES] * TN_MAX(tn_cuda_matmul_stage_bytes(parameter[TILE_ROWS], format),
                                       tn_cuda_matmul_stage_bytes(parameter[TILE_ROWS], down));
        if (ranked[i].wanted && bytes <= device->queue.shared_bytes) {
            out[count++] = ranked[i].config;
        }
    }
    return way->separate || way->grouped ? TN_MIN(count, 1) : count;
}

static double sorted_seconds(const tn_cuda_device *device, const tn_problem *problem) {
    const double reached = problem->experts * (1 - exp(-routes_each(problem)));
    const double numbers = (double)tn_routes_of(problem) * problem->in;
    return fmax(1.1 * reached * expert_seconds(device, problem),
                6 * numbers * problem->inner / (0.5 * tn_cuda_tensor_rate(device))) +
           tn_cuda_reading_seconds(device, 4 * numbers) + 8 * TN_CUDA_KERNEL_SECONDS;
}

static double sorted_estimate(const void *state, const tn_choice *choice) {
    const sorting_variant *way = choice->kernel->variant;
    return sorted_seconds(state, &choice->problem) * (way->separate ? 1.2 : way->grouped ? 1.1 : 1);
}

typedef struct sorted_scratch {
    tn_cuda_routes routes;
    tn_cuda_matrix operand;
    stages between;
    tn_cuda_matrix results; /* by route */
    tn_cuda_matrix ordered; /* room for either product's input, by route */
    int32_t run_routes;
    size_t bytes;
} sorted_scratch;

static sorted_scratch lay_out_sorted(char *scratch, const tn_choice *choice, int32_t rows) {
    const tn_problem *problem = &choice->problem;
    const sorting_variant *way = choice->kernel->variant;
    const int32_t routes = rows * problem->top_k;
    tn_cuda_carver carver = {scratch, 0};
    sorted_scratch out = {.run_routes = way->grouped ? rows : choice->config.parameter[TILE_ROWS]};
    const int32_t reached = TN_MIN(problem->experts, routes);
    out.routes.row_routes = problem->top_k;
    out.routes.most_runs = reached + (way->grouped ? 0 : (routes - reached) / out.run_routes);
    out.routes.lists = tn_cuda_carve(&carver, (size_t)problem->experts * rows, sizeof(int32_t));
    out.routes.weights = tn_cuda_carve(&carver, routes, sizeof(float));
    out.routes.experts = tn_cuda_carve(&carver, routes, sizeof(int32_t));
    out.routes.runs = tn_cuda_carve(&carver, out.routes.most_runs, sizeof(tn_cuda_route_run));
    out.routes.run_count = tn_cuda_carve(&carver, 1, sizeof(int32_t));
    out.operand = tn_cuda_carve_matrix(&carver, rows, problem->in, TN_BF16);
    out.between = carve_stages(&carver, problem, way->separate);
    out.results = tn_cuda_carve_matrix(&carver, routes, problem->out, TN_BF16);
    out.ordered = tn_cuda_carve_matrix(&carver, problem->ordered ? routes : 0,
                                       TN_MAX(problem->in, problem->inner), TN_BF16);
    out.bytes = carver.used;
    return out;
}

static size_t sorted_scratch_bytes(const void *state, const tn_choice *choice) {
    (void)state;
    return lay_out_sorted(NULL, choice, choice->problem.rows).bytes;
}

static cudaError_t launch_product(tn_cuda_device *device, const tn_cuda_routed_matmul *job) {
    return job->stages == HOPPER_STAGES ? tn_cuda_launch_routed_hopper(&device->queue, job)
                                        : tn_cuda_launch_routed_matmul(&device->queue, job);
}

/* Gives the product its input in the order of each route's expert, if those have orders. */
static cudaError_t reorder(tn_cuda_linear *linear, bool *by_route, tn_cuda_device *device,
                           const tn_op *op, const sorted_scratch *room, int32_t orders) {
    if (orders == TN_NONE) {
        return cudaSuccess;
    }
    const int32_t row_routes = room->routes.row_routes;
    const tn_cuda_reordering job = {
        .input = linear->input,
        .output = {room->ordered.data, linear->input.pitch, TN_BF16},
        .orders = tn_cuda_vector(device, orders),
        .experts = room->routes.experts,
        .row_count = tn_cuda_row_count(device, op),
        .row_routes = row_routes,
        .repeats = *by_route ? 1 : row_routes,
        .rows = linear->rows * row_routes,
    };
    linear->input = job.output;
    *by_route = true;
    return tn_cuda_launch_reorder(&device->queue, &job);
}

static tine_status launch_sorted(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const sorting_variant *way = choice->kernel->variant;
    const sorted_scratch room = lay_out_sorted(device->scratch, choice, tn_cuda_rows(device, op));
    tn_cuda_routed up = up_of(device, op, &room.between);
    const tn_cuda_sorting sorting = {tn_cuda_router_of(device, op),
                                     {up.linear, .matrix = room.operand},
                                     room.routes,
                                     room.run_routes,
                                     device->counters};
    TN_CUDA_TRY(tn_cuda_launch_sort(&device->queue, &sorting));

    tn_cuda_routed_matmul job = {.routes = room.routes,
                                 .tile_rows = choice->config.parameter[TILE_ROWS],
                                 .stages = choice->config.parameter[STAGES]};
    up.linear.input = room.operand;
    TN_CUDA_TRY(reorder(&up.linear, &job.input_by_route, device, op, &room, op->experts.up_order));
    for (int32_t half = 0; half <= way->separate; half++) {
        job.product = way->separate ? half_of(up, &room.between, half) : up;
        TN_CUDA_TRY(launch_product(device, &job));
    }
    if (way->separate) {
        TN_CUDA_TRY(launch_activation(device, up, &room.between, problem));
    }

    job.product = down_of(device, op, &room.between);
    tn_cuda_joining joining = {sorting.router.row_count, job.product.linear, room.routes};
    job.product.linear.output = joining.linear.input = room.results;
    job.input_by_route = true;
    TN_CUDA_TRY(reorder(&job.product.linear, &job.input_by_route, device, op, &room,
                        op->experts.down_order));
    TN_CUDA_TRY(launch_product(device, &job));
    TN_CUDA_TRY(tn_cuda_launch_join(&device->queue, &joining));
    return TINE_OK;
}

#define SORTED_KERNEL                                                                              \
    TN_OP_EXPERTS, {"tile_rows", "stages"},                                                        \
        .configs = sorted_configs, .estimate = sorted_estimate, .scratch = sorted_scratch_bytes,   \
        .launch = launch_sorted

const tn_kernel tn_cuda_sorted_apart_kernel = {
    "sorted_apart", SORTED_KERNEL, .variant = &(const sorting_variant){.separate = true},
    .splits = TN_SPLITS_PROLOGUE | TN_SPLITS_EPILOGUE};

const tn_kernel tn_cuda_sorted_kernel = {
    "sorted", SORTED_KERNEL, .variant = &(const sorting_variant){0}, .splits = TN_SPLITS_PROLOGUE};

const tn_kernel tn_cuda_grouped_kernel = {"grouped", SORTED_KERNEL,
                                          .variant = &(const sorting_variant){.grouped = true},
                                          .splits = TN_SPLITS_PROLOGUE};
