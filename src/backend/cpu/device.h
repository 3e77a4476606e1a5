/* The state of the cpu back end, and the parts that share it. */
#ifndef TN_CPU_DEVICE_H
#define TN_CPU_DEVICE_H

#include "backend/backend.h"
#include "backend/cpu/coded.h"
#include "backend/host_sampler.h"
#include "base/threads.h"

/* What one typical core has, for estimates. */
#define TN_CPU_CYCLES_A_SECOND 3e9
#define TN_CPU_MEMORY_BYTES_A_SECOND 20e9
#define TN_CPU_OWN_CACHE_BYTES (768 << 10)
#define TN_CPU_SHARED_CACHE_BYTES (2 << 20)

/* Address space that is resident only where it has been touched. */
typedef struct tn_cpu_region {
    char *start;
    size_t bytes;
} tn_cpu_region;

/* In a trial, a linear op makes these columns, and adds up the time that the rest would take. */
typedef struct tn_cpu_slice {
    int32_t first_column;
    int32_t columns; /* 0: all */
    double *skipped_seconds;
} tn_cpu_slice;

typedef struct tn_cpu_device {
    const char *target;
    const tn_cpu_routines *routines;
    const tn_cpu_coded_routines *coded;
    const tn_listener *listener;
    tn_pool *pool;
    int32_t threads;

    const tn_program *program;
    tn_limits limits;
    tn_arena arena;
    tn_cpu_region packed; /* all the weights */
    tn_cpu_region values; /* all the buffers; every value is float32 */
    tn_cpu_region scratch;
    tn_cpu_region stores[TN_STORE_COUNT]; /* item after item */
    size_t item_bytes[TN_STORE_COUNT];
    tn_cpu_weight *weights; /* by weight */
    float **buffers;        /* by buffer */
    tn_host_sampler *sampler;

    const tn_step *step;
    const tn_step_sequence **row_sequences; /* by row of the step */
    float **turns;                          /* by rotary: [rows][cosines, then sines] */
    tn_sample *samples;
    tn_cpu_slice slice;
} tn_cpu_device;

extern const tn_kernel tn_cpu_embed_kernel;
extern const tn_kernel tn_cpu_widened_linear_kernel;
extern const tn_kernel tn_cpu_native_linear_kernel;
extern const tn_kernel tn_cpu_attention_kernel;
extern const tn_kernel tn_cpu_unsorted_experts_kernel;
extern const tn_kernel tn_cpu_sorted_apart_experts_kernel;
extern const tn_kernel tn_cpu_sorted_experts_kernel;
extern const tn_kernel tn_cpu_grouped_experts_kernel;
extern const tn_kernel tn_cpu_recurrent_delta_kernel;
extern const tn_kernel tn_cpu_chunked_delta_kernel;
extern const tn_kernel tn_cpu_merge_kernel;
extern const tn_kernel tn_cpu_gate_kernel;
extern const tn_kernel tn_cpu_two_way_kernel;
extern const tn_kernel tn_cpu_feed_kernel;
extern const tn_kernel tn_cpu_lookup_kernel;
extern const tn_kernel tn_cpu_pool_kernel;
extern const tn_kernel tn_cpu_adjust_kernel;
extern const tn_kernel tn_cpu_sample_kernel;

/* Newest first, and ends with NULL. */
extern const char *const tn_cpu_targets[];

/* Sets the device's target and routines to the best that the processor has, up to `newest`. */
tine_status tn_cpu_choose_target(tn_cpu_device *device, const char *newest, tine_error *error);

tine_status tn_cpu_reserve(tn_cpu_region *out, size_t bytes, bool huge, const char *purpose,
                           tine_error *error);
tine_status tn_cpu_pack_weights(tn_cpu_device *device, tine_error *error);

/* Works out what all of a step's ops share: each row's sequence and rotary angles. */
void tn_cpu_start_step(tn_cpu_device *device, const tn_step *step);

/* What both kinds of attention share: all but the cache. */
tn_cpu_attention tn_cpu_bind_heads(const tn_cpu_device *device, const tn_op *op);

/* Cuts each sequence's queries into blocks of up to `most`, and returns how many there are. */
int32_t tn_cpu_list_blocks(tn_cpu_queries *out, const tn_step *step, int32_t row_queries,
                           int32_t most);

