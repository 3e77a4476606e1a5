/* A prompt's images: finding them, and giving each its run of tokens. */
#ifndef TN_RUNTIME_PROMPT_IMAGES_H
#define TN_RUNTIME_PROMPT_IMAGES_H

#include "base/memory.h"
#include "image/processor.h"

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

#endif
