/* Opens cuDNN, spells out graphs in its descriptors, and keeps their plans. */
#include "backend/cuda/cudnn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

/* Not libcudnn itself, which only passes calls on to this, and aborts if it is missing. */
#define LIBRARY "libcudnn_graph.so.9"

enum {
    OLDEST_VERSION = 91400, /* that the graphs have been checked on */
    TENSOR_ALIGNMENT = 16,
    MOST_DESCRIPTORS = 160,
    MOST_OPERATIONS = 48,
    MOST_ARGUMENTS = 16,
};

/* ---- cuDNN's numbering ---- */

enum {
    NO_HOST_MEMORY = 4003,
    NO_DEVICE_MEMORY = 4004,
    QUICK_HEURISTICS = 3,
};

typedef enum descriptor_kind {
    POINTWISE = 0,
    ENGINE_CONFIG = 3,
    HEURISTICS = 4,
    PLAN = 5,
    POINTWISE_OPERATION = 13,
    GRAPH = 15,
    ARGUMENTS = 16,
    TENSOR = 17,
    PRODUCT = 18,
    PRODUCT_OPERATION = 19,
    REDUCTION = 21,
    REDUCTION_OPERATION = 22,
    PAGING_OPERATION = 35,
} descriptor_kind;

typedef enum attribute_name {
    POINTWISE_FUNCTION = 0,
    POINTWISE_ARITHMETIC = 1,
    POINTWISE_AXIS = 9,
    HEURISTICS_MODE = 200,
    HEURISTICS_GRAPH = 201,
    HEURISTICS_RESULTS = 202,
    PLAN_HANDLE = 400,
    PLAN_ENGINE_CONFIG = 401,
    PLAN_WORKSPACE_BYTES = 402,
    POINTWISE_SETTINGS = 750,
    POINTWISE_FIRST = 751,
    POINTWISE_SECOND = 752,
    POINTWISE_OUT = 753,
    POINTWISE_THIRD = 758,
    GRAPH_HANDLE = 800,
    GRAPH_OPERATIONS = 801,
    TENSOR_BYTE_ALIGNMENT = 900,
    TENSOR_TYPE = 901,
    TENSOR_SIZES = 902,
    TENSOR_STRIDES = 903,
    TENSOR_ID = 906,
    TENSOR_IS_VIRTUAL = 907,
    TENSOR_IS_BY_VALUE = 908,
    TENSOR_RAGGED_OFFSETS = 913,
    ARGUMENTS_IDS = 1000,
    ARGUMENTS_ADDRESSES = 1001,
    ARGUMENTS_WORKSPACE = 1003,
    PRODUCT_ARITHMETIC = 1500,
    PRODUCT_LEFT = 1520,
    PRODUCT_RIGHT = 1521,
    PRODUCT_OUT = 1522,
    PRODUCT_SETTINGS = 1523,
    PRODUCT_M_LENGTHS = 1525,
    PRODUCT_N_LENGTHS = 1526,
    PRODUCT_K_LENGTHS = 1527,
    REDUCTION_OPERATOR = 1600,
    REDUCTION_ARITHMETIC = 1601,
    REDUCTION_INPUT = 1610,
    REDUCTION_OUT = 1611,
    REDUCTION_SETTINGS = 1612,
    PAGING_PAGES = 1950,
    PAGING_OUT = 1951,
    PAGING_LENGTHS = 1952,
    PAGING_TABLES = 1953,
} attribute_name;

typedef enum attribute_type {
    AS_HANDLE = 0,
    AS_DATA_TYPE = 1,
    AS_BOOL = 2,
    AS_INT64 = 3,
    AS_ADDRESS = 6,
    AS_HEURISTICS_MODE = 8,
    AS_FUNCTION = 14,
    AS_DESCRIPTOR = 15,
    AS_REDUCTION = 18,
} attribute_type;

/* ---- The library ---- */

typedef struct tn_cudnn_descriptor *descriptor;

struct tn_cudnn {
    size_t (*version)(void);
    const char *(*status_name)(int status);
    void (*last_error)(char *out, size_t capacity);
    int (*create_handle)(void **out);
    int (*destroy_handle)(void *handle);
    int (*set_stream)(void *handle, cudaStream_t stream);
    int (*create)(descriptor_kind kind, descriptor *out);
    int (*destroy)(descriptor subject);
    int (*set)(descriptor subject, attribute_name name, attribute_type type, int64_t count,
               const void *values);
    int (*get)(descriptor subject, attribute_name name, attribute_type type, int64_t capacity,
               int64_t *count, void *out);
    int (*finalize)(descriptor subject);
    int (*execute)(void *handle, descriptor plan, descriptor arguments);

