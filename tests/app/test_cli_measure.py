"""tine tokenize, inspect and bench on a tiny model."""

import statistics

import pytest
from support.locations import CORPUS, needs_corpus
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


@needs_corpus
@pytest.mark.parametrize(
    ("name", "billions", "chunk", "per_token", "per_sequence"),
    [
        ("Qwen--Qwen3-30B-A3B", 3.3, 256, 48 * 4 * 128 * 4, 0),
        ("Qwen--Qwen3.5-0.8B", 0.75, 2048, 6 * 2 * 256 * 4, 18 * (16 * 128 * 128 + 4 * 6144) * 4),
        ("mistralai--Mistral-7B-v0.1", 7.24, 128, 0, (4096 + 128) * 32 * 8 * 128 * 4),
        ("openai--gpt-oss-20b", 3.6 + 0.58, 128, 12 * 8 * 64 * 4, (128 + 128) * 12 * 8 * 64 * 4),
    ],
)
def test_inspect_parts_what_grows_from_what_is_fixed(
    tine, name, billions, chunk, per_token, per_sequence
):
    """The published count of gpt-oss's active parameters leaves out its embedding."""
    info = tine.json("inspect", CORPUS / "configs" / f"{name}.json", "--json", "--device", "cpu")
    assert info["active_parameters"] == pytest.approx(billions * 1e9, rel=0.02)
    assert (info["prefill_chunk"], info["kv_bytes_per_token"]) == (chunk, per_token)
    assert per_sequence <= info["kv_bytes_per_sequence"] <= per_sequence * 1.03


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


def test_bench_cases_share_a_load_and_outlast_a_failure(tine, tiny):
    cases = ["prompt=9,generate=0", f"depth={CONTEXT}", "batch=256,repeat=1", "batch=3,depth=70"]
    sizes = ("--prompt", 0, "--generate", 2, *(f"--case={case}" for case in cases))
    lines = tine.lines("bench", tiny, "--json", "--device", "ref", *sizes, status=1)
    prefill, refused, wide, deep = sorted(lines, key=lambda line: cases.index(line["case"]))
    assert not refused["fits"] and f"--depth {CONTEXT} " in refused["error"]
    assert prefill["prefill_tok_s"] > 0 and prefill["decode_tok_s"] is None
    assert (wide["batch"], wide["depth"], len(wide["decode_repeats_tok_s"])) == (256, 0, 1)
    assert (deep["batch"], deep["depth"], len(deep["decode_repeats_tok_s"])) == (3, 70, 3)
    assert deep["kv_bytes"] >= 3 * 72 * KV_BYTES_ON_REF and deep["prefill_tok_s"] is None
    assert prefill["load_s"] == wide["load_s"] == deep["load_s"]


@pytest.mark.parametrize(
    "case", ["", "batch", "batch=0", "batch=2,", "case=1", "threads=1", "prompt=0,generate=0"]
)
def test_bench_refuses_a_bad_case(tine, tiny, case):
    message = tine.fails("bench", tiny, "--case", case, status=2)
    assert " takes " in message or "nothing to time" in message


def test_bench_refuses_a_batch_that_outgrows_the_memory(tine, tiny):
    usual = tine.json("inspect", tiny, "--json", "--device", "ref")["needed_bytes"]
    sizes = ("--batch", 16, "--depth", 200, "--generate", 2, "--memory", usual)
    assert "--batch 16 at --depth 200 needs" in tine.fails("bench", tiny, "--device", "ref", *sizes)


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
