/* Where a transcript's images lie among its tokens, and what that means for its steps and for the
 * keys of its pages. */
#ifndef TN_RUNTIME_IMAGE_ROWS_H
#define TN_RUNTIME_IMAGE_ROWS_H

#include "backend/step.h"
#include "models/tower.h"
#include "runtime/image_cache.h"

#define TN_MAX_PAGE_TOKENS 64

typedef struct tn_image_span {
    tn_image *image;
    int32_t first; /* positions */
    int32_t end;
    int32_t shift_before; /* the rotary's, for the rows of text on either side */
    int32_t shift_after;
} tn_image_span;

/* Start from {0}, which is that of a transcript with no images. */
typedef struct tn_image_rows {
    const tn_tower *tower;
    tn_image_span *spans; /* in order */
    int32_t count;
} tn_image_rows;

struct tn_prompt_image;

/* Opens a prompt's images, or shares those of `twin` unless it is NULL. Free `out` after a failure
 * too. */
tine_status tn_image_rows_init(tn_image_rows *out, const tn_tower *tower, tn_image_cache *cache,
                               const struct tn_prompt_image *images, size_t count,
                               const char *scope, const tn_image_rows *twin, tine_error *error);
void tn_image_rows_free(tn_image_rows *rows);

/* The first span that ends after `position`, or NULL. */
const tn_image_span *tn_span_from(const tn_image_rows *rows, int32_t position);

/* The first position from this one on that is no image's. */
int32_t tn_text_from(const tn_image_rows *rows, int32_t position);

/* The span that a step which ends at `end` must not cut, or NULL. A step may start within one, as
 * the cache's rows of an image were made with all of it in sight. */
const tn_image_span *tn_span_cut_by(const tn_image_rows *rows, int32_t end);

/* How far from `first` towards `end` the tower has made all that a step needs. */
int32_t tn_seen_until(const tn_image_rows *rows, int32_t first, int32_t end);

int32_t tn_rotary_shift_at(const tn_image_rows *rows, int32_t position);

/* A step's arrays, from one sequence's first row on. */
typedef struct tn_row_arrays {
    int32_t *tokens;
    const float **given;
    tn_row_place *places;
} tn_row_arrays;

/* Fills in the sequence's given rows and places, and the tokens of its images' rows. */
void tn_feed_rows(tn_row_arrays out, const tn_image_rows *rows, const tn_step_sequence *sequence);

/* A page's tokens, then the place and key of each image that starts among them. */
typedef struct tn_page_key {
    char bytes[TN_MAX_PAGE_TOKENS * (2 * sizeof(int32_t) + sizeof(tn_image_key))];
} tn_page_key;

/* What the prefix cache knows `count` tokens from `first` on by. It may lie in `room`. */
tn_str tn_page_content(tn_page_key *room, const tn_image_rows *rows, const int32_t *tokens,
                       int32_t first, int32_t count);

#endif