    void *handle; /* NULL until a plan is wanted */
    tn_cudnn_graph *graphs;
    bool compiling; /* `compiler` has not been joined, and the two above are its alone */
    pthread_t compiler;
};

struct tn_cudnn_graph {
    const tn_cudnn *cudnn;
    tn_cudnn_graph *next;
    tine_status status; /* with `error`, of the first failure while it is built */
    tine_error *error;
    descriptor owned[MOST_DESCRIPTORS];
    int32_t owned_count;
    descriptor operations[MOST_OPERATIONS];
    int32_t operation_count;
    int64_t arguments[MOST_ARGUMENTS];
    int32_t argument_count;
    descriptor plan;
    int64_t workspace_bytes;
    char *memory; /* the caller's, and then the workspace; NULL before the first use */
    char *workspace;
    tn_cudnn_author author;
    size_t subject_bytes;
    char subject[];
};

static tine_status check(const tn_cudnn *cudnn, int result, tine_error *error) {
    if (result == 0) {
        return TINE_OK;
    }
    char reason[256] = "";
    cudnn->last_error(reason, sizeof reason);
    const bool memory = result == NO_HOST_MEMORY || result == NO_DEVICE_MEMORY;
    return TN_FAIL(error, memory ? TINE_OUT_OF_MEMORY : TINE_DEVICE_ERROR, "cuDNN: %s (%s)",
                   cudnn->status_name(result), reason);
}

static bool find_functions(tn_cudnn *cudnn, void *library) {
    const struct {
        const char *name;
        void *function;
    } entries[] = {
        {"cudnnGetVersion", &cudnn->version},
        {"cudnnGetErrorString", &cudnn->status_name},
        {"cudnnGetLastErrorString", &cudnn->last_error},
        {"cudnnCreate", &cudnn->create_handle},
        {"cudnnDestroy", &cudnn->destroy_handle},
        {"cudnnSetStream", &cudnn->set_stream},
        {"cudnnBackendCreateDescriptor", &cudnn->create},
        {"cudnnBackendDestroyDescriptor", &cudnn->destroy},
        {"cudnnBackendSetAttribute", &cudnn->set},
        {"cudnnBackendGetAttribute", &cudnn->get},
        {"cudnnBackendFinalize", &cudnn->finalize},
        {"cudnnBackendExecute", &cudnn->execute},
    };
    for (size_t i = 0; i < TN_COUNT(entries); i++) {
        void *address = dlsym(library, entries[i].name);
        if (!address) {
            return false;
        }
        memcpy(entries[i].function, (void *)&address, sizeof address);
    }
    return true;
}

/* The library loads its engines and NVRTC only when a plan first needs them. */
tine_status tn_cuda_open_cudnn(tn_cuda_device *device, tine_error *error) {
    void *library = dlopen(LIBRARY, RTLD_LAZY);
    library = library ? library : dlopen(TINE_CUDA_LIBRARY_FOLDER "/" LIBRARY, RTLD_LAZY);
    tn_cudnn *cudnn = tn_arena_alloc(&device->arena, 1, sizeof *cudnn);
    if (!cudnn) {
        return TN_FAIL_MEMORY(error);
    }
    if (library && find_functions(cudnn, library) && cudnn->version() >= OLDEST_VERSION) {
        device->cudnn = cudnn;
    }
    return TINE_OK;
}

size_t tn_cuda_cudnn_version(const tn_cudnn *cudnn) {
    return cudnn ? cudnn->version() : 0;
}

static void free_graph(tn_cudnn_graph *graph) {
    while (graph->owned_count > 0) {
        (void)graph->cudnn->destroy(graph->owned[--graph->owned_count]);
    }
    (void)cudaFree(graph->memory);
    free(graph);
}

static void wait_for_compiler(tn_cudnn *cudnn) {
    if (cudnn->compiling) {
        pthread_join(cudnn->compiler, NULL);
        cudnn->compiling = false;
    }
}

void tn_cuda_close_cudnn(tn_cudnn *cudnn) {
    if (!cudnn) {
        return;
    }
    wait_for_compiler(cudnn);
    while (cudnn->graphs) {
        tn_cudnn_graph *graph = cudnn->graphs;
        cudnn->graphs = graph->next;
        free_graph(graph);
    }
    if (cudnn->handle) {
        (void)cudnn->destroy_handle(cudnn->handle);
    }
}

