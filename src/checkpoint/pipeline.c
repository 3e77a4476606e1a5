/* Reads modules.json, and refuses the modules and orders that Tine does not run. */
#include "checkpoint/pipeline.h"

#include <stdio.h>

#include "base/file.h"

/* The package has moved its classes about, so only their own names count. */
static tn_stage_kind read_kind(const tn_fields *module) {
    static const char *const names[] = {
        [TN_STAGE_TRANSFORMER] = "Transformer", [TN_STAGE_POOLING] = "Pooling",
        [TN_STAGE_LOGIT_SCORE] = "LogitScore",  [TN_STAGE_DENSE] = "Dense",
        [TN_STAGE_NORMALIZE] = "Normalize",
    };
    const char *type = tn_field_string(module, "type", NULL);
    const bool is_own = tn_str_starts_with(tn_str_of(type), tn_str_of("sentence_transformers."));
    for (size_t kind = 0; is_own && kind < TN_COUNT(names); kind++) {
        if (strcmp(strrchr(type, '.') + 1, names[kind]) == 0) {
            return (tn_stage_kind)kind;
        }
    }
    tn_field_fail(module, TINE_UNSUPPORTED, "type",
                  "\"%.200s\" is not a supported module; those are sentence-transformers' "
                  "Transformer, Pooling, Dense, Normalize and LogitScore",
                  type);
    return TN_STAGE_TRANSFORMER;
}

static const char *joined(tn_arena *arena, const char *folder, const char *name,
                          tine_error *failure) {
    const size_t size = strlen(folder) + strlen(name) + 2;
    char *path = tn_arena_alloc(arena, size, 1);
    if (!path) {
        (void)TN_FAIL_MEMORY(failure);
        return "";
    }
    snprintf(path, size, "%s/%s", folder, name);
    return path;
}

static tn_pipeline_stage read_stage(const tn_fields *module, uint32_t index, tn_arena *arena,
                                    const char *folder) {
    const tn_stage_kind kind = read_kind(module);
    const bool in_place = index == 0   ? kind == TN_STAGE_TRANSFORMER
                          : index == 1 ? kind == TN_STAGE_POOLING || kind == TN_STAGE_LOGIT_SCORE
                                       : kind == TN_STAGE_DENSE || kind == TN_STAGE_NORMALIZE;
    if (!in_place) {
        tn_field_fail(module, TINE_UNSUPPORTED, "type",
                      "\"%.200s\" is out of place: the order is Transformer, then Pooling or "
                      "LogitScore, then any Dense and Normalize",
                      tn_field_string(module, "type", ""));
    }
    const char *path = tn_field_string(module, "path", "");
    const bool needs_folder = kind != TN_STAGE_TRANSFORMER && kind != TN_STAGE_NORMALIZE;
    if (strpbrk(path, "/\\") || strcmp(path, "..") == 0 || strlen(path) > 64 ||
        (needs_folder && !path[0])) {
        tn_field_fail(module, TINE_BAD_FILE, "path",
                      "is \"%.200s\", which is not the short name of a folder beside the file",
                      path);
    }
    return (tn_pipeline_stage){kind,
                               path[0] ? joined(arena, folder, path, module->failure) : folder,
                               joined(arena, path, "", module->failure)};
}

static tine_status parse_list(const tn_json **out, tn_arena *arena, const char *path,
                              tine_error *error) {
    tn_str text;
    TN_TRY(tn_file_map(&text, path, error));
    tine_status status = tn_json_parse(out, arena, tn_utf8_skip_mark(text), error);
    tn_file_unmap(&text);
    if (status == TINE_OK &&
        ((*out)->kind != TN_JSON_ARRAY || (*out)->count == 0 || (*out)->count > TN_MAX_STAGES)) {
        status = TN_FAIL(error, TINE_BAD_FILE, "it must list 1 to %d modules", TN_MAX_STAGES);
    }
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", path);
    }
    return status;
}

tine_status tn_pipeline_read(tn_pipeline *out, tn_arena *arena, const char *folder,
                             tine_error *error) {
    tine_error failure = {0};
    *out = (tn_pipeline){folder, .file = joined(arena, folder, "modules.json", &failure)};
    const tn_json *list = &(const tn_json){0};
    if (tn_path_exists(out->file)) {
        TN_TRY(parse_list(&list, arena, out->file, error));
    }
    for (uint32_t i = 0; i < list->count; i++) {
        const tn_json *item = &list->items[i];
        tn_fields module = {item->kind == TN_JSON_OBJECT ? item : NULL, out->file, "", &failure};
        snprintf(module.prefix, sizeof module.prefix, "[%u].", i);
        out->stages[out->count++] = read_stage(&module, i, arena, folder);
    }
    return failure.status == TINE_OK ? TINE_OK
                                     : TN_FAIL(error, failure.status, "%s", failure.message);
}
