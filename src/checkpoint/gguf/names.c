/* Gives a GGUF file's tensors the names, shapes and order that transformers has for them. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/gguf/model.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/gguf/view.h"

/* What the converter did to a tensor, in the architectures where it does anything. */
typedef enum treatment {
    PLAIN,
    NORM,
    ROTARY_ROWS,
    ONE_ROW,     /* may be stored as a vector */
    TRANSPOSED,  /* by the converter, to [out, in]; a source tells the loader so */
    EXPERT_HALF, /* of each expert's gate rows and up rows */
    HEAD_HALF,   /* of each key head's rows of b and of a */
    CHANNELS,    /* queries, keys, then values by head */
    VALUES,      /* values by head */
    CHANNELS_AND_VALUES,
    HEADS, /* a row for each value head */
    HEADS_TWICE,
    RATES, /* likewise, and stored as minus their exponential */
    TAPS,
    VALUE_COLUMNS,
} treatment;

/* Names with no ending stand for both ".weight" and ".bias". */
typedef struct rule {
    const char *stored;
    const char *name;
    treatment treatment;
    const char *second_name; /* if the stored tensor holds two */
} rule;

#define RULE(stored, name)                                                                         \
    { stored, name, PLAIN, NULL }
#define TREATED(stored, name, treatment)                                                           \
    { stored, name, treatment, NULL }

static const rule usual_rules[] = {
    RULE("token_embd", "model.embed_tokens"),
    TREATED("output_norm", "model.norm", NORM),
    RULE("output", "lm_head"),
    TREATED("blk.attn_norm", "input_layernorm", NORM),
    TREATED("blk.attn_q", "self_attn.q_proj", ROTARY_ROWS),
    TREATED("blk.attn_k", "self_attn.k_proj", ROTARY_ROWS),
    RULE("blk.attn_v", "self_attn.v_proj"),
    RULE("blk.attn_qkv", "self_attn.qkv_proj"),
    RULE("blk.attn_output", "self_attn.o_proj"),
    TREATED("blk.attn_q_norm", "self_attn.q_norm", NORM),
    TREATED("blk.attn_k_norm", "self_attn.k_norm", NORM),
    RULE("blk.attn_sinks.weight", "self_attn.sinks"),
    TREATED("blk.post_attention_norm", "post_attention_layernorm", NORM),
    TREATED("blk.ffn_norm", "post_attention_layernorm", NORM),
    RULE("blk.ffn_gate", "mlp.gate_proj"),
    RULE("blk.ffn_up", "mlp.up_proj"),
    RULE("blk.ffn_down", "mlp.down_proj"),
    RULE("blk.ffn_gate_inp", "mlp.gate"),
    RULE("blk.ffn_gate_exps", "mlp.experts.gate_proj"),
    RULE("blk.ffn_up_exps", "mlp.experts.up_proj"),
    RULE("blk.ffn_down_exps", "mlp.experts.down_proj"),
    {"blk.ffn_gate_up_exps", "mlp.experts.gate_proj", EXPERT_HALF, "mlp.experts.up_proj"},
    {0},
};