/* ---- Descriptors ---- */

typedef struct attribute {
    attribute_name name;
    attribute_type type;
    int64_t count; /* 0 leaves it unset */
    const void *values;
} attribute;

static attribute link_to(attribute_name name, const descriptor *other) {
    return (attribute){name, AS_DESCRIPTOR, *other != NULL, (const void *)other};
}

static tine_status fill(const tn_cudnn *cudnn, descriptor subject, const attribute *attributes,
                        size_t count, tine_error *error) {
    for (const attribute *each = attributes; each < attributes + count; each++) {
        if (each->count > 0) {
            const int result =
                cudnn->set(subject, each->name, each->type, each->count, each->values);
            TN_TRY(check(cudnn, result, error));
        }
    }
    return check(cudnn, cudnn->finalize(subject), error);
}

static bool has_room(tn_cudnn_graph *graph, int32_t count, int32_t capacity) {
    if (graph->status == TINE_OK && count == capacity) {
        graph->status = TN_FAIL(graph->error, TINE_UNSUPPORTED, "a graph for cuDNN is too large");
    }
    return graph->status == TINE_OK;
}

static descriptor add_blank(tn_cudnn_graph *graph, descriptor_kind kind) {
    descriptor blank = NULL;
    if (has_room(graph, graph->owned_count, MOST_DESCRIPTORS)) {
        graph->status = check(graph->cudnn, graph->cudnn->create(kind, &blank), graph->error);
    }
    if (graph->status != TINE_OK) {
        return NULL;
    }
    graph->owned[graph->owned_count++] = blank;
    return blank;
}

static descriptor add(tn_cudnn_graph *graph, descriptor_kind kind, const attribute *attributes,
                      size_t count) {
    descriptor added = add_blank(graph, kind);
    if (added) {
        graph->status = fill(graph->cudnn, added, attributes, count, graph->error);
    }
    return graph->status == TINE_OK ? added : NULL;
}

static void add_operation(tn_cudnn_graph *graph, descriptor_kind kind, const attribute *attributes,
                          size_t count) {
    if (has_room(graph, graph->operation_count, MOST_OPERATIONS)) {
        graph->operations[graph->operation_count++] = add(graph, kind, attributes, count);
    }
}

/* ---- Graphs ---- */

tn_cudnn_tensor tn_cudnn_add_tensor(tn_cudnn_graph *graph, tn_cudnn_layout layout) {
    const bool unstored = layout.argument == 0;
    const int64_t id = unstored ? INT16_MAX + graph->owned_count : layout.argument;
    if (!unstored && has_room(graph, graph->argument_count, MOST_ARGUMENTS)) {
        graph->arguments[graph->argument_count++] = id;
    }
    if (layout.strides[0] == 0) {
        int64_t stride = 1;
        for (int axis = TN_CUDNN_AXES - 1; axis >= 0; axis--) {
            layout.strides[axis] = stride;
            stride *= layout.sizes[axis];
        }
    }
    const attribute tensor[] = {
        {TENSOR_ID, AS_INT64, 1, &id},
        {TENSOR_TYPE, AS_DATA_TYPE, 1, &layout.type},
        {TENSOR_SIZES, AS_INT64, TN_CUDNN_AXES, layout.sizes},
        {TENSOR_STRIDES, AS_INT64, TN_CUDNN_AXES, layout.strides},
        {TENSOR_BYTE_ALIGNMENT, AS_INT64, 1, &(int64_t){TENSOR_ALIGNMENT}},
        {TENSOR_IS_VIRTUAL, AS_BOOL, 1, &unstored},
        {TENSOR_IS_BY_VALUE, AS_BOOL, 1, &layout.on_host},
        link_to(TENSOR_RAGGED_OFFSETS, &layout.starts),
    };
    return add(graph, TENSOR, tensor, TN_COUNT(tensor));
}

tn_cudnn_tensor tn_cudnn_add_pointwise(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                       tn_cudnn_pointwise pointwise) {
    const attribute how[] = {
        {POINTWISE_FUNCTION, AS_FUNCTION, 1, &pointwise.function},
        {POINTWISE_ARITHMETIC, AS_DATA_TYPE, 1, &pointwise.arithmetic},
        {POINTWISE_AXIS, AS_INT64, pointwise.function == TN_CUDNN_INDEX, &pointwise.axis},
    };
    descriptor settings = add(graph, POINTWISE, how, TN_COUNT(how));
    const attribute operation[] = {
        link_to(POINTWISE_SETTINGS, &settings),
        link_to(POINTWISE_FIRST, &pointwise.inputs[0]),
        link_to(POINTWISE_SECOND, &pointwise.inputs[1]),
        link_to(POINTWISE_THIRD, &pointwise.inputs[2]),
        link_to(POINTWISE_OUT, &out),
    };
    add_operation(graph, POINTWISE_OPERATION, operation, TN_COUNT(operation));
    return out;
}

