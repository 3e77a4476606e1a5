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

typedef struct store_fill {
    const tn_cpu_device *device;
    tn_store store;
} store_fill;

/* Each draw is four float16 numbers, or two float32, with any sign and a size from 1/4 to 1. A
 * trial may look for a narrow page's scales anywhere, so that is all bfloat16 just under 1/128. */
static void fill_item(void *context, int32_t item, int32_t thread) {
    (void)thread;
    const store_fill *fill = context;
    const bool wide = fill->store == TN_STORE_STATES;
    const bool narrow = fill->device->program->narrow_kv;
    const uint64_t random_bits = wide     ? 0x807fffff807fffff
                                 : narrow ? 0x80ff80ff80ff80ff
                                          : 0x87ff87ff87ff87ff;
    const uint64_t least = wide     ? 0x3e8000003e800000
                           : narrow ? 0x3b003b003b003b00
                                    : 0x3400340034003400;
    const size_t draws = fill->device->item_bytes[fill->store] / sizeof(uint64_t);
    uint64_t *out = (uint64_t *)fill->device->stores[fill->store].start + item * draws;
    for (size_t i = 0; i < draws; i++) {
        out[i] = (tn_random(item, i) & random_bits) + least;
    }
}

tine_status tn_cpu_fill_store(void *state, tn_store store, int32_t count, tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    tn_pool_run(device->pool, count, fill_item, &(store_fill){device, store});
    return TINE_OK;
}

tine_status tn_cpu_run_trial(double *seconds, void *state, const tn_trial *trial,
                             tine_error *error) {
    double skipped_seconds = 0;
    tn_cpu_device device = *(const tn_cpu_device *)state;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const int32_t width = trial->store_widths[store];
        device.item_bytes[store] = store == TN_STORE_STATES
                                       ? width * sizeof(float)
                                       : tn_cpu_page_bytes(device.program, width);
    }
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
