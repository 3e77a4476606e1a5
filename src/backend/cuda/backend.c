/* The CUDA back end's table, and the opening and closing of a device. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/device.h"

enum {
    OLDEST_CAPABILITY = 80,
    HOPPER = 90,
    /* No kernel that is launched with much shared memory declares more than this itself. */
    DECLARED_SHARED_BYTES = 1024,
};

static const char *const targets[] = {"sm_90", "sm_80", NULL};

static const tn_kernel *const kernels[] = {
    &tn_cuda_embed_kernel,          &tn_cuda_matvec_kernel,
    &tn_cuda_matmul_kernel,         &tn_cuda_blas_kernel,
    &tn_cuda_decode_kernel,         &tn_cuda_prefill_kernel,
    &tn_cuda_hopper_prefill_kernel, &tn_cuda_cudnn_kernel,
    &tn_cuda_unsorted_kernel,       &tn_cuda_sorted_apart_kernel,
    &tn_cuda_sorted_kernel,         &tn_cuda_grouped_kernel,
    &tn_cuda_recurrent_kernel,      &tn_cuda_chunked_kernel,
    &tn_cuda_merge_kernel,          &tn_cuda_gate_kernel,
    &tn_cuda_two_way_kernel,        &tn_cuda_hopper_two_way_kernel,
    &tn_cuda_feed_kernel,           &tn_cuda_lookup_kernel,
    &tn_cuda_pool_kernel,           &tn_cuda_adjust_kernel,
    &tn_cuda_sample_kernel,         &tn_cuda_graph_kernel,
    &tn_cuda_resident_kernel,       NULL,
};

/* Failures are passed over: there is nobody to tell, and the rest must still be freed. */
static void close_device(void *state) {
    tn_cuda_device *device = state;
    if (device->queue.stream) {
        (void)tn_cuda_enter(NULL);
        (void)cudaStreamSynchronize(device->queue.stream);
        tn_cuda_close_cudnn(device->cudnn);
        tn_cuda_free_steps(device);
        tn_cuda_free_stores(device->stores);
        tn_cuda_close_blas(device->blas);
        (void)cudaFree(device->weight_memory);
        (void)cudaFree(device->resident_memory);
        (void)cudaStreamDestroy(device->queue.stream);
    }
    tn_arena_free(&device->arena);
    free(device);
}

static tine_status find_card(struct cudaDeviceProp *card, tine_error *error) {
    int driver = 0;
    int count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "this machine has no NVIDIA driver");
    }
    const cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaSuccess) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "CUDA %d cannot start: %s", CUDART_VERSION / 1000,
                       cudaGetErrorString(result));
    }
    TN_CUDA_TRY(cudaGetDeviceProperties(card, 0));
    if (10 * card->major < OLDEST_CAPABILITY) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "the %s has compute capability %d.%d, and Tine needs %d.0", card->name,
                       card->major, card->minor, OLDEST_CAPABILITY / 10);
    }
    return TINE_OK;
}

static tine_status start_device(tn_cuda_device *device, const char *target, tine_error *error) {
    struct cudaDeviceProp card;
    TN_TRY(find_card(&card, error));
    TN_TRY(tn_cuda_enter(error));
    /* A build for older cards alone runs on newer ones, but lacks what lets kernels overlap. */
    int capability = 0;
    const cudaError_t loaded = tn_cuda_built_capability(&capability);
    if (loaded == cudaErrorNoKernelImageForDevice) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "this build has no code for the %s", card.name);
    }
    TN_TRY(tn_cuda_check(loaded, "loading the kernels", error));
    if (target && strcmp(target, "sm_80") == 0) {
        capability = OLDEST_CAPABILITY;
    } else if (target && (strcmp(target, "sm_90") != 0 || capability < HOPPER)) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "the %s has no %s code to run", card.name, target);
    }
    int memory_kilohertz = 0;
    TN_CUDA_TRY(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, 0));
    snprintf(device->name, sizeof device->name, "%.*s", (int)sizeof device->name - 1, card.name);
    device->multiprocessors = card.multiProcessorCount;
    device->bytes_per_second = 2e3 * TN_MAX(memory_kilohertz, 1) * card.memoryBusWidth / 8;
    device->queue.shared_bytes = card.sharedMemPerBlockOptin - DECLARED_SHARED_BYTES;
    device->is_hopper = 10 * card.major + card.minor == HOPPER && capability == HOPPER;
    device->queue.can_overlap = capability >= HOPPER;
    TN_CUDA_TRY(cudaStreamCreateWithFlags(&device->queue.stream, cudaStreamNonBlocking));
    TN_TRY(tn_cuda_open_blas(&device->blas, error));
    TN_TRY(tn_cuda_open_cudnn(device, error));
    int driver = 0;
    TN_CUDA_TRY(cudaDriverGetVersion(&driver));
    snprintf(device->software, sizeof device->software,
             "sm_%d, driver for CUDA %d, cuBLASLt %zu, cuDNN %zu", capability, driver,
             tn_cuda_blas_version(device->blas), tn_cuda_cudnn_version(device->cudnn));
    return TINE_OK;
}