tn_cudnn_tensor tn_cudnn_add_reduction(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                       tn_cudnn_reduction reduction, tn_cudnn_tensor input) {
    const attribute how[] = {
        {REDUCTION_OPERATOR, AS_REDUCTION, 1, &reduction},
        {REDUCTION_ARITHMETIC, AS_DATA_TYPE, 1, &(tn_cudnn_type){TN_CUDNN_F32}},
    };
    descriptor settings = add(graph, REDUCTION, how, TN_COUNT(how));
    const attribute operation[] = {
        link_to(REDUCTION_SETTINGS, &settings),
        link_to(REDUCTION_INPUT, &input),
        link_to(REDUCTION_OUT, &out),
    };
    add_operation(graph, REDUCTION_OPERATION, operation, TN_COUNT(operation));
    return out;
}

tn_cudnn_tensor tn_cudnn_add_product(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                     tn_cudnn_product product) {
    const attribute how = {PRODUCT_ARITHMETIC, AS_DATA_TYPE, 1, &(tn_cudnn_type){TN_CUDNN_F32}};
    descriptor settings = add(graph, PRODUCT, &how, 1);
    const attribute operation[] = {
        link_to(PRODUCT_SETTINGS, &settings),
        link_to(PRODUCT_LEFT, &product.left),
        link_to(PRODUCT_RIGHT, &product.right),
        link_to(PRODUCT_M_LENGTHS, &product.m_lengths),
        link_to(PRODUCT_N_LENGTHS, &product.n_lengths),
        link_to(PRODUCT_K_LENGTHS, &product.k_lengths),
        link_to(PRODUCT_OUT, &out),
    };
    add_operation(graph, PRODUCT_OPERATION, operation, TN_COUNT(operation));
    return out;
}

tn_cudnn_tensor tn_cudnn_add_paging(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                    tn_cudnn_paging paging) {
    const attribute operation[] = {
        link_to(PAGING_PAGES, &paging.pages),
        link_to(PAGING_TABLES, &paging.tables),
        link_to(PAGING_LENGTHS, &paging.lengths),
        link_to(PAGING_OUT, &out),
    };
    add_operation(graph, PAGING_OPERATION, operation, TN_COUNT(operation));
    return out;
}

/* ---- Plans ---- */

/* Takes the engine that cuDNN expects to be fastest, since each one tried is a compilation. */
static tine_status compile(tn_cudnn_graph *graph, tine_error *error) {
    const tn_cudnn *cudnn = graph->cudnn;
    const attribute contents[] = {
        {GRAPH_OPERATIONS, AS_DESCRIPTOR, graph->operation_count, (void *)graph->operations},
        {GRAPH_HANDLE, AS_HANDLE, 1, (const void *)&cudnn->handle},
    };
    descriptor whole = add(graph, GRAPH, contents, TN_COUNT(contents));
    const attribute question[] = {
        link_to(HEURISTICS_GRAPH, &whole),
        {HEURISTICS_MODE, AS_HEURISTICS_MODE, 1, &(int){QUICK_HEURISTICS}},
    };
    descriptor heuristics = add(graph, HEURISTICS, question, TN_COUNT(question));
    descriptor engine = add_blank(graph, ENGINE_CONFIG);
    TN_TRY(graph->status);
    int64_t count = 0;
    const int result =
        cudnn->get(heuristics, HEURISTICS_RESULTS, AS_DESCRIPTOR, 1, &count, (void *)&engine);
    TN_TRY(check(cudnn, result, error));
    if (count == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "cuDNN has no engine for the graph, or cannot load NVRTC to compile one");
    }
    const attribute plan[] = {
        link_to(PLAN_ENGINE_CONFIG, &engine),
        {PLAN_HANDLE, AS_HANDLE, 1, (const void *)&cudnn->handle},
    };
    graph->plan = add(graph, PLAN, plan, TN_COUNT(plan));
    return graph->status;
}

