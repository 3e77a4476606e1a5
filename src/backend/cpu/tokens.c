/* The ops at either end of a program: tokens become rows, and rows of logits become tokens. */
#include "backend/cpu/device.h"

typedef struct token_job {
    tn_cpu_device *device;
    const tn_op *op;
} token_job;

void tn_cpu_add_table_row(float *out, const tn_cpu_device *device, int32_t table, int32_t row) {
    const tn_cpu_weight *packed = &device->weights[table];
    const int32_t width = device->program->weights[table].columns;
    const char *band = packed->data + row / TN_CPU_BAND * packed->band_bytes;
    if (packed->plain) {
        const size_t offset = row % TN_CPU_BAND * tn_format_bytes(packed->format, width);
        device->routines->add_plain_row(out, band + offset, packed->format, width);
    } else if (tn_is_quantised(packed->format)) {
        device->coded->add_row(out, band, row % TN_CPU_BAND, packed->format, width);
    } else {
        device->routines->layouts[packed->format]->add_row(out, band, row % TN_CPU_BAND, width);
    }
}

static void embed_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const token_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_embed *embed = &job->op->embed;
    const int32_t width = device->program->values[job->op->output].width;
    const tn_step_sequence *sequence = device->row_sequences[row];
    const int32_t token = tn_host_sampler_token(device->sampler, device->step, sequence, row);
    float *out = tn_cpu_value(device, job->op->output) + (size_t)row * width;
    memset(out, 0, width * sizeof(float));
    tn_cpu_add_table_row(out, device, embed->table, token);
    if (embed->scale != 1) {
        device->routines->blend(out, out, embed->scale, out, 0, width);
    }
    if (embed->positions != TN_NONE) {
        tn_cpu_add_table_row(out, device, embed->positions, tn_cpu_position(device, row));
    }
}

static tine_status launch_embed(void *state, const tn_op *op, const tn_choice *choice,
                                tine_error *error) {
    (void)choice;
    (void)error;
    tn_cpu_device *device = state;
    tn_pool_run(device->pool, device->step->token_count, embed_row, &(token_job){device, op});
    return TINE_OK;
}

const tn_kernel tn_cpu_embed_kernel = {.name = "embed", .op = TN_OP_EMBED, .launch = launch_embed};

static void sample_output(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const token_job *job = context;
    tn_cpu_device *device = job->device;
    const tn_step_output *output = &device->step->outputs[index];
    if (output->slot >= 0) {
        const size_t width = device->program->values[job->op->input].width;
        tn_host_sampler_sample(&device->samples[index], device->sampler, output,
                               tn_cpu_value(device, job->op->input) + index * width);
    }
}

static tine_status launch_sample(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    (void)choice;
    (void)error;
    tn_cpu_device *device = state;
    tn_pool_run(device->pool, device->step->output_count, sample_output, &(token_job){device, op});
    return TINE_OK;
}

const tn_kernel tn_cpu_sample_kernel = {
    .name = "sample",
    .op = TN_OP_SAMPLE,
    .launch = launch_sample,
};
