"""Lone decode under each executor, at sizes that the resident kernel takes, which fill no slab."""

from dataclasses import replace

import pytest
from support import families
from support.checkpoints import SMALL, make_checkpoint
from support.containers import write_four_bits
from support.families import MXFP4, is_routed
from support.logits import Reference, Script, distances, random_tokens, targets_of, tine_logits

INT8 = 1  # TINE_KV_INT8
SIZES = SMALL | {"hidden_size": 320, "intermediate_size": 1344, "max_position_embeddings": 8192}
QWEN3 = {"model_type": "qwen3", **SIZES, "head_dim": 128}
EXPERTS = {"num_experts": 136, "num_experts_per_tok": 5, "moe_intermediate_size": 192}

# name: (config.json, its weights)
CASES = {
    "qwen3": (QWEN3, "bfloat16"),
    "qwen3-4-bit": (QWEN3 | {"intermediate_size": 6400}, "4-bit"),
    "fewer-columns-than-blocks": (QWEN3 | {"hidden_size": 64, "head_dim": 32}, "bfloat16"),
    "biases-and-two-blocks-to-a-head": (
        {"model_type": "llama", **SIZES, "attention_bias": True, "mlp_bias": True}
        | {"num_attention_heads": 40, "num_key_value_heads": 4, "head_dim": 40},
        "float16",
    ),
    "window": (
        {"model_type": "mistral", **SIZES, "head_dim": 64, "sliding_window": 300},
        "bfloat16",
    ),
    "routed": ({**QWEN3, "model_type": "qwen3_moe", **EXPERTS}, "bfloat16"),
    "mxfp4": (
        families.GPT_OSS
        | {"hidden_size": 192, "intermediate_size": 160, "num_local_experts": 8}
        | MXFP4,
        "bfloat16",
    ),
}


def script(longest=4200):
    """A few lone steps from each of these positions, so that attention has from 1 to 32 splits."""
    steps, length = [], 0
    for start in [start for start in (0, 62, 254, 600, 1100, 4200) if start <= longest]:
        steps += [[(0, start - length, 1)]] if start else []
        steps += [[(0, 1, 1)]] * 5
        length = start + 5
    return Script([random_tokens(330, length, 0)], steps)


def make(folder, name):
    config, weights = CASES[name]
    if weights != "4-bit":
        return make_checkpoint(folder, config, weights)
    write_four_bits(make_checkpoint(folder, config), folder / weights)
    return folder / weights


def needs_hopper():
    if "sm_90" not in targets_of("cuda"):
        pytest.skip("the resident kernel is for Hopper")


@pytest.mark.parametrize("name", CASES)
def test_logits(tmp_path, name):
    needs_hopper()
    folder = make(tmp_path, name)
    assert "the last executor" in tine_logits(folder, "cuda", script(), "sm_90")
    Reference(folder, script(), is_routed(CASES[name][0])).check("cuda")


@pytest.mark.parametrize("name", ["qwen3", "window"])
def test_a_narrow_cache(tmp_path, name):
    """Against `ref`, which rounds alike: no further than twice the ops' own kernels are."""
    needs_hopper()
    folder, narrow = make(tmp_path, name), replace(script(600), kv_type=INT8)
    expected = tine_logits(folder, "ref", narrow)["estimates"]
    rounds = tine_logits(folder, "cuda", narrow, "sm_90")
    usual = distances(rounds["candidate 0:"], expected).max()
    assert distances(rounds["the last executor"], expected).max() < 2 * usual
