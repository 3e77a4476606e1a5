/* Pages and states: addresses for all, with memory mapped behind them as they come into use. */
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

typedef struct region {
    size_t item_bytes;
    CUdeviceptr start;
    size_t reserved;
    size_t mapped;
    size_t *mappings; /* the size of each, in order */
    size_t mapping_count;
    size_t mapping_capacity;
} region;

struct tn_cuda_stores {
    driver call;
    int32_t head_size; /* the one that padding and scales enlarge most */
    size_t granularity;
    region regions[TN_STORE_COUNT];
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

static tine_status check(const tn_cuda_stores *stores, CUresult result, tine_error *error) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS) {
        return TINE_OK;
    }
    if (stores->call.error_string(result, &text) != CUDA_SUCCESS) {
        text = "unknown error";
    }
    size_t mapped = 0;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        mapped += stores->regions[store].mapped;
    }
    return TN_FAIL(error,
                   result == CUDA_ERROR_OUT_OF_MEMORY ? TINE_OUT_OF_MEMORY : TINE_DEVICE_ERROR,
                   "CUDA: %s, with %zu MB of KV cache in use", text, mapped / 1000000);
}

/* The 16-bit numbers that one token's head takes. */
static int32_t head_room(const tn_program *program, int32_t size) {
    return program->narrow_kv ? TN_CUDA_NARROW_PITCH(size) + 1 : tn_cuda_pitch(size);
}

static int32_t most_padded_head(const tn_program *program) {
    int32_t most = TN_MAX_HEAD_SIZE;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const int32_t size = op->kind == TN_OP_ATTENTION ? op->attention.head_size : most;
        most = head_room(program, size) * most > head_room(program, most) * size ? size : most;
    }
    return most;
}

static size_t page_numbers(const tn_program *program, int32_t kv_width, int32_t head_size) {
    return (size_t)kv_width * head_room(program, head_size) / head_size * TN_CUDA_PAGE_TOKENS;
}

size_t tn_cuda_page_numbers(const tn_cuda_device *device, int32_t kv_width) {
    return page_numbers(device->program, kv_width, device->stores->head_size);
}

size_t tn_cuda_item_bytes(const tn_program *program, tn_store store) {
    const int32_t width = program->store_widths[store];
    return store == TN_STORE_STATES
               ? width * sizeof(float)
               : page_numbers(program, width, most_padded_head(program)) * sizeof(uint16_t);
}

/* A page's padded width is rounded down, so a trial's narrow pages may take one number more for
 * each token of the pages that they lie in. */
static size_t bytes_for(const tn_cuda_stores *stores, tn_store store, int32_t count) {
    const size_t bytes = stores->regions[store].item_bytes;
    const size_t slack = bytes > 0 ? TN_CUDA_PAGE_TOKENS * sizeof(uint16_t) : 0;
    return TN_ROUND_UP(count * (bytes + slack), stores->granularity);
}

tine_status tn_cuda_reserve_stores(tn_cuda_device *device, tine_error *error) {
    tn_cuda_stores *stores = tn_arena_alloc(&device->arena, 1, sizeof *stores);
    if (!stores) {
        return TN_FAIL_MEMORY(error);
    }
    device->stores = stores;
    stores->head_size = most_padded_head(device->program);
    TN_TRY(find_driver(&stores->call, error));
    TN_TRY(check(stores,
                 stores->call.granularity(&stores->granularity, &on_the_card,
                                          CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                 error));
    /* Addresses are plentiful, but there is no use in more than the card could fill. */
    size_t free_bytes = 0;
    size_t card_bytes = 0;
    TN_CUDA_TRY(cudaMemGetInfo(&free_bytes, &card_bytes));
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        region *own = &stores->regions[store];
        own->item_bytes = tn_cuda_item_bytes(device->program, store);
        const size_t bytes = TN_MIN(bytes_for(stores, store, device->limits.items[store]),
                                    TN_ROUND_UP(card_bytes, stores->granularity));
        if (bytes > 0) {
            TN_TRY(check(stores, stores->call.reserve(&own->start, bytes, 0, 0, 0), error));
            own->reserved = bytes;
        }
    }
    return TINE_OK;
}

static CUresult map_more(region *own, const driver *call, size_t bytes) {
    const CUmemAccessDesc access = {on_the_card.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUdeviceptr end = own->start + own->mapped;
    CUmemGenericAllocationHandle memory;
    CUresult result = bytes > own->reserved - own->mapped
                          ? CUDA_ERROR_OUT_OF_MEMORY
                          : call->create(&memory, bytes, &on_the_card, 0);
    if (result != CUDA_SUCCESS) {
        return result;
    }
    const CUresult mapped = call->map(end, bytes, 0, memory, 0);
    result = call->release(memory); /* it lasts for as long as it is mapped */
    if (mapped != CUDA_SUCCESS) {
        return mapped;
    }
    result = result == CUDA_SUCCESS ? call->set_access(end, bytes, &access, 1) : result;
    if (result != CUDA_SUCCESS) {
        (void)call->unmap(end, bytes);
        return result;
    }
    own->mappings[own->mapping_count++] = bytes;
    own->mapped += bytes;
    return CUDA_SUCCESS;
}

tine_status tn_cuda_commit(void *state, tn_store store, int32_t count, tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_stores *stores = device->stores;
    region *own = &stores->regions[store];
    const size_t before = own->mapped;
    if (bytes_for(stores, store, count) <= before) {
        return TINE_OK;
    }
    if (!TN_RESERVE(own->mappings, own->mapping_capacity, own->mapping_count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_cuda_enter(error));
    const size_t needed = bytes_for(stores, store, count) - before;
    const size_t ahead = TN_ROUND_UP(LEAST_GROWTH, stores->granularity);
    if (needed >= ahead || map_more(own, &stores->call, ahead) != CUDA_SUCCESS) {
        TN_TRY(check(stores, map_more(own, &stores->call, needed), error));
    }
    device->held_bytes += own->mapped - before;
    return TINE_OK;
}

void *tn_cuda_store(const tn_cuda_device *device, tn_store store) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers */
    return (void *)device->stores->regions[store].start;
}

tine_status tn_cuda_copy_page(void *state, tn_store store, int32_t to, int32_t from,
                              tine_error *error) {
    const tn_cuda_device *device = state;
    const size_t bytes = device->stores->regions[store].item_bytes;
    char *pages = tn_cuda_store(device, store);
    TN_TRY(tn_cuda_enter(error));
    if (bytes > 0) {
        TN_CUDA_TRY(cudaMemcpyAsync(pages + to * bytes, pages + from * bytes, bytes,
                                    cudaMemcpyDeviceToDevice, device->queue.stream));
    }
    return TINE_OK;
}

void tn_cuda_free_stores(tn_cuda_stores *stores) {
    for (tn_store store = 0; stores && store < TN_STORE_COUNT; store++) {
        const region *own = &stores->regions[store];
        CUdeviceptr next = own->start;
        for (size_t i = 0; i < own->mapping_count; i++) {
            (void)stores->call.unmap(next, own->mappings[i]);
            next += own->mappings[i];
        }
        if (own->reserved > 0) {
            (void)stores->call.unreserve(own->start, own->reserved);
        }
        free(own->mappings);
    }
}
