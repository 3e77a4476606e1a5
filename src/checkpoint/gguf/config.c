/* Writes the config.json that a GGUF file's metadata stands for. What the converter leaves out is
 * read off the tensors, or is what llama.cpp takes for granted. */
#include <stdio.h>

#include "checkpoint/gguf/writer.h"

enum {
    MOST_LAYERS = 1024,
    MOST_HEADS = 1024,
    MOST_KEY_SIZE = 1 << 16,
};

/* Blocks that several architectures have */

/* `period` is that of the layers with no window, unless the file says otherwise. */
static bool slides(const tn_gguf_model *model, int32_t layer, int32_t period) {
    const char *key = "attention.sliding_window_pattern";
    const tn_json *pattern = tn_json_get(model->keys.object, key);
    if (!tn_json_is(pattern, TN_JSON_ARRAY)) {
        return (layer + 1) % tn_gguf_read_size(model, key, period) != 0;
    }
    if ((uint32_t)layer >= pattern->count || pattern->items[layer].kind != TN_JSON_BOOLEAN) {
        tn_field_fail(&model->keys, TINE_BAD_FILE, key, "has no flag for layer %d", layer);
        return false;
    }
    return pattern->items[layer].boolean;
}

static void write_windows(tn_gguf_model *model, int32_t period) {
    const bool has_window =
        tn_gguf_copy_or_null(model, "sliding_window", "attention.sliding_window");
    tn_gguf_open_member(model, "layer_types", '[');
    for (int32_t layer = 0; layer < model->layers; layer++) {
        tn_buffer_printf(&model->config, "\"%s_attention\", ",
                         has_window && slides(model, layer, period) ? "sliding" : "full");
    }
    tn_gguf_close_member(model, ']');
}

static void write_experts(tn_gguf_model *model) {
    tn_gguf_copy_size(model, "num_local_experts", "expert_count");
    tn_gguf_copy_size(model, "num_experts_per_tok", "expert_used_count");
}

static void write_qwen_experts(tn_gguf_model *model) {
    write_experts(model);
    tn_gguf_copy_size(model, "moe_intermediate_size", "expert_feed_forward_length");
    tn_gguf_put_flag(model, "norm_topk_prob",
                     tn_field_boolean(&model->keys, "expert_weights_norm", true));
    tn_gguf_open_member(model, "mlp_only_layers", '[');
    for (int32_t layer = 0; layer < model->layers; layer++) {
        if (tn_gguf_has_tensor(model, layer, "ffn_down.weight")) {
            tn_buffer_printf(&model->config, "%d, ", layer);
        }
    }
    tn_gguf_close_member(model, ']');
}

/* The architectures */

static void write_dense(tn_gguf_model *model) {
    tn_gguf_write_rotary(model, "rope_parameters");
}

static void write_mixtral(tn_gguf_model *model) {
    write_dense(model);
    write_experts(model);
}

static void write_qwen3_moe(tn_gguf_model *model) {
    write_dense(model);
    write_qwen_experts(model);
}

static void write_phi3(tn_gguf_model *model) {
    write_dense(model);
    tn_gguf_copy_if_set(model, "original_max_position_embeddings",
                        "rope.scaling.original_context_length");
    tn_gguf_copy_or_null(model, "sliding_window", "attention.sliding_window");
}

static void write_gpt2(tn_gguf_model *model) {
    tn_gguf_copy_size(model, "n_inner", "feed_forward_length");
    tn_gguf_copy_if_set(model, "layer_norm_epsilon", "attention.layer_norm_epsilon");
}

static void write_gpt_oss(tn_gguf_model *model) {
    write_mixtral(model);
    write_windows(model, 2);
}

