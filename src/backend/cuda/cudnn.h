/* cuDNN's graphs of operations, and the plans that it compiles for them. The library is opened at
 * run time and its headers are not needed, so the enumerations here have cuDNN 9's values. */
#ifndef TN_CUDA_CUDNN_H
#define TN_CUDA_CUDNN_H

#include "backend/cuda/device.h"

#define TN_CUDNN_AXES 4

typedef enum tn_cudnn_type {
    TN_CUDNN_F32 = 0,
    TN_CUDNN_INT32 = 4,
    TN_CUDNN_BF16 = 9,
    TN_CUDNN_BOOL = 11,
} tn_cudnn_type;

typedef enum tn_cudnn_function {
    TN_CUDNN_ADD = 0,
    TN_CUDNN_MULTIPLY = 1,
    TN_CUDNN_DIVIDE = 6,
    TN_CUDNN_SUBTRACT = 9,
    TN_CUDNN_EXP = 13,
    TN_CUDNN_LOG = 15,
    TN_CUDNN_ABOVE = 302,
    TN_CUDNN_AT_LEAST = 303,
    TN_CUDNN_BELOW = 304,
    TN_CUDNN_AND = 400,
    TN_CUDNN_INDEX = 501,  /* an element's place along an axis */
    TN_CUDNN_SELECT = 601, /* the first input where the third is true, else the second */
} tn_cudnn_function;

typedef enum tn_cudnn_reduction {
    TN_CUDNN_SUM = 0,
    TN_CUDNN_HIGHEST = 3,
} tn_cudnn_reduction;

typedef struct tn_cudnn_descriptor *tn_cudnn_tensor;

typedef struct tn_cudnn_layout {
    tn_cudnn_type type;
    int64_t sizes[TN_CUDNN_AXES];
    int64_t strides[TN_CUDNN_AXES]; /* all 0: row-major */
    int32_t argument;               /* counts from 1; 0 for a tensor that is never stored */
    bool on_host;                   /* one number, which is read when a run is queued */
    tn_cudnn_tensor starts; /* where each index of the first axis starts, in place of a stride */
} tn_cudnn_layout;

typedef struct tn_cudnn_pointwise {
    tn_cudnn_function function;
    tn_cudnn_type arithmetic;
    tn_cudnn_tensor inputs[3];
    int64_t axis; /* for TN_CUDNN_INDEX */
} tn_cudnn_pointwise;

/* left[m, k] * right[k, n]. The lengths, which may be NULL, cut a batch's products short. */
typedef struct tn_cudnn_product {
    tn_cudnn_tensor left;
    tn_cudnn_tensor right;
    tn_cudnn_tensor m_lengths;
    tn_cudnn_tensor n_lengths;
    tn_cudnn_tensor k_lengths;
} tn_cudnn_product;

typedef struct tn_cudnn_paging {
    tn_cudnn_tensor pages;
    tn_cudnn_tensor tables;
    tn_cudnn_tensor lengths;
} tn_cudnn_paging;

typedef struct tn_cudnn_graph tn_cudnn_graph;

/* Adds a graph's tensors and operations. Once one of the calls for that has failed, the rest do
 * nothing and give NULL, so it checks none of them. */
typedef void (*tn_cudnn_author)(tn_cudnn_graph *graph, const void *subject);

tn_cudnn_tensor tn_cudnn_add_tensor(tn_cudnn_graph *graph, tn_cudnn_layout layout);

/* Each of these returns `out`. Products and reductions are in float32. */
tn_cudnn_tensor tn_cudnn_add_pointwise(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                       tn_cudnn_pointwise pointwise);
tn_cudnn_tensor tn_cudnn_add_reduction(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                       tn_cudnn_reduction reduction, tn_cudnn_tensor input);
tn_cudnn_tensor tn_cudnn_add_product(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                     tn_cudnn_product product);
tn_cudnn_tensor tn_cudnn_add_paging(tn_cudnn_graph *graph, tn_cudnn_tensor out,
                                    tn_cudnn_paging paging);

/* A compiled graph. It lasts until the device is closed. */
typedef struct tn_cudnn_plan {
    tn_cudnn_graph *graph;
    char *memory; /* on the card, for the caller's use; zeros at first */
} tn_cudnn_plan;

/* All that a plan depends on. The subject's bytes are compared, so it must have no padding. */
typedef struct tn_cudnn_request {
    tn_cudnn_author author;
    const void *subject;
    size_t subject_bytes;
    size_t memory_bytes;
} tn_cudnn_request;

/* Takes about a second, unless the graph has been asked for before. */
tine_status tn_cudnn_compile(tn_cudnn_graph **out, tn_cudnn *cudnn, const tn_cudnn_request *request,
                             tine_error *error);

/* Runs `work`, which may call tn_cudnn_compile, on another thread. At most once. */
void tn_cudnn_compile_ahead(tn_cudnn *cudnn, void *(*work)(void *), void *user);

/* Waits for that thread, compiles the graph if need be, and gives it memory. */
tine_status tn_cudnn_plan_for(tn_cudnn_plan *out, tn_cuda_device *device,
                              const tn_cudnn_request *request, tine_error *error);

/* Queues a run. `addresses` is indexed by the tensors' `argument`. */
tine_status tn_cudnn_run(const tn_cudnn_plan *plan, void *const *addresses, tine_error *error);

#endif