static const rule hybrid_rules[] = {
    TREATED("blk.ffn_gate_inp_shexp", "mlp.shared_expert_gate", ONE_ROW),
    RULE("blk.ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    RULE("blk.ffn_up_shexp", "mlp.shared_expert.up_proj"),
    RULE("blk.ffn_down_shexp", "mlp.shared_expert.down_proj"),
    TREATED("blk.attn_qkv", "linear_attn.in_proj_qkv", CHANNELS),
    TREATED("blk.attn_gate", "linear_attn.in_proj_z", VALUES),
    {"blk.attn_qkv_gate", "linear_attn.in_proj_qkv", CHANNELS_AND_VALUES, "linear_attn.in_proj_z"},
    TREATED("blk.ssm_beta", "linear_attn.in_proj_b", HEADS),
    TREATED("blk.ssm_alpha", "linear_attn.in_proj_a", HEADS),
    {"blk.ssm_beta_alpha", "linear_attn.in_proj_b", HEADS_TWICE, "linear_attn.in_proj_a"},
    {"blk.ssm_ba", "linear_attn.in_proj_b", HEAD_HALF, "linear_attn.in_proj_a"},
    TREATED("blk.ssm_a", "linear_attn.A_log", RATES),
    TREATED("blk.ssm_dt.bias", "linear_attn.dt_bias", HEADS),
    TREATED("blk.ssm_conv1d", "linear_attn.conv1d", TAPS),
    RULE("blk.ssm_norm", "linear_attn.norm"),
    TREATED("blk.ssm_out", "linear_attn.out_proj", VALUE_COLUMNS),
    {0},
};

static const rule gemma_rules[] = {
    RULE("per_layer_token_embd", "model.embed_tokens_per_layer"),
    RULE("per_layer_model_proj", "model.per_layer_model_projection"),
    RULE("per_layer_proj_norm", "model.per_layer_projection_norm"),
    TREATED("blk.ffn_norm", "pre_feedforward_layernorm", NORM),
    TREATED("blk.post_ffw_norm", "post_feedforward_layernorm", NORM),
    RULE("blk.pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    RULE("blk.post_ffw_norm_1", "post_feedforward_layernorm_1"),
    RULE("blk.post_ffw_norm_2", "post_feedforward_layernorm_2"),
    RULE("blk.ffn_gate_inp", "router.proj"),
    RULE("blk.ffn_gate_inp.scale", "router.scale"),
    RULE("blk.ffn_down_exps.scale", "router.per_expert_scale"),
    RULE("blk.ffn_gate_exps", "experts.gate_proj"),
    RULE("blk.ffn_up_exps", "experts.up_proj"),
    RULE("blk.ffn_down_exps", "experts.down_proj"),
    {"blk.ffn_gate_up_exps", "experts.gate_proj", EXPERT_HALF, "experts.up_proj"},
    RULE("blk.inp_gate", "per_layer_input_gate"),
    RULE("blk.proj", "per_layer_projection"),
    RULE("blk.post_norm", "post_per_layer_input_norm"),
    RULE("blk.layer_output_scale.weight", "layer_scalar"),
    {0},
};

static const rule gpt2_rules[] = {
    RULE("token_embd", "wte"),
    RULE("position_embd", "wpe"),
    RULE("output_norm", "ln_f"),
    RULE("blk.attn_norm", "ln_1"),
    TREATED("blk.attn_qkv", "attn.c_attn", TRANSPOSED),
    TREATED("blk.attn_output", "attn.c_proj", TRANSPOSED),
    RULE("blk.ffn_norm", "ln_2"),
    TREATED("blk.ffn_up", "mlp.c_fc", TRANSPOSED),
    TREATED("blk.ffn_down", "mlp.c_proj", TRANSPOSED),
    {0},
};

static const rule gpt_oss_rules[] = {RULE("blk.ffn_gate_inp", "mlp.router"), {0}};
static const rule phi3_rules[] = {RULE("blk.ffn_up", "mlp.gate_up_proj"), {0}};

static const rule *const own_rules[] = {
    [TN_GGUF_USUAL_NAMES] = usual_rules,     [TN_GGUF_HYBRID_NAMES] = hybrid_rules,
    [TN_GGUF_GEMMA_NAMES] = gemma_rules,     [TN_GGUF_GPT2_NAMES] = gpt2_rules,
    [TN_GGUF_GPT_OSS_NAMES] = gpt_oss_rules, [TN_GGUF_PHI3_NAMES] = phi3_rules,
};

static const rule *find_rule(const char **ending, const rule *rules, const char *name) {
    for (; rules->stored; rules++) {
        if (tn_str_starts_with(tn_str_of(name), tn_str_of(rules->stored))) {
            *ending = name + strlen(rules->stored);
            if (!**ending || strcmp(*ending, ".weight") == 0 || strcmp(*ending, ".bias") == 0) {
                return rules;
            }
        }
    }
    return NULL;
}

/* A tensor on its way from how it is stored to how it is wanted. */
typedef struct piece {
    const tn_gguf_tensor *stored;
    bool is_second;
    tn_tensor tensor;
    tn_gguf_view view;
} piece;

static tine_status expect_size(const piece *part, int32_t axis, int64_t size, tine_error *error) {
    const tn_gguf_tensor *stored = part->stored;
    if (axis >= stored->rank || stored->shape[axis] != size) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has %" PRId64 " %s, but the metadata calls for %" PRId64,
                       stored->file, stored->name, stored->shape[axis], axis ? "columns" : "rows",
                       size);
    }
    return TINE_OK;
}

