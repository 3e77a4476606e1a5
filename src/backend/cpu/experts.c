/* The experts op, in four kernels that differ in how routes are ordered and what is fused.
 *
 * Routes are put into tiles, each of one expert. In a product, a task takes a tile through a run of
 * that expert's bands. A thread gathers the tile's rows into a workspace of its own, and keeps them
 * there for its next task, which is usually the same tile's. Each route has its own row of results,
 * and a token's are added up last, in the order of its picks. */
#include <math.h>

#include "backend/cpu/groups.h"
#include "backend/cpu/routes.h"

typedef enum scheme {
    UNSORTED,     /* a tile is one route */
    SORTED_APART, /* as SORTED, but gathering, gate, up and activation are each a pass */
    SORTED,       /* a tile is at most a piece, and a task takes one band */
    GROUPED,      /* a tile is all of an expert's routes, and a task takes a run of bands */
} scheme;

/* The config's parameters. */
enum {
    NATIVE,   /* which tn_cpu_product_kind */
    PRODUCTS, /* of UNSORTED: 1 if gate and up are fused, or 2 */
};

enum {
    PIECE_ROUTES = 96, /* the most that a workspace holds; their rows stay in a core's cache */
    GROUPED_BANDS = 8,
    MOST_UNSORTED_ROUTES = 1024,
};

typedef struct workspace {
    _Alignas(TN_CPU_LINE) int32_t holds; /* the first place of the piece in `words`, or -1 */
    float *words;
    float *padded;
} workspace;

typedef struct experts_job {
    const tn_cpu_device *device;
    const tn_op *op;
    const tn_problem *problem;
    const tn_cpu_product *up_product;
    const tn_cpu_product *down_product;
    tn_cpu_routing routing;
    workspace *workspaces; /* by thread */
    /* These are by place. */
    float *inner;
    float *results;
    float *gathered; /* of SORTED_APART, in the memory of `results` */
    float *sums;     /* of gate and up, if they are apart, as [row group][band][2][rows][16] */
    int32_t run_bands;
} experts_job;

/* One product over all the tiles, or a part of one. */
typedef struct pass {
    const experts_job *job;
    const tn_cpu_weight *weight;
    const tn_cpu_product *product;
    const float *input;
    const int32_t *input_rows; /* by place, or NULL if the input is */
    int32_t columns;
    tn_cpu_prologue prologue; /* of expert 0 */
    float *gathered;          /* the input as row groups, or NULL if each task gathers its own */
    tn_cpu_band_part part;
    bool multiplies; /* a pass that does not also finish leaves its sums in the job's */
    bool finishes;
    tn_cpu_epilogue epilogue; /* of expert 0 */
} pass;

static scheme scheme_of(const tn_choice *choice) {
    return *(const scheme *)choice->kernel->variant;
}

static bool is_fused(const tn_choice *choice) {
    return scheme_of(choice) != SORTED_APART && choice->config.parameter[PRODUCTS] != 2;
}

static const tn_cpu_product *product_of(const tn_cpu_device *device, const tn_choice *choice,
                                        tn_format format) {
    return tn_cpu_nearest_product(device, format, choice->config.parameter[NATIVE]);
}

static bool quantises_input(const tn_choice *choice) {
    return choice->config.parameter[NATIVE] == TN_CPU_NATIVE &&
           (tn_cpu_has_quads(choice->problem.format) ||
            tn_cpu_has_quads(choice->problem.down_format));
}

static tn_cpu_groups groups_of(const pass *work, tn_cpu_tile piece, const workspace *own) {
    const experts_job *job = work->job;
    const size_t words = tn_cpu_row_words(work->product, work->columns);
    return tn_cpu_groups_of(job->device, work->product, work->weight->format,
                            work->gathered ? work->gathered + piece.first * words : own->words,
                            piece.count, work->columns);
}

static void gather(const pass *work, tn_cpu_tile piece, const workspace *own) {
    const tn_cpu_groups groups = groups_of(work, piece, own);
    tn_cpu_prologue prologue = work->prologue;
    if (prologue.order) {
        prologue.order += (size_t)piece.expert * work->columns;
    }
    for (int32_t group = 0; group < groups.count; group++) {
        const int32_t first = tn_cpu_group_start(&groups, group);
        const int32_t end = tn_cpu_group_start(&groups, group + 1);
        for (int32_t row = first; row < end; row++) {
            const int32_t place = piece.first + row;
            const size_t source = work->input_rows ? work->input_rows[place] : place;
            tn_cpu_encode_row(&groups, first, end, row, work->input + source * work->columns,
                              &prologue, own->padded);
        }
    }
}

