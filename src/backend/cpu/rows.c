/* The merge and gate ops. A task is a row. */
#include "backend/cpu/device.h"

typedef struct row_job {
    const tn_cpu_device *device;
    const tn_op *op;
    int32_t width;
} row_job;

/* A row for each thread, in cache lines of its own. */
static size_t spare_floats(int32_t width) {
    return TN_ROUND_UP(width, TN_CPU_CHUNK);
}

static void normalize_runs(float *out, const float *in, const row_job *job, const tn_norm *norm) {
    const tn_cpu_norm bound = tn_cpu_bind_norm(job->device, norm);
    const int32_t run = job->op->merge.norm_width;
    for (int32_t at = 0; at < job->width; at += run) {
        job->device->routines->normalize(out + at, in + at, run, &bound);
    }
}

static void merge_row(void *context, int32_t row, int32_t thread) {
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const tn_merge *merge = &op->merge;
    float *out = tn_cpu_row(device, op, op->output, row);
    normalize_runs(out, tn_cpu_row(device, op, op->input, row), job, &merge->norm);
    if (merge->other != TN_NONE) {
        float *other = (float *)device->scratch.start + thread * spare_floats(job->width);
        normalize_runs(other, tn_cpu_row(device, op, merge->other, row), job, &merge->other_norm);
        device->routines->blend(out, out, 1, other, 1, job->width);
        normalize_runs(out, out, job, &merge->sum_norm);
    }
    const float *residual = tn_cpu_row(device, op, merge->residual, row);
    device->routines->blend(out, out, merge->scale, residual ? residual : out,
                            residual ? merge->scale : 0, job->width);
}

static void gate_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    device->routines->gate(tn_cpu_row(device, op, op->output, row),
                           tn_cpu_row(device, op, op->input, row),
                           tn_cpu_row(device, op, op->gate.gates, row) + op->gate.first_column,
                           op->gate.activation, job->width);
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    tn_pool_run(device->pool, tn_cpu_rows(device, op),
                op->kind == TN_OP_MERGE ? merge_row : gate_row,
                &(row_job){device, op, choice->problem.out});
    return TINE_OK;
}

static size_t merge_scratch(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    return device->threads * spare_floats(choice->problem.out) * sizeof(float);
}

const tn_kernel tn_cpu_merge_kernel = {
    .name = "merge",
    .op = TN_OP_MERGE,
    .scratch = merge_scratch,
    .launch = launch,
};

const tn_kernel tn_cpu_gate_kernel = {.name = "gate", .op = TN_OP_GATE, .launch = launch};
