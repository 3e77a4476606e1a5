/* A prompt's images: finding them, and giving each its run of tokens. */
#ifndef TN_RUNTIME_PROMPT_IMAGES_H
#define TN_RUNTIME_PROMPT_IMAGES_H

#include "image/processor.h"
#include "runtime/transcript.h"
#include "text/tokenizer/tokenizer.h"

#define TN_DEFAULT_IMAGE_PIXELS (1 << 26)

/* How a model takes images. */
typedef struct tn_image_rules {
    tine_error unavailable; /* why it takes none; the rest holds only if this is TINE_OK */
    tn_image_processor processor;
    int32_t token; /* that stands for each of an image's rows */
    int64_t most_pixels;
} tn_image_rules;

/* It is measured and within the limit, but not decoded, so it may yet prove damaged. */
typedef struct tn_prompt_image {
    tn_str file;      /* lasts as long as both the request and the tn_encoded_prompt */
    const char *name; /* for errors: "messages[2].content[0]" or "images[1]" */
    tn_image_fit fit;
    int32_t first_token; /* where its run of `fit.tokens` image tokens starts */
} tn_prompt_image;

typedef struct tn_image_search {
    const tn_image_rules *rules; /* or NULL, for a model of text alone */
    const tine_image *given;     /* by the request */
    size_t given_count;
    size_t taken; /* of those */
    tn_prompt_image *found;
    size_t count;
    tn_arena *arena; /* for what is found */
} tn_image_search;

/* {"type": "image"}: the one form that every family's template reads. */
extern const tn_json tn_image_part;

/* Takes all the given images, in order. */
tine_status tn_images_take_given(tn_image_search *search, tine_error *error);

/* Takes the images of a chat request, and puts tn_image_part in their parts' place. It refuses
 * other media. */
tine_status tn_images_take_parts(tn_image_search *search, tn_json *request, tine_error *error);

/* A *marker* is one image token or, with `may_be_runs`, any run of them. */
size_t tn_images_count_markers(const tn_tokens *ids, int32_t token, bool may_be_runs);

/* Makes each marker its image's whole run, and moves the boundaries along. There is a marker for
 * each image that was found. */
tine_status tn_images_widen(tn_tokens *ids, tn_marks *boundaries, const tn_image_search *search,
                            bool may_be_runs, tine_error *error);

#endif
