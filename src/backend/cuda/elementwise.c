/* The kernel table's entries for the ops that take a row at a time, and have no matrix. */
#include "backend/cuda/device.h"

static const tn_step_output *gathered(const tn_cuda_device *device, const tn_op *op,
                                      int32_t value) {
    return tn_op_gathers(device->program, op, value) ? device->step.outputs : NULL;
}

static double estimate(const void *state, const tn_choice *choice) {
    const double numbers = (double)choice->problem.rows * choice->problem.out;
    return TN_CUDA_KERNEL_SECONDS + tn_cuda_reading_seconds(state, 10 * numbers);
}

static tine_status launch_merge(void *state, const tn_op *op, const tn_choice *choice,
                                tine_error *error) {
    tn_cuda_device *device = state;
    const tn_merge *own = &op->merge;
    const tn_cuda_merge merge = {
        .gathered = gathered(device, op, own->residual),
        .row_count = tn_cuda_row_count(device, op),
        .input = tn_cuda_value(device, op->input),
        .other = tn_cuda_value(device, own->other),
        .residual = tn_cuda_value(device, own->residual),
        .output = tn_cuda_value(device, op->output),
        .norm = tn_cuda_norm_of(device, &own->norm),
        .other_norm = tn_cuda_norm_of(device, &own->other_norm),
        .sum_norm = tn_cuda_norm_of(device, &own->sum_norm),
        .rows = tn_cuda_rows(device, op),
        .width = choice->problem.out,
        .norm_width = own->norm_width,
        .scale = own->scale,
    };
    TN_CUDA_TRY(tn_cuda_launch_merge(&device->queue, &merge));
    return TINE_OK;
}

const tn_kernel tn_cuda_merge_kernel = {"merge", TN_OP_MERGE, .estimate = estimate,
                                        .launch = launch_merge};

static tine_status launch_gate(void *state, const tn_op *op, const tn_choice *choice,
                               tine_error *error) {
    tn_cuda_device *device = state;
    const tn_cuda_gate gate = {
        .gathered = gathered(device, op, op->gate.gates),
        .row_count = tn_cuda_row_count(device, op),
        .input = tn_cuda_value(device, op->input),
        .gates = tn_cuda_value(device, op->gate.gates),
        .output = tn_cuda_value(device, op->output),
        .rows = tn_cuda_rows(device, op),
        .width = choice->problem.out,
        .first_column = op->gate.first_column,
        .activation = op->gate.activation,
    };
    TN_CUDA_TRY(tn_cuda_launch_gate(&device->queue, &gate));
    return TINE_OK;
}

const tn_kernel tn_cuda_gate_kernel = {"gate", TN_OP_GATE, .estimate = estimate,
                                       .launch = launch_gate};

static tine_status launch_row_op(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_row_op job = {
        .row_count = tn_cuda_row_count(device, op),
        .input = tn_cuda_value(device, op->input),
        .output = tn_cuda_value(device, op->output),
        .rows = tn_cuda_rows(device, op),
        .width = choice->problem.out,
        .lookups = device->lookups,
        .outputs = device->step.outputs,
    };
    if (op->kind == TN_OP_LOOKUP) {
        job.table = device->weights[op->lookup.table];
    } else if (op->kind == TN_OP_POOL) {
        job.joins = op->pool.joins;
    } else {
        job.shifts = tn_cuda_vector(device, op->adjust.shifts);
        job.scales = tn_cuda_vector(device, op->adjust.scales);
        job.lows = tn_cuda_vector(device, op->adjust.lows);
        job.highs = tn_cuda_vector(device, op->adjust.highs);
    }
    TN_CUDA_TRY(tn_cuda_launch_row_op(&device->queue, &job, op->kind));
    return TINE_OK;
}

const tn_kernel tn_cuda_lookup_kernel = {"lookup", TN_OP_LOOKUP, .estimate = estimate,
                                         .launch = launch_row_op};
const tn_kernel tn_cuda_pool_kernel = {"pool", TN_OP_POOL, .estimate = estimate,
                                       .launch = launch_row_op};
const tn_kernel tn_cuda_adjust_kernel = {"adjust", TN_OP_ADJUST, .estimate = estimate,
                                         .launch = launch_row_op};

/* ---- Feed. A fed step is never a graph, so the host copies its rows as it launches. ---- */

static size_t feed_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    const tn_problem *problem = &choice->problem;
    return sizeof(float) * problem->rows * tn_cuda_pitch(problem->in);
}

/* Given rows that lie one after another in the host's memory. */
static tine_status feed_run(tn_cuda_device *device, const tn_op *op, int32_t first, int32_t count,
                            tine_error *error) {
    const tn_program *program = device->program;
    const int32_t width = program->values[op->output].width;
    const bool adds = op->feed.adds && op->input != TN_NONE;
    tn_cuda_matrix output = tn_cuda_value(device, op->output);
    output.data = (float *)output.data + (size_t)first * output.pitch;
    const tn_cuda_matrix to = {adds ? device->scratch : output.data, output.pitch, TN_F32};
    TN_CUDA_TRY(cudaMemcpy2DAsync(to.data, to.pitch * sizeof(float),
                                  device->host_step->given[first] + op->feed.first_column,
                                  program->given_width * sizeof(float), width * sizeof(float),
                                  count, cudaMemcpyHostToDevice, device->queue.stream));
    device->queue.fenced = true;
    if (adds) {
        const tn_cuda_merge sum = {.row_count = tn_cuda_row_count(device, op),
                                   .input = to,
                                   .residual = output,
                                   .output = output,
                                   .rows = count,
                                   .width = width,
                                   .norm_width = width,
                                   .scale = 1};
        TN_CUDA_TRY(tn_cuda_launch_merge(&device->queue, &sum));
    }
    return TINE_OK;
}

static tine_status launch_feed(void *state, const tn_op *op, const tn_choice *choice,
                               tine_error *error) {
    (void)choice;
    tn_cuda_device *device = state;
    const float *const *given = device->host_step->given;
    const int32_t rows = tn_cuda_rows(device, op);
    if (op->input == TN_NONE) {
        const tn_cuda_matrix output = tn_cuda_value(device, op->output);
        TN_CUDA_TRY(cudaMemsetAsync(output.data, 0, sizeof(float) * rows * output.pitch,
                                    device->queue.stream));
        device->queue.fenced = true;
    }
    for (int32_t first = 0, end = 1; given && first < rows; first = end++) {
        if (given[first]) {
            while (end < rows && given[end] == given[end - 1] + device->program->given_width) {
                end++;
            }
            TN_TRY(feed_run(device, op, first, end - first, error));
        }
    }
    return TINE_OK;
}

const tn_kernel tn_cuda_feed_kernel = {"feed", TN_OP_FEED, .estimate = estimate,
                                       .scratch = feed_scratch, .launch = launch_feed};
