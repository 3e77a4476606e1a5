/* The state of an open CUDA device, and what the files of its host logic offer each other. */
#ifndef TN_CUDA_DEVICE_H
#define TN_CUDA_DEVICE_H

#include "backend/backend.h"
#include "backend/cuda/kernels/launch_resident.h"

/* Of each piece that is carved from an allocation. */
#define TN_CUDA_ALIGNMENT 256

/* Steps that may be in flight at once. */
#define TN_CUDA_FLIGHTS 2

typedef struct tn_cuda_flight {
    char *step;         /* mapped host memory, laid out as the device's copy is */
    tn_sample *samples; /* mapped host memory */
    cudaEvent_t done;
} tn_cuda_flight;

/* What has been captured of a decode plan, by the sampling kernels that its slots need. */
typedef struct tn_cuda_graphs {
    uint64_t serial;
    cudaGraphExec_t *all; /* for the whole program, then for each segment: one for each need */
} tn_cuda_graphs;

typedef struct tn_cuda_stores tn_cuda_stores;
typedef struct tn_cuda_blas tn_cuda_blas;
typedef struct tn_cudnn tn_cudnn;

typedef struct tn_cuda_device {
    /* From `open` on. */
    char name[128];
    char software[128];
    int32_t multiprocessors;
    bool is_hopper; /* and not told to pass for an older card */
    double bytes_per_second;
    int32_t threads;
    const tn_listener *listener;
    tn_cuda_queue queue;
    tn_cuda_blas *blas; /* NULL without cuBLASLt */
    tn_cudnn *cudnn;    /* NULL without cuDNN */
    bool wants_cudnn;   /* a profile has chosen it */
    size_t held_bytes;  /* nothing is freed before `close`, so this is also the peak */
    tn_arena arena;

    /* From `prepare` on. */
    const tn_program *program;
    tn_limits limits;
    char *weight_memory;
    size_t weight_bytes;
    tn_cuda_matrix *weights; /* by index; a vector is one row of float32 */
    char *work_memory;       /* holds all that follows */
    char **buffers;
    tn_rotary *rotaries;
    char *scratch;
    uint32_t *counters;
    tn_cuda_slot *slots;
    tn_cuda_draw *draws;
    tn_cuda_history *history;
    tn_row_place *places;
    tn_row_lookups *lookups; /* NULL unless it has a lookup op */
    tn_cuda_step step;

    char *resident_memory; /* NULL unless the resident kernel can run the program */
    tn_cuda_resident resident;

    tn_cuda_stores *stores;
    unsigned *slot_needs;
    char *port_memory; /* mapped host memory, in a part of a program */
    char **ports;      /* by buffer: where in that its values cross */
    tn_cuda_flight flights[TN_CUDA_FLIGHTS];
    uint64_t submitted;
    uint64_t collected;
    tn_cuda_graphs graphs[TN_MAX_PLANS];
    cudaEvent_t stopwatch[2]; /* a trial's start and end */

    /* Of the step that is being launched. A graph is captured for the most that its plan allows. */
    tn_shape sizes;
    const tn_step *host_step; /* not for what a graph captures */
    int32_t store_widths[TN_STORE_COUNT];
    unsigned needs;
} tn_cuda_device;

/* ---- driver.c ---- */

tine_status tn_cuda_check(cudaError_t result, const char *call, tine_error *error);

/* Returns from the calling function, which has an `error`, if a call to CUDA's runtime fails. */
#define TN_CUDA_TRY(call) TN_TRY(tn_cuda_check((call), #call, error))

/* Starts each entry point, since calls come from any thread. */
tine_status tn_cuda_enter(tine_error *error);

/* Device memory that counts as Tine's. `what` is for the message. */
tine_status tn_cuda_allocate(char **out, tn_cuda_device *device, size_t bytes, const char *what,
                             tine_error *error);

/* Hands out aligned pieces of an allocation. With a NULL start it only adds up their sizes. */
typedef struct tn_cuda_carver {
    char *start;
    size_t used;
} tn_cuda_carver;

void *tn_cuda_carve(tn_cuda_carver *carver, size_t count, size_t item_size);

static inline int32_t tn_cuda_pitch(int32_t width) {
    return TN_ROUND_UP(width, TN_CUDA_CHUNK);
}

static inline size_t tn_cuda_row_bytes(tn_format format, int32_t pitch) {
    return tn_cuda_coding_of(format, pitch).row_bytes;
}

static inline tn_cuda_matrix tn_cuda_carve_matrix(tn_cuda_carver *carver, size_t rows,
                                                  int32_t width, tn_format format) {
    const int32_t pitch = tn_cuda_pitch(width);
    return (tn_cuda_matrix){tn_cuda_carve(carver, rows, tn_cuda_row_bytes(format, pitch)), pitch,
                            format};
}

