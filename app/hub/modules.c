/* Reads modules.json and config.json just far enough to choose files. */
#include "hub/modules.h"

#include "hub/cache.h"

static tn_str string_member(const tn_json *object, const char *key) {
    const tn_json *value = tn_json_get(object, key);
    return tn_json_is(value, TN_JSON_STRING) ? value->string : tn_str_of("");
}

const tn_json *tn_modules_read(tn_arena *arena, const char *snapshot) {
    tn_path path;
    tn_str text;
    const tn_json *modules = NULL;
    if (tn_path_join(&path, snapshot, "modules.json", NULL) != TINE_OK ||
        tn_file_map(&text, path.text, NULL) != TINE_OK) {
        return NULL;
    }
    const bool parsed = tn_json_parse(&modules, arena, tn_utf8_skip_mark(text), NULL) == TINE_OK;
    tn_file_unmap(&text);
    return parsed && modules->kind == TN_JSON_ARRAY ? modules : NULL;
}

bool tn_modules_hold(const tn_json *modules, const char *path) {
    const char *slash = strrchr(path, '/');
    for (uint32_t i = 0; slash && modules && i < modules->count; i++) {
        const tn_str folder = string_member(&modules->items[i], "path");
        if (tn_str_equal(folder, (tn_str){path, (size_t)(slash - path)})) {
            return true;
        }
    }
    return false;
}

bool tn_modules_are_cached(const tn_json *modules, const char *snapshot) {
    for (uint32_t i = 0; modules && i < modules->count; i++) {
        const tn_str name = string_member(&modules->items[i], "path");
        const tn_str type = string_member(&modules->items[i], "type");
        tn_path folder;
        if (!tn_hub_is_inner_path(name.data) || tn_str_ends_with(type, tn_str_of("Normalize")) ||
            tn_path_join(&folder, snapshot, name.data, NULL) != TINE_OK) {
            continue;
        }
        if (tn_cache_file_size(folder.text, "config.json") < 0 ||
            (tn_str_ends_with(type, tn_str_of("Dense")) &&
             tn_cache_file_size(folder.text, TN_HUB_SINGLE_FILE) < 0)) {
            return false;
        }
    }
    return true;
}

bool tn_config_may_have_modules(const tn_json *config) {
    const tn_json *names = tn_json_get(config, "architectures");
    if (!tn_json_is(names, TN_JSON_ARRAY) || names->count == 0 ||
        names->items[0].kind != TN_JSON_STRING) {
        return true;
    }
    const char *name = names->items[0].string.data;
    const bool generates = strstr(name, "ForCausalLM") || strstr(name, "LMHeadModel") ||
                           strstr(name, "ForConditionalGeneration");
    /* Qwen3's embedders and rerankers keep the generator's name. */
    return !generates || strcmp(name, "Qwen3ForCausalLM") == 0;
}

bool tn_config_has_vision(const tn_json *config) {
    return tn_json_get(config, "vision_config") != NULL;
}
