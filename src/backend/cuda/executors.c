/* The kernel table's entries for a whole step: a graph of its ops' kernels, or the resident kernel
 * for its layers. */
#include "backend/cuda/device.h"

static int resident_configs(tn_config out[TN_MAX_CONFIGS], const void *state,
                            const tn_kernel *kernel, const tn_problem *problem) {
    (void)out;
    (void)kernel;
    return tn_cuda_can_reside(state, problem->program);
}

typedef struct traffic {
    double weight_bytes;
    double slow_bytes; /* of those, in formats that keep the resident kernel's few warps busy */
    double cache_bytes;
    int32_t kernels;
} traffic;

static void add_weight(traffic *sum, const tn_weight *weight, double share) {
    const double bytes =
        share * weight->rows * (double)tn_format_bytes(weight->format, weight->columns);
    sum->weight_bytes += bytes;
    sum->slow_bytes +=
        weight->format == TN_BF16 || tn_cuda_masks_nibbles(weight->format) ? 0 : bytes;
    sum->kernels++;
}

static traffic traffic_of(const tn_problem *problem, tn_op_run ops) {
    const tn_program *program = problem->program;
    traffic sum = {0};
    for (const tn_op *op = program->ops + ops.first; op < program->ops + ops.first + ops.count;
         op++) {
        if (op->kind == TN_OP_LINEAR) {
            add_weight(&sum, &program->weights[op->linear.weight], 1);
        } else if (op->kind == TN_OP_EXPERTS) {
            const tn_experts *own = &op->experts;
            const double share = (double)(own->top_k + own->shared) / (own->routed + own->shared);
            add_weight(&sum, &program->weights[own->up], share);
            add_weight(&sum, &program->weights[own->down], share);
        } else if (op->kind == TN_OP_ATTENTION) {
            const int32_t window = op->attention.window ? op->attention.window : INT32_MAX;
            sum.cache_bytes += 0.75 * TN_MIN(problem->context, window) *
                               tn_kv_width(&op->attention) * (program->narrow_kv ? 1 : 2);
            sum.kernels++;
        }
    }
    return sum;
}

static double graph_estimate(const void *state, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const traffic sum = traffic_of(problem, (tn_op_run){0, problem->ops});
    return tn_cuda_reading_seconds(state, sum.weight_bytes + sum.cache_bytes) +
           sum.kernels * TN_CUDA_KERNEL_SECONDS;
}

/* With half the warps of the attention kernel, it reads a long context more slowly. */
static double resident_estimate(const void *state, const tn_choice *choice) {
    const traffic sum = traffic_of(&choice->problem, tn_cuda_layers_of(choice->problem.program));
    return graph_estimate(state, choice) - sum.kernels * TN_CUDA_KERNEL_SECONDS / 2 +
           tn_cuda_reading_seconds(state, sum.slow_bytes + 0.5 * sum.cache_bytes);
}

static tine_status launch_resident(void *state, const tn_op *op, const tn_choice *choice,
                                   tine_error *error) {
    (void)op;
    (void)choice;
    tn_cuda_device *device = state;
    TN_CUDA_TRY(tn_cuda_launch_resident(&device->queue, &device->resident));
    return TINE_OK;
}

const tn_kernel tn_cuda_graph_kernel = {
    .name = "graph",
    .op = TN_WHOLE_STEP,
    .estimate = graph_estimate,
};

const tn_kernel tn_cuda_resident_kernel = {
    .name = "resident",
    .op = TN_WHOLE_STEP,
    .configs = resident_configs,
    .estimate = resident_estimate,
    .launch = launch_resident,
    .runs = tn_cuda_layers_of,
};
