/* Picks a checkpoint's family, and makes the checks that hold for all of them. */
#include "models/family.h"

#include <stdio.h>

#include "models/task_files.h"

static const tn_family *const family_tables[] = {
    tn_llama_families,   tn_qwen3_5_families, tn_gemma_families, tn_gemma4_families,
    tn_gpt_oss_families, tn_gpt2_families,    tn_bert_families,  tn_modernbert_families,
};

/* Multimodal models whose text path is any one of the families, unchanged. */
static const char *const open_wrappers[] = {"llava", "mistral3"};

/* What a multimodal model has for images and sound. */
static const char *const other_parts[] = {"vision_tower", "multi_modal_projector", "visual",
                                          "embed_vision", "audio_tower",           "embed_audio"};

static const tn_family *find_family(tn_loader *loader, const tn_fields *top) {
    const char *type = tn_field_string(top, "model_type", NULL);
    for (size_t i = 0; i < TN_COUNT(open_wrappers); i++) {
        loader->wrapped = loader->wrapped || strcmp(type, open_wrappers[i]) == 0;
    }
    const tn_fields *fields = loader->wrapped ? &loader->config : top;
    type = tn_field_string(fields, "model_type", NULL);
    char names[320] = "";
    for (size_t table = 0; table < TN_COUNT(family_tables); table++) {
        for (const tn_family *family = family_tables[table]; family->name; family++) {
            const bool is_wrapper = family->wrapper && strcmp(type, family->wrapper) == 0;
            if (is_wrapper || strcmp(type, family->name) == 0) {
                loader->wrapped = loader->wrapped || is_wrapper;
                return family;
            }
            const size_t used = strlen(names);
            snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "",
                     family->wrapper ? family->wrapper : family->name);
        }
    }
    tn_field_fail(fields, TINE_UNSUPPORTED, "model_type",
                  "\"%.100s\" is not a supported family; those are %s", type, names);
    return NULL;
}

static void read_scheme(tn_loader *loader, const tn_family *family) {
    loader->scheme = tn_scheme_read(loader->checkpoint, &loader->builder.failure);
    if (loader->scheme.is_mxfp4 && family && !family->takes_mxfp4) {
        tn_field_fail(&loader->scheme.fields, TINE_UNSUPPORTED, "quant_method",
                      "\"mxfp4\" is supported only in gpt-oss");
    }
}

static tn_format read_dtype(const tn_loader *loader, const tn_fields *top) {
    static const char *const names[] = {
        [TN_F32] = "float32", [TN_F16] = "float16", [TN_BF16] = "bfloat16"};
    const bool on_top = tn_field_is_set(top, "dtype") || tn_field_is_set(top, "torch_dtype");
    const tn_fields *config = on_top ? top : &loader->config;
    const char *key = tn_field_spelling(config, "torch_dtype", "dtype");
    /* The published MXFP4 configs name no type for their other weights. */
    const char *name =
        tn_field_string(config, key, names[loader->scheme.container ? TN_BF16 : TN_F32]);
    for (int format = 0; format < TN_FLOAT_FORMAT_COUNT; format++) {
        if (strcmp(name, names[format]) == 0) {
            return (tn_format)format;
        }
    }
    tn_field_fail(config, TINE_UNSUPPORTED, key, "\"%.100s\" is not a supported weight type", name);
    return TN_F32;
}

static void skip_other_parts(tn_loader *loader) {
    for (size_t i = 0; loader->wrapped && i < TN_COUNT(other_parts); i++) {
        tn_loader_skip_all(loader, tn_name_of("%s.", other_parts[i]).text);
        tn_loader_skip_all(loader, tn_name_of("model.%s.", other_parts[i]).text);
    }
}

tine_status tn_architecture_build(tn_architecture *out, tn_checkpoint *checkpoint,
                                  tn_build_options options, tine_error *error) {
    if ((unsigned)options.quantize > TINE_QUANTIZE_INT4 ||
        (unsigned)options.kv_type > TINE_KV_INT8) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "quantize or kv_type is out of range");
    }
    const bool seeded = options.seeded;
    tn_loader loader = {.checkpoint = checkpoint, .seeded = seeded, .quantize = options.quantize};
    loader.tower = options.tower;
    loader.builder.program.narrow_kv = options.kv_type == TINE_KV_INT8;
    tine_error *failure = &loader.builder.failure;
    const tn_fields top = tn_checkpoint_fields(checkpoint, failure);
    loader.config = tn_checkpoint_text_fields(checkpoint, failure);
    const tn_family *family = find_family(&loader, &top);
    if (family) {
        tn_begin_task(&loader, family);
    }
    read_scheme(&loader, family);
    if (seeded) {
        loader.format = read_dtype(&loader, &top);
    } else {
        skip_other_parts(&loader);
        tn_scheme_import(&loader.scheme, &checkpoint->tensors);
    }
    if (family && failure->status == TINE_OK) {
        family->build(&loader, family->variant);
        tn_finish_task(&loader, family);
        *out = (tn_architecture){family->name, loader.layers, loader.hidden_size,
                                 .context = loader.context, .task = loader.task};
    }
    return tn_loader_finish(&out->program, &loader, error);
}
