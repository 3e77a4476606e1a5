/* The cpu back end's entry points, and the memory that its steps use. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/device.h"
#include "base/system.h"

enum {
    PAGE_SKEW = 32 << 10,
};

static void free_region(tn_cpu_region region) {
    tn_pages_free(region.start, region.bytes);
}

static void close_device(void *state) {
    tn_cpu_device *device = state;
    if (!device) {
        return;
    }
    tn_pool_free(device->pool);
    tn_host_sampler_free(device->sampler);
    free_region(device->packed);
    free_region(device->values);
    free_region(device->scratch);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        free_region(device->stores[store]);
    }
    tn_arena_free(&device->arena);
    free(device);
}

static tine_status open_device(void **out, const tn_device_options *options, tine_error *error) {
    tn_cpu_device *device = calloc(1, sizeof *device);
    if (!device) {
        return TN_FAIL_MEMORY(error);
    }
    device->listener = options->listener;
    device->threads = options->threads;
    tine_status status = tn_cpu_choose_target(device, options->target, error);
    if (status == TINE_OK) {
        status = tn_pool_new(&device->pool, options->threads, error);
    }
    if (status != TINE_OK) {
        close_device(device);
        return status;
    }
    *out = device;
    return TINE_OK;
}

static void describe(tn_device_info *out, void *state) {
    const tn_cpu_device *device = state;
    tn_processor_name(out->name, sizeof out->name);
    snprintf(out->software, sizeof out->software, "%s", device->target);
    out->free_bytes = tn_available_memory();
    out->peak_bytes = tn_peak_resident_memory();
}

tine_status tn_cpu_reserve(tn_cpu_region *out, size_t bytes, bool huge, const char *purpose,
                           tine_error *error) {
    *out = (tn_cpu_region){tn_pages_reserve(bytes, huge), bytes};
    if (!out->start) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "cannot reserve %zu MB of memory for %s",
                       TN_DIVIDE_UP(bytes, 1000000), purpose);
    }
    return TINE_OK;
}

static size_t buffer_bytes(const tn_cpu_device *device, int32_t index) {
    const tn_value_buffer *buffer = &device->program->buffers[index];
    const size_t rows = buffer->per_output ? device->limits.outputs : device->limits.tokens;
    return TN_ROUND_UP(rows * buffer->width * sizeof(float), TN_CPU_LINE);
}

static tine_status allocate_values(tn_cpu_device *device, tine_error *error) {
    const int32_t count = device->program->buffer_count;
    device->buffers = tn_arena_alloc(&device->arena, count, sizeof *device->buffers);
    if (!device->buffers) {
        return TN_FAIL_MEMORY(error);
    }
    size_t bytes = 0;
    for (int32_t i = 0; i < count; i++) {
        bytes += buffer_bytes(device, i);
    }
    TN_TRY(tn_cpu_reserve(&device->values, bytes, true, "activations", error));
    char *next = device->values.start;
    for (int32_t i = 0; i < count; i++) {
        device->buffers[i] = (float *)next;
        next += buffer_bytes(device, i);
    }
    return TINE_OK;
}

static tine_status allocate_step(tn_cpu_device *device, tine_error *error) {
    const tn_program *program = device->program;
    const size_t rows = device->limits.tokens;
    tn_arena *arena = &device->arena;
    device->row_sequences = tn_arena_alloc(arena, rows, sizeof(const tn_step_sequence *));
    device->samples = tn_arena_alloc(arena, device->limits.outputs, sizeof *device->samples);
    device->turns = tn_arena_alloc(arena, program->rotary_count, sizeof *device->turns);
    if (!device->row_sequences || !device->samples || !device->turns) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < program->rotary_count; i++) {
        device->turns[i] = tn_arena_alloc(arena, rows * program->rotaries[i].size, sizeof(float));
        if (!device->turns[i]) {
            return TN_FAIL_MEMORY(error);
        }
    }
    return tn_host_sampler_new(&device->sampler, device->limits.sequences, program->vocabulary,
                               error);
}

static size_t item_bytes(const tn_program *program, tn_store store) {
    if (store == TN_STORE_STATES) {
        return program->store_widths[store] * sizeof(float);
    }
    const size_t bytes = tn_cpu_page_bytes(program, program->store_widths[store]);
    /* Without the skew, a head's pages would all share a few cache sets. */
    return bytes > 0 && bytes % (2 * PAGE_SKEW) == 0 ? bytes + PAGE_SKEW : bytes;
}