static tine_status open_device(void **out, const tn_device_options *options, tine_error *error) {
    tn_cuda_device *device = calloc(1, sizeof *device);
    if (!device) {
        return TN_FAIL_MEMORY(error);
    }
    device->threads = options->threads;
    device->listener = options->listener;
    const tine_status status = start_device(device, options->target, error);
    if (status != TINE_OK) {
        close_device(device);
        return status;
    }
    *out = device;
    return TINE_OK;
}

static void describe(tn_device_info *out, void *state) {
    const tn_cuda_device *device = state;
    size_t free_bytes = 0;
    size_t all_bytes = 0;
    const bool known =
        tn_cuda_enter(NULL) == TINE_OK && cudaMemGetInfo(&free_bytes, &all_bytes) == cudaSuccess;
    snprintf(out->name, sizeof out->name, "%s", device->name);
    snprintf(out->software, sizeof out->software, "%s", device->software);
    out->free_bytes = known ? (int64_t)free_bytes : 0;
    out->peak_bytes = (int64_t)device->held_bytes;
}

static void *warm_blas(void *state) {
    const tn_cuda_device *device = state;
    if (tn_cuda_enter(NULL) == TINE_OK) {
        tn_cuda_warm_blas(device->blas, tn_cuda_matrix_format(device->program));
    }
    return NULL;
}

static tine_status prepare(void *state, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    tn_cuda_device *device = state;
    device->program = program;
    device->limits = *limits;
    if (!device->blas) {
        tn_warn(device->listener, "cuBLASLt %d was not found, so prompts will be read more slowly",
                CUDART_VERSION / 1000);
    }
    TN_TRY(tn_cuda_enter(error));
    TN_TRY(tn_cuda_prepare_steps(device, scratch_bytes, error));
    TN_TRY(tn_cuda_reserve_stores(device, error));
    tn_cuda_warm_cudnn(device);
    pthread_t warmer;
    const bool warming = device->blas && pthread_create(&warmer, NULL, warm_blas, device) == 0;
    const tine_status status = tn_cuda_load_weights(device, error);
    if (warming) {
        pthread_join(warmer, NULL);
    }
    return status == TINE_OK ? tn_cuda_prepare_resident(device, error) : status;
}

const tn_backend tn_cuda_backend = {
    .name = "cuda",
    .targets = targets,
    .page_tokens = TN_CUDA_PAGE_TOKENS,
    .kv_number_bytes = sizeof(uint16_t),
    .narrow_kv_number_bytes = sizeof(int8_t),
    .narrows_values = true,
    .prefill_chunk = 2048,
    .chunk_parameters = 16000000000,
    .packed_chunk = 16384,
    .steps_ahead = TN_CUDA_FLIGHTS - 1,
    .overlaps = true,
    .kernels = kernels,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .prepare = prepare,
    .commit = tn_cuda_commit,
    .item_bytes = tn_cuda_item_bytes,
    .copy_page = tn_cuda_copy_page,
    .start_slot = tn_cuda_start_slot,
    .submit = tn_cuda_submit,
    .collect = tn_cuda_collect,
    .run_segment = tn_cuda_run_segment,
    .port = tn_cuda_port,
    .measure_ceilings = tn_cuda_measure_ceilings,
    .fill_value = tn_cuda_fill_value,
    .write_value = tn_cuda_write_value,
    .fill_store = tn_cuda_fill_store,
    .read_value = tn_cuda_read_value,
    .run_trial = tn_cuda_run_trial,
};
