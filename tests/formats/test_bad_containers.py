"""Quantised checkpoints that are damaged, inconsistent or of a kind that Tine does not read."""

import json
import random

import numpy as np
import pytest
from container_cases import MODELS, inspect, needs_a_library, refusal, run_inspect
from support.containers import read, tine_weights, write

UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.3"


def group_of(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


BAD_SCHEMES = {
    '"hqq" is not supported': {"quant_method": "hqq"},
    "quant_method is missing": {},
    "bits is 7": {"bits": 7, "group_size": 64},
    "group_size is 48": {"bits": 4, "group_size": 48},
    'mode "ternary"': {"bits": 2, "mode": "ternary"},
    "lm_head.bits is 1": {"bits": 4, "lm_head": {"bits": 1}},
    "bits is 3": {"quant_method": "gptq", "bits": 3},
    "group_size is 0": {"quant_method": "gptq", "group_size": 0},
    'checkpoint_format "marlin"': {"quant_method": "gptq", "checkpoint_format": "marlin"},
    'dynamic has "("': {"quant_method": "gptq", "dynamic": {"-:(": {}}},
    "too long to match": {"quant_method": "gptq", "dynamic": {r"-:(.*.*)*\d{9}": {}}},
    'version "gemv"': {"quant_method": "awq", "version": "gemv"},
    "bits is 8": {"quant_method": "awq", "bits": 8},
    'fmt "e5m2"': {"quant_method": "fp8", "fmt": "e5m2"},
    "weight_block_size must be": {"quant_method": "fp8", "weight_block_size": [0, 128]},
    'quant_algo "INT4_AWQ"': {"quant_algo": "INT4_AWQ"},
    "load_in_8bit": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    'format "marlin-24"': group_of() | {"format": "marlin-24"},
    "transform_config": group_of() | {"transform_config": {"config_groups": {"u": {}}}},
    "sparsity_config.format": group_of() | {"sparsity_config": {"format": "sparse-bitmask"}},
    "num_bits is 6": group_of(num_bits=6, type="float"),
    'type "codebook"': group_of(type="codebook"),
}


@pytest.mark.parametrize("words", BAD_SCHEMES)
def test_another_scheme_is_refused_by_name(tmp_path, words):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(MODELS["dense"] | {"quantization_config": BAD_SCHEMES[words]}))
    message = refusal(path)
    assert "config.json: quantization_config" in message and words in message


def changed(shelf, folder, name, tensor, change):
    """A copy with one tensor changed or added, or gone if `change` gives None."""
    config, tensors = read(shelf[name].folder)
    tensors[tensor] = change(tensors.get(tensor))
    write(folder, config, {key: value for key, value in tensors.items() if value is not None})
    return folder


def with_first(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[0] = value
        return tensor

    return change


STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"
DAMAGE = [
    ("gptq", f"{UP}.g_idx", with_first(1), "puts column 0 in group 1, but there are 1"),
    ("gptq", f"{UP}.g_idx", with_first(-1), "puts column 0 in group -1"),
    ("gptq", f"{UP}.g_idx", lambda t: t[1:], "has shape [127], but"),
    ("gptq-2-v2", f"{UP}.g_idx", with_first(1), "puts too many columns in group 1"),
    ("gptq", f"{UP}.qzeros", lambda t: t + 1, "has zero points off the middle"),
    ("gptq", f"{UP}.qzeros", with_first(-0x77777778), "has zero points off the middle"),
    ("gptq-orders", f"{UP}.g_idx", lambda t: None, ", which is missing"),
    ("gptq", f"{UP}.qzeros", lambda t: None, ", which is missing"),
    ("gptq", f"{UP}.qweight", lambda t: t[:0], "is empty"),
    ("gptq", f"{UP}.qweight", lambda t: t[:15], "has rows of 120 weights"),
    ("awq", f"{UP}.scales", lambda t: t.T, "has shape [384, 1], but"),
    ("awq", f"{UP}.qweight", lambda t: t.long(), "has dtype I64"),
    ("fp8", f"{UP}.weight_scale_inv", lambda t: t[1:], "has shape [5, 1], but"),
    ("fp8", f"{UP}.weight_scale_inv", lambda t: None, ", which is missing"),
    ("modelopt", f"{EXPERT}.up_proj.weight_scale_2", lambda t: t.repeat(2), "has shape [2], but"),
    ("mlx-2", f"{UP}.biases", lambda t: t.float(), "has dtype F32, and not BF16"),
    ("mlx-2", f"{UP}.scales", lambda t: t[:, :2], "has shape [384, 2], but"),
    ("ct-int4", f"{UP}.weight_shape", with_first(2**40), "says [1099511627776, 128]"),
    ("ct-int4", f"{UP}.weight_shape", with_first(383), "says [383, 128]"),
    ("ct-int8", f"{UP}.weight_zero_point", lambda t: None, ", which is missing"),
    ("bnb-nf4-nested", f"{UP}.weight.absmax", lambda t: t[1:], "has shape [767], but"),
    ("bnb-nf4-nested", f"{UP}.weight.quant_map", with_first(2), "has other values"),
    ("bnb-nf4-nested", f"{UP}.weight", lambda t: t[1:], "has 24575 bytes"),
    ("bnb-nf4-nested", STATE, lambda t: t[:-3], "is not a short JSON object"),
]


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        pytest.param(*case, id=case[3], marks=[pytest.mark.slow] * needs_a_library(case[0]))
        for case in DAMAGE
    ],
)
def test_a_damaged_tensor_is_named(shelf, tmp_path, name, tensor, change, words):
    message = refusal(changed(shelf, tmp_path, name, tensor, change))
    assert "model.safetensors: tensor" in message
    assert tensor + (words if words[0] == "," else f" {words}") in message


