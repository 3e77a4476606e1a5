"""Files that are unusual, and files that are damaged."""

import base64
import contextlib
import json
import random
import struct

import pytest
from shapes import added, tiny
from test_tokenizer_random import pipeline
from tokenizer_driver import Refused
from tokenizers import Tokenizer


def test_keys_that_hold_nul(tine):
    description = tiny(["a", "\0", "a\0", "a\0b", "b"], decoder={"type": "Fuse"})
    description["model"]["merges"] = [["a", "\0"], "a\0 b"]
    tine.load(description)
    assert tine.encode("a\0ba\0\0a") == [3, 2, 1, 0]
    assert tine.decode([3, 1]) == "a\0b\0"


def test_truncation_and_padding_are_ignored(tine):
    library = Tokenizer.from_str(json.dumps(tiny()))
    library.enable_truncation(2)
    library.enable_padding(length=9)
    tine.load(library.to_str())
    assert tine.encode("abcab") == [0, 1, 2, 0, 1]


def test_a_file_saved_on_windows(tine):
    tine.load("\ufeff" + json.dumps(tiny(), indent=1).replace("\n", "\r\n"))
    assert tine.encode("cab") == [2, 0, 1]


def test_metaspace_in_its_old_spelling_without_a_prefix(tine):
    metaspace = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": False}
    tine.load(tiny("a▁", pre_tokenizer=metaspace, decoder=metaspace))
    assert tine.encode("a a") == [0, 1, 0]
    assert tine.decode([1, 0]) == " a"


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "unrelated"])
def test_a_folder_without_the_file(tine, tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(Refused, match="tokenizer.json is needed") as refusal:
        tine.load_folder(tmp_path)
    assert (f"only {name}" in str(refusal.value)) == (name != "unrelated")


def test_an_unknown_character_without_an_unknown_token(tine):
    tine.load({"model": {"type": "Unigram", "vocab": [["a", -1.0]]}})
    with pytest.raises(Refused, match='no token for "é"'):
        tine.encode("aé")


def model(**fields):
    return {"model": {**tiny()["model"], **fields}}


def charsmap(blob):
    text = blob if isinstance(blob, str) else base64.b64encode(blob).decode()
    return {"normalizer": {"type": "Precompiled", "precompiled_charsmap": text}}


def split(**fields):
    step = {"type": "Split", "pattern": {"String": "a"}, "behavior": "Isolated"}
    return {"pre_tokenizer": {**step, **fields}}


def template(*pieces):
    special = {"x": {"ids": [7]}}
    step = {"type": "TemplateProcessing", "single": pieces, "special_tokens": special}
    return {"post_processor": step}


DAMAGE = [
    ({"model": None}, "model is missing"),
    (model(type="WordLevel"), 'model: type "WordLevel" is not supported'),
    (model(dropout=0.1), "model: dropout"),
    (model(vocab=[]), "model: vocab must be an object, not an array"),
    (model(vocab={"a": -1}), 'vocab: "a": the id is -1, outside'),
    (model(vocab={"a": 2**31}), 'vocab: "a": the id is 2147483648, outside'),
    (model(vocab={"a": 10**30}), 'vocab: "a": the id must be an integer, not a huge'),
    (model(vocab={"a": 0, "b": 0}), 'vocab: "b": id 0 also belongs to "a"'),
    (model(vocab={"a" * 5000: 0}), "a token of 5000 bytes"),
    (model(merges=["a z"]), 'merges[0]: "z" is not in the vocabulary'),
    (model(merges=[["a", "b"]]), 'merges[0]: "ab" is not in the vocabulary'),
    (model(merges=[["a"]]), "merges[0]: expected two tokens"),
    (model(fuse_unk="yes"), "fuse_unk must be a boolean, not a string"),
    (model(type="WordPiece"), "model: unk_token is missing"),
    (model(type="Unigram", vocab=[["a", "b"]]), "vocab[0]: expected a token and its score"),
    (model(type="Unigram", vocab=[["a", 0]], unk_id=1), "unk_id is 1, outside 0 to 0"),
    ({"added_tokens": [added("x", 2**40)]}, "added_tokens[0]: id is 1099511627776"),
    ({"added_tokens": [added(5, 3)]}, "added_tokens[0]: content must be a string"),
    ({"normalizer": {"type": "Rot13"}}, 'normalizer: type "Rot13" is not supported'),
    ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 40}}, "32 steps"),
    (charsmap("*"), "Precompiled: precompiled_charsmap is not base64"),
    (charsmap(struct.pack("<2I", 400, 0)), "precompiled_charsmap has a wrong size"),
    (charsmap(struct.pack("<2I", 4, 0) + b"\xff"), "precompiled_charsmap has a damaged"),
    (charsmap(struct.pack("<2I", 4, 0xFF00) + b"a"), "precompiled_charsmap has a damaged"),
    ({"pre_tokenizer": {"type": "UnicodeScripts"}}, 'type "UnicodeScripts" is not supported'),
    ({"pre_tokenizer": {"type": "Metaspace", "replacement": ""}}, "must be one character"),
    (split(behavior="Shuffled"), 'Split: behavior "Shuffled" is not supported'),
    (split(pattern={"Regex": "(a"}), 'Split: pattern "(a": missing closing parenthesis'),
    (split(pattern={}), "pattern has neither String nor Regex"),
    (template(), "single must hold the text once"),
    (template({"SpecialToken": {"id": "y"}}), 'special_tokens lacks "y"'),
    (template({"SpecialToken": {"id": "x"}}), "an id in special_tokens is 7, outside 0 to 2"),
    ({"post_processor": {"type": "BertProcessing", "cls": ["a", 3]}}, "cls is 3, outside"),
    ({"decoder": {"type": "CTC"}}, 'decoder: type "CTC" is not supported'),
    ({"decoder": 3}, "decoder: a step must be an object, not an integer"),
]


@pytest.mark.parametrize("parts, cause", DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_damage_is_named(tine, tmp_path, parts, cause):
    with pytest.raises(Refused) as refusal:
        tine.load({**tiny(), **parts})
    assert str(refusal.value).startswith(f"{tmp_path}/tokenizer.json: ")
    assert cause in str(refusal.value)


def damage(rng, value):
    """Changes one value somewhere inside `value`."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    inner = value[key]
    if inner and isinstance(inner, dict | list) and rng.random() < 0.85:
        damage(rng, inner)
    elif inner and isinstance(inner, str) and rng.random() < 0.7:
        at = rng.randrange(len(inner))
        value[key] = inner[:at] + rng.choice("\\[(){é/\0") + inner[at + rng.choice([1, 999]) :]
    else:
        value[key] = rng.choice([None, True, -1, 0, 5000, 1e308, "", "é", [], {}, [[]]])


def check_damaged(tine, seed):
    """Returns whether the file still loads."""
    rng = random.Random(seed)
    description = pipeline(rng)
    damage(rng, description)
    try:
        size = tine.load(description)
    except Refused as refusal:
        assert "tokenizer.json: " in str(refusal)
        return False
    with contextlib.suppress(Refused):
        assert all(0 <= i < size for i in tine.encode_chat("the ½ 中é<s>", "ab 1 🦦\n</s>"))
    tine.decode(rng.choices(range(size + 1), k=30))
    return True


def test_random_damage_never_crashes(tine):
    assert {check_damaged(tine, seed) for seed in range(150)} == {False, True}