/* ---- weights.c ---- */

tine_status tn_cuda_load_weights(tn_cuda_device *device, tine_error *error);

/* What cuBLASLt multiplies a weight in. */
static inline tn_format tn_cuda_blas_format(tn_format format) {
    return tn_is_quantised(format) ? TN_BF16 : format;
}

tn_format tn_cuda_matrix_format(const tn_program *program); /* the same, for its first matrix */
tn_cuda_coding tn_cuda_weight_coding(const tn_cuda_device *device, int32_t weight);
const float *tn_cuda_vector(const tn_cuda_device *device, int32_t weight);
tn_cuda_norm tn_cuda_norm_of(const tn_cuda_device *device, const tn_norm *norm);

/* ---- stores.c ---- */

size_t tn_cuda_item_bytes(const tn_program *program, tn_store store);
tine_status tn_cuda_reserve_stores(tn_cuda_device *device, tine_error *error);
tine_status tn_cuda_commit(void *state, tn_store store, int32_t count, tine_error *error);
tine_status tn_cuda_copy_page(void *state, tn_store store, int32_t to, int32_t from,
                              tine_error *error);
void tn_cuda_free_stores(tn_cuda_stores *stores);

void *tn_cuda_store(const tn_cuda_device *device, tn_store store); /* its item 0 */

/* The room in a page, in 16-bit numbers, for so much of a store's width. */
size_t tn_cuda_page_numbers(const tn_cuda_device *device, int32_t kv_width);

/* ---- steps.c ---- */

tine_status tn_cuda_prepare_steps(tn_cuda_device *device, size_t scratch_bytes, tine_error *error);
void tn_cuda_free_steps(tn_cuda_device *device);
tine_status tn_cuda_submit(void *state, const tn_plan *plan, const tn_step *step,
                           tine_error *error);
tine_status tn_cuda_collect(const tn_sample **out, void *state, tine_error *error);

tine_status tn_cuda_run_segment(void *state, const tn_plan *plan, const tn_step *step,
                                int32_t index, tine_error *error);
tn_port tn_cuda_port(void *state, int32_t value);

/* Sends a step to the card, and sets what its launches will go by. */
tine_status tn_cuda_begin_step(tn_cuda_device *device, const tn_shape *shape, const tn_step *step,
                               const int32_t store_widths[TN_STORE_COUNT], tine_error *error);

/* The step, with the sequences' tables for that store. */
static inline tn_cuda_step tn_cuda_step_for(const tn_cuda_device *device, tn_store store) {
    tn_cuda_step step = device->step;
    step.sequences += (size_t)store * device->limits.sequences;
    return step;
}

typedef tine_status tn_cuda_launcher(tn_cuda_device *device, const void *work, tine_error *error);

/* Makes a graph of what `launch` queues. */
tine_status tn_cuda_capture(cudaGraphExec_t *out, tn_cuda_device *device, tn_cuda_launcher *launch,
                            const void *work, tine_error *error);

/* Precise values are float32, and the others bfloat16. TN_NONE has no data. */
tn_cuda_matrix tn_cuda_value(const tn_cuda_device *device, int32_t value);
int32_t tn_cuda_rows(const tn_cuda_device *device, const tn_op *op);

/* Where a kernel finds how many of those rows the step really has. */
const int32_t *tn_cuda_row_count(const tn_cuda_device *device, const tn_op *op);

/* ---- blas.c ---- */

#define TN_CUDA_BLAS_WORKSPACE ((size_t)16 << 20)
#define TN_CUDA_BLAS_RANKS 4

/* result[rows, out] = operand[rows, pitch] * weight[out, pitch]^T + addend */
typedef struct tn_cuda_product {
    tn_cuda_matrix weight;
    tn_cuda_matrix operand; /* in the weight's format */
    tn_cuda_matrix result;  /* float32, or in the weight's format */
    const void *addend;     /* laid out as the result is; may be NULL */
    int32_t rows;
    int32_t out;
    int32_t rank; /* of the algorithm, among those that cuBLASLt recommends */
    void *workspace;
} tn_cuda_product;

/* Gives NULL, and succeeds, on a machine without cuBLASLt. */
tine_status tn_cuda_open_blas(tn_cuda_blas **out, tine_error *error);
void tn_cuda_close_blas(tn_cuda_blas *blas);
size_t tn_cuda_blas_version(const tn_cuda_blas *blas); /* 0 if NULL */

/* Has the library load its tables for weights of that format, which takes some 150 ms. Whatever
 * fails here fails again, and is reported, in a product. */
