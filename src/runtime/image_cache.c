/* Finds, shares and forgets images. */
#include "runtime/image_cache.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/system.h"
#include "image/patches.h"

void tn_image_cache_init(tn_image_cache *cache, const tn_image_processor *processor, int32_t width,
                         int64_t cache_bytes, int32_t cache_entries) {
    const int64_t largest = (int64_t)processor->most_tokens * width * (int64_t)sizeof(float);
    const int64_t usual = TN_MAX(largest, TN_FEATURE_BYTES);
    *cache = (tn_image_cache){
        .processor = processor,
        .width = width,
        .most_bytes = cache_bytes < 0 ? usual : TN_MIN(cache_bytes, usual),
        .most_idle = cache_bytes != 0 ? cache_entries : 0,
    };
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->images);
    for (size_t i = 0; i < TN_COUNT(cache->secret); i++) {
        cache->secret[i] = tn_random_seed();
    }
}

static void drop_features(tn_image *image) {
    image->cache->bytes -= image->features ? tn_feature_bytes(image) : 0;
    free(image->features);
    image->features = NULL;
}

static void drop_input(tn_image *image) {
    tn_buffer_free(&image->file);
    free(image->pixels.bytes);
    image->file = (tn_buffer){0};
    image->pixels = (tn_pixels){0};
}

static void forget_idle(tn_image_cache *cache, int32_t kept) {
    tn_image *next = TAILQ_FIRST(&cache->images);
    while (next && cache->idle_count > kept) {
        tn_image *image = next;
        next = TAILQ_NEXT(image, link);
        if (image->users == 0) {
            drop_features(image);
            TAILQ_REMOVE(&cache->images, image, link);
            cache->idle_count--;
            free(image);
        }
    }
}

static void trim(tn_image_cache *cache, bool has_device) {
    for (tn_image *image = TAILQ_FIRST(&cache->images); image && cache->bytes > cache->most_bytes;
         image = TAILQ_NEXT(image, link)) {
        if (image->users == 0 ||
            (has_device && image->needed_at != cache->round && cache->bytes > TN_FEATURE_BYTES)) {
            drop_features(image);
        }
    }
    forget_idle(cache, cache->most_idle);
}

void tn_image_cache_trim(tn_image_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    trim(cache, true);
    pthread_mutex_unlock(&cache->lock);
}

void tn_image_cache_clear(tn_image_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    forget_idle(cache, 0);
    pthread_mutex_unlock(&cache->lock);
}

void tn_image_cache_free(tn_image_cache *cache) {
    forget_idle(cache, 0);
    pthread_mutex_destroy(&cache->lock);
}

bool tn_image_cache_is_in_use(tn_image_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    const bool in_use = cache->used_count > 0;
    pthread_mutex_unlock(&cache->lock);
    return in_use;
}

int64_t tn_image_cache_bytes(tn_image_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    const int64_t bytes = cache->bytes;
    pthread_mutex_unlock(&cache->lock);
    return bytes;
}

static void make_latest(tn_image *image) {
    TAILQ_REMOVE(&image->cache->images, image, link);
    TAILQ_INSERT_TAIL(&image->cache->images, image, link);
}

/* Gives the cache's image for a new one, which it takes; or NULL if it has none, unless it `adds`.
 */
static tn_image *settle(tn_image *fresh, bool adds) {
    tn_image_cache *cache = fresh->cache;
    pthread_mutex_lock(&cache->lock);
    tn_image *image = TAILQ_FIRST(&cache->images);
    while (image && (memcmp(&image->key, &fresh->key, sizeof image->key) != 0 ||
                     strcmp(image->scope, fresh->scope) != 0)) {
        image = TAILQ_NEXT(image, link);
    }
    if (!image && adds) {
        image = fresh;
        TAILQ_INSERT_TAIL(&cache->images, image, link);
        cache->used_count++;
    } else if (image && image->users == 0) {
        image->file = fresh->file;
        fresh->file = (tn_buffer){0};
        cache->idle_count--;
        cache->used_count++;
    }
    if (image) {
        image->users++;
        make_latest(image);
    }
    pthread_mutex_unlock(&cache->lock);
    return image;
}

static tine_status decode(tn_pixels *out, const tn_image *image, tine_error *error) {
    return tn_image_prepare(out, tn_buffer_str(&image->file), image->cache->processor,
                            image->key.size, error);
}

tine_status tn_image_open(tn_image **out, tn_image_cache *cache, tn_str file, tn_image_fit fit,
                          const char *scope, tine_error *error) {
    const size_t scope_bytes = strlen(scope) + 1;
    tn_image *fresh = malloc(sizeof *fresh + scope_bytes);
    if (!fresh) {
        return TN_FAIL_MEMORY(error);
    }
    const XXH128_hash_t hash =
        XXH3_128bits_withSecret(file.data, file.length, cache->secret, sizeof cache->secret);
    *fresh = (tn_image){
        .cache = cache,
        .scope = memcpy(fresh + 1, scope, scope_bytes),
        .key = {{hash.low64, hash.high64}, fit.size},
        .tokens = fit.tokens,
    };
    tn_buffer_append(&fresh->file, file);
    tine_status status = fresh->file.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
    *out = status == TINE_OK ? settle(fresh, false) : NULL;
    if (status == TINE_OK && !*out) {
        status = decode(&fresh->pixels, fresh, error);
        *out = status == TINE_OK ? settle(fresh, true) : NULL;
    }
    if (*out != fresh) {
        drop_input(fresh);
        free(fresh);
    }
    return status;
}

tn_image *tn_image_share(tn_image *image) {
    pthread_mutex_lock(&image->cache->lock);
    image->users++;
    pthread_mutex_unlock(&image->cache->lock);
    return image;
}

void tn_image_release(tn_image *image) {
    tn_image_cache *cache = image->cache;
    pthread_mutex_lock(&cache->lock);
    if (--image->users == 0) {
        drop_input(image);
        cache->used_count--;
        cache->idle_count++;
        trim(cache, false);
    }
    pthread_mutex_unlock(&cache->lock);
}

tine_status tn_image_take_pixels(tn_pixels *out, tn_image *image, tine_error *error) {
    *out = image->pixels;
    image->pixels = (tn_pixels){0};
    return out->bytes ? TINE_OK : decode(out, image, error);
}

void tn_image_give_features(tn_image *image, float *features) {
    pthread_mutex_lock(&image->cache->lock);
    image->features = features;
    image->cache->bytes += tn_feature_bytes(image);
    make_latest(image);
    pthread_mutex_unlock(&image->cache->lock);
}