@pytest.mark.parametrize("dtype", ["I32", "F8_E4M3"])
def test_the_size_of_each_dtype_is_checked(shelf, tmp_path, dtype):
    folder = shelf["awq" if dtype == "I32" else "fp8"].folder
    entry = f'"dtype":"{dtype}","shape":[128,'.encode()
    stored = (folder / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(
        stored.replace(entry, entry.replace(b"128", b"928"))
    )
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    assert "its shape needs" in refusal(tmp_path)


def test_any_tensor_of_another_shape_is_refused(shelf, tmp_path):
    chance = random.Random(0)
    changes = [
        lambda t: t.reshape(-1)[:0],
        lambda t: t.reshape(-1).repeat(3),
        lambda t: t.reshape(-1).repeat(2).reshape(2, 1, 1, -1),
    ]
    for name in ["gptq-orders", "awq", "fp8-stacked", "modelopt"]:
        names = [key for key in read(shelf[name].folder)[1] if "proj" in key and "input" not in key]
        for tensor in chance.sample(names, 6):
            done = run_inspect(changed(shelf, tmp_path, name, tensor, chance.choice(changes)))
            assert done.returncode == 1 and tensor.rpartition(".")[0] in done.stderr, tensor
            assert "Sanitizer" not in done.stderr


def test_experts_are_never_widened(shelf, tmp_path):
    name = "gptq-routed"
    scales = changed(shelf, tmp_path, name, f"{EXPERT}.down_proj.scales", lambda t: t.float())
    assert f"{EXPERT}.down_proj.weight is uint4_g32_f32, but" in refusal(scales)
    order = changed(shelf, tmp_path, name, f"{EXPERT}.up_proj.g_idx", lambda t: t.flip(0))
    assert f"{EXPERT}.up_proj.weight has another act-order" in refusal(order)


def test_only_what_changes_nothing_is_passed_over(shelf, tmp_path):
    import torch

    bias = f"{UP}.bias"
    assert inspect(changed(shelf, tmp_path, "gptq", bias, lambda _: torch.zeros(160)))
    for name, tensor in [("gptq", bias), ("fp8", f"{UP}.pre_quant_scale")]:
        folder = changed(shelf, tmp_path, name, tensor, lambda _: torch.ones(160))
        assert f"{tensor} is left unused" in refusal(folder)


@pytest.mark.slow
def test_older_compressed_tensors_have_an_act_order(shelf, tmp_path):
    """Each column then takes the scale of the group that `weight_g_idx` names."""
    import torch

    module = "model.layers.1.mlp.down_proj"
    groups = torch.randperm(384, generator=torch.Generator().manual_seed(0)).int() // 128
    folder = changed(shelf, tmp_path, "ct-int4", f"{module}.weight_g_idx", lambda _: groups)
    scales = read(folder)[1][f"{module}.weight_scale"].float()
    codes = shelf["ct-int4"].decoded[f"{module}.weight"] / scales.repeat_interleave(128, 1)
    actual = tine_weights(folder)[f"{module}.weight"].numbers
    np.testing.assert_array_equal(actual, (codes.round() * scales[:, groups]).flatten())
