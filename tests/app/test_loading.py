"""Checkpoints as users bring them: saved oddly, damaged, or of a kind that Tine does not run."""

import json
import random
import struct

import numpy as np
import pytest
import tiny_model
from safetensors.numpy import save
from support.checkpoints import edit_json
from tiny_model import FILES, TENSORS, as_json, sharded, without, write

NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


def answer(tine, folder, *options):
    words = ["run", folder, "hi", "--seed", 1, "--max-tokens", 6, "--json", "--logprobs", 0]
    return tine.lines(*words, "--device", "cpu", *options)


def refusal(tine, folder):
    return tine.fails("run", folder, "hi", "--device", "cpu")


def split(data):
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join(header, body):
    text = as_json(header)
    return struct.pack("<Q", len(text)) + text + body


def with_entry(**changes):
    header, body = split(FILES["model.safetensors"])
    return join(header | {NORM: header[NORM] | changes}, body)


def as_on_windows(name, data):
    text = json.dumps(json.loads(data), indent=2).encode() if name.endswith(".json") else data
    return data if name.endswith(".safetensors") else b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")


def unaligned():
    header, body = split(FILES["model.safetensors"])
    text = as_json(header)
    text += b" " * (1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text + body


def with_tensors(tensors):
    return FILES | {"model.safetensors": save(tensors)}


HEAD = {"lm_head.weight": TENSORS[EMBEDDING]}
SAME_MODEL = {
    "windows": {name: as_on_windows(name, data) for name, data in sharded(FILES).items()},
    "unaligned": FILES | {"model.safetensors": unaligned()},
    "inv_freq": with_tensors(
        TENSORS | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    ),
    "no prefix": with_tensors({name[6:]: data for name, data in TENSORS.items()}),
    "tied head stored too": with_tensors(TENSORS | HEAD),
    "tied head stored alone": with_tensors(without(TENSORS, EMBEDDING) | HEAD),
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_another_form_of_the_same_model(tine, tiny, tmp_path, form):
    other = write(tmp_path / "other", SAME_MODEL[form])
    assert answer(tine, other) == answer(tine, tiny)
    sizes = [tine.json("inspect", folder, "--json")["weight_bytes"] for folder in (other, tiny)]
    assert sizes == [sum(tensor.nbytes for tensor in TENSORS.values())] * 2


def test_formats_may_differ_within_one_product(tine, tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    halved = TENSORS[name].astype(np.float16)
    mixed = write(tmp_path / "mixed", with_tensors(TENSORS | {name: halved}))
    plain = write(tmp_path / "plain", with_tensors(TENSORS | {name: halved.astype(np.float32)}))
    assert answer(tine, mixed) == answer(tine, plain)


def test_a_folder_of_links(tine, tiny, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for name in FILES:
        (links / name).symlink_to(tiny / name)
    assert answer(tine, links) == answer(tine, tiny)
    (tiny / "generation_config.json").unlink()
    assert "generation_config.json: No such file" in refusal(tine, links)


BAD_CONFIGS = [
    ({"num_attention_heads": 0}, "num_attention_heads is 0"),
    ({"num_key_value_heads": 3}, "num_key_value_heads is 3, which does not divide"),
    ({"hidden_size": ...}, "hidden_size is missing"),
    ({"hidden_size": "64"}, "hidden_size must be a number, not a string"),
    ({"hidden_size": 64.5}, "hidden_size is 64.5"),
    ({"vocab_size": 10**30}, "vocab_size is 1e+30"),
    ({"head_dim": 63}, "head_dim gives heads of size 63"),
    ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ({"model_type": "mamba"}, 'model_type "mamba" is not a supported family'),
    ({"architectures": ["LlamaForTokenClassification"]}, "architectures names LlamaForToken"),
    ({"hidden_act": "xielu"}, 'hidden_act "xielu"'),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type "dynamic"'),
    ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor is missing"),
    ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "rope_scaling.short_factor"),
    (
        {
            "rope_parameters": {"rope_theta": 1e6},
            "rope_scaling": {"type": "linear", "factor": 2},
            "rope_theta": ...,
        },
        "rope_scaling hides rope_parameters",
    ),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ({"layer_types": ["linear_attention"]}, 'layer_types has "linear_attention"'),
    ({"layer_types": []}, "layer_types has 0 items for 1 layers"),
    ({"quantization_config": {"quant_method": "hqq"}}, 'quantization_config "hqq"'),
    ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
]


@pytest.mark.parametrize(("changes", "words"), BAD_CONFIGS, ids=[case[1] for case in BAD_CONFIGS])
def test_a_bad_config_field_is_named(tine, tiny, changes, words):
    edit_json(tiny / "config.json", **changes)
    assert f"config.json: {words}" in refusal(tine, tiny)


def with_index(weight_map):
    index = json.loads(sharded(FILES)["model.safetensors.index.json"])["weight_map"] | weight_map
    return sharded(FILES) | {"model.safetensors.index.json": as_json({"weight_map": index})}


def with_weights(data):
    return FILES | {"model.safetensors": data}


SHARD = "model-2.safetensors"
WEIGHTS = "model.safetensors: "
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
BAD_FILES = {
    "one byte short": (sharded(FILES) | {SHARD: sharded(FILES)[SHARD][:-1]}, SHARD, "cut short"),
    "one byte long": (with_weights(FILES["model.safetensors"] + b"\0"), WEIGHTS, "no tensor"),
    "empty": (with_weights(b""), WEIGHTS, "cut short"),
    "web page": (with_weights(b"<!DOCTYPE html><html>"), WEIGHTS, "not safetensors"),
    "pointer": (with_weights(POINTER), WEIGHTS, "Git LFS pointer"),
    "overflow": (with_weights(with_entry(shape=[2**40, 2**40])), NORM, "shape overflows"),
    "negative": (with_weights(with_entry(shape=[-64])), NORM, "shape must be"),
    "wrong span": (with_weights(with_entry(dtype="F16")), NORM, "needs 128 bytes"),
    "overlap": (with_weights(with_entry(data_offsets=[4, 260])), WEIGHTS, "overlap"),
    "integers": (with_weights(with_entry(dtype="I32")), NORM, "dtype I32"),
    "wrong shape": (with_weights(with_entry(shape=[8, 8])), NORM, "[8, 8], but the model's"),
    "missing": (with_tensors(without(TENSORS, NORM)), NORM, "is missing"),
    "unused": (with_tensors(TENSORS | {"model.norm.bias": TENSORS[NORM]}), "norm.bias", "unused"),
    "escape": (with_index({NORM: "../x"}), "index.json", '"../x"'),
    "not in its shard": (with_index({"extra": SHARD}), "index.json", "extra is missing"),
    "lost shard": (without(sharded(FILES), SHARD), SHARD, "No such file"),
    "lost index": (
        without(sharded(FILES), "model.safetensors.index.json"),
        "has model-",
        "model.safetensors.index.json",
    ),
    "pickle": (
        without(FILES, "model.safetensors") | {"pytorch_model.bin": b""},
        "pytorch_model.bin",
        "needs model.safetensors",
    ),
    "no weights": (without(FILES, "model.safetensors"), "has no weights", "model.safetensors"),
    "cut config": (FILES | {"config.json": FILES["config.json"][:-9]}, "config.json", "line 1"),
    "UTF-16 config": (FILES | {"config.json": "{}".encode("utf-16")}, "config.json", "UTF-16"),
    "generation": (
        FILES | {"generation_config.json": b'{"top_p": 7}'},
        "generation_config.json",
        "top_p is 7",
    ),
    "side file": (
        FILES | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'},
        "hf_quant_config.json",
        '"W4A8_AWQ"',
    ),
    "not a number": (
        with_tensors(TENSORS | {NORM: TENSORS[NORM] * np.float32("nan")}),
        "logits are not finite",
        "damaged",
    ),
}


@pytest.mark.parametrize("damage", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tine, tmp_path, damage):
    files, where, cause = BAD_FILES[damage]
    message = refusal(tine, write(tmp_path / "bad", files))
    assert where in message and cause in message


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_rounding_does_not_hide_a_damaged_weight(tine, tmp_path, number):
    name = "model.layers.0.mlp.down_proj.weight"
    damaged = TENSORS[name].copy()
    damaged[3, 5] = number
    folder = write(tmp_path / "bad", with_tensors(TENSORS | {name: damaged}))
    assert "not finite" in tine.fails("run", folder, "hi", "--device", "cpu", "--quantize", "int8")


def test_random_damage_never_crashes(tine, tiny):
    chance = random.Random(0)
    header, body = split(FILES["model.safetensors"])
    values = [None, -1, 0, 1, 2, 63, 2**31, 2**63, 1e-9, "F16", True, [], [0], [[1]], {}, {"a": {}}]
    keys = [*tiny_model.CONFIG, "head_dim", "rope_scaling", "rope_theta", "text_config"]
    outcomes = set()
    for _ in range(60):
        config, entries = dict(tiny_model.CONFIG), dict(header)
        if chance.random() < 0.7:
            config[chance.choice(keys)] = chance.choice(values)
        else:
            entries[NORM] = header[NORM] | {chance.choice([*header[NORM]]): chance.choice(values)}
        write(tiny, {"config.json": as_json(config), "model.safetensors": join(entries, body)})
        process = tine.start("run", tiny, "hi", "--max-tokens", 2, "--device", "cpu")
        _, message = process.communicate()
        assert process.returncode in (0, 1) and b"Sanitizer" not in message, (config, message)
        assert b"runtime error" not in message
        outcomes.add(process.returncode)
    assert outcomes == {0, 1}


@pytest.mark.parametrize("token", [2, 5, 7, 9, 11])
def test_every_files_end_tokens_stop(tine, tiny, token):
    edit_json(tiny / "tokenizer_config.json", eos_token=tiny_model.TOKENIZER.id_to_token(2))
    edit_json(tiny / "config.json", eos_token_id=5)
    edit_json(tiny / "generation_config.json", eos_token_id=[7, 9])
    last = answer(tine, tiny, "--logit-bias", f"{token}=1000")[-1]
    expected = ("length", 6) if token == 11 else ("stop", 1)
    assert (last["finish"], last["generated_tokens"]) == expected


def test_an_old_checkpoint_keeps_its_sampling_in_the_config(tine, tiny):
    greedy = answer(tine, tiny, "--temperature", 0)
    (tiny / "generation_config.json").unlink()
    assert answer(tine, tiny) != greedy
    edit_json(tiny / "config.json", do_sample=False)
    assert answer(tine, tiny) == greedy


def test_a_generation_field_with_no_effect_is_named(tine, tiny):
    edit_json(tiny / "generation_config.json", num_beams=1, bad_words_ids=[], suppress_tokens=[3])
    warnings = tine("run", tiny, "hi", "--max-tokens", 1, "--device", "cpu").stderr
    assert "suppress_tokens is not supported" in warnings
    assert "num_beams" not in warnings and "bad_words_ids" not in warnings


def test_a_model_that_cannot_fit_is_refused_with_the_numbers(tine, tmp_path):
    huge = {"hidden_size": 65536, "num_attention_heads": 512, "num_hidden_layers": 1000}
    folder = write(tmp_path / "huge", {"config.json": as_json(tiny_model.CONFIG | huge)})
    assert not tine.json("inspect", folder, "--json")["fits"]
    assert "GB for weights" in tine.fails("bench", folder)
