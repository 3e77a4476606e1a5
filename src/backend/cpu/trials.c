/* Runs ops on their own, on random data, for the tuner. */
#include "backend/cpu/device.h"
#include "base/system.h"

typedef struct value_fill {
    float *value;
    size_t width;
    tn_seeded seeded;
} value_fill;

static void fill_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const value_fill *fill = context;
    for (size_t i = row * fill->width; i < (row + 1) * fill->width; i++) {
        fill->value[i] = tn_seeded_value(fill->seeded, i);
    }
}

tine_status tn_cpu_fill_value(void *state, int32_t value, int32_t rows, uint64_t seed,
                              tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    value_fill fill = {
        tn_cpu_value(device, value), device->program->values[value].width, {seed, 0, 1}};
    tn_pool_run(device->pool, rows, fill_row, &fill);
    return TINE_OK;
}

/* Each draw is four float16 numbers, with any sign and a size from 1/4 to 1. */
static void fill_page(void *context, int32_t page, int32_t thread) {
    (void)thread;
    const tn_cpu_device *device = context;
    const uint64_t in_each = 0x0001000100010001;
    const size_t draws = device->page_bytes / sizeof(uint64_t);
    uint64_t *out = (uint64_t *)device->cache.start + page * draws;
    for (size_t i = 0; i < draws; i++) {
        out[i] = (tn_random(page, i) & 0x87ff * in_each) + 0x3400 * in_each;
    }
}

tine_status tn_cpu_fill_pages(void *state, int32_t pages, tine_error *error) {
    (void)error;
    tn_cpu_device *device = state;
    tn_pool_run(device->pool, pages, fill_page, device);
    return TINE_OK;
}

tine_status tn_cpu_run_trial(double *seconds, void *state, const tn_trial *trial,
                             tine_error *error) {
    double skipped_seconds = 0;
    tn_cpu_device device = *(const tn_cpu_device *)state;
    device.page_bytes = tn_cpu_page_bytes(trial->kv_width);
    device.slice = (tn_cpu_slice){trial->first_column, trial->columns, &skipped_seconds};
    tn_cpu_start_step(&device, trial->step);
    const double start = tn_seconds();
    for (int32_t i = 0; i < trial->op_count; i++) {
        const tn_choice *choice = &trial->choices[i];
        TN_TRY(choice->kernel->launch(&device, &trial->ops[i], choice, error));
    }
    *seconds = tn_seconds() - start + skipped_seconds;
    return TINE_OK;
}
