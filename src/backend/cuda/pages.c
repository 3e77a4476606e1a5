/* The KV cache: addresses for every page, with memory mapped behind them as pages come into use. */
#include <cudaTypedefs.h>
#include <stdlib.h>

#include "backend/cuda/device.h"

enum {
    /* Mapping takes a while, so it goes this far ahead where the card has room. */
    LEAST_GROWTH = 16 << 20,
    /* The version whose signatures `driver` has. */
    DRIVER_VERSION = 10020,
};

typedef struct driver {
    PFN_cuGetErrorString_v6000 error_string;
    PFN_cuMemGetAllocationGranularity_v10020 granularity;
    PFN_cuMemAddressReserve_v10020 reserve;
    PFN_cuMemAddressFree_v10020 unreserve;
    PFN_cuMemCreate_v10020 create;
    PFN_cuMemRelease_v10020 release;
    PFN_cuMemMap_v10020 map;
    PFN_cuMemUnmap_v10020 unmap;
    PFN_cuMemSetAccess_v10020 set_access;
} driver;

struct tn_cuda_pages {
    driver call;
    int32_t head_size; /* the one that padding to whole chunks enlarges most */
    size_t page_numbers;
    size_t granularity;
    CUdeviceptr start;
    size_t reserved;
    size_t mapped;
    size_t *mappings; /* the size of each, in order */
    size_t mapping_count;
    size_t mapping_capacity;
};

static const CUmemAllocationProp on_the_card = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED,
    .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE},
};

static tine_status find_driver(driver *call, tine_error *error) {
    const struct {
        const char *name;
        void *function;
    } entries[] = {
        {"cuGetErrorString", &call->error_string},
        {"cuMemGetAllocationGranularity", &call->granularity},
        {"cuMemAddressReserve", &call->reserve},
        {"cuMemAddressFree", &call->unreserve},
        {"cuMemCreate", &call->create},
        {"cuMemRelease", &call->release},
        {"cuMemMap", &call->map},
        {"cuMemUnmap", &call->unmap},
        {"cuMemSetAccess", &call->set_access},
    };
    for (size_t i = 0; i < TN_COUNT(entries); i++) {
        enum cudaDriverEntryPointQueryResult found;
        TN_CUDA_TRY(cudaGetDriverEntryPointByVersion(entries[i].name, entries[i].function,
                                                     DRIVER_VERSION, cudaEnableDefault, &found));
        if (found != cudaDriverEntryPointSuccess) {
            return TN_FAIL(error, TINE_UNSUPPORTED, "the NVIDIA driver lacks %s", entries[i].name);
        }
    }
    return TINE_OK;
}

static tine_status check(const tn_cuda_pages *pages, CUresult result, tine_error *error) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS) {
        return TINE_OK;
    }
    if (pages->call.error_string(result, &text) != CUDA_SUCCESS) {
        text = "unknown error";
    }
    return TN_FAIL(error,
                   result == CUDA_ERROR_OUT_OF_MEMORY ? TINE_OUT_OF_MEMORY : TINE_DEVICE_ERROR,
                   "CUDA: %s, with %zu MB of KV cache in use", text, pages->mapped / 1000000);
}

static size_t bytes_for(const tn_cuda_pages *pages, int32_t count) {
    return TN_ROUND_UP(count * pages->page_numbers * sizeof(uint16_t), pages->granularity);
}

