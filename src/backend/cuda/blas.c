/* Matrix products by cuBLASLt, which is opened at run time. */
#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "backend/cuda/device.h"

#define TEXT(macro) SPELL(macro)
#define SPELL(token) #token
#define LIBRARY "libcublasLt.so." TEXT(CUBLAS_VER_MAJOR)

#define FUNCTIONS(each)                                                                            \
    each(Create) each(Destroy) each(GetVersion) each(GetStatusString)                              \
        each(MatmulDescInit_internal) each(MatmulDescSetAttribute) each(MatrixLayoutInit_internal) \
            each(MatmulPreferenceInit_internal) each(MatmulPreferenceSetAttribute)                 \
                each(MatmulAlgoGetHeuristic) each(Matmul)
#define DECLARE(name) __typeof__(cublasLt##name) *(name);
#define FIND(name) found = found && (*(void **)&blas->name = dlsym(library, "cublasLt" #name));

enum {
    REMEMBERED = 32,
};

/* All that an algorithm depends on. */
typedef struct product_key {
    int32_t rows;
    int32_t out;
    int32_t pitch;
    int32_t result_pitch;
    int32_t format;
    int32_t result_format;
    int32_t rank;
} product_key;

typedef struct recipe {
    product_key key;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t operand;
    cublasLtMatrixLayoutOpaque_t result;
    cublasLtMatmulAlgo_t algorithm;
} recipe;

struct tn_cuda_blas {
    FUNCTIONS(DECLARE)
    cublasLtHandle_t handle;
    recipe recipes[REMEMBERED]; /* every layer asks for the same few */
    size_t recipe_count;
};

static tine_status check(const tn_cuda_blas *blas, cublasStatus_t result, tine_error *error) {
    if (result == CUBLAS_STATUS_SUCCESS) {
        return TINE_OK;
    }
    return TN_FAIL(error,
                   result == CUBLAS_STATUS_ALLOC_FAILED ? TINE_OUT_OF_MEMORY : TINE_DEVICE_ERROR,
                   "cuBLASLt: %s", blas->GetStatusString(result));
}

#define BLAS_TRY(call) TN_TRY(check(blas, blas->call, error))

/* The library stays loaded, since it is slow to load and has registered kernels with the driver. */
tine_status tn_cuda_open_blas(tn_cuda_blas **out, tine_error *error) {
    void *library = dlopen(LIBRARY, RTLD_LAZY);
    library = library ? library : dlopen(TINE_CUDA_LIBRARY_FOLDER "/" LIBRARY, RTLD_LAZY);
    tn_cuda_blas *blas = calloc(1, sizeof *blas);
    if (!blas) {
        return TN_FAIL_MEMORY(error);
    }
    bool found = library;
    FUNCTIONS(FIND)
    const tine_status status = found ? check(blas, blas->Create(&blas->handle), error) : TINE_OK;
    if (!found || status != TINE_OK) {
        free(blas);
        blas = NULL;
    }
    *out = blas;
    return status;
}

void tn_cuda_close_blas(tn_cuda_blas *blas) {
    if (blas) {
        (void)blas->Destroy(blas->handle);
        free(blas);
    }
}

size_t tn_cuda_blas_version(const tn_cuda_blas *blas) {
    return blas ? blas->GetVersion() : 0;
}

/* cuBLASLt's matrices are column-major, so each is seen as its transpose. */
static tine_status describe_matrix(cublasLtMatrixLayoutOpaque_t *out, const tn_cuda_blas *blas,
                                   const tn_cuda_matrix *matrix, int32_t rows, int32_t width,
                                   tine_error *error) {
    static const cudaDataType types[TN_FLOAT_FORMAT_COUNT] = {
        [TN_F32] = CUDA_R_32F, [TN_F16] = CUDA_R_16F, [TN_BF16] = CUDA_R_16BF};
    BLAS_TRY(MatrixLayoutInit_internal(out, sizeof *out, types[matrix->format], width, rows,
                                       matrix->pitch));
    return TINE_OK;
}