static tine_status build(tn_cudnn_graph *graph, const tn_cudnn_request *request,
                         tine_error *error) {
    const tn_cudnn *cudnn = graph->cudnn;
    request->author(graph, request->subject);
    TN_TRY(compile(graph, error));
    int64_t count = 0;
    const int result =
        cudnn->get(graph->plan, PLAN_WORKSPACE_BYTES, AS_INT64, 1, &count, &graph->workspace_bytes);
    return check(cudnn, result, error);
}

static tine_status add_graph(tn_cudnn *cudnn, const tn_cudnn_request *request, tine_error *error) {
    if (!cudnn->handle) {
        void *handle = NULL;
        TN_TRY(check(cudnn, cudnn->create_handle(&handle), error));
        cudnn->handle = handle;
    }
    tn_cudnn_graph *graph = calloc(1, sizeof *graph + request->subject_bytes);
    if (!graph) {
        return TN_FAIL_MEMORY(error);
    }
    graph->cudnn = cudnn;
    graph->error = error;
    graph->author = request->author;
    graph->subject_bytes = request->subject_bytes;
    memcpy(graph->subject, request->subject, request->subject_bytes);
    const tine_status status = build(graph, request, error);
    if (status != TINE_OK) {
        free_graph(graph);
        return status;
    }
    graph->next = cudnn->graphs;
    cudnn->graphs = graph;
    return TINE_OK;
}

static bool answers(const tn_cudnn_graph *graph, const tn_cudnn_request *request) {
    return graph->author == request->author && graph->subject_bytes == request->subject_bytes &&
           memcmp(graph->subject, request->subject, request->subject_bytes) == 0;
}

tine_status tn_cudnn_compile(tn_cudnn_graph **out, tn_cudnn *cudnn, const tn_cudnn_request *request,
                             tine_error *error) {
    for (*out = cudnn->graphs; *out; *out = (*out)->next) {
        if (answers(*out, request)) {
            return TINE_OK;
        }
    }
    TN_TRY(add_graph(cudnn, request, error));
    *out = cudnn->graphs;
    return TINE_OK;
}

void tn_cudnn_compile_ahead(tn_cudnn *cudnn, void *(*work)(void *), void *user) {
    cudnn->compiling = pthread_create(&cudnn->compiler, NULL, work, user) == 0;
}

tine_status tn_cudnn_plan_for(tn_cudnn_plan *out, tn_cuda_device *device,
                              const tn_cudnn_request *request, tine_error *error) {
    tn_cudnn *cudnn = device->cudnn;
    tn_cudnn_graph *graph = NULL;
    wait_for_compiler(cudnn);
    TN_TRY(tn_cudnn_compile(&graph, cudnn, request, error));
    if (!graph->memory) {
        const size_t offset = TN_ROUND_UP(request->memory_bytes, TN_CUDA_ALIGNMENT);
        TN_TRY(check(cudnn, cudnn->set_stream(cudnn->handle, device->queue.stream), error));
        TN_TRY(tn_cuda_allocate(&graph->memory, device, offset + graph->workspace_bytes,
                                "a plan of cuDNN's", error));
        TN_CUDA_TRY(cudaMemsetAsync(graph->memory, 0, offset, device->queue.stream));
        device->queue.fenced = true;
        graph->workspace = graph->memory + offset;
    }
    *out = (tn_cudnn_plan){graph, graph->memory};
    return TINE_OK;
}

tine_status tn_cudnn_run(const tn_cudnn_plan *plan, void *const *addresses, tine_error *error) {
    const tn_cudnn_graph *graph = plan->graph;
    const tn_cudnn *cudnn = graph->cudnn;
    void *used[MOST_ARGUMENTS];
    for (int32_t i = 0; i < graph->argument_count; i++) {
        used[i] = addresses[graph->arguments[i]];
    }
    const attribute contents[] = {
        {ARGUMENTS_IDS, AS_INT64, graph->argument_count, graph->arguments},
        {ARGUMENTS_ADDRESSES, AS_ADDRESS, graph->argument_count, (void *)used},
        {ARGUMENTS_WORKSPACE, AS_ADDRESS, 1, (const void *)&graph->workspace},
    };
    descriptor arguments = NULL;
    TN_TRY(check(cudnn, cudnn->create(ARGUMENTS, &arguments), error));
    tine_status status = fill(cudnn, arguments, contents, TN_COUNT(contents), error);
    if (status == TINE_OK) {
        status = check(cudnn, cudnn->execute(cudnn->handle, graph->plan, arguments), error);
    }
    (void)cudnn->destroy(arguments);
    return status;
}
