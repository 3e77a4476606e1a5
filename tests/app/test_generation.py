"""Whole answers against transformers, and the memory that they take."""

import json

import numpy as np
import pytest
import tiny_model
from support.checkpoints import SMALL, make_checkpoint
from support.locations import CHAT_MODEL, CORPUS, download, needs_corpus
from support.logits import DEVICES, load_oracle, targets_of

PROMPT = "The tines of a fork, " * 2
LONGROPE = {"type": "longrope", "short_factor": [1] * 7, "long_factor": [3] * 7}
CONFIG = SMALL | {
    "model_type": "phi3",
    "eos_token_id": None,
    "original_max_position_embeddings": 64,
    "rope_scaling": LONGROPE,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Answers cross LongRoPE's switch, where all that is cached must be worked out again."""
    made = make_checkpoint(tmp_path_factory.mktemp("phi3"), CONFIG)
    return tiny_model.write(made, {"tokenizer.json": tiny_model.FILES["tokenizer.json"]})


def stepwise_logits(folder, dtype, prompt, answer):
    """Before each token of the answer, with no cache."""
    import torch

    model = load_oracle(folder, dtype)
    inputs = [prompt + answer[:count] for count in range(len(answer))]
    rows = [model(torch.tensor([ids], device=model.device)).logits[0, -1] for ids in inputs]
    return torch.stack(rows).float().cpu()


def run(tine, folder, device, *options):
    targets_of(device)
    words = ["run", folder, PROMPT, "--raw", "--json", "--max-tokens", 40, "--prefill-chunk", 17]
    return tine.lines(*words, "--device", device, *options)[:-1]


@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_are_the_raw_models(tine, folder, device):
    lines = run(
        tine, folder, device, "--temperature", 1.5, "--top-k", 9, "--seed", 3, "--logprobs", 5
    )
    prompt, answer = tiny_model.TOKENIZER.encode(PROMPT).ids, [line["token"] for line in lines]
    assert len(prompt) < 64 < len(prompt) + len(answer)
    exact = stepwise_logits(folder, "float32", prompt, answer).log_softmax(1).numpy()
    rounded = stepwise_logits(folder, "bfloat16", prompt, answer).log_softmax(1).numpy()
    bounds = [1e-4] * len(lines) if device == "ref" else 2 * np.abs(rounded - exact).max(1)
    for line, expected, bound in zip(lines, exact, bounds, strict=True):
        listed = [line, *line["top_logprobs"]]
        assert all(abs(item["logprob"] - expected[item["token"]]) < bound for item in listed)
        ranked = np.sort(expected)[::-1]
        assert np.allclose([item["logprob"] for item in listed[1:]], ranked[:5], 0, bound)
        assert expected[line["token"]] >= ranked[8] - 2 * bound
    assert any(line["token"] != line["top_logprobs"][0]["token"] for line in lines)


def test_the_repetition_penalty_is_transformers(tine, folder):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    lines = run(tine, folder, "ref", "--temperature", 0, "--repetition-penalty", 1.4)
    prompt, answer = tiny_model.TOKENIZER.encode(PROMPT).ids, [line["token"] for line in lines]
    logits = stepwise_logits(folder, "float32", prompt, answer)
    penalise = RepetitionPenaltyLogitsProcessor(1.4)
    expected = [
        int(penalise(torch.tensor([prompt + answer[:count]]), row[None]).argmax())
        for count, row in enumerate(logits)
    ]
    assert answer == expected != logits.argmax(1).tolist()


def check_peak(tine, model, device, *options):
    targets_of(device)
    report = tine.json("bench", model, "--json", "--device", device, "--repeat", 1, *options)
    used = report["weight_bytes"] + report["kv_bytes"]
    print(json.dumps(report))
    assert report["weight_bytes"] <= report["peak_bytes"] <= used + max(used / 10, 200e6)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [CHAT_MODEL, "openai-community/gpt2"])
def test_peak_memory_of_real_models(tine, name, device):
    targets_of(device)
    check_peak(tine, download(name), device, "--generate", 8, "--context", 1024)


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name", ["google--gemma-3-1b-it", "Qwen--Qwen3.5-0.8B", "openai--gpt-oss-20b"]
)
def test_the_estimate_is_near_the_peak(tine, tmp_path, device, name):
    """Of a few layers at their real widths, with a prompt that fills the context."""
    targets_of(device)
    config = json.loads((CORPUS / "configs" / f"{name}.json").read_text())
    text = config.get("text_config", config)
    layers = 1 if "num_local_experts" in text else 6
    text |= {"num_hidden_layers": layers, "vocab_size": 32_000}
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    options = ["--json", "--device", device, "--context", 2100, "--tuning", "off"]
    needed = tine.json("inspect", path, *options)["needed_bytes"]
    report = tine.json("bench", path, *options, "--prompt", 2099, "--generate", 0, "--repeat", 1)
    assert needed == pytest.approx(report["peak_bytes"], rel=0.1)


@needs_corpus
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_peak_memory_does_not_follow_the_context(tine, device):
    config = CORPUS / "configs" / "Qwen--Qwen3-0.6B.json"
    check_peak(tine, config, device, "--generate", 8, "--context", 40960)
