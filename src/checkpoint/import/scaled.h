/* The tensors that compressed-tensors, transformers' FP8 and ModelOpt have in common: a weight of
 * codes, row by row, and beside it a `_scale` for each block. */
#ifndef TN_CHECKPOINT_IMPORT_SCALED_H
#define TN_CHECKPOINT_IMPORT_SCALED_H

#include "checkpoint/import/importer.h"

#define TN_MAX_BLOCKS 16

typedef struct tn_block {
    int32_t rows;
    int32_t columns;
} tn_block;

/* Those that the config names. A whole matrix, and a whole row, are always allowed. */
typedef struct tn_blocks {
    tn_block of[TN_MAX_BLOCKS];
    int32_t count;
} tn_blocks;

/* A field such as [128, 128]. It has no rows if the field is absent. */
tn_block tn_field_block(const tn_fields *fields, const char *key);

/* Takes the companion with that ending as the scales of `packed`, and gives it its format. */
bool tn_import_scales(tn_packed *packed, const tn_import *import, const char *ending,
                      tn_codes codes, const tn_blocks *blocks);

/* These import the weight if it is stored as E4M3, or as bytes of two E2M1. The stem is its name.
 */
void tn_import_fp8(tn_import *import, const tn_blocks *blocks);
void tn_import_fp4(tn_import *import, const char *outer_ending, float outer_divisor);

#endif
