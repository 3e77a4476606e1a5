"""What `tine inspect` makes of each family's configs and tensors, sound or not."""

import json
import random

import pytest
from support import families
from support.checkpoints import edit_json, edit_tensors, make_checkpoint
from support.families import (
    FULL,
    GEMMA2,
    GEMMA3,
    GEMMA4,
    GEMMA4_ROUTED,
    GEMMA4_SHARING,
    GPT_OSS,
    LINEAR,
    MIXTRAL,
    MXFP4,
    QWEN3_5,
    QWEN3_MOE,
    QWEN3_NEXT,
    SLIDING,
)
from support.locations import CORPUS, needs_corpus

WITH_DEFAULT_SIZES = ["mixtral", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "gpt_oss"]
WITH_DEFAULT_SIZES += ["gemma2", "gemma3", "gemma3_text", "gemma4"]
SUPPORTED = ["llama", "mistral", "qwen2", "qwen3", "phi3", *WITH_DEFAULT_SIZES]
SUPPORTED += ["qwen3_vl", "qwen3_vl_moe"]

ENCODERS = ["bert", "xlm-roberta", "modernbert"]


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def describe(tine, path):
    return tine.json("inspect", path, "--json", "--device", "cpu")


def text_parameters(path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(path)
    text = config.get_text_config()
    text.tie_word_embeddings = config.tie_word_embeddings
    with torch.device("meta"):
        if config.model_type.startswith("qwen3_vl"):  # its text model has no class with a head
            whole = AutoModelForImageTextToText.from_config(config)
            return whole.num_parameters() - whole.model.visual.num_parameters()
        return AutoModelForCausalLM.from_config(text).num_parameters()


def encoder_parameters(path):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    return sum(x.numel() for name, x in model.named_parameters() if not name.startswith("pooler"))


@needs_corpus
@pytest.mark.slow
def test_corpus_configs_are_counted_right_or_refused_by_name(tine):
    accepted = set()
    for path in sorted((CORPUS / "configs").glob("*.json")):
        config = json.loads(path.read_text())
        if config["model_type"] in ENCODERS:
            assert describe(tine, path)["parameters"] == encoder_parameters(path), path.name
        elif config["model_type"] not in SUPPORTED:
            assert f'model_type "{config["model_type"]}"' in tine.fails("inspect", path)
        else:
            info = describe(tine, path)
            assert info["parameters"] == text_parameters(path), path.name
            quantised = set(info["formats"].split(", ")) - {"bf16", "f16", "f32"}
            assert bool(quantised) == ("quantization_config" in config), path.name
            accepted.add(config["model_type"])
    assert accepted == set(SUPPORTED)


@pytest.mark.slow
def test_sizes_default_as_in_transformers(tine, tmp_path):
    for family in WITH_DEFAULT_SIZES:
        path = written(tmp_path, {"model_type": family})
        assert describe(tine, path)["parameters"] == text_parameters(path), family


@pytest.mark.parametrize(
    ("config", "formats"),
    [(GEMMA4_ROUTED, "bf16"), (GEMMA3, "bf16"), (GPT_OSS | MXFP4, "bf16, mxfp4")],
)
def test_a_checkpoint_is_described_as_its_config_alone_is(tine, tmp_path, config, formats):
    stored = describe(tine, make_checkpoint(tmp_path, config))
    bare = describe(tine, tmp_path / "config.json")
    assert stored["has_weights"] and not bare["has_weights"]
    assert stored["formats"] == bare["formats"] == formats
    assert stored["parameters"] == bare["parameters"]
    assert stored["weight_bytes"] == pytest.approx(bare["weight_bytes"], rel=0.01)


MOST_HEADS = {"num_attention_heads": 1024, "num_key_value_heads": 1024, "head_dim": 512}
BAD_CONFIGS = [
    (MIXTRAL, {"num_local_experts": 0}, "num_local_experts is 0"),
    (MIXTRAL, {"num_local_experts": 1}, "num_experts_per_tok defaults to 2"),
    (MIXTRAL, MXFP4, 'quantization_config.quant_method "mxfp4"'),
    (MIXTRAL, MOST_HEADS | {"num_hidden_layers": 300}, "num_hidden_layers is 300"),
    (QWEN3_MOE, {"num_experts": 2000}, "num_experts is 2000"),
    (QWEN3_MOE, {"num_experts_per_tok": 12}, "num_experts_per_tok is 12"),
    (QWEN3_MOE, {"mlp_only_layers": ["1"]}, "mlp_only_layers item 0"),
    (QWEN3_NEXT, {"num_experts": 64, "num_experts_per_tok": 32}, "num_experts_per_tok is 32"),
    (QWEN3_5, {"linear_key_head_dim": 256}, "linear_key_head_dim is 256"),
    (QWEN3_5, {"linear_value_head_dim": 15}, "linear_value_head_dim is 15"),
    (QWEN3_5, {"linear_num_key_heads": 4}, "linear_num_key_heads is 4"),
    (QWEN3_5, {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim is 5"),
    (QWEN3_5, {"hidden_act": "gelu"}, "hidden_act must be silu"),
    (QWEN3_5, {"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid"'),
    (QWEN3_5, {"attn_output_gate": False}, "attn_output_gate must be true"),
    (QWEN3_5, {"layer_types": [LINEAR, SLIDING, FULL]}, 'layer_types has "sliding_attention"'),
    (
        QWEN3_5,
        {"num_hidden_layers": 99, "linear_num_value_heads": 1024}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "num_hidden_layers is 99",
    ),
    (GEMMA2, {"sliding_window": None}, "layer_types has sliding_attention, but no"),
    (GEMMA2, {"attn_logit_softcapping": 0}, "attn_logit_softcapping is 0"),
    (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
    (families.wrapped(GEMMA3 | {"head_dim": 514}), {}, "text_config.head_dim gives heads"),
    (GEMMA4, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention covers text"),
    (GEMMA4, {"global_head_dim": 1024}, "global_head_dim is 1024"),
    (GEMMA4, {"num_global_key_value_heads": 4}, "num_global_key_value_heads is 4"),
    (GEMMA4, {"per_layer_config": {"2": {"head_dim": 8}}}, "per_layer_config differs"),
    (GEMMA4, {"per_layer_config": {"0": {"sliding_window": 8}}}, "per_layer_config.0 may set"),
    (GEMMA4, {"enable_moe_block": True}, "num_experts is missing"),
    (GEMMA4_SHARING, {"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves no layer of full"),
    (GEMMA4_SHARING, {"hidden_size_per_layer_input": 20}, "hidden_size_per_layer_input is 20"),
    (GEMMA4_SHARING, {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input is 300"),
    (GPT_OSS, MXFP4 | {"intermediate_size": 48}, "intermediate_size is 48, but MXFP4"),
]


@pytest.mark.parametrize(
    ("config", "changes", "words"), BAD_CONFIGS, ids=[case[2] for case in BAD_CONFIGS]
)
def test_a_bad_config_field_is_named(tine, tmp_path, config, changes, words):
    assert f"config.json: {words}" in tine.fails("inspect", written(tmp_path, config | changes))


def test_random_configs_are_described_or_refused_by_field(tine, tmp_path):
    chance = random.Random(0)
    configs = [
        MIXTRAL,
        QWEN3_MOE,
        QWEN3_NEXT,
        GEMMA3,
        GEMMA4_ROUTED,
        GEMMA4_SHARING,
        GPT_OSS | MXFP4,
    ]
    values = [None, 0, 1, 2, 3, 32, 128, 512, 1024, 2**19, 2**31 - 1, True, "a", [], {"1": {}}]
    outcomes = set()
    for _ in range(40):
        config = chance.choice(configs)
        config = config | {key: chance.choice(values) for key in chance.sample([*config], 2)}
        process = tine.start("inspect", written(tmp_path, config), "--device", "cpu")
        _, message = process.communicate()
        assert process.returncode == (1 if b"config.json: " in message else 0), (config, message)
        assert b"Sanitizer" not in message and b"runtime error" not in message, (config, message)
        outcomes.add(process.returncode)
    assert outcomes == {0, 1}


def test_damaged_experts_are_named(tine, tmp_path):
    scales = "model.layers.1.mlp.experts.down_proj_scales"
    folder = make_checkpoint(tmp_path / "packed", GPT_OSS | MXFP4)
    edit_tensors(folder, lambda tensors: tensors | {scales: tensors[scales][:6]})
    assert f"{scales} has shape [6, 96, 5], but" in tine.fails("inspect", folder)
    edit_tensors(folder, lambda tensors: tensors | {scales: tensors[scales].float()})
    assert f"{scales} has dtype F32, and not U8" in tine.fails("inspect", folder)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b'"shape":[7,96,5]', b'"shape":[8,96,5]', 1))
    assert "its shape needs 3840 bytes" in tine.fails("inspect", folder)

    lost = "model.layers.2.block_sparse_moe.experts.3.w2.weight"
    folder = make_checkpoint(tmp_path / "apart", MIXTRAL)
    edit_tensors(folder, lambda tensors: {n: data for n, data in tensors.items() if n != lost})
    assert f"{lost} is missing" in tine.fails("inspect", folder)
    edit_json(folder / "config.json", num_hidden_layers=2)
    assert "model.layers.2.block_sparse_moe.experts.0.w1.weight is left unused" in tine.fails(
        "inspect", folder
    )
