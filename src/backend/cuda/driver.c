/* The few ways in which the back end calls on CUDA's runtime: failures, memory and launches. */
#include "backend/cuda/device.h"

enum {
    /* A block that wants more shared memory than this, its own variables included, has to ask. */
    PLAIN_SHARED_BYTES = 40 << 10,
    /* Kernels overlap on a multiprocessor only if they split its memory alike between shared memory
     * and the L1 cache, so all the small ones ask for this much: 100 KB on Hopper. */
    COMMON_SHARED_PERCENT = 43,
};

tine_status tn_cuda_check(cudaError_t result, const char *call, tine_error *error) {
    if (result == cudaSuccess) {
        return TINE_OK;
    }
    return TN_FAIL(error,
                   result == cudaErrorMemoryAllocation ? TINE_OUT_OF_MEMORY : TINE_DEVICE_ERROR,
                   "CUDA: %s, in %.*s", cudaGetErrorString(result), (int)strcspn(call, "("), call);
}

tine_status tn_cuda_enter(tine_error *error) {
    TN_CUDA_TRY(cudaSetDevice(0));
    return TINE_OK;
}

tine_status tn_cuda_allocate(char **out, tn_cuda_device *device, size_t bytes, const char *what,
                             tine_error *error) {
    void *memory = NULL;
    const cudaError_t result = cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "the %s has no room for %s (%zu MB)",
                       device->name, what, TN_DIVIDE_UP(bytes, 1000000));
    }
    TN_TRY(tn_cuda_check(result, "cudaMalloc", error));
    device->held_bytes += bytes;
    *out = memory;
    return TINE_OK;
}

void *tn_cuda_carve(tn_cuda_carver *carver, size_t count, size_t item_size) {
    void *piece = carver->start ? carver->start + carver->used : NULL;
    carver->used += TN_ROUND_UP(count * item_size, TN_CUDA_ALIGNMENT);
    return piece;
}

cudaError_t tn_cuda_launch(tn_cuda_queue *queue, const void *kernel, tn_cuda_grid grid,
                           const void *argument) {
    const bool large = grid.shared_bytes > PLAIN_SHARED_BYTES;
    if (large) {
        const cudaError_t result = cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)queue->shared_bytes);
        if (result != cudaSuccess) {
            return result;
        }
    }
    cudaLaunchAttribute attributes[2] = {
        {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
         .val.sharedMemCarveout =
             grid.shared_bytes > TN_CUDA_SMALL_SHARED_BYTES ? 100 : COMMON_SHARED_PERCENT},
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val.programmaticStreamSerializationAllowed = 1},
    };
    if (grid.together) {
        attributes[1] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeCooperative, .val.cooperative = 1};
    }
    const cudaLaunchConfig_t config = {
        .gridDim = {grid.blocks[0], TN_MAX(grid.blocks[1], 1), TN_MAX(grid.blocks[2], 1)},
        .blockDim = {grid.threads, 1, 1},
        .dynamicSmemBytes = grid.shared_bytes,
        .stream = queue->stream,
        .attrs = attributes,
        .numAttrs = grid.together || (queue->can_overlap && !queue->fenced) ? 2 : 1,
    };
    queue->fenced = grid.together;
    return cudaLaunchKernelExC(&config, kernel, (void *[]){(void *)argument});
}