/* Adds a row of a table to `out`. */
void tn_cpu_add_table_row(float *out, const tn_cpu_device *device, int32_t table, int32_t row);

/* Entries of tn_backend. */
tine_status tn_cpu_measure_ceilings(tn_ceilings *out, void *state, tine_error *error);
tine_status tn_cpu_fill_value(void *state, int32_t value, int32_t rows, uint64_t seed,
                              tine_error *error);
tine_status tn_cpu_fill_store(void *state, tn_store store, int32_t count, tine_error *error);
tine_status tn_cpu_run_trial(double *seconds, void *state, const tn_trial *trial,
                             tine_error *error);

/* What a page's tokens take, if each keeps `kv_width` numbers. */
static inline size_t tn_cpu_page_bytes(const tn_program *program, int32_t kv_width) {
    const size_t scales = program->narrow_kv ? kv_width / tn_smallest_head(program) : 0;
    return TN_CPU_PAGE_TOKENS * ((size_t)kv_width * (program->narrow_kv ? 1 : 2) + 2 * scales);
}

/* NULL if the format has none of that kind. */
static inline const tn_cpu_product *tn_cpu_product_of(const tn_cpu_device *device, tn_format format,
                                                      tn_cpu_product_kind kind) {
    if (tn_is_quantised(format)) {
        const bool exists = kind == TN_CPU_WIDENED || tn_cpu_has_quads(format);
        return exists ? &device->coded->products[kind] : NULL;
    }
    const tn_cpu_product *product = &device->routines->layouts[format]->products[kind];
    return product->word_columns > 0 ? product : NULL;
}

/* The product of that kind, or else the widened one. */
static inline const tn_cpu_product *
tn_cpu_nearest_product(const tn_cpu_device *device, tn_format format, tn_cpu_product_kind kind) {
    const tn_cpu_product *product = tn_cpu_product_of(device, format, kind);
    return product ? product : tn_cpu_product_of(device, format, TN_CPU_WIDENED);
}

/* An estimate for one core. Arithmetic and reading overlap in part, and more so with prefetches. */
static inline double tn_cpu_task_seconds(const tn_cpu_product *product, double multiply_adds,
                                         double bytes, bool fetches) {
    const double arithmetic =
        multiply_adds / (product->multiply_adds_a_cycle * TN_CPU_CYCLES_A_SECOND);
    const double reading = bytes / TN_CPU_MEMORY_BYTES_A_SECOND * (fetches ? 1.15 : 1);
    return TN_MAX(arithmetic, reading) + TN_MIN(arithmetic, reading) * (fetches ? 0.1 : 0.7);
}

static inline float *tn_cpu_value(const tn_cpu_device *device, int32_t value) {
    return value == TN_NONE ? NULL : device->buffers[device->program->values[value].buffer];
}

static inline const float *tn_cpu_vector(const tn_cpu_device *device, int32_t weight) {
    return weight == TN_NONE ? NULL : (const float *)device->weights[weight].data;
}

static inline tn_cpu_norm tn_cpu_bind_norm(const tn_cpu_device *device, const tn_norm *norm) {
    return (tn_cpu_norm){
        .kind = norm->kind,
        .epsilon = norm->epsilon,
        .weight = norm->kind != TN_NORM_NONE ? tn_cpu_vector(device, norm->weight) : NULL,
        .bias = norm->kind == TN_NORM_LAYER ? tn_cpu_vector(device, norm->bias) : NULL,
    };
}

static inline int32_t tn_cpu_rows(const tn_cpu_device *device, const tn_op *op) {
    const tn_step *step = device->step;
    return tn_op_is_per_output(device->program, op) ? step->output_count : step->token_count;
}

/* The row of a value that goes with a row of the op, or NULL if the value is TN_NONE. */
static inline float *tn_cpu_row(const tn_cpu_device *device, const tn_op *op, int32_t value,
                                int32_t row) {
    if (value == TN_NONE) {
        return NULL;
    }
    const bool gathers = tn_op_gathers(device->program, op, value);
    const size_t source = gathers ? device->step->outputs[row].row : row;
    return tn_cpu_value(device, value) + source * device->program->values[value].width;
}

/* The position in its sequence of one of the step's rows. */
static inline int32_t tn_cpu_position(const tn_cpu_device *device, int32_t row) {
    const tn_step_sequence *sequence = device->row_sequences[row];
    return sequence->position + row - sequence->first_row;
}

#endif