static void gather_tile(void *context, int32_t tile, int32_t thread) {
    const pass *work = context;
    gather(work, work->job->routing.tiles[tile], &work->job->workspaces[thread]);
}

/* `band` is among the expert's. */
static void run_band(const pass *work, tn_cpu_tile piece, const tn_cpu_groups *groups,
                     int32_t band) {
    const tn_cpu_weight *weight = work->weight;
    tn_cpu_epilogue epilogue = work->epilogue;
    if (epilogue.bias) {
        epilogue.bias += (size_t)piece.expert * epilogue.width * (epilogue.gated ? 2 : 1);
    }
    _Alignas(TN_CPU_LINE) float passing[TN_CPU_MOST_SUMS];
    for (int32_t group = 0; group < groups->count; group++) {
        const int32_t first = tn_cpu_group_start(groups, group);
        const int32_t end = tn_cpu_group_start(groups, group + 1);
        const size_t kept =
            (size_t)(piece.first + first) * weight->matrix_bands + band * (end - first);
        float *sums =
            work->multiplies && work->finishes ? passing : work->job->sums + kept * TN_CPU_BAND;
        if (work->finishes) {
            tn_cpu_fetch_epilogue(&epilogue, piece.first + first, end - first, band);
        }
        if (work->multiplies) {
            tn_cpu_operands operands = tn_cpu_operands_of(
                sums, groups, first, end, weight, piece.expert * weight->matrix_bands + band);
            operands.part = work->part;
            tn_cpu_look_ahead(&operands, groups, weight, group, groups->count);
            groups->product->multiply(&operands);
        }
        if (work->finishes) {
            groups->routines->finish(&epilogue, sums, piece.first + first, end - first, band);
        }
    }
}

static int32_t runs_in_tile(const pass *work) {
    return TN_DIVIDE_UP(work->weight->matrix_bands, work->job->run_bands);
}

static void run_task(void *context, int32_t task, int32_t thread) {
    const pass *work = context;
    const experts_job *job = work->job;
    workspace *own = &job->workspaces[thread];
    const tn_cpu_tile tile = job->routing.tiles[task / runs_in_tile(work)];
    const int32_t first_band = task % runs_in_tile(work) * job->run_bands;
    const int32_t end_band = TN_MIN(first_band + job->run_bands, work->weight->matrix_bands);
    const int32_t pieces = TN_DIVIDE_UP(tile.count, PIECE_ROUTES);
    for (int32_t index = 0; index < pieces; index++) {
        const int32_t start = tn_cpu_cut(tile.count, pieces, index);
        const tn_cpu_tile piece = {tile.expert, tile.first + start,
                                   tn_cpu_cut(tile.count, pieces, index + 1) - start};
        if (work->multiplies && !work->gathered && own->holds != piece.first) {
            gather(work, piece, own);
            own->holds = piece.first;
        }
        const tn_cpu_groups groups = groups_of(work, piece, own);
        for (int32_t band = first_band; band < end_band; band++) {
            run_band(work, piece, &groups, band);
        }
    }
}

static void run_pass(pass work, tn_cpu_band_part part, bool multiplies, bool finishes) {
    const experts_job *job = work.job;
    work.part = part;
    work.multiplies = multiplies;
    work.finishes = finishes;
    for (int32_t thread = 0; thread < job->device->threads; thread++) {
        job->workspaces[thread].holds = -1;
    }
    tn_pool_run(job->device->pool, job->routing.tile_count * runs_in_tile(&work), run_task, &work);
}

static void go_up(const experts_job *job, bool fused) {
    const tn_cpu_device *device = job->device;
    const tn_experts *experts = &job->op->experts;
    pass work = {
        .job = job,
        .weight = &device->weights[experts->up],
        .product = job->up_product,
        .input = tn_cpu_value(device, job->op->input),
        .input_rows = job->routing.rows,
        .columns = job->problem->in,
        .prologue = {tn_cpu_bind_norm(device, &experts->norm),
                     tn_cpu_vector(device, experts->up_order)},
        .gathered = job->gathered,
        .epilogue = {job->inner, job->problem->inner, job->problem->inner,
                     tn_cpu_vector(device, experts->up_bias), .activation = experts->activation,
                     .limit = experts->limit, .gated = true},
    };
    if (work.gathered) {
        tn_pool_run(device->pool, job->routing.tile_count, gather_tile, &work);
    }
    if (!fused) {
        run_pass(work, TN_CPU_FIRST_HALF, true, false);
        run_pass(work, TN_CPU_SECOND_HALF, true, false);
    }
    run_pass(work, TN_CPU_WHOLE_BAND, fused, true);
}

