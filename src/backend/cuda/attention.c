/* The kernel table's entries for the attention ops. */
#include "backend/cuda/device.h"

enum {
    MOST_SPLITS = 64,
    MOST_GRID_DEPTH = 65535,
};

tn_cuda_attention tn_cuda_attention_of(const tn_cuda_device *device, const tn_op *op) {
    const tn_attention *own = &op->attention;
    const tn_store store = tn_attention_store(own);
    const bool two_way = op->kind == TN_OP_TWO_WAY;
    const bool placed = device->host_step && device->host_step->places;
    return (tn_cuda_attention){
        .step = tn_cuda_step_for(device, store),
        .input = tn_cuda_value(device, op->input),
        .output = tn_cuda_value(device, op->output),
        .cache =
            (uint16_t *)tn_cuda_store(device, store) + tn_cuda_page_numbers(device, own->kv_offset),
        .page_numbers = tn_cuda_page_numbers(device, device->store_widths[store]),
        .query_norm = tn_cuda_norm_of(device, &own->query_norm),
        .key_norm = tn_cuda_norm_of(device, &own->key_norm),
        .value_norm = tn_cuda_norm_of(device, &own->value_norm),
        .sinks = tn_cuda_vector(device, own->sinks),
        .source = own->source,
        .rotary = own->rotary == TN_NONE ? NULL : device->rotaries + own->rotary,
        .rows = device->sizes.tokens,
        .sequences = device->sizes.sequences,
        .heads = own->heads,
        .kv_heads = own->kv_heads,
        .head_size = own->head_size,
        .head_pitch = tn_cuda_pitch(own->head_size),
        .window = own->window ? own->window : INT32_MAX,
        .scale = own->scale,
        .soft_cap = own->soft_cap,
        .scratch = device->scratch,
        .counters = device->counters,
        .prepared = (uint16_t *)device->scratch,
        .prepared_pitch =
            (own->heads + (two_way ? 2 * own->kv_heads : 0)) * tn_cuda_pitch(own->head_size),
        .places = placed ? device->places : NULL,
        .narrow = device->program->narrow_kv && !two_way,
        .two_way = two_way,
        .sees_ahead = placed && own->sees_ahead,
    };
}

static double cache_seconds(const tn_cuda_device *device, const tn_problem *problem) {
    const double pair_bytes = problem->narrow_kv ? 2 : 4; /* of a key's number and a value's */
    return tn_cuda_reading_seconds(device, pair_bytes * problem->sequences * problem->context *
                                               problem->kv_heads * problem->head_size);
}

/* ---- Decode ---- */

/* The blocks of one split. */
static int64_t decode_blocks(const tn_problem *problem) {
    return (int64_t)problem->sequences * tn_cuda_decode_units(problem->heads, problem->kv_heads);
}

static int decode_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                          const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    if (!problem->decode || problem->sequences > MOST_GRID_DEPTH) {
        return 0;
    }
    const int64_t filling = 16 * device->multiprocessors / decode_blocks(problem);
    const int32_t spans = TN_DIVIDE_UP(problem->context, TN_CUDA_DECODE_SPAN(problem->head_size));
    const int64_t most = TN_MIN(TN_MAX(filling, 1), TN_MIN(spans, MOST_SPLITS));
    int count = 0;
    for (int32_t splits = 1; splits <= most; splits *= 2) {
        out[count++] = (tn_config){{splits}};
    }
    return count;
}

static double decode_estimate(const void *state, const tn_choice *choice) {
    const tn_cuda_device *device = state;
    const tn_problem *problem = &choice->problem;
    const int32_t splits = choice->config.parameter[0];
    const double blocks = (double)decode_blocks(problem) * splits;
    const double room = (problem->head_size > 128 ? 1.0 : 2.0) * device->multiprocessors;
    const int32_t rounds =
        TN_DIVIDE_UP(problem->context, splits * TN_CUDA_DECODE_SPAN(problem->head_size));
    const double waves = fmax(blocks / room, 1);
    return cache_seconds(device, problem) + 2 * TN_CUDA_KERNEL_SECONDS * waves +
           1e-6 * rounds * fmax(1 - blocks / room, 0.05) +
           (splits > 1 ? 1.1e-6 + 0.8e-6 * blocks / room : 0);
}

static size_t decode_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    const tn_problem *problem = &choice->problem;
    return sizeof(float) * problem->sequences * problem->heads * choice->config.parameter[0] *
           (TN_CUDA_BUILT_HEAD(problem->head_size) + 2);
}

static tine_status launch_decode(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    const tn_cuda_attention attention = tn_cuda_attention_of(device, op);
    TN_CUDA_TRY(tn_cuda_launch_decode(&device->queue, &attention, choice->config.parameter[0]));
    return TINE_OK;
}

const tn_kernel tn_cuda_decode_kernel = {
    .name = "decode",
    .op = TN_OP_ATTENTION,
    .parameter_names = {"splits"},
    .configs = decode_configs,
    .estimate = decode_estimate,
    .scratch = decode_scratch,
    .launch = launch_decode,
};

/* ---- Prefill ---- */

