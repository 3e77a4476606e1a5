"""The routed, hybrid and Gemma families against transformers, with every candidate of the experts
and delta ops forced in turn."""

import json
import shutil

import pytest
from support import families
from support.checkpoints import edit_json, edit_tensors, make_checkpoint, torch_device
from support.families import FULL, LINEAR, MXFP4, is_routed, wrapped
from support.locations import needs_corpus
from support.logits import DEVICES, Reference, Script, mixed_script, random_tokens, targets_of

FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}

# name: (config.json, options for make_checkpoint, a tensor that shows the layout).
CASES = {
    "mixtral": (families.MIXTRAL, {}, "model.layers.0.block_sparse_moe.experts.4.w3.weight"),
    "qwen3_moe": (families.QWEN3_MOE, {}, "model.layers.0.mlp.experts.10.up_proj.weight"),
    "qwen3_moe-stacked-some-dense": (
        families.QWEN3_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 50},
        {"stacked": True, "dtype": "float16"},
        "model.layers.1.mlp.experts.gate_up_proj",
    ),
    "qwen3_next-wider-shared": (
        families.QWEN3_NEXT
        | {"shared_expert_intermediate_size": 52, "attention_bias": True}
        | {"linear_conv_kernel_dim": 3},
        {},
        "model.layers.0.linear_attn.in_proj_qkvz.weight",
    ),
    "qwen3_5-real-heads": (
        wrapped(
            families.QWEN3_5
            | FEW_HEADS
            | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
            | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "rope_parameters": MROPE}
            | {"layer_types": [LINEAR, LINEAR, FULL]}
        ),
        {},
        "model.language_model.layers.0.linear_attn.in_proj_z.weight",
    ),
    "qwen3_5_moe": (
        wrapped(families.QWEN3_5_MOE),
        {"stacked": True},
        "model.language_model.layers.0.mlp.experts.gate_up_proj",
    ),
    "gemma2": (families.GEMMA2, {}, "model.layers.0.pre_feedforward_layernorm.weight"),
    "gemma3": (wrapped(families.GEMMA3), {}, "language_model.model.embed_tokens.weight"),
    "gemma4-real-heads": (
        families.GEMMA4 | FEW_HEADS | {"head_dim": 256, "global_head_dim": 512},
        {},
        "model.layers.0.layer_scalar",
    ),
    "gemma4-routed": (
        wrapped(families.GEMMA4_ROUTED),
        {},
        "model.language_model.layers.0.experts.gate_up_proj",
    ),
    "gemma4-sharing": (families.GEMMA4_SHARING, {}, "model.embed_tokens_per_layer.weight"),
    "gpt_oss-mxfp4": (
        families.GPT_OSS | MXFP4,
        {},
        "model.layers.0.mlp.experts.gate_up_proj_blocks",
    ),
    "gpt_oss": (
        families.GPT_OSS | {"hidden_size": 84, "intermediate_size": 50, "head_dim": 22},
        {},
        "model.layers.0.mlp.experts.gate_up_proj",
    ),
}

# These differ from the cases above only in how they are read, so `ref` is enough.
SPELLINGS = {
    "mixtral-stacked-window": (
        families.MIXTRAL | {"sliding_window": 20},
        {"stacked": True},
        "model.layers.0.mlp.experts.down_proj",
    ),
    "qwen3_5-text-tied": (
        families.QWEN3_5 | {"tie_word_embeddings": True},
        {"stacked": True},
        "model.layers.0.linear_attn.A_log",
    ),
    "qwen3_5_moe-text-per-expert": (
        families.QWEN3_5_MOE,
        {},
        "model.layers.0.mlp.experts.0.gate_proj.weight",
    ),
    "gemma3-text": (
        families.GEMMA3
        | {"rope_theta": 300.0, "rope_local_base_freq": 50.0, "final_logit_softcapping": 2.0},
        {},
        "model.layers.0.self_attn.q_norm.weight",
    ),
}


def script_of(length):
    return mixed_script(random_tokens(330, length, 1), random_tokens(330, 40, 2))


def reference_of(folder, config, options, tensor, length):
    from safetensors import safe_open

    make_checkpoint(folder, config, **options)
    with safe_open(folder / "model.safetensors", "pt") as stored:
        names = stored.keys()
    assert tensor in names
    return Reference(folder, script_of(length), is_routed(config))


@pytest.fixture(scope="module", params=CASES)
def reference(request, tmp_path_factory):
    return reference_of(tmp_path_factory.mktemp(request.param), *CASES[request.param], length=200)


