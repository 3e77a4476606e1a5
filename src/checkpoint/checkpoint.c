/* Finds a checkpoint's files, and refuses containers that Tine does not read. */
#include "checkpoint/checkpoint.h"

#include <dirent.h>

#include "base/gguf_name.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/safetensors.h"

/* Otherwise a folder with weights of another kind would pass for one with none. */
static tine_status refuse_other_weights(const char *folder, const char *const *endings,
                                        tine_error *error) {
    DIR *listing = opendir(folder);
    tine_status status = TINE_OK;
    for (const struct dirent *entry; listing && status == TINE_OK && (entry = readdir(listing));) {
        for (size_t i = 0; endings[i]; i++) {
            if (tn_str_ends_with(tn_str_of(entry->d_name), tn_str_of(endings[i]))) {
                status = TN_FAIL(error, TINE_UNSUPPORTED,
                                 "%s has %s, but Tine needs model.safetensors, or shards with "
                                 "their model.safetensors.index.json, or the path of a .gguf file",
                                 folder, entry->d_name);
            }
        }
    }
    if (listing) {
        closedir(listing);
    }
    return status;
}

static tine_status add_stage_weights(tn_checkpoint *checkpoint, tine_error *error) {
    const tn_pipeline *pipeline = &checkpoint->pipeline;
    for (const tn_pipeline_stage *stage = pipeline->stages;
         stage < pipeline->stages + pipeline->count; stage++) {
        if (stage->kind == TN_STAGE_DENSE) {
            TN_TRY(
                tn_safetensors_add_part(&checkpoint->tensors, stage->folder, stage->prefix, error));
        }
    }
    return TINE_OK;
}

static tine_status open_folder(tn_checkpoint *checkpoint, const char *folder, tine_error *error) {
    tn_arena *arena = &checkpoint->arena;
    checkpoint->folder = tn_arena_copy(arena, folder, strlen(folder));
    if (!checkpoint->folder) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_pipeline_read(&checkpoint->pipeline, arena, checkpoint->folder, error));
    if (checkpoint->pipeline.count > 0) { /* the oldest pipelines give the transformer a folder */
        folder = checkpoint->folder = checkpoint->pipeline.stages[0].folder;
    }
    const char *generation_name = "generation_config.json";
    TN_TRY(tn_path_join(&checkpoint->config_path, folder, "config.json", error));
    TN_TRY(tn_path_join(&checkpoint->generation_path, folder, generation_name, error));
    if (!tn_path_exists(checkpoint->config_path.text)) {
        TN_TRY(refuse_other_weights(folder, (const char *[]){".gguf", NULL}, error));
    }
    TN_TRY(tn_json_load(&checkpoint->config, arena, checkpoint->config_path.text, error));
    TN_TRY(tn_json_load_optional(&checkpoint->generation, arena, folder, generation_name, error));
    TN_TRY(tn_safetensors_open(&checkpoint->tensors, folder, error));
    checkpoint->has_weights = checkpoint->tensors.mapping_count > 0;
    static const char *const endings[] = {".safetensors", ".gguf", "pytorch_model.bin",
                                          "pytorch_model.bin.index.json", NULL};
    return checkpoint->has_weights ? add_stage_weights(checkpoint, error)
                                   : refuse_other_weights(folder, endings, error);
}

static tine_status open_gguf(tn_checkpoint *checkpoint, const char *path, tine_error *error) {
    checkpoint->folder = tn_arena_copy(&checkpoint->arena, path, strlen(path));
    if (!checkpoint->folder) {
        return TN_FAIL_MEMORY(error);
    }
    checkpoint->has_weights = true;
    strncat(checkpoint->config_path.text, path, sizeof checkpoint->config_path.text - 1);
    return tn_gguf_open(&checkpoint->config, &checkpoint->tensors, path, &checkpoint->arena, error);
}

/* A config.json stands for its folder without the weights, so the modules there decide its task. */
static tine_status read_pipeline_beside(tn_checkpoint *checkpoint, const char *config,
                                        tine_error *error) {
    const char *slash = strrchr(config, '/');
    if (strcmp(slash ? slash + 1 : config, "config.json") != 0) {
        return TINE_OK;
    }
    const char *folder = slash ? tn_arena_copy(&checkpoint->arena, config, slash - config) : ".";
    return folder ? tn_pipeline_read(&checkpoint->pipeline, &checkpoint->arena, folder, error)
                  : TN_FAIL_MEMORY(error);
}

tine_status tn_checkpoint_open(tn_checkpoint *checkpoint, const char *path, tine_error *error) {
    if (tn_path_is_folder(path)) {
        return open_folder(checkpoint, path, error);
    }
    if (tn_is_gguf_name(path)) {
        return open_gguf(checkpoint, path, error);
    }
    if (tn_path_exists(path) && !tn_str_ends_with(tn_str_of(path), tn_str_of(".json"))) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s is neither a checkpoint's folder, its config.json nor a .gguf file",
                       path);
    }
    TN_TRY(tn_json_load(&checkpoint->config, &checkpoint->arena, path, error));
    strncat(checkpoint->config_path.text, path, sizeof checkpoint->config_path.text - 1);
    return read_pipeline_beside(checkpoint, path, error);
}

void tn_checkpoint_close(tn_checkpoint *checkpoint) {
    tn_tensors_free(&checkpoint->tensors);
    tn_arena_free(&checkpoint->arena);
}

tn_fields tn_checkpoint_fields(const tn_checkpoint *checkpoint, tine_error *failure) {
    return (tn_fields){checkpoint->config, checkpoint->config_path.text, "", failure};
}

tn_fields tn_checkpoint_text_fields(const tn_checkpoint *checkpoint, tine_error *failure) {
    const tn_fields top = tn_checkpoint_fields(checkpoint, failure);
    return tn_field_is_set(&top, "text_config") ? tn_field_object(&top, "text_config") : top;
}

tn_fields tn_checkpoint_side_fields(tn_checkpoint *checkpoint, const char *folder, const char *name,
                                    tine_error *failure) {
    tn_fields side = {.file = name, .failure = failure};
    tn_path path;
    if (!folder || failure->status != TINE_OK ||
        tn_path_join(&path, folder, name, failure) != TINE_OK) {
        return side;
    }
    const char *kept = tn_arena_copy(&checkpoint->arena, path.text, strlen(path.text));
    const tn_json *object = NULL;
    if (!kept) {
        (void)TN_FAIL_MEMORY(failure);
    } else if (tn_json_load_optional(&object, &checkpoint->arena, folder, name, failure) ==
               TINE_OK) {
        side.file = kept;
        side.object = object;
    }
    return side;
}
