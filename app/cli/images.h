/* The image files that a prompt or a chat has been given. */
#ifndef TN_CLI_IMAGES_H
#define TN_CLI_IMAGES_H

#include "base/memory.h"
#include "base/text.h"

/* Start from {0}. */
typedef struct tn_attachments {
    tine_image *images;
    const char **paths;
    size_t count;
    size_t image_capacity;
    size_t path_capacity;
    tn_arena arena;
} tn_attachments;

/* Reads a file, to go before the text of the message with that index. */
tine_status tn_attach(tn_attachments *all, const char *path, size_t message, tine_error *error);

/* The library's errors name an image by its index. This puts its path there. */
void tn_attachments_name(tine_error *error, const tn_attachments *all);

/* Leaves it empty, and fit for use. */
void tn_attachments_free(tn_attachments *all);

#endif