@pytest.mark.parametrize("device", [pytest.param("ref", marks=pytest.mark.slow), "cpu", "cuda"])
def test_family(reference, device):
    reference.check(device)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling(tmp_path, name):
    reference_of(tmp_path, *SPELLINGS[name], length=50).check("ref")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_moe", "qwen3_next-wider-shared", "gemma3", "gemma4-routed", "gpt_oss"]
)
def test_a_config_as_transformers_saves_it_now(tmp_path, name):
    from transformers import AutoConfig

    reference = reference_of(tmp_path, *CASES[name], length=50)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    reference.check("ref")


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (families.QWEN3_NEXT, ["mtp.fc.weight", "mtp.layers.0.mlp.gate.weight"]),
        (
            families.GEMMA4_SHARING,
            [f"model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")],
        ),
    ],
)
def test_published_extras_are_passed_over(tmp_path, config, names):
    import torch

    reference = Reference(make_checkpoint(tmp_path, config), script_of(50))
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(3) for name in names})
    reference.check("ref")


@pytest.mark.parametrize("widened", ["shared_expert.", "experts.3.up_proj"])
def test_experts_in_mixed_formats(tmp_path, widened):
    def widen(tensors):
        return tensors | {
            name: 1.01 * data.float() for name, data in tensors.items() if widened in name
        }

    edit_tensors(make_checkpoint(tmp_path, families.QWEN3_NEXT), widen)
    Reference(tmp_path, script_of(50)).check("ref")


@pytest.fixture(scope="module")
def published_qwen3_5(tmp_path_factory):
    """Two tensors of each DeltaNet are float32, the head is tied, and the only shard has a name of
    its own kind. Small taps let queries and keys take either sign, so that now and then the norm
    after their product magnifies a rounding. Hence the bound on the median."""

    def as_published(name, data):
        if name.endswith(("A_log", "linear_attn.norm.weight")):
            return 1.001 * data.float()
        return data / 4 if name.endswith("conv1d.weight") else data

    folder = tmp_path_factory.mktemp("published")
    tied = {"tie_word_embeddings": True}
    make_checkpoint(folder, wrapped(families.QWEN3_5 | tied) | tied)
    shard = "model.safetensors-00001-of-00001.safetensors"
    weight_map = {}

    def edit(tensors):
        weight_map.update(dict.fromkeys(tensors, shard))
        return {name: as_published(name, data) for name, data in tensors.items()}

    edit_tensors(folder, edit)
    assert "lm_head.weight" not in weight_map
    (folder / "model.safetensors").rename(folder / shard)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Reference(folder, script_of(100), routed=True)


@pytest.mark.parametrize("device", DEVICES)
def test_qwen3_5_as_published(published_qwen3_5, device):
    published_qwen3_5.check(device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "change"),
    [
        (families.GEMMA2, {"attn_logit_softcapping": None}),
        (families.GEMMA2, {"final_logit_softcapping": None}),
        (families.GPT_OSS | MXFP4, {"swiglu_limit": 1000}),
        (families.QWEN3_MOE, {"norm_topk_prob": False}),
    ],
)
def test_the_bounds_notice(tmp_path, config, change):
    reference = Reference(make_checkpoint(tmp_path, config), script_of(50), is_routed(config))
    edit_json(tmp_path / "config.json", **change)
    for device in ["ref", "cpu"]:
        with pytest.raises(AssertionError, match="of the bound"):
            reference.check(device)


VOCABULARY = 2048
SHORT_PROMPT = 128


def benchmarked_script(prompt, batch):
    """The steps of `tine bench` for one sequence, after a long prompt and after a short one; then
    a prompt with enough outputs for a median, and a batch that decodes together."""
    lengths = [prompt + 24, SHORT_PROMPT + 24, prompt] + [10] * batch
    sequences = [random_tokens(VOCABULARY, length, seed) for seed, length in enumerate(lengths)]
    steps = [[(0, prompt, 1)]] + [[(0, 1, 1)]] * 24
    steps += [[(1, SHORT_PROMPT, 1)]] + [[(1, 1, 1)]] * 24 + [[(2, prompt, 64)]]
    steps += [[(3 + index, rows, 1) for index in range(batch)] for rows in (8, 1, 1)]
    return Script(sequences, steps)


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize("model", families.BENCHMARKED)
def test_benchmarked_plans_at_real_widths(tmp_path, model):
    targets_of("cuda")
    config = families.text_of(families.corpus_config(model)) | families.BENCHMARKED[model]
    config |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    make_checkpoint(tmp_path, config, stacked=True, device=torch_device())
    Reference(tmp_path, benchmarked_script(2048, 16), routed=True).check("cuda")
    shutil.rmtree(tmp_path)