tine_status tn_cuda_reserve_pages(tn_cuda_device *device, tine_error *error) {
    const tn_program *program = device->program;
    tn_cuda_pages *pages = tn_arena_alloc(&device->arena, 1, sizeof *pages);
    if (!pages) {
        return TN_FAIL_MEMORY(error);
    }
    device->pages = pages;
    pages->head_size = TN_CUDA_CHUNK;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const int32_t size = op->kind == TN_OP_ATTENTION ? op->attention.head_size : TN_CUDA_CHUNK;
        if (tn_cuda_pitch(size) * pages->head_size > tn_cuda_pitch(pages->head_size) * size) {
            pages->head_size = size;
        }
    }
    pages->page_numbers = tn_cuda_page_numbers(device, program->kv_width);
    TN_TRY(find_driver(&pages->call, error));
    TN_TRY(check(pages,
                 pages->call.granularity(&pages->granularity, &on_the_card,
                                         CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                 error));
    /* Addresses are plentiful, but there is no use in more than the card could fill. */
    size_t free_bytes = 0;
    size_t card_bytes = 0;
    TN_CUDA_TRY(cudaMemGetInfo(&free_bytes, &card_bytes));
    const size_t bytes =
        TN_MIN(bytes_for(pages, device->limits.pages), TN_ROUND_UP(card_bytes, pages->granularity));
    if (bytes > 0) {
        TN_TRY(check(pages, pages->call.reserve(&pages->start, bytes, 0, 0, 0), error));
        pages->reserved = bytes;
    }
    return TINE_OK;
}

static CUresult map_more(tn_cuda_pages *pages, size_t bytes) {
    const CUmemAccessDesc access = {on_the_card.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUdeviceptr end = pages->start + pages->mapped;
    CUmemGenericAllocationHandle memory;
    CUresult result = bytes > pages->reserved - pages->mapped
                          ? CUDA_ERROR_OUT_OF_MEMORY
                          : pages->call.create(&memory, bytes, &on_the_card, 0);
    if (result != CUDA_SUCCESS) {
        return result;
    }
    const CUresult mapped = pages->call.map(end, bytes, 0, memory, 0);
    result = pages->call.release(memory); /* it lasts for as long as it is mapped */
    if (mapped != CUDA_SUCCESS) {
        return mapped;
    }
    result = result == CUDA_SUCCESS ? pages->call.set_access(end, bytes, &access, 1) : result;
    if (result != CUDA_SUCCESS) {
        (void)pages->call.unmap(end, bytes);
        return result;
    }
    pages->mappings[pages->mapping_count++] = bytes;
    pages->mapped += bytes;
    return CUDA_SUCCESS;
}

tine_status tn_cuda_commit_pages(void *state, int32_t count, tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_pages *pages = device->pages;
    const size_t before = pages->mapped;
    if (bytes_for(pages, count) <= before) {
        return TINE_OK;
    }
    if (!TN_RESERVE(pages->mappings, pages->mapping_capacity, pages->mapping_count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_cuda_enter(error));
    const size_t needed = bytes_for(pages, count) - before;
    const size_t ahead = TN_ROUND_UP(LEAST_GROWTH, pages->granularity);
    if (needed >= ahead || map_more(pages, ahead) != CUDA_SUCCESS) {
        TN_TRY(check(pages, map_more(pages, needed), error));
    }
    device->held_bytes += pages->mapped - before;
    return TINE_OK;
}

uint16_t *tn_cuda_cache(const tn_cuda_device *device) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers */
    return (uint16_t *)device->pages->start;
}

tine_status tn_cuda_copy_page(void *state, int32_t to, int32_t from, tine_error *error) {
    const tn_cuda_device *device = state;
    const size_t numbers = device->pages->page_numbers;
    uint16_t *cache = tn_cuda_cache(device);
    TN_TRY(tn_cuda_enter(error));
    TN_CUDA_TRY(cudaMemcpyAsync(cache + to * numbers, cache + from * numbers,
                                numbers * sizeof *cache, cudaMemcpyDeviceToDevice,
                                device->queue.stream));
    return TINE_OK;
}

size_t tn_cuda_page_numbers(const tn_cuda_device *device, int32_t kv_width) {
    const int32_t head_size = device->pages->head_size;
    return (size_t)kv_width * tn_cuda_pitch(head_size) / head_size * TN_CUDA_PAGE_TOKENS;
}

void tn_cuda_free_pages(tn_cuda_pages *pages) {
    if (!pages || pages->reserved == 0) {
        return;
    }
    CUdeviceptr next = pages->start;
    for (size_t i = 0; i < pages->mapping_count; i++) {
        (void)pages->call.unmap(next, pages->mappings[i]);
        next += pages->mappings[i];
    }
    (void)pages->call.unreserve(pages->start, pages->reserved);
    free(pages->mappings);
}
