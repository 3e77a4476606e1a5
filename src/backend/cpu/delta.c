/* The delta op. A task takes one key head of one sequence, with the value heads that use it,
 * through all of its rows, so its state stays in the core's cache and no other task touches it. */
#include "backend/cpu/device.h"

typedef struct delta_job {
    const tn_cpu_device *device;
    tn_cpu_delta delta;
} delta_job;

/* Into the scratch, so that a vector holds one tap of several channels. */
static void turn_taps(void *context, int32_t tap, int32_t thread) {
    (void)thread;
    const delta_job *job = context;
    const tn_delta *op = job->delta.op;
    const size_t channels = tn_delta_channels(op);
    const float *stored = tn_cpu_vector(job->device, op->taps) + tap;
    float *out = (float *)job->device->scratch.start + tap * channels;
    for (size_t channel = 0; channel < channels; channel++) {
        out[channel] = stored[channel * op->tap_count];
    }
}

/* Sequences differ in length, so each thread's run of tasks takes in all of them. */
static void recur_head(void *context, int32_t task, int32_t thread) {
    (void)thread;
    const delta_job *job = context;
    const tn_step *step = job->device->step;
    job->device->routines->recur(&job->delta, &step->sequences[task % step->sequence_count],
                                 task / step->sequence_count);
}

static bool is_chunked(const tn_kernel *kernel) {
    return kernel == &tn_cpu_chunked_delta_kernel;
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const tn_delta *delta = &op->delta;
    delta_job job = {.device = device};
    job.delta = (tn_cpu_delta){
        .op = delta,
        .norm = tn_cpu_bind_norm(device, &delta->norm),
        .taps = (const float *)device->scratch.start,
        .log_rates = tn_cpu_vector(device, delta->log_rates),
        .time_biases = tn_cpu_vector(device, delta->time_biases),
        .input = tn_cpu_value(device, op->input),
        .input_width = choice->problem.in,
        .output = tn_cpu_value(device, op->output),
        .states = device->stores[TN_STORE_STATES].start + delta->state_offset * sizeof(float),
        .state_bytes = device->item_bytes[TN_STORE_STATES],
        .chunked = is_chunked(choice->kernel),
    };
    tn_pool_run(device->pool, delta->tap_count, turn_taps, &job);
    tn_pool_run(device->pool, delta->key_heads * device->step->sequence_count, recur_head, &job);
    return TINE_OK;
}

static size_t scratch(const void *state, const tn_choice *choice) {
    (void)state;
    return (size_t)TN_MAX_DELTA_TAPS * choice->problem.in * sizeof(float);
}

static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    (void)state;
    out[0] = (tn_config){{0}};
    return !(is_chunked(kernel) && problem->decode);
}

/* A token costs three multiply-adds for each number of the state, but by itself it waits for the
 * cache about twice as long again. */
static double estimate(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_problem *problem = &choice->problem;
    const tn_cpu_product *product = &device->routines->layouts[TN_F32]->products[TN_CPU_WIDENED];
    const double numbers = (double)problem->head_size * problem->out;
    const double multiply_adds = numbers * problem->rows * (is_chunked(choice->kernel) ? 3 : 9);
    const double bytes = numbers * problem->sequences * 2 * sizeof(float);
    return tn_cpu_task_seconds(product, multiply_adds, bytes, true) /
           TN_MIN(device->threads, problem->sequences * problem->kv_heads);
}

#define DELTA_KERNEL(kernel_name)                                                                  \
    {                                                                                              \
        .name = (kernel_name), .op = TN_OP_DELTA, .configs = configs, .estimate = estimate,        \
        .scratch = scratch, .launch = launch,                                                      \
    }

const tn_kernel tn_cpu_recurrent_delta_kernel = DELTA_KERNEL("recurrent");
const tn_kernel tn_cpu_chunked_delta_kernel = DELTA_KERNEL("chunked");