static int prefill_configs(tn_config out[TN_MAX_CONFIGS], const void *state,
                           const tn_kernel *kernel, const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    const int32_t head = TN_CUDA_BUILT_HEAD(problem->head_size);
    int count = 0;
    if (tn_cuda_flash_bytes(head, 64, TN_CUDA_PAGE_TOKENS) <= device->queue.shared_bytes) {
        out[count++] = (tn_config){{64, TN_CUDA_PAGE_TOKENS}};
    }
    if (head <= 128) {
        out[count++] = (tn_config){{128, TN_CUDA_PAGE_TOKENS}};
    } else if (head > TN_CUDA_WARP_HEAD) {
        out[count++] = (tn_config){{64, 16}};
    }
    return count;
}

/* For blocks of so many queries, that reach such a share of the tensor cores' rate. */
static double flash_seconds(const tn_cuda_device *device, const tn_problem *problem,
                            int32_t queries, double share) {
    const int64_t group_queries = (int64_t)problem->rows * (problem->heads / problem->kv_heads);
    const int64_t runs = TN_MAX(TN_DIVIDE_UP(group_queries, queries), problem->sequences);
    const double blocks = (double)runs * problem->kv_heads + device->multiprocessors; /* the tail */
    const double keys = problem->op == TN_OP_TWO_WAY
                            ? fmin((double)problem->rows / problem->sequences, problem->context)
                            : problem->context - TN_MIN(problem->rows, problem->context) / 2.0;
    const int32_t head = TN_CUDA_BUILT_HEAD(problem->head_size);
    const double heads_bytes =
        4.0 * problem->rows * (problem->heads + 2 * problem->kv_heads) * problem->head_size;
    return 3 * TN_CUDA_KERNEL_SECONDS + tn_cuda_reading_seconds(device, 1.5 * heads_bytes) +
           4 * blocks * queries * keys * head / (tn_cuda_tensor_rate(device) * share) +
           (problem->decode ? cache_seconds(device, problem) : 0);
}

static double prefill_estimate(const void *state, const tn_choice *choice) {
    const int32_t queries = choice->config.parameter[0];
    const bool few_keys = choice->config.parameter[1] < TN_CUDA_PAGE_TOKENS;
    return flash_seconds(state, &choice->problem, queries,
                         (queries > 64 ? 0.42 : 0.36) * (few_keys ? 0.9 : 1));
}

/* Otherwise a two-way op's heads serve where they lie. */
static bool needs_preparing(const tn_problem *problem) {
    return problem->op == TN_OP_ATTENTION || problem->prepares ||
           problem->head_size % TN_CUDA_CHUNK;
}

static size_t prefill_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    const tn_problem *problem = &choice->problem;
    const size_t heads =
        problem->heads + (problem->op == TN_OP_TWO_WAY ? 2 * problem->kv_heads : 0);
    const size_t bytes =
        sizeof(uint16_t) * problem->rows * heads * tn_cuda_pitch(problem->head_size);
    return needs_preparing(problem) ? bytes : 0;
}

static tine_status prepare(tn_cuda_attention *out, tn_cuda_device *device, const tn_op *op,
                           const tn_problem *problem, tine_error *error) {
    *out = tn_cuda_attention_of(device, op);
    if (needs_preparing(problem)) {
        TN_CUDA_TRY(tn_cuda_launch_prepare(&device->queue, out));
    } else {
        out->prepared = out->input.data;
        out->prepared_pitch = out->input.pitch;
    }
    return TINE_OK;
}

static tine_status launch_prefill(void *state, const tn_op *op, const tn_choice *choice,
                                  tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_attention attention;
    TN_TRY(prepare(&attention, device, op, &choice->problem, error));
    TN_CUDA_TRY(tn_cuda_launch_flash(&device->queue, &attention, choice->config.parameter[0],
                                     choice->config.parameter[1]));
    return TINE_OK;
}

static int hopper_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                          const tn_problem *problem) {
    (void)out;
    (void)kernel;
    const tn_cuda_device *device = state;
    return device->is_hopper && TN_CUDA_BUILT_HEAD(problem->head_size) == 128 &&
           !problem->soft_cap && (problem->causal || problem->op == TN_OP_TWO_WAY);
}

static double hopper_estimate(const void *state, const tn_choice *choice) {
    return flash_seconds(state, &choice->problem, 128, 0.75);
}

static tine_status launch_hopper(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_attention attention;
    TN_TRY(prepare(&attention, device, op, &choice->problem, error));
    TN_CUDA_TRY(tn_cuda_launch_flash_hopper(&device->queue, &attention));
    return TINE_OK;
}

#define FLASH                                                                                      \
    .name = "flash", .splits = TN_SPLITS_PROLOGUE, .parameter_names = {"block_queries", "keys"},   \
    .configs = prefill_configs, .estimate = prefill_estimate, .scratch = prefill_scratch,          \
    .launch = launch_prefill
#define HOPPER                                                                                     \
    .name = "flash_hopper", .splits = TN_SPLITS_PROLOGUE, .configs = hopper_configs,               \
    .estimate = hopper_estimate, .scratch = prefill_scratch, .launch = launch_hopper

const tn_kernel tn_cuda_prefill_kernel = {.op = TN_OP_ATTENTION, FLASH};
const tn_kernel tn_cuda_hopper_prefill_kernel = {.op = TN_OP_ATTENTION, HOPPER};
const tn_kernel tn_cuda_two_way_kernel = {.op = TN_OP_TWO_WAY, FLASH};
const tn_kernel tn_cuda_hopper_two_way_kernel = {.op = TN_OP_TWO_WAY, HOPPER};
