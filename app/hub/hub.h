/* Models from the Hugging Face Hub, kept in the cache that huggingface_hub uses. */
#ifndef TN_HUB_H
#define TN_HUB_H

#include "base/file.h"
#include "base/memory.h"

/* Whether `text` reads as org/name, perhaps with :TAG and then perhaps with @revision. */
bool tn_hub_is_name(const char *text);

typedef enum tn_hub_part {
    TN_HUB_CONFIG = 1,
    TN_HUB_TOKENIZER = 2, /* with the chat templates */
    TN_HUB_WEIGHTS = 4,   /* with generation_config.json */
    TN_HUB_EVERYTHING = 7
} tn_hub_part;

typedef struct tn_hub_request {
    const char *name;
    tn_hub_part parts;
    bool refresh; /* ask for the revision's newest commit even if an older one is cached */
    /* May refuse the model once its small files are in `folder`, before any weights are
     * downloaded. May be NULL. */
    tine_status (*approve)(const char *folder, void *user, tine_error *error);
    void (*on_progress)(const char *file, int64_t done, int64_t total, void *user);
    tine_warning_fn on_note;
    void *user;
} tn_hub_request;

/* Gives the cache's folder for one commit, after downloading what it lacks of the parts; or, of a
 * GGUF model, the first file. That has all the parts, and is downloaded only for its weights. */
tine_status tn_hub_fetch(tn_path *out, const tn_hub_request *request, tine_error *error);

/* Whether a folder holds model.safetensors, or an index and all the shards that it names. */
bool tn_hub_has_weights(const char *folder);

typedef struct tn_hub_model {
    const char *name;
    const char *folder; /* or a GGUF model's first file */
    int64_t bytes;
    bool has_weights;
} tn_hub_model;

/* The cached models, sorted by name. They live in `arena`. */
tine_status tn_hub_list(const tn_hub_model **out, size_t *count, tn_arena *arena,
                        tine_error *error);

/* Deletes a model's cache folder, or with a tag only that GGUF model. It follows no links but
 * those from a snapshot to the folder's own blobs. */
tine_status tn_hub_remove(const char *name, tine_error *error);

#endif
