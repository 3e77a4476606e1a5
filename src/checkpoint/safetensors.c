/* Reads safetensors files: an 8-byte length, a JSON header that long, then the tensors' bytes. */
#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000, /* the format's own limit */
    MAX_SHARDS = 4096,
};

static tn_format format_named(const char *name) {
    static const char *const names[] = {[TN_F32] = "F32", [TN_F16] = "F16", [TN_BF16] = "BF16"};
    for (int format = 0; format < TN_FLOAT_FORMAT_COUNT; format++) {
        if (strcmp(name, names[format]) == 0) {
            return (tn_format)format;
        }
    }
    return TN_NO_FORMAT;
}

static bool read_sizes(int64_t *out, const tn_json *array, uint32_t fewest, uint32_t most) {
    bool valid = tn_json_is(array, TN_JSON_ARRAY) && array->count >= fewest && array->count <= most;
    for (uint32_t i = 0; valid && i < array->count; i++) {
        valid = array->items[i].kind == TN_JSON_INTEGER && array->items[i].integer >= 0;
        out[i] = valid ? array->items[i].integer : 0;
    }
    return valid;
}

static tine_status read_entry(tn_tensor *tensor, const tn_json *entry, tn_str data,
                              tine_error *error) {
    const tn_json *type = tn_json_get(entry, "dtype");
    const tn_json *shape = tn_json_get(entry, "shape");
    int64_t offsets[2] = {0};
    if (!tn_json_is(type, TN_JSON_STRING)) {
        return TN_FAIL(error, TINE_BAD_FILE, "dtype must be a string");
    }
    if (!read_sizes(tensor->shape, shape, 0, TN_MAX_RANK)) {
        return TN_FAIL(error, TINE_BAD_FILE, "shape must be at most %d sizes", TN_MAX_RANK);
    }
    if (!read_sizes(offsets, tn_json_get(entry, "data_offsets"), 2, 2) || offsets[1] < offsets[0]) {
        return TN_FAIL(error, TINE_BAD_FILE, "data_offsets must be a start and an end");
    }
    tensor->stored_type = type->string.data;
    tensor->format = format_named(type->string.data);
    tensor->rank = (int32_t)shape->count;
    const int32_t item_bytes = tn_tensor_item_bytes(tensor);
    int64_t needed = item_bytes;
    for (int32_t i = 0; i < tensor->rank; i++) {
        if (__builtin_mul_overflow(needed, tensor->shape[i], &needed)) {
            return TN_FAIL(error, TINE_BAD_FILE, "its shape overflows");
        }
    }
    if (item_bytes && needed != offsets[1] - offsets[0]) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "its shape needs %" PRId64 " bytes, but data_offsets span %" PRId64, needed,
                       offsets[1] - offsets[0]);
    }
    if ((uint64_t)offsets[1] > data.length) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "it ends %" PRIu64 " bytes past the end of the file, which is cut short",
                       (uint64_t)offsets[1] - data.length);
    }
    tensor->bytes = (tn_str){data.data + offsets[0], (size_t)(offsets[1] - offsets[0])};
    return TINE_OK;
}

static int by_place(const void *left, const void *right) {
    const tn_str a = ((const tn_tensor *)left)->bytes;
    const tn_str b = ((const tn_tensor *)right)->bytes;
    return a.data != b.data ? (a.data > b.data) - (a.data < b.data)
                            : (a.length > b.length) - (a.length < b.length);
}

/* The format has the tensors fill the data exactly, so a gap or an overlap is damage. */
static tine_status check_coverage(tn_tensor *items, size_t count, tn_str data, tine_error *error) {
    qsort(items, count, sizeof *items, by_place);
    const char *next = data.data;
    for (size_t i = 0; i < count; i++) {
        if (items[i].bytes.data != next) {
            return TN_FAIL(error, TINE_BAD_FILE, "tensor %s: data_offsets %s", items[i].name,
                           items[i].bytes.data < next ? "overlap another tensor's"
                                                      : "leave a gap before it");
        }
        next += items[i].bytes.length;
    }
    if (next != data.data + data.length) {
        return TN_FAIL(error, TINE_BAD_FILE, "%td bytes at the end belong to no tensor",
                       data.data + data.length - next);
    }
    return TINE_OK;
}

static tine_status read_header(const tn_json **header, tn_str *data, tn_arena *arena, tn_str file,
                               tine_error *error) {
    if (file.length < LENGTH_BYTES) {
        return TN_FAIL(error, TINE_BAD_FILE, "%zu bytes are too few: the file is cut short",
                       file.length);
    }
    uint64_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++) {
        length |= (uint64_t)(unsigned char)file.data[i] << 8 * i;
    }
    if (length > MAX_HEADER_BYTES || length > file.length - LENGTH_BYTES) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "the header claims %" PRIu64 " bytes of the file's %zu: the file is cut "
                       "short, or is not safetensors",
                       length, file.length);
    }
    const tine_status status =
        tn_json_parse(header, arena, (tn_str){file.data + LENGTH_BYTES, length}, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "header");
        return status;
    }
    if ((*header)->kind != TN_JSON_OBJECT) {
        return TN_FAIL(error, TINE_BAD_FILE, "the header must be a JSON object");
    }
    *data = tn_str_after(file, LENGTH_BYTES + length);
    return TINE_OK;
}

