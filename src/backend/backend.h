/* What a back end provides. Its calls come from any thread, but one at a time. */
#ifndef TN_BACKEND_H
#define TN_BACKEND_H

#include "backend/kernel.h"
#include "backend/sampling.h"
#include "backend/step.h"

typedef struct tn_device_options {
    int32_t threads; /* at least 1 */
    /* For tests: use nothing newer than the named instruction set or architecture, as a back end
     * spells it in its `targets`. NULL: the best that there is. */
    const char *target;
    const tn_listener *listener; /* outlives the device; may be NULL */
} tn_device_options;

typedef struct tn_device_info {
    char name[128];
    /* All else that a kernel's speed depends on: the instruction set in use, or the versions of
     * the driver and the vendor libraries. */
    char software[128];
    int64_t free_bytes;
    int64_t peak_bytes; /* the process's resident memory, or the most allocated on a GPU */
} tn_device_info;

typedef struct tn_ceilings {
    double read_bytes_per_second;
    double operations_per_second; /* two to a multiply-add */
} tn_ceilings;

/* Ops that run on their own, so that a kernel can be timed: the first few of the prepared program,
 * or copies of one op that each have another layer's weights or KV. */
typedef struct tn_trial {
    const tn_op *ops;
    int32_t op_count;
    const tn_choice *choices; /* by op */
    const tn_shape *shape;
    const tn_step *step;
    /* Stand for the program's store_widths in where an item starts, and the ops' offsets go with
     * them. So a long context for a few layers fits in a few of the real pages. A store that none
     * of the ops uses has width 0, and the step's entries for it must not be followed. */
    int32_t store_widths[TN_STORE_COUNT];
    /* A linear op may make only these columns of its output, and then scales its time up to the
     * whole product's. Both are multiples of 256, and with 0 `columns` it makes them all. */
    int32_t first_column;
    int32_t columns;
} tn_trial;

/* Rows of a value, in memory that the host can reach. */
typedef struct tn_port {
    void *data;
    int32_t pitch;    /* in numbers; a writer sets those past the value's width to zero */
    tn_format format; /* TN_F32 or TN_BF16 */
} tn_port;

typedef struct tn_backend {
    const char *name;
    const char *const *targets; /* ends with NULL, or is NULL */
    int32_t page_tokens;        /* at most 64 */
    int32_t kv_number_bytes;
    double narrow_kv_number_bytes; /* without the scales; 0 if those take no less */
    bool narrows_values;           /* holds those that are not precise in 16 bits */
    int32_t prefill_chunk;         /* the default for tn_limits.tokens, */
    int64_t chunk_parameters;      /* in models of up to this size */
    int32_t packed_chunk;          /* the same for embedding and scoring; 0: no other */
    int32_t steps_ahead; /* 1 if a step may be submitted before the last is collected, else 0 */
    bool overlaps;       /* its kernels run side by side, so each one's time depends on the next */
    const tn_kernel *const *kernels; /* ends with NULL; a split engine's has none, and no plans */

    /* Quick. Fails with TINE_UNSUPPORTED, saying why, on a machine without the device. */
    tine_status (*open)(void **device, const tn_device_options *options, tine_error *error);
    /* Also after a failed `prepare`, and with steps in flight. */
    void (*close)(void *device);
    void (*describe)(tn_device_info *out, void *device);

    /* Once. Takes in the weights, reporting progress, and allocates all that steps need but the
     * stores. The program, and the files behind its weights, outlive the device. */
    tine_status (*prepare)(void *device, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error);
    /* Makes a store's items 0 to count - 1 usable, keeping their contents. `count` only grows, so
     * a store takes memory as it is used. It may be called with a step in flight. NULL: nothing to
     * do. This, `copy_page` and `fill_store` do nothing to a store whose width is 0. */
    tine_status (*commit)(void *device, tn_store store, int32_t count, tine_error *error);
    /* The memory that an item takes, padding included. NULL: it has none. */
    size_t (*item_bytes)(const tn_program *program, tn_store store);
    /* In either store of pages. Takes effect after the steps submitted so far. */
    tine_status (*copy_page)(void *device, tn_store store, int32_t to, int32_t from,
                             tine_error *error);
    /* Takes effect after the steps submitted so far. `setup` is borrowed for the call. */
    tine_status (*start_slot)(void *device, int32_t slot, const tn_slot_setup *setup,
                              tine_error *error);

    /* Runs or queues a step, which is borrowed for the call. It allocates nothing, though a plan
     * may be compiled on its first use. */
    tine_status (*submit)(void *device, const tn_plan *plan, const tn_step *step,
                          tine_error *error);
    /* Waits for the oldest step that is not yet collected; every step is. Lends its samples, one
     * for each output and unset where there was no slot, until the next submit or collect. */
    tine_status (*collect)(const tn_sample **out, void *device, tine_error *error);
    /* Copies rows of a value, as the last step or trial left it. No step is in flight. */
    tine_status (*read_value)(float *out, void *device, int32_t value, int32_t first_row,
                              int32_t rows, tine_error *error);

    /* For a part of a program, in place of `submit`: runs one of its segments. A step is all of
     * them in order, with no other in flight. The values that a segment takes are at their ports
     * before the call, and those that it gives are after it. Only the part that samples is
     * collected. */
    tine_status (*run_segment)(void *device, const tn_plan *plan, const tn_step *step,
                               int32_t segment, tine_error *error);
    tn_port (*port)(void *device, int32_t value);

    /* Measures the most that the hardware does, for the program's weights, in under a second. No
     * step is in flight. */
    tine_status (*measure_ceilings)(tn_ceilings *out, void *device, tine_error *error);

    /* For the tuner, with no step in flight. They are NULL if there is nothing to tune. */

    /* Sets the first rows of a value to tn_seeded_value({seed, 0, 1}, index). */
    tine_status (*fill_value)(void *device, int32_t value, int32_t rows, uint64_t seed,
                              tine_error *error);
    /* Sets the first rows of a precise value to the given numbers. */
    tine_status (*write_value)(void *device, int32_t value, int32_t rows, const float *numbers,
                               tine_error *error);
    /* Sets a store's first items, which are committed, to random numbers between -1 and 1. */
    tine_status (*fill_store)(void *device, tn_store store, int32_t count, tine_error *error);
    /* Runs each op once, one after another and launched as they are in a real step, and waits.
     * Gives the seconds that all took, by the device's own clock if it has one. */
    tine_status (*run_trial)(double *seconds, void *device, const tn_trial *trial,
                             tine_error *error);
} tn_backend;

/* Of one cached number, with its share of a scale. */
static inline double tn_kv_number_bytes(const tn_backend *backend, const tn_program *program) {
    return program->narrow_kv && backend->narrow_kv_number_bytes > 0
               ? backend->narrow_kv_number_bytes +
                     (double)sizeof(uint16_t) / tn_smallest_head(program)
               : backend->kv_number_bytes;
}

extern const tn_backend tn_ref_backend;
extern const tn_backend tn_cpu_backend;
extern const tn_backend tn_cuda_backend; /* only where TINE_WITH_CUDA is defined */

/* NULL if this build lacks it. */
const tn_backend *tn_backend_for(tine_device device);

#endif
