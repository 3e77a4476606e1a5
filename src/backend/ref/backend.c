/* The entry points of the reference back end. */
#include <stdlib.h>

#include "backend/engine.h"
#include "backend/ref/ref.h"
#include "base/system.h"

static tine_status open_device(void **device, const tn_device_options *options, tine_error *error) {
    tn_ref *ref = calloc(1, sizeof *ref);
    if (!ref) {
        return TN_FAIL_MEMORY(error);
    }
    ref->listener = options->listener;
    *device = ref;
    return TINE_OK;
}

static void close_device(void *device) {
    tn_ref *ref = device;
    tn_host_sampler_free(ref->sampler);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        tn_pages_free(ref->stores[store], ref->store_bytes[store]);
    }
    tn_arena_free(&ref->arena);
    free(ref);
}

static void describe(tn_device_info *out, void *device) {
    (void)device;
    tn_processor_name(out->name, sizeof out->name);
    out->free_bytes = tn_available_memory();
    out->peak_bytes = tn_peak_resident_memory();
}

static tine_status prepare(void *device, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    tn_ref *ref = device;
    ref->program = program;
    ref->scratch = tn_arena_alloc(&ref->arena, scratch_bytes, 1);
    ref->samples = tn_arena_alloc(&ref->arena, limits->outputs, sizeof *ref->samples);
    ref->buffers = tn_arena_alloc(&ref->arena, program->buffer_count, sizeof *ref->buffers);
    int32_t widest = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        widest = TN_MAX(widest, program->weights[i].columns);
    }
    ref->room = tn_arena_alloc(&ref->arena, tn_weight_room(widest), 1);
    bool allocated = ref->room && ref->scratch && ref->samples && ref->buffers;
    for (tn_store store = 0; allocated && store < TN_STORE_COUNT; store++) {
        ref->store_bytes[store] =
            TN_MAX(tn_item_bytes(&tn_ref_backend, program, store) * limits->items[store], 1);
        ref->stores[store] = tn_pages_reserve(ref->store_bytes[store], false);
        allocated = ref->stores[store] != NULL;
    }
    for (int32_t i = 0; allocated && i < program->buffer_count; i++) {
        const size_t rows = program->buffers[i].per_output ? limits->outputs : limits->tokens;
        ref->buffers[i] =
            tn_arena_alloc(&ref->arena, rows * program->buffers[i].width, sizeof(float));
        allocated = ref->buffers[i] != NULL;
    }
    if (!allocated) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_host_sampler_new(&ref->sampler, limits->sequences, program->vocabulary, error));
    return tn_report_progress(ref->listener, 1, error);
}

static tine_status copy_page(void *device, tn_store store, int32_t to, int32_t from,
                             tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const size_t numbers = (size_t)TN_REF_PAGE_TOKENS * ref->program->store_widths[store];
    float *pages = ref->stores[store];
    memcpy(pages + to * numbers, pages + from * numbers, numbers * sizeof *pages);
    return TINE_OK;
}

static tine_status start_slot(void *device, int32_t slot, const tn_slot_setup *setup,
                              tine_error *error) {
    (void)error;
    tn_host_sampler_start(((tn_ref *)device)->sampler, slot, setup);
    return TINE_OK;
}

static tine_status submit(void *device, const tn_plan *plan, const tn_step *step,
                          tine_error *error) {
    tn_ref *ref = device;
    ref->step = step;
    return tn_plan_launch(ref, ref->program, plan, error);
}

static tine_status run_segment(void *device, const tn_plan *plan, const tn_step *step,
                               int32_t segment, tine_error *error) {
    tn_ref *ref = device;
    ref->step = step;
    return tn_plan_launch_segment(ref, ref->program, plan, segment, error);
}

static tn_port port(void *device, int32_t value) {
    const tn_ref *ref = device;
    return (tn_port){tn_ref_row(ref, value, 0), ref->program->values[value].width, TN_F32};
}

static tine_status collect(const tn_sample **out, void *device, tine_error *error) {
    (void)error;
    *out = ((tn_ref *)device)->samples;
    return TINE_OK;
}

static tine_status read_value(float *out, void *device, int32_t value, int32_t first_row,
                              int32_t rows, tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    memcpy(out, tn_ref_row(ref, value, first_row),
           sizeof *out * rows * ref->program->values[value].width);
    return TINE_OK;
}

/* Multiply-adds a second of the reference's dot product, on one thread, over `count` numbers. */
static double dot_rate(const float *numbers, int32_t count, int32_t rounds) {
    volatile float sink = 0;
    const double start = tn_seconds();
    for (int32_t round = 0; round < rounds; round++) {
        sink = sink + tn_ref_dot(numbers, numbers, count);
    }
    return (double)count * rounds / (tn_seconds() - start);
}

static tine_status measure_ceilings(tn_ceilings *out, void *device, tine_error *error) {
    (void)device;
    const int32_t beyond_caches = 32 << 20;
    const int32_t within_caches = 4096;
    float *numbers = malloc(beyond_caches * sizeof *numbers);
    if (!numbers) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < beyond_caches; i++) {
        numbers[i] = (float)(i % 7);
    }
    out->read_bytes_per_second = sizeof *numbers * dot_rate(numbers, beyond_caches, 2);
    out->operations_per_second = 2 * dot_rate(numbers, within_caches, 20000);
    free(numbers);
    return TINE_OK;
}

const tn_backend tn_ref_backend = {
    .name = "ref",
    .page_tokens = TN_REF_PAGE_TOKENS,
    .kv_number_bytes = sizeof(float),
    .prefill_chunk = 64,
    .chunk_parameters = INT64_MAX,
    .kernels = tn_ref_kernels,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .prepare = prepare,
    .copy_page = copy_page,
    .start_slot = start_slot,
    .submit = submit,
    .collect = collect,
    .read_value = read_value,
    .run_segment = run_segment,
    .port = port,
    .measure_ceilings = measure_ceilings,
};
