/* The images of a model's requests, each held once however many prompts have it, and the tower's
 * rows for those that were seen last.
 *
 * An image is known by its namespace, which is compared whole, and by a hash of its file under a
 * secret. So even a collision would stay within its maker's namespace. */
#ifndef TN_RUNTIME_IMAGE_CACHE_H
#define TN_RUNTIME_IMAGE_CACHE_H

#include <pthread.h>
#include <sys/queue.h>

#include "image/processor.h"

/* The most that is kept of features that no step is about to read, unless one image may have more:
 * a second question needs the rows past the prefix cache's last whole page. */
#define TN_FEATURE_BYTES ((int64_t)256 << 20)

typedef struct tn_image_key {
    uint64_t hash[2];
    tn_image_size size; /* after resizing */
} tn_image_key;

/* While it has users, only the thread that has the device changes or reads the last four fields.
 * With none it has no file or pixels, and without features it only says that the file is sound. */
typedef struct tn_image {
    TAILQ_ENTRY(tn_image) link;
    struct tn_image_cache *cache;
    const char *scope;
    tn_image_key key;
    int32_t tokens;
    int32_t users;
    tn_buffer file;
    tn_pixels pixels;   /* resized; or none, if they were not expected to be needed */
    float *features;    /* [tokens][the cache's `width`], or NULL */
    uint64_t needed_at; /* the cache's `round`, if the next step may read its features */
} tn_image;

typedef struct tn_image_cache {
    pthread_mutex_t lock;
    TAILQ_HEAD(, tn_image) images; /* the least recently used first */
    const tn_image_processor *processor;
    uint64_t secret[24];
    int32_t width;
    int64_t most_bytes; /* of features, past which those with no user go */
    int32_t most_idle;  /* images with no user */
    int64_t bytes;
    int32_t idle_count;
    int32_t used_count;
    uint64_t round; /* the device's thread counts these */
} tn_image_cache;

/* The caps are the prefix cache's, as in the load's options. */
void tn_image_cache_init(tn_image_cache *cache, const tn_image_processor *processor, int32_t width,
                         int64_t cache_bytes, int32_t cache_entries);

/* No image may have a user. */
void tn_image_cache_free(tn_image_cache *cache);
void tn_image_cache_clear(tn_image_cache *cache);
bool tn_image_cache_is_in_use(tn_image_cache *cache);
int64_t tn_image_cache_bytes(tn_image_cache *cache);

/* For the thread that has the device: past TN_FEATURE_BYTES, it also drops the features of images
 * that have users, unless they are needed in this round. */
void tn_image_cache_trim(tn_image_cache *cache);

/* Gives the image with one more user. A file that the namespace has not had before is decoded
 * here, so a damaged one is refused. */
tine_status tn_image_open(tn_image **out, tn_image_cache *cache, tn_str file, tn_image_fit fit,
                          const char *scope, tine_error *error);
tn_image *tn_image_share(tn_image *image);
void tn_image_release(tn_image *image);

static inline int64_t tn_feature_bytes(const tn_image *image) {
    return (int64_t)image->tokens * image->cache->width * (int64_t)sizeof(float);
}

/* These two are for the thread that has the device. The caller comes to own the pixels, and the
 * image the features. */
tine_status tn_image_take_pixels(tn_pixels *out, tn_image *image, tine_error *error);
void tn_image_give_features(tn_image *image, float *features);

#endif