static void write_hybrid(tn_gguf_model *model) {
    const tn_fields *keys = &model->keys;
    write_dense(model);
    model->key_heads = tn_field_integer(keys, "ssm.group_count", TN_REQUIRED, 1, MOST_HEADS);
    model->value_heads = tn_field_integer(keys, "ssm.time_step_rank", TN_REQUIRED, 1, MOST_HEADS);
    model->key_size = tn_field_integer(keys, "ssm.state_size", TN_REQUIRED, 1, MOST_KEY_SIZE);
    const int32_t values = tn_gguf_read_size(model, "ssm.inner_size", TN_REQUIRED);
    model->value_size = values / model->value_heads;
    if (values % model->value_heads != 0 || model->value_heads % model->key_heads != 0) {
        tn_field_fail(keys, TINE_BAD_FILE, "ssm.time_step_rank",
                      "must divide ssm.inner_size, and be a multiple of ssm.group_count");
    }
    tn_gguf_put_number(model, "linear_num_key_heads", model->key_heads);
    tn_gguf_put_number(model, "linear_num_value_heads", model->value_heads);
    tn_gguf_put_number(model, "linear_key_head_dim", model->key_size);
    tn_gguf_put_number(model, "linear_value_head_dim", model->value_size);
    tn_gguf_copy_size(model, "linear_conv_kernel_dim", "ssm.conv_kernel");
    tn_gguf_open_member(model, "layer_types", '[');
    for (int32_t layer = 0; layer < model->layers; layer++) {
        tn_buffer_printf(&model->config, "\"%s_attention\", ",
                         tn_gguf_has_tensor(model, layer, "ssm_a") ? "linear" : "full");
    }
    tn_gguf_close_member(model, ']');
}

static void write_routed_hybrid(tn_gguf_model *model) {
    write_hybrid(model);
    write_qwen_experts(model);
    tn_gguf_copy_size(model, "shared_expert_intermediate_size",
                      "expert_shared_feed_forward_length");
}

/* No key holds the scale of attention's scores. The 27B models, known by their layers, have one of
 * their own. */
static void write_gemma_scale(tn_gguf_model *model, int32_t layers_of_27b) {
    tn_gguf_put_number(model, "query_pre_attn_scalar",
                       model->layers == layers_of_27b ? (double)model->hidden_size / model->heads
                                                      : model->head_size);
}

/* The first files have no keys for the window and the soft caps, so the family's defaults hold. */
static void write_gemma2(tn_gguf_model *model) {
    write_dense(model);
    write_gemma_scale(model, 46);
    if (tn_field_is_set(&model->keys, "attention.sliding_window")) {
        write_windows(model, 2);
    }
    tn_gguf_copy_if_set(model, "final_logit_softcapping", "final_logit_softcapping");
    tn_gguf_copy_if_set(model, "attn_logit_softcapping", "attn_logit_softcapping");
}

static void write_gemma3(tn_gguf_model *model) {
    write_gemma_scale(model, 62);
    write_windows(model, 6);
    tn_gguf_copy_or_null(model, "final_logit_softcapping", "final_logit_softcapping");
    tn_gguf_open_member(model, "rope_parameters", '{');
    tn_gguf_write_rotary(model, "full_attention");
    tn_gguf_write_sliding_rotary(model);
    tn_gguf_close_member(model, '}');
}

static void write_gemma4(tn_gguf_model *model) {
    write_windows(model, 6);
    tn_gguf_copy_or_null(model, "final_logit_softcapping", "final_logit_softcapping");
    tn_gguf_open_member(model, "rope_parameters", '{');
    tn_gguf_write_proportional_rotary(model);
    tn_gguf_write_sliding_rotary(model);
    tn_gguf_close_member(model, '}');

    const int32_t last = model->layers - 1;
    int32_t full = 0;
    int32_t sliding = 0;
    for (int32_t layer = last; layer >= 0; layer--) {
        *(slides(model, layer, 6) ? &sliding : &full) = layer;
    }
    const char *key = "attention.head_count_kv";
    tn_gguf_put_number(model, "num_key_value_heads",
                       tn_gguf_read_layer_size(model, key, sliding, TN_REQUIRED));
    tn_gguf_put_number(model, "num_global_key_value_heads",
                       tn_gguf_read_layer_size(model, key, full, TN_REQUIRED));
    tn_gguf_put_flag(model, "attention_k_eq_v", !tn_gguf_has_tensor(model, full, "attn_v.weight"));
    tn_gguf_put_number(model, "global_head_dim", model->head_size);
    tn_gguf_copy_size(model, "head_dim", "attention.key_length_swa");
    tn_gguf_copy_if_set(model, "num_kv_shared_layers", "attention.shared_kv_layers");
    tn_gguf_put_flag(model, "use_double_wide_mlp",
                     tn_gguf_read_layer_size(model, "feed_forward_length", last, TN_REQUIRED) !=
                         tn_gguf_read_layer_size(model, "feed_forward_length", 0, TN_REQUIRED));

    const int32_t input_size =
        tn_field_integer(&model->keys, "embedding_length_per_layer_input", 0, 0, TN_GGUF_MOST_SIZE);
    tn_gguf_put_number(model, "hidden_size_per_layer_input", input_size);
    if (input_size > 0) {
        tn_gguf_copy_rows(model, "vocab_size_per_layer_input", "per_layer_token_embd.weight");
    }
    if (tn_gguf_has_tensor(model, 0, "ffn_gate_inp.weight")) {
        tn_gguf_put_flag(model, "enable_moe_block", true);
        tn_gguf_copy_size(model, "num_experts", "expert_count");
        tn_gguf_copy_size(model, "top_k_experts", "expert_used_count");
        tn_gguf_copy_size(model, "moe_intermediate_size", "expert_feed_forward_length");
    }
}

