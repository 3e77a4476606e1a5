"""Small configs of the routed, hybrid and Gemma families, with sizes that fill no tile."""

import json

from support.checkpoints import SMALL
from support.locations import CORPUS

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
FOUR_BITS = {"quantization_config": {"bits": 4, "group_size": 64}}  # MLX's

MIXTRAL = {"model_type": "mixtral", **SMALL, "num_local_experts": 5, "intermediate_size": 70}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 38}
QWEN3_MOE = {"model_type": "qwen3_moe", **SMALL, **EXPERTS, "head_dim": 32, "norm_topk_prob": True}

HYBRID = {
    **SMALL,
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 14,
    "full_attention_interval": 2,
}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 38}
QWEN3_NEXT = {"model_type": "qwen3_next", **HYBRID, **SHARED}
QWEN3_5 = {"model_type": "qwen3_5_text", **HYBRID}
QWEN3_5_MOE = {"model_type": "qwen3_5_moe_text", **HYBRID, **SHARED}

GEMMA = {**SMALL, "head_dim": 24, "sliding_window": 37}
GEMMA2 = {
    "model_type": "gemma2",
    **GEMMA,
    "query_pre_attn_scalar": 13,
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 2.0,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    **GEMMA,
    "query_pre_attn_scalar": 30,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "model_type": "gemma4_text",
    **GEMMA,
    "layer_types": [SLIDING, FULL, FULL],
    "global_head_dim": 48,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 2.0,
}
GEMMA4_ROUTED = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 11,
    "top_k_experts": 3,
    "moe_intermediate_size": 38,
}
GEMMA4_SHARING = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 340,
    "rms_norm_eps": 0.01,
}

GPT_OSS = {
    "model_type": "gpt_oss",
    **SMALL,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_local_experts": 7,
    "sliding_window": 37,
}

# Each with the fewest layers that have all its types of layer, and an experts op over every token.
BENCHMARKED = {
    "Qwen--Qwen3-30B-A3B": {"num_hidden_layers": 2},
    "Qwen--Qwen3.5-35B-A3B": {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]},
    "google--gemma-4-26B-A4B": {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
    "openai--gpt-oss-20b": {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
}

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
TOWERS = {
    "gemma3": {"vision_config": TOWER | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
        "audio_config": TOWER | {"output_proj_dims": 8},
    },
    "qwen3_5": {"vision_config": QWEN_TOWER | {"out_hidden_size": 84}},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER | {"out_hidden_size": 84}},
}


def wrapped(text):
    """The multimodal model around a text model."""
    family = text["model_type"].removesuffix("_text")
    return {"model_type": family, "text_config": text, **TOWERS[family]}


def text_of(config):
    return config.get("text_config", config)


def corpus_config(name):
    return json.loads((CORPUS / "configs" / f"{name}.json").read_text())


def is_routed(config):
    return bool({"num_experts", "num_local_experts"} & set(text_of(config)))
