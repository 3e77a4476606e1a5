/* The fake back end. */
#include "tune/fake_device.h"

#include <stdio.h>

#include "base/memory.h"
#include "support/unit.h"
#include "tune/step_rules.h"

fake_world fake;

static device_state held;

/* What the last trial left in its output. */
static struct {
    uint64_t fill_seed;
    fake_fault fault;
    int kernel;
    int streak;
} last;

void fake_reset(void) {
    fake_backend.overlaps = false;
    fake_backend.page_tokens = 64;
    fake_product.setup_seconds = 0;
    fake = (fake_world){
        .name = "fake",
        .software = "driver 1",
        .estimate = 1e-4,
        .attention_slowdown = 1,
        .output_scale = 1,
        .kernels = {{.seconds = 100e-6, .slowness = 1},
                    {.seconds = 80e-6, .slowness = 2},
                    {.seconds = 110e-6, .slowness = 3}},
        .executor.fault = FAKE_ABSENT,
        .narrowest_slice = INT32_MAX,
    };
}

double fake_clock(void) {
    return fake.now;
}

static int kernel_of(const tn_choice *choice) {
    return choice->config.parameter[0];
}

static int configs(tn_config out[TN_MAX_CONFIGS], const void *device, const tn_kernel *kernel,
                   const tn_problem *problem) {
    (void)device;
    (void)kernel;
    (void)problem;
    int count = 0;
    for (int index = 0; index < FAKE_KERNELS; index++) {
        if (fake.kernels[index].fault != FAKE_ABSENT) {
            out[count++] = (tn_config){{index}};
        }
    }
    return count;
}

static double estimate(const void *device, const tn_choice *choice) {
    (void)device;
    return fake.estimate * fake.kernels[kernel_of(choice)].slowness;
}

static tine_status launch(void *device, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)device;
    (void)op;
    fake_kernel *kernel = &fake.kernels[kernel_of(choice)];
    if (kernel->fault == FAKE_FAILS) {
        return TN_FAIL(error, TINE_DEVICE_ERROR, "it would not launch");
    }
    if (choice->kernel->configs) {
        kernel->launches++;
        fake.now += kernel->seconds + kernel->burden;
    }
    return TINE_OK;
}

static void warm(void *device, const tn_choice *choice) {
    (void)device;
    fake.kernels[kernel_of(choice)].warmed = true;
}

static double seconds_on(const fake_kernel *kernel, const tn_step *step) {
    const int32_t length = step->sequences->position + step->sequences->row_count;
    return kernel->seconds * (length == kernel->slow_length ? 2 : 1);
}

static tine_status run_layers(double *seconds, const tn_trial *trial, tine_error *error) {
    *seconds = 0;
    for (int32_t i = 1; i < trial->op_count; i++) {
        const fake_kernel *kernel = &fake.kernels[kernel_of(&trial->choices[i])];
        if (kernel->fault == FAKE_FAILS) {
            return TN_FAIL(error, TINE_DEVICE_ERROR, "it would not launch");
        }
        *seconds += seconds_on(kernel, trial->step) + kernel->delay;
    }
    fake.now += *seconds;
    return TINE_OK;
}

static tine_status run_trial(double *seconds, void *device, const tn_trial *trial,
                             tine_error *error) {
    (void)device;
    check_trial(&held, trial);
    if (fake.on_trial) {
        fake.on_trial(trial, held.scores, fake.user);
    }
    if (trial->ops->kind == TN_OP_EMBED) {
        fake.layer_trials++;
        held.scored_rows = 0;
        return run_layers(seconds, trial, error);
    }
    const int index = kernel_of(trial->choices);
    fake_kernel *kernel = &fake.kernels[index];
    if (kernel->fault == FAKE_FAILS) {
        return TN_FAIL(error, TINE_DEVICE_ERROR, "it would not launch");
    }
    const bool is_linear = trial->ops->kind == TN_OP_LINEAR;
    for (int32_t i = 0; is_linear && i < trial->op_count; i++) {
        fake.weights_met |= (uint64_t)1 << (trial->ops[i].linear.weight % 64);
    }
    *seconds = (seconds_on(kernel, trial->step) + kernel->jitter * (kernel->trials++ % 5)) *
               trial->op_count *
               (trial->ops->kind == TN_OP_ATTENTION ? fake.attention_slowdown : 1);
    fake.now +=
        *seconds * (trial->columns ? (double)trial->columns / trial->choices->problem.out : 1);
    fake.narrowest_slice =
        TN_MIN(fake.narrowest_slice, trial->columns ? trial->columns : INT32_MAX);
    fake.furthest_column = TN_MAX(fake.furthest_column, trial->first_column + trial->columns);
    last.streak = last.kernel == index ? last.streak + 1 : 1;
    fake.longest_streak = TN_MAX(fake.longest_streak, last.streak);
    last.kernel = index;
    last.fault = kernel->fault;
    return TINE_OK;
}

static tine_status fill_value(void *device, int32_t value, int32_t rows, uint64_t seed,
                              tine_error *error) {
    (void)device;
    (void)error;
    check_rows(&held, value, rows);
    if (held.program->values[value].buffer == held.program->values[held.scored_value].buffer) {
        held.scored_rows = 0;
    }
    last.fill_seed = seed;
    return TINE_OK;
}

static tine_status write_value(void *device, int32_t value, int32_t rows, const float *numbers,
                               tine_error *error) {
    (void)device;
    (void)error;
    check_rows(&held, value, rows);
    require(held.program->values[value].precise);
    const size_t bytes = (size_t)rows * held.program->values[value].width * sizeof *numbers;
    free(held.scores);
    held.scores = malloc(bytes);
    require(held.scores);
    memcpy(held.scores, numbers, bytes);
    held.scored_value = value;
    held.scored_rows = rows;
    return TINE_OK;
}