static const tn_gguf_architecture architectures[] = {
    {"llama", "llama", write_dense, .pairs_rotary_rows = true},
    {"qwen2", "qwen2", .write_config = write_dense},
    {"qwen3", "qwen3", .write_config = write_dense},
    {"qwen3moe", "qwen3_moe", .write_config = write_qwen3_moe},
    {"qwen3next", "qwen3_next", write_routed_hybrid, TN_GGUF_HYBRID_NAMES,
     .adds_one_to_norms = true},
    {"qwen35", "qwen3_5_text", write_hybrid, TN_GGUF_HYBRID_NAMES, .adds_one_to_norms = true,
     .tiles_value_heads = true},
    {"qwen35moe", "qwen3_5_moe_text", write_routed_hybrid, TN_GGUF_HYBRID_NAMES,
     .adds_one_to_norms = true, .tiles_value_heads = true},
    {"gemma2", "gemma2", write_gemma2, .adds_one_to_norms = true, .names = TN_GGUF_GEMMA_NAMES},
    {"gemma3", "gemma3_text", write_gemma3, .adds_one_to_norms = true,
     .names = TN_GGUF_GEMMA_NAMES},
    {"gemma4", "gemma4_text", write_gemma4, .names = TN_GGUF_GEMMA_NAMES},
    {"gpt-oss", "gpt_oss", write_gpt_oss, .names = TN_GGUF_GPT_OSS_NAMES},
    {"phi3", "phi3", write_phi3, .names = TN_GGUF_PHI3_NAMES},
    {"gpt2", "gpt2", write_gpt2, .names = TN_GGUF_GPT2_NAMES},
};

/* A "llama" that has experts. */
static const tn_gguf_architecture mixtral = {"llama", "mixtral", write_mixtral,
                                             .pairs_rotary_rows = true};

static const tn_gguf_architecture *find_architecture(tn_gguf_model *model) {
    const tn_fields general =
        tn_gguf_fields(&model->header, "general.", model->arena, &model->failure);
    const char *type = tn_field_string(&general, "type", "model");
    const char *name = tn_field_string(&general, "architecture", NULL);
    if (strcmp(type, "model") != 0) {
        tn_field_fail(&general, TINE_UNSUPPORTED, "type",
                      "is \"%.100s\", so this file is no language model", type);
    }
    char names[256] = "";
    for (size_t i = 0; i < TN_COUNT(architectures); i++) {
        if (strcmp(name, architectures[i].name) == 0) {
            const bool is_mixtral = strcmp(name, mixtral.name) == 0 &&
                                    tn_gguf_has_tensor(model, 0, "ffn_gate_inp.weight");
            return is_mixtral ? &mixtral : &architectures[i];
        }
        const size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", architectures[i].name);
    }
    tn_field_fail(&general, TINE_UNSUPPORTED, "architecture",
                  "\"%.100s\" is not supported; supported are %s", name, names);
    return NULL;
}

/* These would change the results, and none of the families has them. */
static void refuse_other_features(tn_gguf_model *model) {
    static const char *const keys[] = {
        "attention.clamp_kqv",
        "attention.max_alibi_bias",
        "attention.rope_pattern",
        "attention.scale",
        "attention.temperature_scale",
        "embedding_scale",
        "expert_weights_scale",
        "logit_scale",
        "residual_scale",
        "rope.scaling.yarn_log_multiplier",
    };
    for (size_t i = 0; i < TN_COUNT(keys); i++) {
        if (tn_field_is_set(&model->keys, keys[i])) {
            tn_field_fail(&model->keys, TINE_UNSUPPORTED, keys[i], "is not supported");
        }
    }
    const tn_fields rotation =
        tn_gguf_fields(&model->header, "prism.hadamard.", model->arena, &model->failure);
    if (rotation.object && rotation.object->count > 0) {
        tn_field_fail(&rotation, TINE_UNSUPPORTED, rotation.object->keys[0].data,
                      "marks rotated weights, which are not supported");
    }
}

