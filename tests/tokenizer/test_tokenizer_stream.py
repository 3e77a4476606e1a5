"""What the detokenizer gives, and when."""

import random

import pytest
from shapes import BYTE_TOKENS, added, shape, tiny
from tokenizers import Tokenizer

REPLACEMENT = "\ufffd"


def byte_level_tokens():
    """GPT-2's spelling of each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(b if b in printable else 256 + others.index(b)) for b in range(256)]


def ids_of(tine, name, data):
    tokens = byte_level_tokens() if name == "qwen" else BYTE_TOKENS
    return [tine.find(tokens[byte]) for byte in data]


@pytest.mark.parametrize("name", ["qwen", "llama2"])
def test_characters_come_whole_and_at_once(tine, name):
    tine.load(shape(name))

    def deltas(data):
        return tine.deltas(ids_of(tine, name, data))

    assert deltas("𩸽🦦".encode()) == ["", "", "", "𩸽", "", "", "", "🦦", ""]
    assert deltas(b"\x9f") == [REPLACEMENT, ""]
    assert deltas("é".encode() + b"\x9f\n") == ["", "é", REPLACEMENT, "\n", ""]
    cut = REPLACEMENT * (1 if name == "qwen" else 2)
    assert deltas(b"\xf0\x9f") == ["", "", cut]
    assert deltas(b"\xf0\x9fa") == ["", "", cut + "a", ""]


def test_random_bytes(tine):
    rng = random.Random(4)
    edges = b"a\x00\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xe1\xed\xef\xf0\xf4\xf5\xff"
    data = b"a" + bytes(rng.choices(edges, k=3000))
    tine.load(shape("qwen"))
    ids = ids_of(tine, "qwen", data)
    assert tine.decode(ids) == Tokenizer.from_str(shape("qwen")).decode(ids)
    tine.load(shape("llama2"))
    escaped = data.decode(errors="surrogateescape")
    expected = "".join(REPLACEMENT if "\udc80" <= c <= "\udcff" else c for c in escaped)
    assert tine.decode(ids_of(tine, "llama2", data)) == expected


@pytest.mark.parametrize(
    "decoder, tokens, fresh, continued",
    [
        (None, ["a", "b"], ["a", " b", ""], [" a", " b", ""]),
        ({"type": "WordPiece", "prefix": "##"}, ["##a", "b"], ["##a", " b", ""], ["a", " b", ""]),
        ({"type": "WordPiece", "prefix": "##"}, ["a", "##b"], ["a", "b", ""], [" a", "b", ""]),
        (
            {"type": "Metaspace", "replacement": "▁"},
            ["▁a", "▁b"],
            ["a", " b", ""],
            [" a", " b", ""],
        ),
        ({"type": "BPEDecoder", "suffix": "_"}, ["a_", "b_"], ["a", " b", ""], ["a", " b", ""]),
    ],
)
def test_the_first_token(tine, decoder, tokens, fresh, continued):
    tine.load(tiny(tokens, decoder=decoder))
    assert tine.deltas([0, 1]) == fresh
    assert tine.deltas([0, 1], continues=True) == continued


def test_a_continued_text_keeps_its_leading_space(tine):
    tine.load(shape("llama2"))
    ids = [tine.find("▁"), tine.find("a"), tine.find("▁")]
    assert tine.deltas(ids) == ["", "a", " ", ""]
    assert tine.deltas(ids, continues=True) == [" ", "a", " ", ""]


def test_steps_after_fuse_hold_back_only_what_may_change(tine):
    steps = [
        {"type": "Fuse"},
        {"type": "Replace", "pattern": {"String": "ab"}, "content": "X"},
        {"type": "Strip", "content": "c", "start": 0, "stop": 1},
    ]
    tine.load(tiny("abc", decoder={"type": "Sequence", "decoders": steps}))
    assert tine.deltas([0, 0, 1, 2, 1, 2, 2]) == ["", "a", "X", "", "cb", "", "c", ""]


def test_missing_and_control_ids_give_no_text(tine):
    description = tiny(added_tokens=[added("b", 1, special=True)], decoder={"type": "Fuse"})
    description["model"]["vocab"]["c"] = 9
    assert tine.load(description) == 10
    assert tine.decode([-3, 0, 5, 1, 9, 10, 2**31 - 1], keep_control=False) == "ac"