static void go_down(const experts_job *job) {
    const tn_experts *experts = &job->op->experts;
    const pass work = {
        .job = job,
        .weight = &job->device->weights[experts->down],
        .product = job->down_product,
        .input = job->inner,
        .columns = job->problem->inner,
        .prologue.order = tn_cpu_vector(job->device, experts->down_order),
        .epilogue = {job->results, job->problem->out, job->problem->out,
                     .bias = tn_cpu_vector(job->device, experts->down_bias)},
    };
    run_pass(work, TN_CPU_WHOLE_BAND, true, true);
}

static void add_up_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const experts_job *job = context;
    const tn_cpu_device *device = job->device;
    const int32_t width = job->problem->out;
    float *out = tn_cpu_row(device, job->op, job->op->output, row);
    const float *sum = tn_cpu_row(device, job->op, job->op->experts.residual, row);
    if (!sum) {
        sum = memset(out, 0, width * sizeof *out);
    }
    const tn_cpu_route *routes = job->routing.routes + row * job->problem->top_k;
    for (int32_t i = 0; i < job->problem->top_k; i++, sum = out) {
        device->routines->blend(out, sum, 1, job->results + (size_t)routes[i].place * width,
                                routes[i].weight, width);
    }
}

/* Hands out the scratch in whole cache lines, or with no `start` only counts them. */
typedef struct carver {
    char *start;
    size_t used;
} carver;

static void *carve(carver *from, size_t count, size_t size) {
    char *next = from->start ? from->start + from->used : NULL;
    from->used += TN_ROUND_UP(count * size, TN_CPU_LINE);
    return next;
}

static experts_job lay_out(carver *scratch, const tn_cpu_device *device, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const size_t routes = tn_routes_of(problem);
    const size_t piece = scheme_of(choice) == UNSORTED ? 1 : TN_MIN(problem->rows, PIECE_ROUTES);
    const tn_cpu_product *up = product_of(device, choice, problem->format);
    const tn_cpu_product *down = product_of(device, choice, problem->down_format);
    const size_t row_words =
        TN_MAX(tn_cpu_row_words(up, problem->in), tn_cpu_row_words(down, problem->inner));
    const size_t padded_floats =
        TN_MAX(tn_cpu_padded_floats(up, problem->in), tn_cpu_padded_floats(down, problem->inner));
    experts_job job = {device, .problem = problem, .up_product = up, .down_product = down};
    job.routing.routes = carve(scratch, routes, sizeof(tn_cpu_route));
    job.routing.rows = carve(scratch, routes, sizeof(int32_t));
    job.routing.tiles = carve(scratch, routes, sizeof(tn_cpu_tile));
    job.workspaces = carve(scratch, device->threads, sizeof(workspace));
    for (int32_t thread = 0; thread < device->threads; thread++) {
        float *words = carve(scratch, piece * row_words, sizeof(float));
        float *padded = carve(scratch, padded_floats, sizeof(float));
        if (job.workspaces) {
            job.workspaces[thread] = (workspace){.words = words, .padded = padded};
        }
    }
    job.inner = carve(scratch, routes * problem->inner, sizeof(float));
    job.results = carve(scratch, routes * TN_ROUND_UP(problem->in, TN_CPU_CHUNK), sizeof(float));
    job.gathered = scheme_of(choice) == SORTED_APART ? job.results : NULL;
    const size_t sums = is_fused(choice) ? 0 : TN_ROUND_UP(2 * problem->inner, TN_CPU_BAND);
    job.sums = carve(scratch, routes * sums, sizeof(float));
    return job;
}

