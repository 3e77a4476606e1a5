"""The same request gives the same bits every time. A race between kernels shows in no other way."""

import collections
import json
import subprocess

import pytest
from support import families
from support.checkpoints import SMALL
from support.families import BENCHMARKED, FOUR_BITS, MXFP4, corpus_config
from support.locations import BUILD, needs_corpus
from support.logits import DEVICES, targets_of

COLD, CACHED = 0, 1
TWO_LAYERS = {"num_hidden_layers": 2}
QWEN3 = {"model_type": "qwen3", **SMALL, "head_dim": 32}

SMALL_MODELS = {
    "dense": QWEN3,
    "4-bit": QWEN3 | {"hidden_size": 128, "intermediate_size": 192} | FOUR_BITS,
    "routed": families.QWEN3_MOE,
    "mxfp4": families.GPT_OSS | MXFP4,
    "hybrid": families.QWEN3_5_MOE,
}

# Each case is a batch, a prompt's length, and where the prompt comes from. The cached ones end in
# a part of a page, so that they too start with a prefill.
SMALL_CASES = [(1, 70, COLD), (3, 20, COLD), (2, 70, CACHED)]
DENSE_CASES = [(1, 2048, COLD), (8, 40, COLD)]
ROUTED_CASES = [(1, 128, COLD), (8, 40, COLD)]
REAL_MODELS = {
    "0.6b": ("Qwen--Qwen3-0.6B", TWO_LAYERS, DENSE_CASES),
    "4b": ("Qwen--Qwen3-4B", TWO_LAYERS, [(1, 2048, COLD), (32, 2050, CACHED), (1, 32770, CACHED)]),
    "4b-4-bit": ("Qwen--Qwen3-4B", TWO_LAYERS | FOUR_BITS, DENSE_CASES),
    "30b-a3b": ("Qwen--Qwen3-30B-A3B", BENCHMARKED["Qwen--Qwen3-30B-A3B"], ROUTED_CASES),
    "gpt-oss": ("openai--gpt-oss-20b", BENCHMARKED["openai--gpt-oss-20b"], ROUTED_CASES),
}


def check_repeats(folder, config, device, cases):
    targets_of(device)
    repeats = 200 if device == "cuda" else 3
    (folder / "config.json").write_text(json.dumps(config))
    numbers = [str(number) for case in cases for number in case]
    command = [BUILD / "repeat_answers", folder / "config.json", device, str(repeats), *numbers]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    tallies = [list(collections.Counter(line.split()).values()) for line in lines]
    assert dict(zip(cases, tallies, strict=True)) == {case: [repeats] for case in cases}
    assert len(set(lines)) == len(cases), "different requests must hash differently"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_models(tmp_path, name, device):
    check_repeats(tmp_path, SMALL_MODELS[name], device, SMALL_CASES)


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_benchmarked_plans_at_real_widths(tmp_path, name):
    model, changes, cases = REAL_MODELS[name]
    check_repeats(tmp_path, corpus_config(model) | changes, "cuda", cases)