static tine_status choose_algorithm(recipe *out, const tn_cuda_blas *blas, tine_error *error) {
    const uint64_t workspace = TN_CUDA_BLAS_WORKSPACE;
    /* Parts of a split product are added in float32, and not in place, which may use atomics. */
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t ranked[TN_CUDA_BLAS_RANKS];
    int count = 0;
    BLAS_TRY(MatmulPreferenceInit_internal(&wishes, sizeof wishes));
    BLAS_TRY(MatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                          &workspace, sizeof workspace));
    BLAS_TRY(MatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                          &reductions, sizeof reductions));
    BLAS_TRY(MatmulAlgoGetHeuristic(blas->handle, &out->operation, &out->weight, &out->operand,
                                    &out->result, &out->result, &wishes, out->key.rank + 1, ranked,
                                    &count));
    if (count == 0) {
        return TN_FAIL(error, TINE_DEVICE_ERROR, "cuBLASLt cannot multiply %d rows of %d to %d",
                       out->key.rows, out->key.pitch, out->key.out);
    }
    out->algorithm = ranked[count - 1].algo;
    return TINE_OK;
}

static tine_status make_recipe(recipe *out, const tn_cuda_blas *blas,
                               const tn_cuda_product *product, tine_error *error) {
    const int32_t transposed = CUBLAS_OP_T;
    const int32_t pitch = product->weight.pitch;
    const cublasComputeType_t arithmetic =
        product->weight.format == TN_F32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    BLAS_TRY(
        MatmulDescInit_internal(&out->operation, sizeof out->operation, arithmetic, CUDA_R_32F));
    BLAS_TRY(MatmulDescSetAttribute(&out->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                    sizeof transposed));
    TN_TRY(describe_matrix(&out->weight, blas, &product->weight, product->out, pitch, error));
    TN_TRY(describe_matrix(&out->operand, blas, &product->operand, product->rows, pitch, error));
    TN_TRY(
        describe_matrix(&out->result, blas, &product->result, product->rows, product->out, error));
    return choose_algorithm(out, blas, error);
}

static tine_status find_recipe(recipe **out, tn_cuda_blas *blas, const tn_cuda_product *product,
                               tine_error *error) {
    const product_key key = {product->rows,         product->out,           product->weight.pitch,
                             product->result.pitch, product->weight.format, product->result.format,
                             product->rank};
    for (size_t i = 0; i < REMEMBERED; i++) {
        *out = &blas->recipes[i];
        if (memcmp(&(*out)->key, &key, sizeof key) == 0) {
            return TINE_OK;
        }
    }
    recipe fresh = {.key = key};
    TN_TRY(make_recipe(&fresh, blas, product, error));
    *out = &blas->recipes[blas->recipe_count++ % REMEMBERED];
    **out = fresh;
    return TINE_OK;
}

void tn_cuda_warm_blas(const tn_cuda_blas *blas, tn_format format) {
    const int32_t side = 1024;
    const tn_cuda_matrix factor = {NULL, side, format};
    const tn_format results[] = {TN_F32, format == TN_BF16 ? TN_BF16 : TN_F32};
    for (size_t i = 0; i < TN_COUNT(results); i++) {
        const tn_cuda_product product = {
            factor, factor, {NULL, side, results[i]}, .rows = side, .out = side};
        recipe unused = {0};
        (void)make_recipe(&unused, blas, &product, NULL);
    }
}

tine_status tn_cuda_multiply(tn_cuda_device *device, const tn_cuda_product *product,
                             tine_error *error) {
    tn_cuda_blas *blas = device->blas;
    const float one = 1;
    const float addend_share = product->addend ? 1 : 0;
    recipe *way = NULL;
    TN_TRY(find_recipe(&way, blas, product, error));
    BLAS_TRY(Matmul(blas->handle, &way->operation, &one, product->weight.data, &way->weight,
                    product->operand.data, &way->operand, &addend_share,
                    product->addend ? product->addend : product->result.data, &way->result,
                    product->result.data, &way->result, &way->algorithm, product->workspace,
                    TN_CUDA_BLAS_WORKSPACE, device->queue.stream));
    return TINE_OK;
}
