/* The ops that need no product: merge, gate, feed, lookup, pool and adjust. A task is a row. */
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

static float *spare_row(const row_job *job, int32_t thread) {
    return (float *)job->device->scratch.start + thread * spare_floats(job->width);
}

static void merge_row(void *context, int32_t row, int32_t thread) {
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const tn_merge *merge = &op->merge;
    float *out = tn_cpu_row(device, op, op->output, row);
    normalize_runs(out, tn_cpu_row(device, op, op->input, row), job, &merge->norm);
    if (merge->other != TN_NONE) {
        float *other = spare_row(job, thread);
        normalize_runs(other, tn_cpu_row(device, op, merge->other, row), job, &merge->other_norm);
        device->routines->blend(out, out, 1, other, 1, job->width);
        normalize_runs(out, out, job, &merge->sum_norm);
    }
    const float *residual = tn_cpu_row(device, op, merge->residual, row);
    if (residual || merge->scale != 1) {
        device->routines->blend(out, out, merge->scale, residual ? residual : out,
                                residual ? merge->scale : 0, job->width);
    }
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

/* If the op has an input, that is already in the output's place. */
static void feed_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const float *given = device->step->given ? device->step->given[row] : NULL;
    float *out = tn_cpu_row(device, op, op->output, row);
    if (given && op->feed.adds && op->input != TN_NONE) {
        device->routines->blend(out, out, 1, given + op->feed.first_column, 1, job->width);
    } else if (given) {
        memcpy(out, given + op->feed.first_column, job->width * sizeof *out);
    } else if (op->input == TN_NONE) {
        memset(out, 0, job->width * sizeof *out);
    }
}

static void look_up_row(void *context, int32_t row, int32_t thread) {
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const size_t bytes = job->width * sizeof(float);
    float *out = tn_cpu_row(device, op, op->output, row);
    if (op->input != TN_NONE) {
        memcpy(out, tn_cpu_row(device, op, op->input, row), bytes);
    } else {
        memset(out, 0, bytes);
    }
    for (int entry = 0; device->step->lookups && entry < TN_LOOKUPS; entry++) {
        const tn_row_lookups *own = &device->step->lookups[row];
        if (own->weights[entry] != 0) {
            float *found = memset(spare_row(job, thread), 0, bytes);
            tn_cpu_add_table_row(found, device, op->lookup.table, own->rows[entry]);
            device->routines->blend(out, out, 1, found, own->weights[entry], job->width);
        }
    }
}

static void pool_row(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const tn_step_output *own = &device->step->outputs[index];
    const int32_t width = device->program->values[op->input].width;
    const int32_t joins = op->pool.joins;
    const int32_t count = joins ? joins : TN_MAX(own->span, 1);
    float *out = tn_cpu_row(device, op, op->output, index);
    for (int32_t i = 0; i < count; i++) {
        const size_t row = TN_MAX(own->row - count + 1 + i, 0);
        const float *in = tn_cpu_value(device, op->input) + row * width;
        if (joins || i == 0) {
            memcpy(out + (size_t)i * width, in, width * sizeof *out);
        } else {
            const float share = i + 1 == count ? 1 / (float)count : 1;
            device->routines->blend(out, out, share, in, share, width);
        }
    }
}

static void adjust_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const row_job *job = context;
    const tn_cpu_device *device = job->device;
    const tn_op *op = job->op;
    const tn_cpu_adjustment adjustment = {
        .shifts = tn_cpu_vector(device, op->adjust.shifts),
        .scales = tn_cpu_vector(device, op->adjust.scales),
        .lows = tn_cpu_vector(device, op->adjust.lows),
        .highs = tn_cpu_vector(device, op->adjust.highs),
    };
    device->routines->adjust(tn_cpu_row(device, op, op->output, row),
                             tn_cpu_row(device, op, op->input, row), &adjustment, job->width);
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    static const tn_task_fn tasks[TN_OP_KIND_COUNT] = {
        [TN_OP_MERGE] = merge_row,    [TN_OP_GATE] = gate_row, [TN_OP_FEED] = feed_row,
        [TN_OP_LOOKUP] = look_up_row, [TN_OP_POOL] = pool_row, [TN_OP_ADJUST] = adjust_row,
    };
    tn_pool_run(device->pool, tn_cpu_rows(device, op), tasks[op->kind],
                &(row_job){device, op, choice->problem.out});
    return TINE_OK;
}

static size_t spare_rows(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    return device->threads * spare_floats(choice->problem.out) * sizeof(float);
}

const tn_kernel tn_cpu_merge_kernel = {
    .name = "merge",
    .op = TN_OP_MERGE,
    .scratch = spare_rows,
    .launch = launch,
};

const tn_kernel tn_cpu_lookup_kernel = {
    .name = "lookup",
    .op = TN_OP_LOOKUP,
    .scratch = spare_rows,
    .launch = launch,
};

const tn_kernel tn_cpu_gate_kernel = {.name = "gate", .op = TN_OP_GATE, .launch = launch};
const tn_kernel tn_cpu_feed_kernel = {.name = "feed", .op = TN_OP_FEED, .launch = launch};
const tn_kernel tn_cpu_pool_kernel = {.name = "pool", .op = TN_OP_POOL, .launch = launch};
const tn_kernel tn_cpu_adjust_kernel = {.name = "adjust", .op = TN_OP_ADJUST, .launch = launch};
