"""The 8-bit KV cache: its definition, what it loses, and the memory that it saves."""

import functools
import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.checkpoints import SMALL, edit_tensors, make_checkpoint
from support.locations import BUILD, CHAT_MODEL, download
from support.logits import (
    distances,
    load_oracle,
    mixed_script,
    random_tokens,
    targets_of,
    tine_logits,
)

INT8 = 1  # TINE_KV_INT8
QWEN2 = {"model_type": "qwen2", **SMALL, "num_hidden_layers": 2}

TEXT = """The lighthouse at Skarv Point was built in 1874, after three ships were lost on the reef
in a single winter. Its keeper climbed the 132 steps every four hours to wind the clockwork that
turned the lens, and wrote the weather in a ledger that the town's museum still has.

def mean_wind(entries):
    speeds = [entry["wind"] for entry in entries if entry["wind"] is not None]
    return sum(speeds) / len(speeds)

Question: how many steps did the keeper of the lighthouse climb, and why? Answer: he climbed 132."""


def rounded(numbers, scale_type):
    scale = (numbers.abs().amax(-1, keepdim=True) / 127).to(scale_type).float()
    return (numbers / scale).round() * scale


def as_defined(keys, values):
    """What program.h says, with the keys mixed back in place of mixing the queries."""
    import torch

    size = keys.shape[-1]
    run = size & -size
    signs = [[(-1) ** (i & j).bit_count() for j in range(run)] for i in range(run)]
    mixing = torch.block_diag(*[torch.tensor(signs) / run**0.5] * (size // run)).to(keys.device)
    return rounded(keys @ mixing, torch.bfloat16) @ mixing, rounded(values, torch.bfloat16)


def as_q8_0(*both):
    """llama.cpp's 8-bit cache: a float16 scale for each 32 numbers."""
    import torch

    return [rounded(heads.unflatten(-1, (-1, 32)), torch.float16).flatten(-2) for heads in both]


def logits_with(cache, model, script):
    """The logits of transformers, whose attention gets what `cache` makes of keys and values."""
    import torch
    from transformers import AttentionInterface

    def attend(module, queries, keys, values, *others, **options):
        kept = cache(keys, values) if cache else (keys, values)
        return AttentionInterface()["sdpa"](module, queries, *kept, *others, **options)

    AttentionInterface.register("rounded_kv", attend)
    model.set_attn_implementation("rounded_kv")
    logits = [
        model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].cpu().numpy()
        for tokens in script.sequences
    ]
    return np.stack([logits[sequence][position] for sequence, position in script.wanted()])


def narrow_logits(folder, device, script, target=None):
    return tine_logits(folder, device, replace(script, kv_type=INT8), target)["estimates"]


def mean_kl(expected, actual):
    import torch

    expected, actual = (torch.tensor(rows).double().log_softmax(-1) for rows in (expected, actual))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def small_script():
    return mixed_script(random_tokens(331, 80, 0), random_tokens(331, 20, 1))


@pytest.mark.parametrize("head_size", [24, 64])
def test_ref_rounds_as_defined(tmp_path, head_size):
    folder = make_checkpoint(tmp_path, QWEN2 | {"head_dim": head_size})
    model, script = load_oracle(folder), small_script()
    expected = logits_with(as_defined, model, script)
    loss = distances(expected, logits_with(None, model, script)).mean()
    # The last bit of a number may tip it to the next code, so the two need not agree exactly.
    assert distances(narrow_logits(folder, "ref", script), expected).mean() < loss / 4


def test_large_key_biases_cost_less_than_with_q8_0(tmp_path):
    def add_outliers(tensors):
        for name, tensor in tensors.items():
            if name.endswith("k_proj.bias"):
                tensor[31::32] = 100  # the channels that turn slowest
            elif name.endswith(("q_proj.weight", "q_proj.bias")):
                tensor[31::32] = 0
        return tensors

    folder = make_checkpoint(tmp_path, QWEN2 | {"head_dim": 64})
    edit_tensors(folder, add_outliers)
    model, script = load_oracle(folder), small_script()
    exact = logits_with(None, model, script)
    peer = mean_kl(exact, logits_with(as_q8_0, model, script))
    assert mean_kl(exact, narrow_logits(folder, "ref", script)) < peer / 4


@functools.cache
def real_case(name):
    """A real model's folder, a script, and the exact logits."""
    from tokenizers import Tokenizer

    folder = download(name)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    script = mixed_script(tokens, tokens[:20])
    return folder, script, logits_with(None, load_oracle(folder), script)


@pytest.mark.slow
@pytest.mark.parametrize("name", [CHAT_MODEL, "openai-community/gpt2"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_real_model(device, name):
    targets_of(device)
    folder, script, exact = real_case(name)
    loss = mean_kl(exact, narrow_logits(folder, device, script))
    print(f"mean KL: {loss:.6f}")
    assert loss < 0.005


@pytest.mark.slow
def test_a_real_model_loses_less_than_with_q8_0():
    folder, script, exact = real_case(CHAT_MODEL)
    # Like the peer, this target rounds nothing but the cache.
    loss = mean_kl(exact, narrow_logits(folder, "cpu", script, "portable"))
    peer = mean_kl(exact, logits_with(as_q8_0, load_oracle(folder), script))
    print(f"mean KL: {loss:.6f}, and with q8_0 {peer:.6f}")
    assert loss < peer


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_cache_takes_about_half(tmp_path, device):
    targets_of(device)
    config = QWEN2 | {"head_dim": 64, "num_hidden_layers": 3, "max_position_embeddings": 1 << 20}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def both(command, *words):
        """What a command reports with the usual cache, and with the narrow one."""
        line = [BUILD / "tine", command, tmp_path, "--json", "--device", device, *words]
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return [
            json.loads(subprocess.check_output([*line, "--kv-type", kind], env=env))
            for kind in ("16bit", "int8")
        ]

    heads = 2 * config["num_key_value_heads"] * config["num_hidden_layers"]
    usual, narrow = both("inspect", "--context", "4096")
    assert (usual["kv_bytes_per_token"], narrow["kv_bytes_per_token"]) == (heads * 128, heads * 66)
    assert usual["needed_bytes"] - narrow["needed_bytes"] >= 4096 * heads * 62

    budget = usual["needed_bytes"] + 100_000_000
    usual, narrow = both("inspect", "--memory", str(budget))
    assert 1.8 < narrow["context"] / usual["context"] < 2

    # These tune first, and so run trials on narrow pages.
    usual, narrow = both("bench", "--context", "512", "--prompt", "200", "--generate", "4")
    assert narrow["kv_bytes"] / usual["kv_bytes"] == pytest.approx(66 / 128)
