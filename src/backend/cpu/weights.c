/* Repacks a program's weights into panels, a batch at a time, so that little is ever held twice. */
#include "backend/cpu/device.h"

enum {
    BATCH_BYTES = 32 << 20,
};

typedef struct batch {
    const tn_weight *source;
    const tn_cpu_weight *packed;
    int32_t first_panel;
    char *staging; /* a panel's rows for each thread */
    size_t staging_stride;
} batch;

static int32_t halves_of(const tn_weight *weight) {
    return weight->uses & TN_USE_GATED ? 2 : 1;
}

/* All but the address. A vector counts as one panel. */
static tn_cpu_weight lay_out(const tn_cpu_device *device, const tn_weight *weight) {
    if (weight->uses & TN_USE_VECTOR) {
        const size_t bytes = ((size_t)weight->rows + TN_CPU_PANEL) * sizeof(float);
        return (tn_cpu_weight){.panel_bytes = TN_ROUND_UP(bytes, TN_CPU_LINE), .panel_count = 1};
    }
    const tn_cpu_layout *layout = device->routines->layouts[weight->format];
    const size_t steps = TN_DIVIDE_UP(weight->columns, layout->step_columns);
    const int32_t halves = halves_of(weight);
    return (tn_cpu_weight){
        .layout = layout,
        .panel_bytes = TN_ROUND_UP(steps * layout->step_bytes, TN_CPU_LINE),
        .panel_count = halves * TN_DIVIDE_UP(weight->rows / halves, TN_CPU_PANEL),
    };
}

static void pack_panel(void *context, int32_t task, int32_t thread) {
    const batch *work = context;
    const tn_weight *source = work->source;
    const int32_t panel = work->first_panel + task;
    const int32_t halves = halves_of(source);
    const int32_t half_rows = source->rows / halves;
    const int32_t first_row = panel / halves * TN_CPU_PANEL;
    const int32_t rows = TN_MIN(half_rows - first_row, TN_CPU_PANEL);
    const size_t row_bytes = tn_format_bytes(source->format, source->columns);
    char *staged = work->staging + thread * work->staging_stride;
    tn_weight_read(staged, source->format, source, panel % halves * half_rows + first_row, rows);
    memset(staged + rows * row_bytes, 0, (TN_CPU_PANEL - rows) * row_bytes);
    work->packed->layout->pack(work->packed->data + panel * work->packed->panel_bytes, staged,
                               source->columns);
}

/* Releases the rows of all panels before `end`: reading a page maps its neighbours again. */
static void release_panels(const tn_weight *source, int32_t end) {
    const int32_t halves = halves_of(source);
    const int32_t half_rows = source->rows / halves;
    for (int32_t half = 0; half < halves; half++) {
        tn_weight_release(source, half * half_rows, TN_MIN(end / halves * TN_CPU_PANEL, half_rows));
    }
}

static tine_status pack_matrix(const tn_cpu_device *device, batch work, tine_error *error) {
    const tn_cpu_weight *packed = work.packed;
    const int32_t batch_panels = 2 * (int32_t)TN_DIVIDE_UP(BATCH_BYTES / 2, packed->panel_bytes);
    while (work.first_panel < packed->panel_count) {
        const int32_t count = TN_MIN(packed->panel_count - work.first_panel, batch_panels);
        tn_pool_run(device->pool, count, pack_panel, &work);
        work.first_panel += count;
        release_panels(work.source, work.first_panel);
        const size_t done =
            packed->data + work.first_panel * packed->panel_bytes - device->packed.start;
        TN_TRY(tn_report_progress(device->listener, (double)done / (double)device->packed.bytes,
                                  error));
    }
    return TINE_OK;
}

static tine_status pack_all(tn_cpu_device *device, batch work, tine_error *error) {
    char *next = device->packed.start;
    for (int32_t i = 0; i < device->program->weight_count; i++) {
        tn_cpu_weight *packed = &device->weights[i];
        packed->data = next;
        next += packed->panel_count * packed->panel_bytes;
        work.source = &device->program->weights[i];
        work.packed = packed;
        if (packed->layout) {
            TN_TRY(pack_matrix(device, work, error));
        } else {
            tn_weight_read(packed->data, TN_F32, work.source, 0, work.source->rows);
            tn_weight_release(work.source, 0, work.source->rows);
        }
    }
    return tn_report_progress(device->listener, 1, error);
}

tine_status tn_cpu_pack_weights(tn_cpu_device *device, tine_error *error) {
    const tn_program *program = device->program;
    device->weights = tn_arena_alloc(&device->arena, program->weight_count, sizeof(tn_cpu_weight));
    if (!device->weights) {
        return TN_FAIL_MEMORY(error);
    }
    size_t bytes = 0;
    size_t widest = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        device->weights[i] = lay_out(device, weight);
        bytes += device->weights[i].panel_count * device->weights[i].panel_bytes;
        widest = TN_MAX(widest, tn_format_bytes(weight->format, weight->columns));
    }
    TN_TRY(tn_cpu_reserve(&device->packed, bytes, true, "the weights", error));
    const size_t stride = widest * TN_CPU_PANEL;
    tn_cpu_region staging;
    TN_TRY(tn_cpu_reserve(&staging, stride * device->threads, false, "packing weights", error));
    const tine_status status =
        pack_all(device, (batch){.staging = staging.start, .staging_stride = stride}, error);
    tn_pages_free(staging.start, staging.bytes);
    return status;
}