static tine_status reserve_stores(tn_cpu_device *device, tine_error *error) {
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        device->item_bytes[store] = item_bytes(device->program, store);
        /* A page's count of scales is rounded down, so a trial's pages may have one more for each
         * token of the pages that they lie in. And attention may read a step past the last value.
         */
        const size_t slack = device->program->narrow_kv ? TN_CPU_PAGE_TOKENS * sizeof(uint16_t) : 0;
        const size_t bytes =
            (device->item_bytes[store] + slack) * device->limits.items[store] + TN_CPU_LINE;
        TN_TRY(tn_cpu_reserve(&device->stores[store], bytes, true, "the KV cache", error));
    }
    return TINE_OK;
}

static tine_status prepare(void *state, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    tn_cpu_device *device = state;
    device->program = program;
    device->limits = *limits;
    TN_TRY(allocate_values(device, error));
    TN_TRY(allocate_step(device, error));
    TN_TRY(reserve_stores(device, error));
    TN_TRY(tn_cpu_reserve(&device->scratch, scratch_bytes, true, "scratch", error));
    return tn_cpu_pack_weights(device, error);
}

static tine_status copy_page(void *state, tn_store store, int32_t to, int32_t from,
                             tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    char *pages = device->stores[store].start;
    const size_t bytes = device->item_bytes[store];
    memcpy(pages + to * bytes, pages + from * bytes, bytes);
    return TINE_OK;
}

static tine_status start_slot(void *state, int32_t slot, const tn_slot_setup *setup,
                              tine_error *error) {
    (void)error;
    tn_host_sampler_start(((const tn_cpu_device *)state)->sampler, slot, setup);
    return TINE_OK;
}

static tine_status submit(void *state, const tn_plan *plan, const tn_step *step,
                          tine_error *error) {
    tn_cpu_device *device = state;
    tn_cpu_start_step(device, step);
    return tn_plan_launch(device, device->program, plan, error);
}

static tine_status run_segment(void *state, const tn_plan *plan, const tn_step *step,
                               int32_t segment, tine_error *error) {
    tn_cpu_device *device = state;
    if (segment == 0) {
        tn_cpu_start_step(device, step);
    }
    return tn_plan_launch_segment(device, device->program, plan, segment, error);
}

static tn_port port(void *state, int32_t value) {
    const tn_cpu_device *device = state;
    return (tn_port){tn_cpu_value(device, value), device->program->values[value].width, TN_F32};
}

static tine_status collect(const tn_sample **out, void *state, tine_error *error) {
    (void)error;
    *out = ((const tn_cpu_device *)state)->samples;
    return TINE_OK;
}

static tine_status read_value(float *out, void *state, int32_t value, int32_t first_row,
                              int32_t rows, tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const size_t width = device->program->values[value].width;
    memcpy(out, tn_cpu_value(device, value) + first_row * width, rows * width * sizeof(float));
    return TINE_OK;
}

static tine_status write_value(void *state, int32_t value, int32_t rows, const float *numbers,
                               tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const size_t width = device->program->values[value].width;
    memcpy(tn_cpu_value(device, value), numbers, rows * width * sizeof(float));
    return TINE_OK;
}

static const tn_kernel *const kernels[] = {
    &tn_cpu_embed_kernel,
    &tn_cpu_native_linear_kernel,
    &tn_cpu_widened_linear_kernel,
    &tn_cpu_attention_kernel,
    &tn_cpu_unsorted_experts_kernel,
    &tn_cpu_sorted_apart_experts_kernel,
    &tn_cpu_sorted_experts_kernel,
    &tn_cpu_grouped_experts_kernel,
    &tn_cpu_recurrent_delta_kernel,
    &tn_cpu_chunked_delta_kernel,
    &tn_cpu_merge_kernel,
    &tn_cpu_gate_kernel,
    &tn_cpu_two_way_kernel,
    &tn_cpu_feed_kernel,
    &tn_cpu_lookup_kernel,
    &tn_cpu_pool_kernel,
    &tn_cpu_adjust_kernel,
    &tn_cpu_sample_kernel,
    NULL,
};

const tn_backend tn_cpu_backend = {
    .name = "cpu",
    .targets = tn_cpu_targets,
    .page_tokens = TN_CPU_PAGE_TOKENS,
    .kv_number_bytes = sizeof(uint16_t),
    .narrow_kv_number_bytes = sizeof(int8_t),
    .prefill_chunk = 512,
    .chunk_parameters = 2000000000,
    .kernels = kernels,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .prepare = prepare,
    .item_bytes = item_bytes,
    .copy_page = copy_page,
    .start_slot = start_slot,
    .submit = submit,
    .collect = collect,
    .run_segment = run_segment,
    .port = port,
    .measure_ceilings = tn_cpu_measure_ceilings,
    .fill_value = tn_cpu_fill_value,
    .write_value = write_value,
    .fill_store = tn_cpu_fill_store,
    .read_value = read_value,
    .run_trial = tn_cpu_run_trial,
};