/* Heads of `unit` rows, from `start` on. */
static tn_gguf_swap value_heads(const tn_gguf_model *model, int64_t unit, int64_t start) {
    const int32_t group = model->value_heads / model->key_heads;
    const bool moved = model->architecture->tiles_value_heads && group > 1;
    return (tn_gguf_swap){model->key_heads, group, moved ? unit : 0, start};
}

static tine_status plan_delta(piece *part, const tn_gguf_model *model, treatment kind,
                              tine_error *error) {
    const int64_t heads = model->value_heads;
    const int64_t size = model->value_size;
    const int64_t keys = 2 * (int64_t)model->key_heads * model->key_size;
    const int64_t values = heads * size;
    tn_gguf_view *view = &part->view;
    int64_t *shape = part->tensor.shape;
    switch (kind) {
    case CHANNELS:
    case VALUES:
        view->rows = value_heads(model, size, kind == CHANNELS ? keys : 0);
        return expect_size(part, 0, view->rows.start + values, error);
    case CHANNELS_AND_VALUES:
        view->rows = value_heads(model, size, part->is_second ? 0 : keys);
        view->first_row = part->is_second ? keys + values : 0;
        shape[0] = view->rows.start + values;
        return expect_size(part, 0, keys + 2 * values, error);
    case HEADS_TWICE:
        view->rows = value_heads(model, 1, 0);
        view->first_row = part->is_second ? heads : 0;
        shape[0] = heads;
        return expect_size(part, 0, 2 * heads, error);
    case HEAD_HALF:
        view->rows = (tn_gguf_swap){2, model->key_heads, .unit = heads / model->key_heads};
        view->first_row = part->is_second ? view->rows.unit : 0;
        shape[0] = heads;
        return expect_size(part, 0, 2 * heads, error);
    case TAPS:
        view->is_vector = true;
        shape[2] = shape[part->tensor.rank - 1];
        shape[1] = 1;
        part->tensor.rank++;
        view->rows = value_heads(model, size * shape[2], keys * shape[2]);
        return expect_size(part, 0, keys + values, error);
    case VALUE_COLUMNS:
        view->columns = value_heads(model, size, 0);
        return expect_size(part, 1, values, error);
    default:
        view->change = kind == RATES ? TN_GGUF_MINUS_EXP : TN_GGUF_SAME;
        view->rows = value_heads(model, 1, 0);
        return expect_size(part, 0, heads, error);
    }
}

static tine_status plan(piece *part, const tn_gguf_model *model, treatment kind,
                        tine_error *error) {
    tn_gguf_view *view = &part->view;
    int64_t *shape = part->tensor.shape;
    const int64_t half = TN_DIVIDE_UP(model->head_size, 2);
    switch (kind) {
    case PLAIN:
    case TRANSPOSED:
        return TINE_OK;
    case NORM:
        view->change = model->architecture->adds_one_to_norms ? TN_GGUF_PLUS_ONE : TN_GGUF_SAME;
        return TINE_OK;
    case ROTARY_ROWS:
        view->rows = (tn_gguf_swap){2, half, .unit = model->architecture->pairs_rotary_rows};
        return view->rows.unit ? expect_size(part, 0, TN_ROUND_UP(shape[0], 2 * half), error)
                               : TINE_OK;
    case ONE_ROW:
        if (view->is_vector) {
            view->is_vector = false;
            shape[1] = shape[0];
            shape[0] = 1;
            part->tensor.rank = 2;
        }
        return TINE_OK;
    case EXPERT_HALF:
        shape[1] /= 2;
        view->rows = (tn_gguf_swap){2, shape[0], .unit = shape[1]};
        view->first_row = part->is_second ? shape[1] : 0;
        return part->stored->rank == 3 && part->stored->shape[1] % 2 == 0
                   ? TINE_OK
                   : TN_FAIL(error, TINE_BAD_FILE,
                             "%s: tensor %s must hold as many gate rows as up rows for each expert",
                             part->stored->file, part->stored->name);
    default:
        return plan_delta(part, model, kind, error);
    }
}

