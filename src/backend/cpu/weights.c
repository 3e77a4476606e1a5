/* Repacks a program's weights into bands, a batch at a time, so that little is ever held twice. */
#include "backend/cpu/device.h"

enum {
    BATCH_BYTES = 32 << 20,
};

typedef struct batch {
    const tn_cpu_routines *routines;
    const tn_weight *source;
    const tn_cpu_weight *packed;
    int32_t first_band;
    char *staging; /* for each thread, the room that reading needs, then a band's rows */
    size_t staging_stride;
} batch;

/* A band takes an equal run of rows from each half of a gated weight. */
static int32_t runs_in_band(const tn_weight *weight) {
    return weight->uses & TN_USE_GATED ? 2 : 1;
}

static int32_t matrices_in(const tn_weight *weight) {
    return weight->uses & TN_USE_EXPERTS ? weight->matrices : 1;
}

/* All but the address. A vector counts as one band. */
static tn_cpu_weight lay_out(const tn_cpu_device *device, const tn_weight *weight) {
    if (weight->uses & TN_USE_VECTOR) {
        const size_t bytes = ((size_t)weight->rows + TN_CPU_CHUNK) * sizeof(float);
        return (tn_cpu_weight){.band_bytes = TN_ROUND_UP(bytes, TN_CPU_LINE), .band_count = 1};
    }
    tn_cpu_weight packed = {.format = weight->format};
    packed.matrix_bands = TN_DIVIDE_UP(weight->rows / matrices_in(weight), TN_CPU_BAND);
    packed.band_count = packed.matrix_bands * matrices_in(weight);
    if (tn_is_quantised(weight->format)) {
        packed.band_bytes = tn_cpu_coded_band_bytes(weight->format, weight->columns);
        packed.step_bytes = packed.band_bytes / (weight->columns / TN_CODE_BLOCK);
    } else {
        const tn_cpu_layout *layout = device->routines->layouts[weight->format];
        packed.plain = weight->uses == TN_USE_TABLE;
        packed.step_bytes = layout->step_bytes;
        packed.band_bytes = packed.step_bytes * TN_DIVIDE_UP(weight->columns, layout->step_columns);
    }
    return packed;
}

static size_t room_bytes(const tn_weight *weight) {
    return TN_ROUND_UP(tn_weight_room(weight->columns), TN_CPU_LINE);
}

static size_t staged_row_bytes(const tn_weight *weight) {
    return tn_is_quantised(weight->format)
               ? weight->columns +
                     tn_groups_in(weight->format, weight->columns) * sizeof(tn_factors)
               : tn_format_bytes(weight->format, weight->columns);
}

static size_t packed_bytes(const tn_cpu_weight *packed) {
    const size_t slack = packed->plain ? TN_CPU_LINE : 0; /* a lookup reads whole vectors */
    return TN_ROUND_UP(packed->band_count * packed->band_bytes + slack, TN_CPU_LINE);
}

static void pack_band(void *context, int32_t task, int32_t thread) {
    const batch *work = context;
    const tn_weight *source = work->source;
    const int32_t band = work->first_band + task;
    const int32_t runs = runs_in_band(source);
    const int32_t run_rows = TN_CPU_BAND / runs;
    const int32_t height = source->rows / matrices_in(source);
    const int32_t matrix = band / work->packed->matrix_bands;
    const int32_t first = band % work->packed->matrix_bands * run_rows;
    const int32_t rows = TN_MIN(height / runs - first, run_rows);
    const size_t row_bytes = staged_row_bytes(source);
    char *room = work->staging + thread * work->staging_stride;
    char *packed = work->packed->data + band * work->packed->band_bytes;
    char *staged = work->packed->plain ? packed : room + room_bytes(source);
    for (int32_t run = 0; run < runs; run++) {
        const int32_t row = matrix * height + height / runs * run + first;
        char *out = staged + run * run_rows * row_bytes;
        if (tn_is_quantised(source->format)) {
            const tn_coded coded = {(uint8_t *)out,
                                    (tn_factors *)(out + (size_t)rows * source->columns)};
            tn_weight_read_codes(coded, source, row, rows, room);
            tn_cpu_pack_codes(packed, source->format, source->columns, coded, run * run_rows, rows);
        } else {
            tn_weight_read(out, source->format, source, row, rows, room);
            memset(out + rows * row_bytes, 0, (run_rows - rows) * row_bytes);
        }
    }
    if (!tn_is_quantised(source->format) && !work->packed->plain) {
        work->routines->layouts[source->format]->pack(packed, staged, source->columns);
    }
}

/* Always from the first band, because reading a page maps its neighbours again. */
static void release_bands(const batch *work, int32_t count) {
    const tn_weight *source = work->source;
    const int32_t runs = runs_in_band(source);
    const int32_t height = source->rows / matrices_in(source);
    const int32_t whole = count / work->packed->matrix_bands * height;
    tn_weight_release(source, 0, whole);
    for (int32_t run = 0; run < runs; run++) {
        tn_weight_release(source, whole + height / runs * run,
                          count % work->packed->matrix_bands * TN_CPU_BAND / runs);
    }
}

static tine_status pack_matrix(const tn_cpu_device *device, batch work, tine_error *error) {
    const tn_cpu_weight *packed = work.packed;
    const int32_t batch_bands = (int32_t)TN_DIVIDE_UP(BATCH_BYTES, packed->band_bytes);
    while (work.first_band < packed->band_count) {
        const int32_t count = TN_MIN(packed->band_count - work.first_band, batch_bands);
        tn_pool_run(device->pool, count, pack_band, &work);
        work.first_band += count;
        release_bands(&work, work.first_band);
        const char *end = packed->data + work.first_band * packed->band_bytes;
        const double done = (double)(end - device->packed.start) / (double)device->packed.bytes;
        TN_TRY(tn_report_progress(device->listener, done, error));
    }
    return TINE_OK;
}

static tine_status pack_all(tn_cpu_device *device, batch work, tine_error *error) {
    char *next = device->packed.start;
    for (int32_t i = 0; i < device->program->weight_count; i++) {
        tn_cpu_weight *packed = &device->weights[i];
        packed->data = next;
        next += packed_bytes(packed);
        work.source = &device->program->weights[i];
        work.packed = packed;
        if (!(work.source->uses & TN_USE_VECTOR)) {
            TN_TRY(pack_matrix(device, work, error));
        } else {
            tn_weight_read(packed->data, TN_F32, work.source, 0, work.source->rows, NULL);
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
    size_t stride = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        device->weights[i] = lay_out(device, weight);
        bytes += packed_bytes(&device->weights[i]);
        stride = TN_MAX(stride, room_bytes(weight) + TN_CPU_BAND * staged_row_bytes(weight));
    }
    TN_TRY(tn_cpu_reserve(&device->packed, bytes, true, "the weights", error));
    tn_cpu_region staging;
    TN_TRY(tn_cpu_reserve(&staging, stride * device->threads, false, "packing weights", error));
    const tine_status status = pack_all(
        device, (batch){device->routines, .staging = staging.start, .staging_stride = stride},
        error);
    tn_pages_free(staging.start, staging.bytes);
    return status;
}
