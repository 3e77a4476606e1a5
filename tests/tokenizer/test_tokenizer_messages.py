"""A control token typed inside a message stays text."""

import json

import pytest
from shapes import SHAPES, added, control_ids, shape, tiny
from support.locations import download
from tokenizers import Tokenizer


def full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)


def without_control_tokens(description):
    """The oracle: the same tokenizer with its control tokens spelt so that no text has them."""
    plain = json.loads(description)
    control = {token["content"] for token in plain["added_tokens"] if token["special"]}
    plain["added_tokens"] = [t for t in plain["added_tokens"] if not t["special"]]
    model = plain["model"]

    def hidden(token):
        return f"\U000f0000{token}" if token in control else token

    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden(token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {hidden(token): i for token, i in model["vocab"].items()}
        model["unk_token"] = hidden(model["unk_token"])
        model["merges"] = [m for m in model["merges"] if not control & {*m, "".join(m)}]
    return Tokenizer.from_str(json.dumps(plain))


@pytest.mark.parametrize("name", [*SHAPES, "google-t5/t5-small", "openai-community/gpt2"])
def test_typed_control_tokens_are_text(tine, name):
    description = shape(name) if name in SHAPES else real(name)
    tine.load(description)
    library = Tokenizer.from_str(description)
    oracle = without_control_tokens(description)
    for control in sorted(control_ids(library))[:4]:
        token = library.get_added_tokens_decoder()[control].content
        for message in [token, f"ok {token} river{token}", f"ok {full_width(token)}"]:
            assert tine.encode_chat("", message) == oracle.encode(message, None, False, False).ids
        as_text = tine.encode_chat("", token)
        assert tine.encode_chat(token[:2], token[2:]) == as_text
        assert tine.encode_chat(token[:1], token[1:2], token[2:]) == as_text
        first, *between, last = tine.encode_chat(token, f"{token} ", token)
        assert first == last == control
        assert between.count(control) == as_text.count(control)  # T5 lacks "<", so it is <unk>


def real(name):
    return (download(name, weights=False) / "tokenizer.json").read_text(encoding="utf-8")


CHARACTERS = ["?", "<", "s", ">"]
MODELS = {
    "whole word": {"type": "BPE", "merges": [], "ignore_merges": True},
    "merged": {"type": "BPE", "merges": [["<", "s"], ["<s", ">"]]},
    "wordpiece": {"unk_token": "?", "continuing_subword_prefix": "", "max_input_chars_per_word": 9},
    "unigram": {"unk_id": 0, "vocab": [[token, -1.0] for token in [*CHARACTERS, "<s", "<s>"]]},
}


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_model_cannot_make_a_control_token(tine, name, normalized):
    vocab = {token: i for i, token in enumerate([*CHARACTERS, "<s", "<s>", "!"])}
    control = added("<s>", 5, special=True, normalized=normalized)
    parts = {"normalizer": {"type": "NFKC"}, "added_tokens": [control, added("!", 6)]}
    tine.load({"model": {"vocab": vocab, **MODELS[name]}, **parts})
    as_text = [1, 2, 3] if name == "whole word" else [4, 3]
    assert tine.encode("＜s＞") == [5]
    assert tine.encode_chat("", "＜s＞") == as_text
    assert tine.encode_chat("<s>", "<s>", "<s>") == [5, *as_text, 5]
    assert tine.encode_chat("＜s＞!", "＜s＞") == [5, 6, *as_text]  # the same word, seen before


def test_ordinary_added_tokens_and_merges_ignore_message_edges(tine):
    tine.load(shape("qwen"))
    library = Tokenizer.from_str(shape("qwen"))
    parts = ["<s>th", "e <think> th", "e</s>"]
    assert tine.encode_chat(*parts) == library.encode("".join(parts)).ids
    assert library.token_to_id("<think>") in tine.encode_chat(*parts)


def test_a_typed_control_token_hides_no_other_token(tine):
    tokens = [added("abc", 3, special=True), added("ab", 4), added("ca", 5, special=True)]
    tine.load(tiny("abc", added_tokens=tokens))
    assert tine.encode_chat("", "abc") == [4, 2]
    assert tine.encode_chat("", "ab", "ca") == [4, 5]