static tine_status add(tn_tensors *out, const tn_gguf_model *model, piece part, treatment kind,
                       const char *name, tine_error *error) {
    const tn_gguf_tensor *stored = part.stored;
    const tn_gguf_type *type = stored->type;
    tn_tensor *tensor = &part.tensor;
    *tensor = (tn_tensor){.name = tn_arena_copy(&out->arena, name, strlen(name)),
                          .file = stored->file,
                          .stored_type = type->name,
                          .format = type->format,
                          .rank = stored->rank};
    memcpy(tensor->shape, stored->shape, sizeof stored->shape);
    const tn_gguf_view *view = &part.view;
    part.view.is_vector =
        stored->rank == 1 || tn_str_ends_with(tn_str_of(name), tn_str_of(".bias"));
    TN_TRY(plan(&part, model, kind, error));
    if ((view->is_vector && type->unpack) || (view->change && type->format != TN_F32)) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s: tensor %s has type %s, but must be F32",
                       stored->file, stored->name, type->name);
    }
    const bool is_as_stored = !type->unpack && !view->rows.unit && !view->columns.unit &&
                              !view->change && !view->first_row &&
                              (kind != TRANSPOSED || view->is_vector);
    if (is_as_stored) {
        tensor->bytes = stored->bytes;
    } else {
        tensor->source = tn_gguf_source(stored, *view, &out->arena);
    }
    if (!tensor->name || !(is_as_stored || tensor->source) ||
        !TN_RESERVE(out->items, out->capacity, out->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    out->items[out->count++] = *tensor;
    return TINE_OK;
}

static tine_status present(tn_tensors *out, const tn_gguf_model *model,
                           const tn_gguf_tensor *stored, tine_error *error) {
    char key[300]; /* the stored name without its layer's number */
    char scope[48] = "";
    snprintf(key, sizeof key, "%s", stored->name);
    const size_t digits = strncmp(key, "blk.", 4) == 0 ? strspn(key + 4, "0123456789") : 0;
    if (digits > 0) {
        const long layer = strtol(key + 4, NULL, 10);
        if (layer >= model->layers && layer < model->layers + model->extra_layers) {
            return TINE_OK;
        }
        snprintf(key, sizeof key, "blk%s", stored->name + 4 + digits);
        snprintf(scope, sizeof scope, "%s.%ld.",
                 model->architecture->names == TN_GGUF_GPT2_NAMES ? "h" : "model.layers", layer);
    } else if (strcmp(key, "rope_freqs.weight") == 0 || strncmp(key, "rope_factors_", 13) == 0) {
        return TINE_OK; /* these are in the config */
    }
    const char *ending = NULL;
    const rule *found = find_rule(&ending, own_rules[model->architecture->names], key);
    found = found ? found : find_rule(&ending, usual_rules, key);
    if (!found) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s: tensor %s is not known in a %s model",
                       stored->file, stored->name, model->architecture->name);
    }
    for (int half = 0; half < (found->second_name ? 2 : 1); half++) {
        char name[128];
        snprintf(name, sizeof name, "%s%s%s", scope, half ? found->second_name : found->name,
                 ending);
        TN_TRY(add(out, model, (piece){stored, .is_second = half}, found->treatment, name, error));
    }
    return TINE_OK;
}

tine_status tn_gguf_present(tn_tensors *out, const tn_gguf_model *model, tine_error *error) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        TN_TRY(present(out, model, &model->tensors.items[i], error));
    }
    return tn_tensors_sort(out, error);
}
