/* What a container is, and the checks that all their importers make. */
#ifndef TN_CHECKPOINT_IMPORT_IMPORTER_H
#define TN_CHECKPOINT_IMPORT_IMPORTER_H

#include "checkpoint/import/packed.h"
#include "checkpoint/scheme.h"

#define TN_FLOAT_TYPES "BF16, F16, F32"
#define TN_NVFP4 TN_QUANTISED(TN_CODES_E2M1, TN_SCALES_E4M3, TN_SHIFT_NONE, 16)
#define TN_LARGEST_SIZE (1 << 24)

/* The import of one weight. The first failure is kept in the config's `failure`. */
typedef struct tn_import {
    tn_tensors *tensors;
    const tn_fields *config;
    tn_tensor *codes;     /* the tensor that becomes the weight */
    char stem[256];       /* what its name shares with its companions' */
    const char **renamed; /* its new name goes here, for the tensors must stay sorted for now */
} tn_import;

typedef struct tn_container {
    const char *method;
    void (*check)(const tn_fields *config); /* may be NULL */
    /* For a bare config; TN_NO_FORMAT if the module stays float. */
    tn_format (*format)(const tn_fields *config, const tn_module *module);
    void (*import)(tn_import *import); /* is offered every tensor as `codes` */
} tn_container;

extern const tn_container tn_awq_container;
extern const tn_container tn_bitsandbytes_container;
extern const tn_container tn_compressed_container;
extern const tn_container tn_fp8_container;
extern const tn_container tn_gptq_container;
extern const tn_container tn_mlx_container;
extern const tn_container tn_modelopt_container;
extern const tn_container tn_mxfp4_container;

void tn_import_all(tn_tensors *tensors, const tn_container *container, const tn_fields *config);

/* These hold in MLX's float checkpoints too, whose configs say nothing of it. */
void tn_undo_mlx_conventions(tn_tensors *tensors, tine_error *failure);

/* Whether `word` is one of `words`, which have ", " between them. */
bool tn_is_among(const char *word, const char *words);

/* Reads a string that must be among `words`, in any case. */
const char *tn_field_among(const tn_fields *fields, const char *key, const char *fallback,
                           const char *words);

/* TN_CODES_COUNT if there are none so wide. */
tn_codes tn_integer_codes(int64_t bits);

/* The largest group that lies within each block of so many columns; 0 if none does. */
int32_t tn_group_within(int64_t block, int64_t columns);

/* Those that are stored in a float format. */
tn_scales tn_float_scales(tn_format format);

static inline bool tn_import_failed(const tn_import *import) {
    return import->config->failure->status != TINE_OK;
}

/* "<file>: tensor <name> <cause>" */
TN_PRINTF(4)
void tn_import_fail(const tn_import *import, const tn_tensor *tensor, tine_status status,
                    const char *format, ...);

/* Whether the name of `codes` ends so. If it does, the rest becomes the stem. */
bool tn_import_ends_with(tn_import *import, const char *ending);

/* Whether the stem is the name of a weight: a module's own, or one of stacked experts. */
bool tn_import_is_weight(const tn_import *import);

/* The companion with that ending, or NULL. */
tn_tensor *tn_import_find(const tn_import *import, const char *ending);

/* The same for one that must be there, with a dtype among `types`. It is then accounted for. NULL
 * after any failure. */
const tn_tensor *tn_import_take(const tn_import *import, const char *ending, const char *types);

/* These give false after any failure. */
bool tn_import_expect_type(const tn_import *import, const tn_tensor *tensor, const char *types);
bool tn_import_expect_shape(const tn_import *import, const tn_tensor *tensor, int32_t rank,
                            const int64_t *shape);
bool tn_import_expect_count(const tn_import *import, const tn_tensor *tensor, int64_t count);

/* Starts `out` as `matrices` of [height, columns] codes, or as one if that is TN_LONE. */
#define TN_LONE (-1)
bool tn_import_begin(tn_packed *out, const tn_import *import, int64_t matrices, int64_t height,
                     int64_t columns);

/* The same for codes of `bits` that fill the rows of a matrix, or of a stack of them. */
bool tn_import_begin_rows(tn_packed *out, const tn_import *import, int32_t bits);

/* Checks that a tensor has the sizes of the codes, but `height` by `width` for the last two. */
bool tn_import_expect_beside(const tn_import *import, const tn_tensor *tensor, int64_t height,
                             int64_t width);

/* A tensor with an item for each block, row by row. */
tn_grid tn_grid_of(const tn_tensor *tensor, const tn_packed *packed, int32_t block_rows,
                   int32_t block_columns);

/* Takes a float32 companion that has a number for each matrix. */
void tn_import_outers(tn_packed *packed, const tn_import *import, const char *ending,
                      float divisor);

/* If there is a companion that gives each column's group, lists the columns group by group. */
void tn_import_order(tn_packed *packed, const tn_import *import, const char *ending);

/* Makes `codes` the weight, named the stem and `ending`. `packed` is the start of `size` bytes,
 * which are copied. */
void tn_import_finish(const tn_import *import, const char *ending, const tn_packed *packed,
                      size_t size);

#endif
