/* Reads the configs of Pooling, LogitScore, Dense and Normalize, and adds the ops of the last two.
 */
#include "models/stages.h"

#include <math.h>

#include "models/config.h"
#include "models/ending.h"

static tn_fields stage_config(tn_loader *loader, const tn_pipeline_stage *stage) {
    tine_error *failure = &loader->builder.failure;
    const tn_fields fields =
        tn_checkpoint_side_fields(loader->checkpoint, stage->folder, "config.json", failure);
    if (!fields.object && stage->kind != TN_STAGE_NORMALIZE && failure->status == TINE_OK) {
        tn_error_set(failure, TINE_IO_ERROR, "%s is missing, though modules.json lists its folder",
                     fields.file);
    }
    return fields;
}

/* Older configs have a flag for each mode. */
static const char *read_pooling_mode(const tn_fields *config) {
    static const char *const flags[][2] = {
        {"pooling_mode_cls_token", "cls"},
        {"pooling_mode_max_tokens", "max"},
        {"pooling_mode_mean_tokens", "mean"},
        {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
        {"pooling_mode_weightedmean_tokens", "weightedmean"},
        {"pooling_mode_lasttoken", "lasttoken"},
    };
    const char *key = "pooling_mode";
    if (tn_json_is(tn_json_get(config->object, key), TN_JSON_ARRAY)) {
        const tn_json *modes = tn_field_array(config, key, TN_JSON_STRING);
        if (modes && modes->count != 1) {
            tn_field_fail(config, TINE_UNSUPPORTED, key, "lists %u modes, and not one",
                          modes->count);
        }
        return modes && modes->count ? modes->items[0].string.data : "mean";
    }
    const char *mode = NULL;
    for (size_t i = 0; !tn_field_is_set(config, key) && i < TN_COUNT(flags); i++) {
        if (!tn_field_boolean(config, flags[i][0], false)) {
            continue;
        }
        if (mode) {
            tn_field_fail(config, TINE_UNSUPPORTED, flags[i][0],
                          "is true, but %s is too, and only one mode is supported", mode);
        }
        mode = flags[i][1];
    }
    return tn_field_string(config, key, mode ? mode : "mean");
}

static tn_pooled_rows read_pooled_rows(const tn_fields *config) {
    static const char *const names[] = {
        [TN_POOL_FIRST] = "cls", [TN_POOL_MEAN] = "mean", [TN_POOL_LAST] = "lasttoken"};
    const char *mode = read_pooling_mode(config);
    for (size_t i = 0; i < TN_COUNT(names); i++) {
        if (strcmp(mode, names[i]) == 0) {
            return (tn_pooled_rows)i;
        }
    }
    tn_field_fail(config, TINE_UNSUPPORTED, "pooling_mode",
                  "\"%.100s\" is not supported; those that are: cls, mean and lasttoken", mode);
    return TN_POOL_MEAN;
}

void tn_read_pooling_stage(tn_loader *loader, const tn_pipeline_stage *stage) {
    const tn_fields config = stage_config(loader, stage);
    if (stage->kind == TN_STAGE_POOLING) {
        loader->ending = TN_ENDING_POOLED;
        loader->task.pooled = read_pooled_rows(&config);
        loader->task.skips_prompt = !tn_field_boolean(&config, "include_prompt", true);
        return;
    }
    loader->ending = TN_ENDING_ANSWERS;
    loader->task.pooled = TN_POOL_LAST;
    loader->answers[0] = tn_field_integer(&config, "true_token_id", TN_REQUIRED, 0, INT32_MAX);
    loader->answers[1] = tn_field_integer(&config, "false_token_id", TN_NONE, 0, INT32_MAX);
}

tn_activation tn_read_torch_activation(const tn_fields *fields, const char *key,
                                       tn_activation fallback) {
    static const struct {
        const char *name;
        tn_activation activation;
    } known[] = {
        {"Identity", TN_ACTIVATION_NONE}, {"Sigmoid", TN_ACTIVATION_SIGMOID},
        {"Tanh", TN_ACTIVATION_SOFT_CAP}, {"GELU", TN_ACTIVATION_GELU},
        {"ReLU", TN_ACTIVATION_RELU},     {"SiLU", TN_ACTIVATION_SILU},
    };
    if (!tn_field_is_set(fields, key)) {
        return fallback;
    }
    const char *name = tn_field_string(fields, key, NULL);
    const bool is_own = tn_str_starts_with(tn_str_of(name), tn_str_of("torch.nn."));
    for (size_t i = 0; is_own && i < TN_COUNT(known); i++) {
        if (strcmp(strrchr(name, '.') + 1, known[i].name) == 0) {
            return known[i].activation;
        }
    }
    tn_field_fail(fields, TINE_UNSUPPORTED, key, "\"%.100s\" is not a supported activation", name);
    return fallback;
}

/* A stage could also be told to work on each token, or to put its result aside. */
static void check_wiring(const tn_loader *loader, const tn_fields *config) {
    static const char *const keys[] = {"module_input_name", "module_output_name"};
    for (size_t i = 0; i < TN_COUNT(keys); i++) {
        const char *name = tn_field_string(config, keys[i], "sentence_embedding");
        const bool is_score = loader->task.kind == TN_TASK_SCORING && strcmp(name, "scores") == 0;
        if (strcmp(name, "sentence_embedding") != 0 && !is_score) {
            tn_field_fail(config, TINE_UNSUPPORTED, keys[i],
                          "is \"%.100s\", but only the pooled vector can be worked on", name);
        }
    }
}

static void add_dense(tn_loader *loader, const tn_fields *config, int32_t input, int32_t width) {
    const int32_t stated = tn_read_size(config, "in_features", 0, TN_MAX_WIDTH);
    if (stated != width) {
        tn_field_fail(config, TINE_BAD_FILE, "in_features", "is %d, but it is given %d numbers",
                      stated, width);
    }
    const int32_t out = tn_read_size(config, "out_features", 0, TN_MAX_WIDTH);
    tn_linear linear =
        tn_bind_final_linear(loader, "linear", width, out, tn_field_boolean(config, "bias", true));
    linear.activation =
        tn_read_torch_activation(config, "activation_function", TN_ACTIVATION_SOFT_CAP);
    linear.limit = linear.activation == TN_ACTIVATION_SOFT_CAP ? 1 : 0;
    const bool has_residual = tn_field_boolean(config, "use_residual", false);
    const int32_t made = tn_build_scores(&loader->builder, input, linear);
    if (has_residual && out == width) {
        tn_build_merge(&loader->builder, made, tn_merge_of((tn_norm){0}, input));
    } else if (has_residual) {
        tn_linear aside = tn_bind_final_linear(loader, "residual", width, out, false);
        aside.residual = made;
        tn_build_linear(&loader->builder, input, aside);
    }
}

static void add_normalize(tn_loader *loader, int32_t input, int32_t width) {
    tn_merge merge = tn_merge_of(tn_bare_norm(loader, width), TN_NONE);
    merge.norm.epsilon = 1e-24f / (float)width;
    merge.scale = 1 / sqrtf((float)width);
    tn_build_merge(&loader->builder, input, merge);
}

void tn_add_later_stages(tn_loader *loader) {
    const tn_pipeline *pipeline = &loader->checkpoint->pipeline;
    const tn_program *program = &loader->builder.program;
    for (int32_t i = 2; i < pipeline->count && !tn_builder_failed(&loader->builder); i++) {
        const tn_pipeline_stage *stage = &pipeline->stages[i];
        const tn_fields config = stage_config(loader, stage);
        const int32_t width = program->values[program->result].width;
        check_wiring(loader, &config);
        if (stage->kind == TN_STAGE_DENSE) {
            tn_loader_enter(loader, stage->prefix);
            add_dense(loader, &config, program->result, width);
        } else if (i < pipeline->count - 1 || loader->task.kind == TN_TASK_SCORING) {
            add_normalize(loader, program->result, width);
        } else {
            loader->task.normalises = true;
        }
    }
}
