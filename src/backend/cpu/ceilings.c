/* Measures how fast the pool's threads can read the weights, and multiply. */
#include "backend/cpu/device.h"
#include "base/system.h"

enum {
    PIECE_BYTES = 1 << 20,
    PIECES_IN_TRY = 512,
    ROUNDS_IN_TASK = 10000,
    TASKS_FOR_THREAD = 64,
};

#define SECONDS_FOR_EACH 0.3

typedef struct trial {
    const tn_cpu_device *device;
    const tn_cpu_product *product;
    size_t piece_bytes;
    size_t pieces; /* in all the weights */
    size_t tries;
} trial;

/* Each try reads on from the last, past what caches hold. Processors differ in how many streams
 * they read best, so the tries do too. */
static void read_piece(void *context, int32_t task, int32_t thread) {
    (void)thread;
    const trial *work = context;
    const size_t piece = (work->tries * TN_MIN(work->pieces, PIECES_IN_TRY) + task) % work->pieces;
    work->device->routines->stream(work->device->packed.start + piece * work->piece_bytes,
                                   work->piece_bytes, 1 << work->tries % 4);
}

static void exercise(void *context, int32_t task, int32_t thread) {
    (void)task;
    (void)thread;
    ((const trial *)context)->product->exercise(ROUNDS_IN_TASK);
}

/* The best of several tries, in tasks a second. */
static double fastest_rate(trial *work, int32_t tasks, tn_task_fn run) {
    double best = 0;
    double now = tn_seconds();
    const double deadline = now + SECONDS_FOR_EACH;
    for (; now < deadline; work->tries++) {
        const double start = now;
        tn_pool_run(work->device->pool, tasks, run, work);
        now = tn_seconds();
        best = TN_MAX(best, tasks / TN_MAX(now - start, 1e-9));
    }
    return best;
}

/* The fastest product that any matrix has, so that no step beats the limit. */
static const tn_cpu_product *main_product(const tn_cpu_device *device) {
    const tn_cpu_product *fastest = &device->routines->layouts[TN_F32]->products[TN_CPU_WIDENED];
    for (int32_t i = 0; i < device->program->weight_count; i++) {
        const tn_weight *weight = &device->program->weights[i];
        if (weight->uses & (TN_USE_MATRIX | TN_USE_EXPERTS)) {
            const tn_cpu_product *own =
                tn_cpu_nearest_product(device, weight->format, TN_CPU_NATIVE);
            fastest = own->multiply_adds_a_cycle > fastest->multiply_adds_a_cycle ? own : fastest;
        }
    }
    return fastest;
}

tine_status tn_cpu_measure_ceilings(tn_ceilings *out, void *state, tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    trial work = {.device = device, .product = main_product(device)};
    work.piece_bytes = TN_MIN(device->packed.bytes, PIECE_BYTES);
    work.pieces = device->packed.bytes / work.piece_bytes;
    const int32_t pieces = (int32_t)TN_MIN(work.pieces, PIECES_IN_TRY);
    out->read_bytes_per_second = (double)work.piece_bytes * fastest_rate(&work, pieces, read_piece);
    out->operations_per_second = 2 * work.product->exercise(ROUNDS_IN_TASK) *
                                 fastest_rate(&work, TASKS_FOR_THREAD * device->threads, exercise);
    return TINE_OK;
}