static size_t scratch(const void *state, const tn_choice *choice) {
    carver counter = {0};
    lay_out(&counter, state, choice);
    return counter.used;
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const int32_t rows = tn_cpu_rows(device, op);
    const int32_t tile_routes[] = {
        [UNSORTED] = 0, [SORTED_APART] = PIECE_ROUTES, [SORTED] = PIECE_ROUTES, [GROUPED] = rows};
    experts_job job = lay_out(&(carver){.start = device->scratch.start}, device, choice);
    job.op = op;
    job.run_bands = scheme_of(choice) == GROUPED ? GROUPED_BANDS : 1;
    tn_cpu_route_rows(&job.routing, device, op, tile_routes[scheme_of(choice)]);
    go_up(&job, is_fused(choice));
    go_down(&job);
    tn_pool_run(device->pool, rows, add_up_row, &job);
    return TINE_OK;
}

static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    const tn_cpu_device *device = state;
    const scheme own = *(const scheme *)kernel->variant;
    const bool unsorted = own == UNSORTED;
    const bool has_halves = !tn_is_quantised(problem->format);
    if (unsorted ? tn_routes_of(problem) > MOST_UNSORTED_ROUTES : problem->rows == 1) {
        return 0;
    }
    if (own == SORTED_APART && !has_halves) {
        return 0;
    }
    int count = 0;
    for (int32_t kind = TN_CPU_PRODUCT_KINDS - 1; kind >= 0; kind--) {
        if (!tn_cpu_product_of(device, problem->format, kind) &&
            !tn_cpu_product_of(device, problem->down_format, kind)) {
            continue;
        }
        out[count++] = (tn_config){{[NATIVE] = kind, [PRODUCTS] = unsorted}};
        if (unsorted && has_halves) {
            out[count++] = (tn_config){{[NATIVE] = kind, [PRODUCTS] = 2}};
        }
    }
    return count;
}

/* Of the fused products, if rows pick evenly. */
static double fused_seconds(const tn_cpu_device *device, const tn_choice *choice, bool sorted) {
    const tn_problem *problem = &choice->problem;
    const double routes = (double)tn_routes_of(problem);
    const double missed = pow(1 - (double)problem->top_k / problem->experts, problem->rows);
    const double tiles =
        sorted ? fmax(problem->experts * (1 - missed), routes / PIECE_ROUTES) : routes;
    const double multiply_adds = routes * problem->in * problem->inner; /* in each matrix */
    const double up_bytes =
        (double)tn_format_bytes(problem->format, problem->in) * 2 * problem->inner;
    const double down_bytes =
        (double)tn_format_bytes(problem->down_format, problem->inner) * problem->in;
    const double up = tn_cpu_task_seconds(product_of(device, choice, problem->format),
                                          2 * multiply_adds, tiles * up_bytes, true);
    const double down = tn_cpu_task_seconds(product_of(device, choice, problem->down_format),
                                            multiply_adds, tiles * down_bytes, true);
    return (up + down) / device->threads;
}

/* The kernel that the count of routes calls for is always expected to be the fastest. */
static double estimate(const void *state, const tn_choice *choice) {
    const bool sorts = tn_routes_of(&choice->problem) >= TN_SORTED_ROUTES;
    const double usual = fused_seconds(state, choice, sorts);
    const double own = fused_seconds(state, choice, scheme_of(choice) != UNSORTED);
    if (!is_fused(choice)) {
        return fmax(own, usual) * 5 / 3; /* gate and up share cache lines, so each reads both */
    }
    return scheme_of(choice) == (sorts ? SORTED : UNSORTED) ? usual : fmax(own, usual) * 1.05;
}

#define EXPERTS_KERNEL(kernel_name, kind, ...)                                                     \
    {                                                                                              \
        .name = (kernel_name), .op = TN_OP_EXPERTS, .variant = &(const scheme){kind},              \
        .configs = configs, .estimate = estimate, .scratch = scratch, .launch = launch,            \
        .quantises_input = quantises_input, __VA_ARGS__                                            \
    }

const tn_kernel tn_cpu_unsorted_experts_kernel =
    EXPERTS_KERNEL("unsorted", UNSORTED, .parameter_names = {"native", "products"});
const tn_kernel tn_cpu_sorted_apart_experts_kernel =
    EXPERTS_KERNEL("sorted_apart", SORTED_APART, .parameter_names = {"native"},
                   .splits = TN_SPLITS_PROLOGUE | TN_SPLITS_EPILOGUE);
const tn_kernel tn_cpu_sorted_experts_kernel =
    EXPERTS_KERNEL("sorted", SORTED, .parameter_names = {"native"});
const tn_kernel tn_cpu_grouped_experts_kernel =
    EXPERTS_KERNEL("grouped", GROUPED, .parameter_names = {"native"});
