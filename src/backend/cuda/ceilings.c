/* Measures how fast the card reads its memory and multiplies large matrices. It works in memory of
 * its own, which is far larger than the L2 cache and does not count as the model's. */
#include "backend/cuda/device.h"
#include "base/system.h"

enum {
    SIDE = 8192,
    DEPTH = 4096,
    MEMORY_BYTES = 512 << 20,
    ROUNDS = 4,
    LAUNCHES = 8,
};

typedef struct trial {
    tn_cuda_device *device;
    char *memory;
    tn_format format;
} trial;

static tine_status read_memory(const trial *own, tine_error *error) {
    const tn_cuda_copy read = {own->memory, own->memory, MEMORY_BYTES};
    TN_CUDA_TRY(tn_cuda_launch_read(&own->device->queue, &read));
    return TINE_OK;
}

/* The first SIDE by DEPTH numbers of the memory, by their own transpose. */
static tine_status multiply(const trial *own, tine_error *error) {
    tn_cuda_carver carver = {own->memory, 0};
    const tn_cuda_matrix factor = {tn_cuda_carve(&carver, (size_t)SIDE * DEPTH, sizeof(float)),
                                   DEPTH, own->format};
    const tn_cuda_matrix result = {tn_cuda_carve(&carver, (size_t)SIDE * SIDE, sizeof(float)), SIDE,
                                   own->format};
    if (own->device->blas) {
        const tn_cuda_product product = {
            factor,      factor,
            result,      .rows = SIDE,
            .out = SIDE, .workspace = tn_cuda_carve(&carver, TN_CUDA_BLAS_WORKSPACE, 1)};
        return tn_cuda_multiply(own->device, &product, error);
    }
    const tn_cuda_matmul matmul = {
        {.weight = factor, .output = result, .rows = SIDE, .in = DEPTH, .out = SIDE},
        factor,
        .tile_rows = 128,
        .stages = 3,
        .splits = 1};
    TN_CUDA_TRY(tn_cuda_launch_matmul(&own->device->queue, &matmul));
    return TINE_OK;
}

/* In the best round. */
static tine_status rate_of(double *out, tine_status (*launch)(const trial *, tine_error *),
                           const trial *own, double work, tine_error *error) {
    *out = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = tn_seconds();
        for (int i = 0; i < LAUNCHES; i++) {
            TN_TRY(launch(own, error));
        }
        TN_CUDA_TRY(cudaStreamSynchronize(own->device->queue.stream));
        *out = fmax(*out, LAUNCHES * work / (tn_seconds() - start));
    }
    return TINE_OK;
}

/* Zeros would draw less power than weights do, and so run faster. */
static tine_status measure(tn_ceilings *out, const trial *own, tine_error *error) {
    const tn_cuda_seed seed = {{own->memory, DEPTH, own->format},
                               MEMORY_BYTES / tn_format_bytes(own->format, DEPTH),
                               DEPTH,
                               own->format,
                               .seeded = {.reach = 0.0625f}};
    TN_CUDA_TRY(tn_cuda_launch_seed(&own->device->queue, &seed));
    TN_TRY(rate_of(&out->read_bytes_per_second, read_memory, own, MEMORY_BYTES, error));
    return rate_of(&out->operations_per_second, multiply, own, 2.0 * SIDE * SIDE * DEPTH, error);
}

tine_status tn_cuda_measure_ceilings(tn_ceilings *out, void *state, tine_error *error) {
    tn_cuda_device *device = state;
    trial own = {device, NULL, device->blas ? tn_cuda_matrix_format(device->program) : TN_BF16};
    TN_TRY(tn_cuda_enter(error));
    TN_CUDA_TRY(cudaMalloc((void **)&own.memory, MEMORY_BYTES));
    const tine_status status = measure(out, &own, error);
    const cudaError_t freed = cudaFree(own.memory);
    return status == TINE_OK ? tn_cuda_check(freed, "cudaFree", error) : status;
}
