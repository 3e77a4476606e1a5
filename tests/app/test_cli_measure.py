"""tine tokenize, inspect and bench on a tiny model."""

import statistics

import pytest
from tiny_model import CONTEXT, TENSORS, TOKENIZER, WIDTH, as_json

KV_BYTES_ON_REF = 2 * WIDTH * 4


@pytest.mark.parametrize("text", ["", '\ufeff a\0"b"\x1b</s>𩸽\r\n\n', "word " * 40000], ids=len)
def test_tokenize_is_byte_for_byte(tine, tiny, text):
    result = tine.json("tokenize", tiny, feed=text.encode())
    assert result == {"text": text, "tokens": TOKENIZER.encode(text).ids}


def test_tokenize_a_chat(tine, tiny):
    request = b"\xef\xbb\xbf" + as_json({"messages": [{"role": "user", "content": "hi"}]})
    text = "<s>user:hi</s><s>assistant:"
    result = tine.json("tokenize", tiny, "--chat", feed=request)
    assert result == {"text": text, "tokens": TOKENIZER.encode(text).ids}
    assert "NUL" in tine.fails("tokenize", tiny, "--chat", feed=request + b"\0more")
    assert "line 1" in tine.fails("tokenize", tiny, "--chat", feed=b"hi")


def test_inspect(tine, tiny):
    info = tine.json("inspect", tiny, "--json", "--device", "ref", "--context", 64)
    expected = {
        "family": "llama",
        "formats": "f32",
        "parameters": sum(tensor.size for tensor in TENSORS.values()),
        "kv_bytes_per_token": KV_BYTES_ON_REF,
        "trained_context": CONTEXT,
        "context": 64,
        "device": "ref",
        "fits": True,
        "has_weights": True,
    }
    assert {key: info[key] for key in expected} == expected
    assert ["fits", "yes"] in [line.split() for line in tine("inspect", tiny).stdout.splitlines()]


def test_a_config_of_any_name_is_enough(tine, tiny):
    config = (tiny / "config.json").rename(tine.home / "shape.json")
    assert not tine.json("inspect", config, "--json")["has_weights"]
    result = tine("bench", config, "--prompt", 4, "--generate", 2)
    assert "random numbers" in result.stderr
    assert result.stdout.count("tokens/s") == 2


def test_bench_defaults_shrink_to_the_model(tine, tiny):
    result = tine.json("bench", tiny, "--json", "--device", "ref")
    assert (result["prompt"], result["generate"], result["context"]) == (CONTEXT - 1, 128, CONTEXT)
    for phase in ("prefill", "decode"):
        speed, repeats = result[f"{phase}_tok_s"], result[f"{phase}_repeats_tok_s"]
        assert (len(repeats), speed) == (3, statistics.median(repeats))
        assert result[f"{phase}_share"] == pytest.approx(speed / result[f"{phase}_limit_tok_s"])
    assert result["kv_bytes"] == (CONTEXT - 1) * KV_BYTES_ON_REF
    assert result["peak_bytes"] > result["weight_bytes"] > 0
    assert result["load_s"] > 0


def test_bench_a_batch_whose_prompts_take_many_steps(tine, tiny):
    sizes = ("--prompt", 0, "--batch", 3, "--depth", 40, "--generate", 5, "--prefill-chunk", 8)
    result = tine.json("bench", tiny, "--json", "--device", "ref", "--top-k", 5, *sizes)
    assert (result["prefill_tok_s"], result["prefill_repeats_tok_s"]) == (None, [])
    assert result["decode_tok_s"] > 0
    assert 3 * 45 < result["kv_bytes"] / KV_BYTES_ON_REF < 3 * result["context"] < CONTEXT
    assert "did not all run together" in tine.fails("bench", tiny, *sizes, "--context", 48)


@pytest.mark.parametrize(
    "sizes",
    [
        ("--prompt", CONTEXT),
        ("--depth", CONTEXT),
        ("--depth", 200, "--generate", 56),
        ("--prompt", 16, "--context", 16),
    ],
)
def test_bench_refuses_numbers_that_do_not_fit(tine, tiny, sizes):
    assert f"{sizes[0]} {sizes[1]} " in tine.fails("bench", tiny, *sizes)
