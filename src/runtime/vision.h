/* A model's images: how it takes them, and the tower that makes their features.
 *
 * The tower has an engine and a tuner of its own. It takes no memory until the first image, and
 * then only as much as the largest so far calls for. The memory plan leaves it that room. */
#ifndef TN_RUNTIME_VISION_H
#define TN_RUNTIME_VISION_H

#include "image/patches.h"
#include "runtime/image_cache.h"
#include "runtime/placement.h"
#include "runtime/prompt_images.h"
#include "tune/tuner.h"

/* The engine is made ready for this many at least, if any image may have so many. */
#define TN_ORDINARY_PATCHES 4096

/* One image on its way through the tower. */
typedef struct tn_tower_run {
    tn_image *image; /* or NULL */
    tn_arena arena;
    tn_step step;
    int32_t next_op;
} tn_tower_run;

/* Start from {0}, and free it after a failure too. */
typedef struct tn_vision {
    tn_tower tower;
    tn_image_rules rules;

    /* The rest holds only if the rules let images in. */
    const tn_backend *backend;
    bool shares_device;  /* with the text model, or with the card's part of it */
    int32_t most_tokens; /* of an image that both the processor and the context allow */
    char shortfall[256]; /* what lack of memory has cost it, to be said at the first image; or "" */

    /* These are set when the model is loaded, and change only on the thread that has the device. */
    bool started;
    tine_load_options options;
    tn_path profile_folder;
    tn_listener listener;
    tn_image_cache cache;
    tn_engine engine;
    tn_tuner *tuner;
    int64_t held_bytes;  /* by the engine */
    double turn_seconds; /* after which a run gives way, where it can */
    tn_tower_run run;
} tn_vision;

static inline bool tn_takes_images(const tn_vision *vision) {
    return vision->rules.unavailable.status == TINE_OK;
}

/* Gives the tower for tn_architecture_build to fill in. */
tn_tower *tn_vision_begin(tn_vision *vision);

/* Reads the processor, and finds the tower room beside a text model that is placed already. It
 * may plan that model's memory again, but never so that it ceases to fit. With `assumes`, a config
 * that has neither weights nor a processor beside it is taken to have its family's usual one. */
tine_status tn_vision_plan(tn_vision *vision, tn_placement *placement, tn_engine *engine,
                           const tn_placing *job, const tn_checkpoint *checkpoint, bool assumes,
                           tine_error *error);

/* For a step of an image of so many tokens. */
tn_limits tn_tower_limits(const tn_tower *tower, int32_t tokens);

/* Readies a planned vision for requests. */
void tn_vision_start(tn_vision *vision, const tine_load_options *options, int32_t threads);
void tn_vision_free(tn_vision *vision);

/* The rest is for the thread that has the device, with no step in flight. */

/* Works on the image's features, in place of any other's. On a back end that computes on the
 * caller's thread it returns within a moment, done or not, so that other requests get their steps
 * and a cancel is heard. A failure leaves the text model sound. */
tine_status tn_vision_advance(tn_vision *vision, tn_image *image, tine_error *error);

/* Lets go of the image that is on its way, if there is one. */
void tn_vision_abandon(tn_vision *vision);

/* Measures every key of the tower at an ordinary image's size. */
tine_status tn_vision_tune(tn_vision *vision, const tn_listener *progress, tine_error *error);

#endif
