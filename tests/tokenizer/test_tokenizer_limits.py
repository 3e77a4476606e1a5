"""Huge runs on the driver's small stack, runaway pipelines, and memory that runs out."""

import itertools
import json
import random

import pytest
import sample_text
from shapes import shape, tiny, transparent
from support.locations import download
from test_tokenizer_random import pipeline
from tokenizer_driver import Refused
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

RUN = 300_000
RUNS = ["q" * RUN, " " * RUN + "x", "7" * RUN, "\n" * RUN, "a" + "\u0301\u0323" * (RUN // 2)]


@pytest.mark.parametrize(
    "name", ["qwen", "llama2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_huge_runs(tine, name):
    path = "/" in name and download(name, weights=False) / "tokenizer.json"
    description = path.read_text(encoding="utf-8") if path else shape(name)
    tine.load(description)
    library = Tokenizer.from_str(description)
    for text, encoding in zip(RUNS, library.encode_batch_fast(RUNS), strict=True):
        assert tine.encode(text) == encoding.ids, ascii(text[:3])


def test_a_repeated_group_outgrows_the_thread_stack(tine):
    library = transparent(None, pre_tokenizers.Split(Regex("(?:q|rr?)+"), "isolated"))
    tine.load(library.to_str())
    text = "q" * RUN + "x"
    assert tine.encode(text) == library.encode_batch_fast([text])[0].ids


def test_endless_backtracking_is_an_error(tine):
    tine.load(transparent(None, pre_tokenizers.Split(Regex("(a|aa)+$"), "isolated")).to_str())
    with pytest.raises(Refused, match="a pattern of the tokenizer fails .* limit"):
        tine.encode("a" * 200 + "b")


def test_steps_that_multiply_the_text_are_stopped(tine):
    doubling = [normalizers.Replace("a", "aa")] * 30
    spelling = [pre_tokenizers.ByteLevel(use_regex=False)] * 28
    for parts in [
        (normalizers.Sequence(doubling), None),
        (None, pre_tokenizers.Sequence(spelling)),
    ]:
        tine.load(transparent(*parts).to_str())
        with pytest.raises(Refused, match="make the text longer"):
            tine.encode("aé")
    with pytest.raises(Refused, match="decoder: .* times longer"):
        steps = [json.loads(step.__getstate__()) for step in doubling]
        tine.load(tiny(decoder={"type": "Sequence", "decoders": steps}))


def test_text_must_be_utf8(tine):
    tine.load(tiny())
    with pytest.raises(Refused, match="not UTF-8: byte 0x9f at offset 1"):
        tine.encode(b"a\x9f")


def survives_each_failed_allocation(tine, call):
    expected = call()
    for number in itertools.count(1):
        tine.fail_allocation(number)
        try:
            assert call() == expected
            break
        except Refused as refusal:
            assert "out of memory" in str(refusal)
    tine.fail_allocation(0)
    assert number > 1


@pytest.mark.parametrize("seed", range(8))
def test_each_allocation_fails_in_turn(tine, seed):
    rng = random.Random(seed)
    description = json.dumps(pipeline(rng))
    text = sample_text.odd(rng, 50) + "a" * 50
    survives_each_failed_allocation(tine, lambda: tine.load(description))
    survives_each_failed_allocation(tine, lambda: tine.encode_chat(text, text))
    survives_each_failed_allocation(tine, lambda: tine.deltas(range(300)))
