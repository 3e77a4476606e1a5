"""Seeded weights spread the routes at real depth, or `tine bench` would read too few experts."""

import json
import subprocess

import numpy as np
import pytest
from support.families import BENCHMARKED, corpus_config, text_of
from support.locations import BUILD, needs_corpus

NARROW = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize("model", BENCHMARKED)
def test_every_layers_load_is_near_even(tmp_path, model):
    config = text_of(corpus_config(model)) | NARROW
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [BUILD / "count_routes", tmp_path / "config.json", "cpu", "512"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loads = np.array([line.split() for line in done.stdout.splitlines()], float)
    assert len(loads) == config["num_hidden_layers"]
    # The share of the experts that, equally loaded, would make two routes meet as often as these.
    evenness = loads.mean(axis=1) ** 2 / (loads**2).mean(axis=1)
    by_chance = 1 / (1 + 1 / loads.mean())
    assert evenness.min() > 0.85 * by_chance, evenness.round(2)