static tine_status read_tensors(tn_tensors *tensors, tn_str file, const char *path,
                                tine_error *error) {
    const tn_json *header = NULL;
    tn_str data;
    TN_TRY(read_header(&header, &data, &tensors->arena, file, error));
    const size_t first = tensors->count;
    const char *kept_path = tn_arena_copy(&tensors->arena, path, strlen(path));
    if (!kept_path || !TN_RESERVE(tensors->items, tensors->capacity, first + header->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    for (uint32_t i = 0; i < header->count; i++) {
        if (tn_str_is(header->keys[i], "__metadata__")) {
            continue;
        }
        tn_tensor tensor = {.name = header->keys[i].data, .file = kept_path};
        if (read_entry(&tensor, &header->items[i], data, error) != TINE_OK) {
            tn_error_prefix(error, "tensor %.200s", tensor.name);
            return TINE_BAD_FILE;
        }
        tensors->items[tensors->count++] = tensor;
    }
    return check_coverage(tensors->items + first, tensors->count - first, data, error);
}

static tine_status add_file(tn_tensors *tensors, const char *folder, const char *name,
                            tine_error *error) {
    tn_path path;
    tn_str file;
    TN_TRY(tn_path_join(&path, folder, name, error));
    TN_TRY(tn_tensors_map(&file, tensors, path.text, error));
    const tine_status status = read_tensors(tensors, file, path.text, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", path.text);
    }
    return status;
}

static tine_status add_shards(tn_tensors *tensors, const char *folder, const char *index_path,
                              const tn_json *map, tine_error *error) {
    const char **shards = tn_arena_alloc(&tensors->arena, MAX_SHARDS, sizeof *shards);
    if (!shards) {
        return TN_FAIL_MEMORY(error);
    }
    size_t shard_count = 0;
    for (uint32_t i = 0; i < map->count; i++) {
        const char *name = map->items[i].kind == TN_JSON_STRING ? map->items[i].string.data : "";
        if (name[0] == '\0' || strpbrk(name, "/\\")) {
            return TN_FAIL(error, TINE_BAD_FILE,
                           "%s: weight_map sends %.200s to \"%.200s\", which is not the name of a "
                           "file beside the index",
                           index_path, map->keys[i].data, name);
        }
        size_t known = shard_count;
        while (known > 0 && strcmp(shards[known - 1], name) != 0) {
            known--;
        }
        if (known == 0 && shard_count == MAX_SHARDS) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: weight_map names more than %d files",
                           index_path, MAX_SHARDS);
        }
        if (known == 0) {
            shards[shard_count++] = name;
            TN_TRY(add_file(tensors, folder, name, error));
        }
    }
    return TINE_OK;
}

static tine_status open_index(tn_tensors *tensors, const char *folder, const char *index_path,
                              tine_error *error) {
    const tn_json *index = NULL;
    TN_TRY(tn_json_load(&index, &tensors->arena, index_path, error));
    const tn_json *map = tn_json_get(index, "weight_map");
    if (!tn_json_is(map, TN_JSON_OBJECT) || map->count == 0) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s: weight_map must be an object that names tensors",
                       index_path);
    }
    TN_TRY(add_shards(tensors, folder, index_path, map, error));
    TN_TRY(tn_tensors_sort(tensors, error));
    for (uint32_t i = 0; i < map->count; i++) {
        if (!tn_tensors_find(tensors, map->keys[i].data)) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: tensor %.200s is missing from %.200s",
                           index_path, map->keys[i].data, map->items[i].string.data);
        }
    }
    return TINE_OK;
}

tine_status tn_safetensors_open(tn_tensors *tensors, const char *folder, tine_error *error) {
    tn_path path;
    TN_TRY(tn_path_join(&path, folder, "model.safetensors", error));
    if (tn_path_exists(path.text)) {
        TN_TRY(add_file(tensors, folder, "model.safetensors", error));
        return tn_tensors_sort(tensors, error);
    }
    TN_TRY(tn_path_join(&path, folder, "model.safetensors.index.json", error));
    return tn_path_exists(path.text) ? open_index(tensors, folder, path.text, error) : TINE_OK;
}

tine_status tn_safetensors_add_part(tn_tensors *tensors, const char *folder, const char *prefix,
                                    tine_error *error) {
    const size_t first = tensors->count;
    TN_TRY(add_file(tensors, folder, "model.safetensors", error));
    for (tn_tensor *tensor = tensors->items + first; tensor < tensors->items + tensors->count;
         tensor++) {
        const size_t size = strlen(prefix) + strlen(tensor->name) + 1;
        char *name = tn_arena_alloc(&tensors->arena, size, 1);
        if (!name) {
            return TN_FAIL_MEMORY(error);
        }
        snprintf(name, size, "%s%s", prefix, tensor->name);
        tensor->name = name;
    }
    return tn_tensors_sort(tensors, error);
}
