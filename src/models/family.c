/* Picks a checkpoint's family, and makes the checks that hold for all of them. */
#include "models/family.h"

#include <stdio.h>

static const tn_family *const family_tables[] = {tn_llama_families, tn_gpt2_families};

/* Multimodal models whose text path is one of the families unchanged, and their image parts. */
static const char *const wrappers[] = {"llava", "mistral3"};
static const char *const image_parts[] = {"vision_tower.", "multi_modal_projector.",
                                          "model.vision_tower.", "model.multi_modal_projector."};

static bool is_wrapper(const char *type) {
    bool found = false;
    for (size_t i = 0; i < TN_COUNT(wrappers); i++) {
        found = found || strcmp(type, wrappers[i]) == 0;
    }
    return found;
}

static const tn_family *find_family(const tn_fields *fields) {
    const char *type = tn_field_string(fields, "model_type", NULL);
    char names[256] = "";
    for (size_t table = 0; table < TN_COUNT(family_tables); table++) {
        for (const tn_family *family = family_tables[table]; family->name; family++) {
            if (strcmp(type, family->name) == 0) {
                return family;
            }
            const size_t used = strlen(names);
            snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "", family->name);
        }
    }
    tn_field_fail(fields, TINE_UNSUPPORTED, "model_type",
                  "\"%.100s\" is not a supported family; those are %s", type, names);
    return NULL;
}

static void refuse_other_tasks(const tn_fields *config) {
    const tn_json *classes = tn_field_array(config, "architectures", TN_JSON_STRING);
    const char *name = classes && classes->count ? classes->items[0].string.data : "";
    const char *task = strstr(name, "For");
    if (task && strcmp(task, "ForCausalLM") != 0 && strcmp(task, "ForConditionalGeneration") != 0) {
        tn_field_fail(config, TINE_UNSUPPORTED, "architectures",
                      "names %.100s, which does not generate text", name);
    }
    if (!tn_field_boolean(config, "is_causal", true)) {
        tn_field_fail(config, TINE_UNSUPPORTED, "is_causal",
                      "is false, so the model does not generate text");
    }
}

static void refuse_quantisation(const tn_fields *config) {
    static const char *const keys[] = {"quantization_config", "quantization", "compression_config"};
    for (size_t i = 0; i < TN_COUNT(keys); i++) {
        const tn_fields scheme = tn_field_object(config, keys[i]);
        if (scheme.object) {
            const char *method = tn_field_string(&scheme, "mode", "affine");
            method = tn_field_string(&scheme, "quant_algo", method);
            tn_field_fail(config, TINE_UNSUPPORTED, keys[i],
                          "\"%.100s\" is not supported; weights must be BF16, F16 or F32",
                          tn_field_string(&scheme, "quant_method", method));
        }
    }
}

static tn_format read_dtype(const tn_fields *top, const tn_fields *text) {
    static const char *const names[] = {
        [TN_F32] = "float32", [TN_F16] = "float16", [TN_BF16] = "bfloat16"};
    const tn_fields *config =
        tn_field_is_set(top, "dtype") || tn_field_is_set(top, "torch_dtype") ? top : text;
    const char *key = tn_field_is_set(config, "dtype") ? "dtype" : "torch_dtype";
    const char *name = tn_field_string(config, key, "float32");
    for (int format = 0; format < TN_FLOAT_FORMAT_COUNT; format++) {
        if (strcmp(name, names[format]) == 0) {
            return (tn_format)format;
        }
    }
    tn_field_fail(config, TINE_UNSUPPORTED, key, "\"%.100s\" is not a supported weight type", name);
    return TN_F32;
}

static tine_status refuse_unused(const tn_tensors *tensors, bool wrapped, tine_error *error) {
    for (const tn_tensor *tensor = tensors->items; tensor < tensors->items + tensors->count;
         tensor++) {
        bool accounted_for = tensor->accounted_for;
        for (size_t i = 0; wrapped && i < TN_COUNT(image_parts); i++) {
            accounted_for = accounted_for ||
                            tn_str_starts_with(tn_str_of(tensor->name), tn_str_of(image_parts[i]));
        }
        if (!accounted_for) {
            return TN_FAIL(error, TINE_BAD_FILE,
                           "%s: tensor %.200s is left unused by the model that config.json "
                           "describes",
                           tensor->file, tensor->name);
        }
    }
    return TINE_OK;
}

tine_status tn_architecture_build(tn_architecture *out, tn_checkpoint *checkpoint, bool seeded,
                                  tine_error *error) {
    tn_loader loader = {.checkpoint = checkpoint, .seeded = seeded};
    tine_error *failure = &loader.builder.failure;
    const tn_fields top = tn_checkpoint_fields(checkpoint, failure);
    const bool wrapped = is_wrapper(tn_field_string(&top, "model_type", NULL));
    loader.config = tn_checkpoint_text_fields(checkpoint, failure);
    const tn_family *family = find_family(wrapped ? &loader.config : &top);
    refuse_other_tasks(&top);
    refuse_quantisation(&top);
    refuse_quantisation(&loader.config);
    if (seeded) {
        loader.format = read_dtype(&top, &loader.config);
    }
    if (family && failure->status == TINE_OK) {
        family->build(&loader, family->variant);
        *out = (tn_architecture){family->name, loader.layers, loader.hidden_size,
                                 .context = loader.context};
    }
    if (!seeded && failure->status == TINE_OK) {
        refuse_unused(&checkpoint->tensors, wrapped, failure);
    }
    return tn_build_finish(&out->program, &loader.builder, error);
}
