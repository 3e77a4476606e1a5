/* A vision tower: a second program, which makes rows for the text model of one image's patches. */
#ifndef TN_MODELS_TOWER_H
#define TN_MODELS_TOWER_H

#include "models/loader.h"

#define TN_MAX_TOWER_RESULTS 8

typedef enum tn_tower_kind {
    TN_TOWER_QWEN,
    TN_TOWER_GEMMA3,
    TN_TOWER_GEMMA4
} tn_tower_kind;

/* A step of its program is one sequence, with a given row for each patch and an output at the end
 * of each block. A patch's places are 0, its y and its x. Start from {0}. */
typedef struct tn_tower {
    tine_error unavailable; /* why the model takes no images; the rest holds only with TINE_OK */
    tn_tower_kind kind;
    tn_program program;
    tn_tensors tensors; /* its share of the checkpoint's */

    int32_t patch; /* pixels along a patch's side */
    int32_t block; /* patches along the side of the square that becomes one token */
    int32_t frames;
    bool channels_last;
    int32_t usual_tokens; /* the most that the family's own processor makes of an image */

    /* The lookup table is a square of this side, which is stretched over the image; or, `by_axis`,
     * so many rows for x and then as many for y. */
    int32_t table_side;
    bool by_axis;

    /* Values as wide as the text model. Side by side, they are a given row of its program: the
     * token's embedding, then what is added after each of its first layers. */
    int32_t results[TN_MAX_TOWER_RESULTS];
    int32_t result_count;

    int32_t token;     /* that stands for each of an image's rows in a prompt */
    int32_t row_token; /* that the text model looks up there */
    bool has_axes;     /* the text model turns those rows by their y and x */
    bool sees_ahead;   /* they attend to all of their image, so one step must have them all */
} tn_tower;

void tn_tower_free(tn_tower *tower);

/* For a family, straight after its embedding, and once it has its rotary tables. If the loader
 * wants a tower and the checkpoint has a sound one, this builds it and lets its rows into the
 * stream. Whatever is wrong with a tower is no failure of the text model. */
int32_t tn_add_images(tn_loader *loader, int32_t stream);

/* After each layer: adds the tower's result for that layer, if it has one. */
int32_t tn_add_deep_images(tn_loader *loader, int32_t stream);

static inline bool tn_images_see_ahead(const tn_loader *loader) {
    return loader->tower && loader->tower->unavailable.status == TINE_OK &&
           loader->tower->sees_ahead;
}

#endif
