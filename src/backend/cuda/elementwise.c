/* The kernel table's entries for the merge and gate ops. */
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