void tn_cuda_warm_blas(const tn_cuda_blas *blas, tn_format format);
tine_status tn_cuda_multiply(tn_cuda_device *device, const tn_cuda_product *product,
                             tine_error *error);

/* ---- trials.c ---- */

tine_status tn_cuda_fill_value(void *state, int32_t value, int32_t rows, uint64_t seed,
                               tine_error *error);
tine_status tn_cuda_write_value(void *state, int32_t value, int32_t rows, const float *numbers,
                                tine_error *error);
tine_status tn_cuda_fill_store(void *state, tn_store store, int32_t count, tine_error *error);
tine_status tn_cuda_read_value(float *out, void *state, int32_t value, int32_t first_row,
                               int32_t rows, tine_error *error);
tine_status tn_cuda_run_trial(double *seconds, void *state, const tn_trial *trial,
                              tine_error *error);

/* ---- linear.c, experts.c, resident.c ---- */

tn_cuda_linear tn_cuda_linear_of(const tn_cuda_device *device, const tn_op *op);
tn_cuda_router tn_cuda_router_of(const tn_cuda_device *device, const tn_op *op);

/* The first has no output yet, and the second no input. */
tn_cuda_routed tn_cuda_up_of(const tn_cuda_device *device, const tn_op *op);
tn_cuda_routed tn_cuda_down_of(const tn_cuda_device *device, const tn_op *op);

/* From the first product to the head. */
tn_op_run tn_cuda_layers_of(const tn_program *program);
bool tn_cuda_can_reside(const tn_cuda_device *device, const tn_program *program);

/* Once the weights and the stores have their places. */
tine_status tn_cuda_prepare_resident(tn_cuda_device *device, tine_error *error);

/* ---- attention.c, cudnn.c, cudnn_attention.c ---- */

tn_cuda_attention tn_cuda_attention_of(const tn_cuda_device *device, const tn_op *op);

/* Leaves `cudnn` NULL, and succeeds, on a machine without a recent cuDNN. Its version is then 0. */
tine_status tn_cuda_open_cudnn(tn_cuda_device *device, tine_error *error);
size_t tn_cuda_cudnn_version(const tn_cudnn *cudnn);
void tn_cuda_close_cudnn(tn_cudnn *cudnn);

/* Starts to compile the program's attention in the background, if a profile has asked for it. */
void tn_cuda_warm_cudnn(tn_cuda_device *device);

/* ---- tokens.c, ceilings.c ---- */

tine_status tn_cuda_start_slot(void *state, int32_t slot, const tn_slot_setup *setup,
                               tine_error *error);
tine_status tn_cuda_measure_ceilings(tn_ceilings *out, void *state, tine_error *error);

/* ---- The kernel table's entries. Their estimates were fitted on an H100. ---- */

/* What a kernel adds to a chain of overlapping ones, besides its work. */
#define TN_CUDA_KERNEL_SECONDS 2e-6

static inline double tn_cuda_reading_seconds(const tn_cuda_device *device, double bytes) {
    return bytes / (0.92 * device->bytes_per_second);
}

/* The most bfloat16 operations in a second. */
static inline double tn_cuda_tensor_rate(const tn_cuda_device *device) {
    return 6e12 * device->multiprocessors;
}

extern const tn_kernel tn_cuda_graph_kernel;
extern const tn_kernel tn_cuda_resident_kernel;
extern const tn_kernel tn_cuda_embed_kernel;
extern const tn_kernel tn_cuda_matvec_kernel;
extern const tn_kernel tn_cuda_matmul_kernel;
extern const tn_kernel tn_cuda_blas_kernel;
extern const tn_kernel tn_cuda_decode_kernel;
extern const tn_kernel tn_cuda_prefill_kernel;
extern const tn_kernel tn_cuda_hopper_prefill_kernel;
extern const tn_kernel tn_cuda_cudnn_kernel;
extern const tn_kernel tn_cuda_unsorted_kernel;
extern const tn_kernel tn_cuda_sorted_apart_kernel;
extern const tn_kernel tn_cuda_sorted_kernel;
extern const tn_kernel tn_cuda_grouped_kernel;
extern const tn_kernel tn_cuda_recurrent_kernel;
extern const tn_kernel tn_cuda_chunked_kernel;
extern const tn_kernel tn_cuda_merge_kernel;
extern const tn_kernel tn_cuda_gate_kernel;
extern const tn_kernel tn_cuda_two_way_kernel;
extern const tn_kernel tn_cuda_hopper_two_way_kernel;
extern const tn_kernel tn_cuda_feed_kernel;
extern const tn_kernel tn_cuda_lookup_kernel;
extern const tn_kernel tn_cuda_pool_kernel;
extern const tn_kernel tn_cuda_adjust_kernel;
extern const tn_kernel tn_cuda_sample_kernel;

#endif