static void write_sizes(tn_gguf_model *model) {
    const tn_fields *keys = &model->keys;
    const int32_t blocks = tn_field_integer(keys, "block_count", TN_REQUIRED, 1, MOST_LAYERS);
    model->extra_layers = tn_field_integer(keys, "nextn_predict_layers", 0, 0, blocks - 1);
    model->layers = blocks - model->extra_layers;
    model->hidden_size = tn_gguf_read_size(model, "embedding_length", TN_REQUIRED);
    model->heads = tn_gguf_read_layer_size(model, "attention.head_count", 0, TN_REQUIRED);
    model->head_size = tn_gguf_read_size(model, "attention.key_length",
                                         TN_MAX(model->hidden_size / model->heads, 1));
    tn_gguf_put_number(model, "num_hidden_layers", model->layers);
    tn_gguf_put_number(model, "hidden_size", model->hidden_size);
    tn_gguf_put_number(model, "num_attention_heads", model->heads);
    tn_gguf_put_number(model, "num_key_value_heads",
                       tn_gguf_read_layer_size(model, "attention.head_count_kv", 0, model->heads));
    tn_gguf_put_number(model, "head_dim", model->head_size);
    if (tn_field_is_set(keys, "feed_forward_length") || !tn_field_is_set(keys, "expert_count")) {
        tn_gguf_copy_size(model, "intermediate_size", "feed_forward_length");
    }
    tn_gguf_copy_size(model, "max_position_embeddings", "context_length");
    tn_gguf_copy_rows(model, "vocab_size", "token_embd.weight");
    if (model->architecture->names != TN_GGUF_GPT2_NAMES) {
        tn_gguf_put_number(
            model, "rms_norm_eps",
            tn_field_real(keys, "attention.layer_norm_rms_epsilon", TN_REQUIRED, 0, 1));
    }
    bool has_bias = false;
    for (int32_t layer = 0; layer < model->layers; layer++) {
        has_bias = has_bias || tn_gguf_has_tensor(model, layer, "attn_q.bias");
    }
    tn_gguf_put_flag(model, "attention_bias", has_bias);
    tn_gguf_put_flag(model, "mlp_bias", tn_gguf_has_tensor(model, 0, "ffn_down.bias"));
    tn_gguf_put_flag(model, "tie_word_embeddings", !tn_gguf_find(&model->tensors, "output.weight"));
    tn_gguf_put_flag(model, "is_causal", tn_field_boolean(keys, "attention.causal", true));
}

static void write_generation(tn_gguf_model *model) {
    static const struct {
        const char *prefix;
        const char *key;
        const char *field;
    } settings[] = {
        {"general.sampling.", "temp", "temperature"},
        {"general.sampling.", "top_k", "top_k"},
        {"general.sampling.", "top_p", "top_p"},
        {"general.sampling.", "min_p", "min_p"},
        {"general.sampling.", "penalty_repeat", "repetition_penalty"},
        {"tokenizer.ggml.eos_", "token_id", "eos_token_id"},
    };
    for (size_t i = 0; i < TN_COUNT(settings); i++) {
        const tn_fields fields =
            tn_gguf_fields(&model->header, settings[i].prefix, model->arena, &model->failure);
        if (tn_field_is_set(&fields, settings[i].key)) {
            tn_gguf_put_number(model, settings[i].field,
                               tn_field_real(&fields, settings[i].key, 0, -1, INT32_MAX));
        }
    }
}

void tn_gguf_write_config(tn_gguf_model *model) {
    model->architecture = find_architecture(model);
    if (!model->architecture) {
        return;
    }
    char prefix[32];
    snprintf(prefix, sizeof prefix, "%s.", model->architecture->name);
    model->keys = tn_gguf_fields(&model->header, prefix, model->arena, &model->failure);
    refuse_other_features(model);
    tn_buffer_printf(&model->config, "{");
    write_sizes(model);
    write_generation(model);
    model->architecture->write_config(model); /* of two members with one name, the later holds */
    tn_buffer_printf(&model->config, "\"model_type\": \"%s\"}", model->architecture->model_type);
}
