/* Opens a GGUF file, or all the files of a split set. */
#include "checkpoint/gguf/gguf.h"

#include <stdlib.h>

#include "base/gguf_name.h"
#include "checkpoint/gguf/model.h"

/* Gives the number of tensors in the whole set, or -1 if the file does not say. */
static int32_t check_split(tn_gguf_model *model, const tn_gguf_header *header, int32_t index,
                           int32_t count) {
    const tn_fields split = tn_gguf_fields(header, "split.", model->arena, &model->failure);
    const int32_t stated = tn_field_integer(&split, "count", 1, 0, INT32_MAX);
    if (TN_MAX(stated, 1) != count) {
        tn_field_fail(&split, TINE_BAD_FILE, "count",
                      "is %d, but the file's name makes it %d; split files are named "
                      "NAME-00001-of-%05d.gguf and so on",
                      stated, count, stated);
    }
    const int32_t number = tn_field_integer(&split, "no", 0, 0, INT32_MAX);
    if (number != index) {
        tn_field_fail(&split, TINE_BAD_FILE, "no", "is %d, but the file's name makes it %d", number,
                      index);
    }
    return tn_field_integer(&split, "tensors.count", -1, 0, INT32_MAX);
}

static tine_status read_files(tn_gguf_model *model, tn_tensors *tensors, tn_gguf_name name) {
    tine_error *error = &model->failure;
    int32_t stated = -1;
    for (int32_t index = 0; index < name.count; index++) {
        const tn_path sibling = tn_gguf_sibling(name, index + 1);
        const char *path = tn_arena_copy(&tensors->arena, sibling.text, strlen(sibling.text));
        if (!path) {
            return TN_FAIL_MEMORY(error);
        }
        tn_str file;
        tn_gguf_header header;
        TN_TRY(tn_tensors_map(&file, tensors, path, error));
        TN_TRY(tn_gguf_header_read(&header, file, path, error));
        stated = check_split(model, &header, index, name.count);
        TN_TRY(error->status);
        TN_TRY(tn_gguf_list_tensors(&model->tensors, &header, model->arena, error));
        model->header = index == 0 ? header : model->header;
    }
    if (stated >= 0 && (size_t)stated != model->tensors.count) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: split.tensors.count is %d, but the files hold %zu tensors",
                       model->header.path, stated, model->tensors.count);
    }
    return tn_gguf_sort(&model->tensors, error);
}

static tine_status translate(const tn_json **config, tn_tensors *tensors, tn_gguf_model *model,
                             tn_arena *arena) {
    tine_error *error = &model->failure;
    tn_gguf_write_config(model);
    tn_file_release(model->header.file.data, model->header.tensors_at);
    TN_TRY(error->status);
    if (model->config.failed) {
        return TN_FAIL_MEMORY(error);
    }
    if (tn_json_parse(config, arena, tn_buffer_str(&model->config), error) != TINE_OK) {
        tn_error_prefix(error, "%s: the config in its metadata", model->header.path);
        return error->status;
    }
    return tn_gguf_present(tensors, model, error);
}

tine_status tn_gguf_open(const tn_json **config, tn_tensors *tensors, const char *path,
                         tn_arena *arena, tine_error *error) {
    tn_arena scratch = {0};
    tn_gguf_model model = {.arena = &scratch};
    tine_status status = read_files(&model, tensors, tn_gguf_name_of(path));
    if (status == TINE_OK) {
        status = translate(config, tensors, &model, arena);
    }
    free(model.tensors.items);
    tn_buffer_free(&model.config);
    tn_arena_free(&scratch);
    return status == TINE_OK ? TINE_OK : TN_FAIL(error, status, "%s", model.failure.message);
}