/* Sound kernels differ by a rounding. */
static tine_status read_value(float *out, void *device, int32_t value, int32_t first_row,
                              int32_t rows, tine_error *error) {
    (void)device;
    (void)error;
    check_rows(&held, value, first_row + rows);
    const int32_t count = rows * held.program->values[value].width;
    const tn_seeded seeded = {last.fault == FAKE_WRITES_NOTHING ? last.fill_seed : 1000, 0, 1};
    for (int32_t i = 0; i < count; i++) {
        out[i] = tn_seeded_value(seeded, (uint64_t)first_row * count + i) * fake.output_scale *
                 (1 + 0.004f * (float)last.kernel);
    }
    out[count / 2] += last.fault == FAKE_WRONG_ELEMENT ? fake.output_scale / 4 : 0;
    out[count / 2] = last.fault == FAKE_NOT_A_NUMBER ? NAN : out[count / 2];
    return TINE_OK;
}

static tine_status commit(void *device, tn_store store, int32_t count, tine_error *error) {
    (void)device;
    (void)error;
    require(count > held.committed[store] && count <= held.limits.items[store]);
    held.committed[store] = count;
    return TINE_OK;
}

static tine_status fill_store(void *device, tn_store store, int32_t count, tine_error *error) {
    (void)device;
    (void)error;
    require(count <= held.committed[store]);
    held.filled[store] = TN_MAX(held.filled[store], count);
    return TINE_OK;
}

static tine_status open_device(void **device, const tn_device_options *options, tine_error *error) {
    (void)options;
    (void)error;
    *device = &fake;
    return TINE_OK;
}

static void close_device(void *device) {
    (void)device;
    free(held.scores);
    held = (device_state){0};
}

static void describe(tn_device_info *out, void *device) {
    (void)device;
    snprintf(out->name, sizeof out->name, "%s", fake.name);
    snprintf(out->software, sizeof out->software, "%s", fake.software);
}

static tine_status prepare(void *device, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    (void)device;
    (void)scratch_bytes;
    (void)error;
    held = (device_state){program, *limits, .page_tokens = fake_backend.page_tokens};
    return TINE_OK;
}

static tine_status submit(void *device, const tn_plan *plan, const tn_step *step,
                          tine_error *error) {
    check_whole_step(&held, plan, step);
    held.scored_rows = 0;
    return tn_plan_launch(device, held.program, plan, error);
}

static tine_status collect(const tn_sample **out, void *device, tine_error *error) {
    (void)device;
    (void)error;
    *out = NULL;
    return TINE_OK;
}

static tine_status measure_ceilings(tn_ceilings *out, void *device, tine_error *error) {
    (void)device;
    (void)error;
    *out = (tn_ceilings){.read_bytes_per_second = 1e10, .operations_per_second = 1e11};
    return TINE_OK;
}

static int executor_configs(tn_config out[TN_MAX_CONFIGS], const void *device,
                            const tn_kernel *kernel, const tn_problem *problem) {
    (void)out;
    (void)device;
    (void)kernel;
    (void)problem;
    return fake.executor.fault != FAKE_ABSENT;
}

static tn_op_run inner_ops(const tn_program *program) {
    return (tn_op_run){1, program->op_count - 2};
}

static tine_status execute(void *device, const tn_op *op, const tn_choice *choice,
                           tine_error *error) {
    (void)device;
    (void)op;
    (void)choice;
    if (fake.executor.fault == FAKE_FAILS) {
        return TN_FAIL(error, TINE_DEVICE_ERROR, "it would not launch");
    }
    fake.executor.launches++;
    fake.now += fake.executor.seconds;
    return TINE_OK;
}

tn_kernel fake_product = {"product", TN_OP_LINEAR, {"kind"},         NULL,
                          configs,   estimate,     .launch = launch, .warm = warm};

static const tn_kernel *const kernels[] = {
    &(const tn_kernel){"embed", TN_OP_EMBED, .launch = launch},
    &fake_product,
    &(const tn_kernel){
        "attend", TN_OP_ATTENTION, {"kind"}, NULL, configs, estimate, .launch = launch},
    &(const tn_kernel){"mix", TN_OP_EXPERTS, {"kind"}, NULL, configs, estimate, .launch = launch},
    &(const tn_kernel){"both", TN_OP_TWO_WAY, {"kind"}, NULL, configs, estimate, .launch = launch},
    &(const tn_kernel){"feed", TN_OP_FEED, .launch = launch},
    &(const tn_kernel){"pool", TN_OP_POOL, .launch = launch},
    &(const tn_kernel){"delta", TN_OP_DELTA, .launch = launch},
    &(const tn_kernel){"merge", TN_OP_MERGE, .launch = launch},
    &(const tn_kernel){"gate", TN_OP_GATE, .launch = launch},
    &(const tn_kernel){"sample", TN_OP_SAMPLE, .launch = launch},
    &(const tn_kernel){"ops", TN_WHOLE_STEP, .launch = NULL},
    &(const tn_kernel){"whole", TN_WHOLE_STEP, .configs = executor_configs, .launch = execute,
                       .runs = inner_ops},
    NULL,
};

tn_backend fake_backend = {
    .name = "fake",
    .page_tokens = 64,
    .kv_number_bytes = 2,
    .kernels = kernels,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .prepare = prepare,
    .commit = commit,
    .submit = submit,
    .collect = collect,
    .measure_ceilings = measure_ceilings,
    .fill_value = fill_value,
    .write_value = write_value,
    .fill_store = fill_store,
    .read_value = read_value,
    .run_trial = run_trial,
};
