/* The kernel table's entries for the delta op. */
#include "backend/cuda/device.h"
#include "backend/cuda/kernels/launch_delta.h"

static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    (void)out;
    (void)state;
    return (kernel == &tn_cuda_recurrent_kernel) == problem->decode;
}

static double estimate(const void *state, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const double state_bytes = 8.0 * problem->sequences * problem->out * problem->head_size;
    return tn_cuda_reading_seconds(state, state_bytes) + 2 * TN_CUDA_KERNEL_SECONDS +
           (problem->decode ? 0 : 3 * TN_CUDA_KERNEL_SECONDS + 6e-8 * problem->rows);
}

static size_t chunked_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    return (size_t)TN_CUDA_DELTA_RECORD_BYTES * choice->problem.rows * choice->problem.heads;
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    tn_cuda_device *device = state;
    const tn_delta *own = &op->delta;
    const tn_cuda_delta job = {
        .step = tn_cuda_step_for(device, TN_STORE_STATES),
        .input = tn_cuda_value(device, op->input),
        .output = tn_cuda_value(device, op->output),
        .states = (float *)tn_cuda_store(device, TN_STORE_STATES) + own->state_offset,
        .state_numbers = device->store_widths[TN_STORE_STATES],
        .taps = tn_cuda_vector(device, own->taps),
        .log_rates = tn_cuda_vector(device, own->log_rates),
        .time_biases = tn_cuda_vector(device, own->time_biases),
        .norm = tn_cuda_norm_of(device, &own->norm),
        .rows = device->sizes.tokens,
        .sequences = device->sizes.sequences,
        .key_heads = own->key_heads,
        .value_heads = own->value_heads,
        .key_size = own->key_size,
        .value_size = own->value_size,
        .tap_count = own->tap_count,
        .channels = tn_delta_channels(own),
        .scratch = device->scratch,
    };
    if (choice->problem.decode || job.sequences > 1) {
        TN_CUDA_TRY(tn_cuda_launch_recurrent(&device->queue, &job));
    }
    if (!choice->problem.decode) {
        int32_t chunks = 0;
        for (int32_t i = 0; i < job.sequences; i++) {
            const tn_step_sequence *sequence = &device->host_step->sequences[i];
            chunks += tn_cuda_delta_chunks(sequence->position, sequence->row_count);
        }
        TN_CUDA_TRY(tn_cuda_launch_chunked(&device->queue, &job, chunks));
    }
    return TINE_OK;
}

const tn_kernel tn_cuda_recurrent_kernel = {"recurrent", TN_OP_DELTA, .configs = configs,
                                            .estimate = estimate, .launch = launch};

const tn_kernel tn_cuda_chunked_kernel = {
    .name = "chunked",
    .op = TN_OP_DELTA,
    .splits = TN_SPLITS_PROLOGUE | TN_SPLITS_EPILOGUE,
    .configs = configs,
    .estimate = estimate,
    .scratch = chunked_scratch,
    .launch = launch,
};
