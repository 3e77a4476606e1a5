/* Picks the container that a config names. */
#include "checkpoint/scheme.h"

#include <stdio.h>

#include "checkpoint/import/importer.h"

static const tn_container *const containers[] = {
    &tn_awq_container,      &tn_gptq_container,         &tn_compressed_container, &tn_fp8_container,
    &tn_modelopt_container, &tn_bitsandbytes_container, &tn_mxfp4_container,
};

static const tn_container *container_of(const tn_fields *config, const char *key) {
    const tn_fields fields = tn_field_object(config, key);
    const char *unnamed = tn_field_is_set(&fields, "quant_algo") ? "modelopt" : NULL;
    if (!unnamed && !tn_field_is_set(&fields, "quant_method") && tn_field_is_set(&fields, "bits")) {
        return &tn_mlx_container;
    }
    const char *method = tn_field_string(&fields, "quant_method", unnamed);
    for (size_t i = 0; i < TN_COUNT(containers); i++) {
        if (tn_is_among(method, containers[i]->method)) {
            return containers[i];
        }
    }
    tn_field_fail(config, TINE_UNSUPPORTED, key,
                  "\"%.100s\" is not supported; those that are: MLX's, awq, gptq, "
                  "compressed-tensors, fp8, modelopt, bitsandbytes and mxfp4",
                  method);
    return NULL;
}

static tn_scheme scheme_in_config(const tn_checkpoint *checkpoint, tine_error *failure) {
    /* MLX's key comes first, since it may leave behind that of the model which it converted. */
    static const char *const keys[] = {"quantization", "quantization_config", "compression_config"};
    const tn_fields configs[] = {tn_checkpoint_fields(checkpoint, failure),
                                 tn_checkpoint_text_fields(checkpoint, failure)};
    for (const tn_fields *config = configs; config < configs + TN_COUNT(configs); config++) {
        for (size_t i = 0; i < TN_COUNT(keys); i++) {
            if (tn_field_is_set(config, keys[i])) {
                return (tn_scheme){container_of(config, keys[i]),
                                   .fields = tn_field_object(config, keys[i])};
            }
        }
    }
    return (tn_scheme){.fields.failure = failure};
}

/* A file beside config.json, if there is one. A config of another name has no such files. */
static tn_fields side_file(tn_checkpoint *checkpoint, const char *name, tine_error *failure) {
    tn_fields side = {.failure = failure};
    const char *config = checkpoint->config_path.text;
    const char *slash = strrchr(config, '/');
    const int folder_length = slash ? (int)(slash + 1 - config) : 0;
    if (failure->status != TINE_OK || strcmp(config + folder_length, "config.json") != 0) {
        return side;
    }
    const size_t size = folder_length + strlen(name) + 1;
    char *path = tn_arena_alloc(&checkpoint->arena, size, 1);
    if (!path) {
        (void)TN_FAIL_MEMORY(failure);
        return side;
    }
    snprintf(path, size, "%.*s%s", folder_length, config, name);
    side.file = path;
    if (tn_path_exists(path) &&
        tn_json_load(&side.object, &checkpoint->arena, path, failure) == TINE_OK &&
        side.object->kind != TN_JSON_OBJECT) {
        (void)TN_FAIL(failure, TINE_BAD_FILE, "%s must hold a JSON object", path);
    }
    side.object = failure->status == TINE_OK ? side.object : NULL;
    return side;
}

static tn_scheme scheme_beside_config(tn_checkpoint *checkpoint, tine_error *failure) {
    const tn_fields modelopt = side_file(checkpoint, "hf_quant_config.json", failure);
    if (modelopt.object) {
        const bool nested = tn_field_is_set(&modelopt, "quantization");
        return (tn_scheme){&tn_modelopt_container,
                           .fields =
                               nested ? tn_field_object(&modelopt, "quantization") : modelopt};
    }
    const tn_fields gptq = side_file(checkpoint, "quantize_config.json", failure);
    if (!gptq.object) {
        return (tn_scheme){.fields.failure = failure};
    }
    const char *method = tn_field_among(&gptq, "quant_method", "gptq", "gptq, awq");
    return (tn_scheme){tn_is_among(method, "awq") ? &tn_awq_container : &tn_gptq_container,
                       .fields = gptq};
}

tn_scheme tn_scheme_read(tn_checkpoint *checkpoint, tine_error *failure) {
    tn_scheme scheme = scheme_in_config(checkpoint, failure);
    if (!scheme.container) {
        scheme = scheme_beside_config(checkpoint, failure);
    }
    if (scheme.container && scheme.container->check) {
        scheme.container->check(&scheme.fields);
    }
    scheme.is_mxfp4 = scheme.container == &tn_mxfp4_container;
    return scheme;
}

/* Otherwise the error would be that a float weight is missing. */
static void refuse_unexplained_codes(const tn_tensors *tensors, tine_error *failure) {
    for (const tn_tensor *tensor = tensors->items; tensor < tensors->items + tensors->count;
         tensor++) {
        const char *dot = strrchr(tensor->name, '.');
        if (!tensor->accounted_for && dot && tn_is_among(dot + 1, "qweight, weight_packed")) {
            (void)TN_FAIL(failure, TINE_BAD_FILE,
                          "%s: tensor %.200s is quantised, but the config has no "
                          "quantization_config that explains it",
                          tensor->file, tensor->name);
            return;
        }
    }
}

void tn_scheme_import(const tn_scheme *scheme, tn_tensors *tensors) {
    tine_error *failure = scheme->fields.failure;
    if (scheme->container && failure->status == TINE_OK) {
        tn_import_all(tensors, scheme->container, &scheme->fields);
    }
    if (failure->status == TINE_OK) {
        tn_undo_mlx_conventions(tensors, failure);
    }
    if (!scheme->container && failure->status == TINE_OK) {
        refuse_unexplained_codes(tensors, failure);
    }
}

tn_format tn_scheme_format(const tn_scheme *scheme, tn_module module) {
    const bool possible =
        scheme->container && module.role != TN_ROLE_VECTOR && module.columns % TN_CODE_BLOCK == 0;
    const tn_format format =
        possible ? scheme->container->format(&scheme->fields, &module) : TN_NO_FORMAT;
    return format == TN_NO_FORMAT ? module.floats : format;
}
