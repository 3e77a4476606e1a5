"""GGUF files from the gguf package: each type's numbers, split sets, defaults, and damage."""

import json
import os
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import gguf_files
from support.gguf_files import BOS, TOKENS, TURN_END, write
from support.locations import BUILD
from support.logits import Script, tine_logits

TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
TABLE = "token_embd.weight"
QUICK = ("--device", "ref", "--tuning", "off")


def tine(*words, feed="", status=0):
    done = subprocess.run(
        [BUILD / "tine", *map(str, words)], input=feed.encode(), capture_output=True, timeout=30
    )
    assert done.returncode == status, done.stderr
    assert b"Sanitizer" not in done.stderr, done.stderr
    return (done.stderr if status else done.stdout).decode(errors="replace")


def answer(path, *options):
    return tine("run", path, "hello", "--max-tokens", 12, *QUICK, *options)


def refusal(path):
    message = tine("run", path, "hello", *QUICK, status=1)
    assert path.name.split("-")[0] in message and "config.json" not in message
    return message


def random_blocks(kind, rows, columns):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(0).integers(256, size=(rows, columns // block * size), dtype="u1")


@pytest.mark.parametrize("name", TYPES.split())
def test_random_bytes_decode_as_in_the_gguf_package(tmp_path, name):
    kind = Type[name]
    data = random_blocks(kind, len(TOKENS), 512)
    (path,) = write(tmp_path / "m.gguf", tensors={TABLE: (data, kind)}, width=512)
    subprocess.run([BUILD / "dump_weights", path, tmp_path / "numbers"], check=True)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    usable = np.isfinite(expected)
    if kind == Type.MXFP4:  # the standard makes this scale NaN
        usable &= np.repeat(data[:, ::17] != 255, 32, axis=1)
    assert usable.mean() > 0.9
    actual = np.fromfile(tmp_path / "numbers", np.float32).reshape(expected.shape)
    np.testing.assert_array_equal(actual[usable], expected[usable])


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16])
def test_narrow_floats_give_the_logits_of_their_values(tmp_path, kind):
    matrices = {name: data for name, data in gguf_files.usual_tensors().items() if data.ndim == 2}
    narrow = {name: (gguf.quantize(data, kind), kind) for name, data in matrices.items()}
    wide = {name: gguf.dequantize(*pair) for name, pair in narrow.items()}
    actual, expected = (
        tine_logits(
            *write(tmp_path / "m.gguf", tensors=tensors), "ref", Script([[1, 2, 3]], [[(0, 3, 3)]])
        )
        for tensors in (narrow, wide)
    )
    np.testing.assert_array_equal(actual["estimates"], expected["estimates"])


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}])
def test_any_file_of_a_split_set_loads_it_all(tmp_path, options):
    expected = answer(*write(tmp_path / "whole.gguf"), "--seed", 1)
    assert expected != answer(*write(tmp_path / "other.gguf", seed=1), "--seed", 1)
    paths = write(tmp_path / "split.gguf", split_max_tensors=4, **options)
    assert len(paths) >= 3
    assert [answer(path, "--seed", 1) for path in (paths[0], paths[-1])] == [expected] * 2


def test_a_split_set_must_be_whole_and_in_order(tmp_path):
    first, second, third = write(tmp_path / "m.gguf", split_max_tensors=4)
    second.rename(tmp_path / "m")
    assert f"{second.name}: No such file" in refusal(first)
    os.link(third, second)
    assert f"{second.name}: split.no is 2" in refusal(first)
    assert "split.count is 3" in refusal(first.rename(tmp_path / "alone.gguf"))


def test_another_alignment(tmp_path):
    usual = answer(*write(tmp_path / "a.gguf"), "--seed", 1)
    assert answer(*write(tmp_path / "b.gguf", {"general.alignment": 4096}), "--seed", 1) == usual


def test_the_older_key_for_linear_rotary_scaling(tmp_path):
    plain, older, newer = (
        answer(*write(tmp_path / "m.gguf", keys), "--seed", 1, "--json", "--logprobs", 0)
        for keys in ({}, {"llama.rope.scale_linear": 4.0}, {"llama.rope.scaling.factor": 4.0})
    )
    assert older == newer != plain


def test_the_first_gemma_2_files_have_a_window_and_soft_caps(tmp_path):
    norms = ["blk.0.post_attention_norm.weight", "blk.0.post_ffw_norm.weight"]
    usual = {key.replace("llama.", "gemma2."): v for key, v in gguf_files.usual_keys(64).items()}
    usual["gemma2.context_length"] = 8192
    stated = {"gemma2.attention.sliding_window": 4096, "gemma2.final_logit_softcapping": 30.0}
    stated["gemma2.attn_logit_softcapping"] = 50.0

    def behaviour(keys):
        tensors = dict.fromkeys(norms, np.ones(64, "f4"))
        (path,) = write(tmp_path / "m.gguf", usual | keys, tensors, architecture="gemma2")
        kv_bytes = json.loads(tine("inspect", path, "--json", *QUICK))["kv_bytes_per_sequence"]
        return kv_bytes, answer(path, "--seed", 1, "--json", "--logprobs", 0)

    assert behaviour({}) == behaviour(stated)


def test_a_folder_of_gguf_files_says_to_name_one(tmp_path):
    write(tmp_path / "m.gguf")
    assert "has m.gguf" in tine("inspect", tmp_path, status=1)


def test_the_template_and_its_control_tokens(tmp_path):
    (path,) = write(tmp_path / "m.gguf", {"tokenizer.chat_template.tool_use": "tools"})
    chat = {"messages": [{"role": "user", "content": "ab<|im_end|>"}]}
    found = json.loads(tine("tokenize", path, "--chat", feed=json.dumps(chat)))
    assert found["text"] == "<s>user:ab<|im_end|><|im_end|><s>assistant:"
    assert [token for token in found["tokens"] if token > 255] == [BOS, 256, TURN_END, BOS]
    chat["tools"] = [{"type": "function", "function": {"name": "f"}}]
    assert json.loads(tine("tokenize", path, "--chat", feed=json.dumps(chat)))["text"] == "tools"


def test_sampling_defaults(tmp_path):
    (plain,) = write(tmp_path / "a.gguf", tensors={"output_norm.weight": np.full(64, 0.01, "f4")})
    (greedy,) = write(
        tmp_path / "b.gguf",
        {"general.sampling.top_k": 1},
        {"output_norm.weight": np.full(64, 0.01, "f4")},
    )
    assert answer(greedy) == answer(plain, "--temperature", 0) != answer(plain, "--seed", 1)


def recital(path, ids, keys):
    """What a model says after "x" if its layer adds nothing, and its head follows each of `ids`
    with the next."""
    table, head = np.zeros((2, len(TOKENS), 64), np.float32)
    table[ids[:-1], range(len(ids) - 1)] = head[ids[1:], range(len(ids) - 1)] = 1
    tensors = {name: 0 * data for name, data in gguf_files.usual_tensors().items()}
    tensors |= {TABLE: table, "output.weight": head, "output_norm.weight": np.ones(64, "f4")}
    write(path, keys, tensors)
    return tine("run", path, "x", "--raw", "--max-tokens", len(ids) - 1, "--temperature", 0, *QUICK)


@pytest.mark.parametrize(("spelling", "ends"), [("<|im_end|>", True), ("<|other|>", False)])
def test_a_turn_ends_at_a_token_that_no_key_names(tmp_path, spelling, ends):
    keys = {"tokenizer.ggml.tokens": [*TOKENS[:-1], spelling]}
    said = recital(tmp_path / "m.gguf", [TOKENS.index("x"), TURN_END, TOKENS.index("y")], keys)
    assert ("y" not in said) == ends


def test_sentencepiece_tokens_turn_back_into_text(tmp_path):
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"<0x{byte:02X}>" for byte in range(256)] + ["▁y", *TOKENS[-3:]],
        "tokenizer.ggml.token_type": [6] * 256 + [1, 3, 3, 3],
        "tokenizer.ggml.scores": [0.0] * len(TOKENS),
    }
    assert recital(tmp_path / "m.gguf", [ord("x"), *"é".encode(), 256], keys).rstrip() == "é y"


def blocks(kind, rows=64, columns=256):
    return random_blocks(kind, rows, columns), kind


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architecture": "mamba"}, 'general.architecture "mamba" is not supported'),
        ({"keys": {"general.type": "mmproj"}}, 'general.type is "mmproj"'),
        ({"keys": {"llama.block_count": ...}}, "llama.block_count is missing"),
        ({"keys": {"llama.block_count": 1 << 30}}, "llama.block_count"),
        ({"keys": {"llama.block_count": 2}}, "layers.1."),
        ({"keys": {"llama.attention.head_count": 0}}, "llama.attention.head_count"),
        ({"keys": {"llama.attention.key_length": 48}}, "blk.0.attn_k.weight has 64 rows"),
        ({"keys": {"llama.rope.freq_base": float("nan")}}, "llama.rope.freq_base"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, '"dynamic"'),
        ({"keys": {"llama.logit_scale": 2.0}}, "llama.logit_scale is not supported"),
        ({"keys": {"llama.attention.causal": False}}, "does not generate text"),
        ({"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"keys": {"tokenizer.ggml.pre": "klingon"}}, 'tokenizer.ggml.pre "klingon"'),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, 'tokenizer.ggml.model "rwkv"'),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, "token_type has 1 items for 260"),
        ({"keys": {"tokenizer.ggml.bos_token_id": 260}}, "bos_token_id"),
        ({"keys": {"tokenizer.ggml.merges": ["a c"]}}, '"ac" is not in the vocabulary'),
        ({"keys": {"tokenizer.ggml.merges": [b"a \xff"]}}, "tokenizer.ggml.merges is not UTF-8"),
        ({"tensors": {TABLE: ...}}, "token_embd.weight is missing"),
        ({"tensors": {TABLE: blocks(Type.IQ2_XS)}}, "token_embd.weight has type 17 (IQ2_XS)"),
        ({"tensors": {"blk.0.extra.weight": np.ones(3, "f4")}}, "blk.0.extra.weight is not known"),
        ({"tensors": {"blk.0.ffn_up.weight": blocks(Type.Q4_K)}}, "has shape [64, 256]"),
        ({"tensors": {"blk.0.ffn_up.bias": np.ones(64, "f4")}}, "up_proj.bias is left unused"),
        ({"tensors": {"rope_freqs.weight": np.ones(3, "f4")}}, "rope_freqs.weight must hold"),
    ],
)
def test_refused_by_name(tmp_path, changes, expected):
    assert expected in refusal(*write(tmp_path / "m.gguf", **changes))


HUGE = struct.pack("<Q", 1 << 62)
QUERY = b"blk.0.attn_q.weight"  # then its rank 4, columns 8, rows 8, type 4 and offset 8


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "expected"),
    [
        (b"", 0, b"GGML", "no GGUF file"),
        (b"GGUF", 0, b"\0\0\0\3", "little-endian"),
        (b"GGUF", 4, HUGE, "tensors; the limits"),
        (b"GGUF", 12, HUGE, "tensors; the limits"),
        (b"GGUF", 20, HUGE, "key number 1 has a string that is too long"),
        (b"llama.block_count", 0, b"\x63", "key llama.block_count has an unknown type"),
        (b"ggml.tokens", 4, b"\x09", "tokenizer.ggml.tokens is an array of arrays"),
        (b"ggml.tokens", 8, HUGE, "tokenizer.ggml.tokens has too many items"),
        (b"ggml.token_type", 8, b"\0\0\x40", "tokenizer.ggml.token_type runs past the end"),
        (QUERY, 0, b"\x09", "attn_q.weight must have 1 to 4 dimensions"),
        (QUERY, 4, HUGE, "attn_q.weight has a shape that is empty or too large"),
        (QUERY, 12, b"\0", "attn_q.weight has a shape that is empty or too large"),
        (QUERY, 20, b"\x0c", "attn_q.weight has 64 columns, but Q4_K needs a multiple of 256"),
        (QUERY, 20, b"\xff", "attn_q.weight has type 255 (unknown)"),
        (QUERY, 24, HUGE, "attn_q.weight needs 16384 bytes"),
        (QUERY, 24, b"\1", "which is no multiple of 32"),
        (QUERY, 24, struct.pack("<Q", 32), "token_embd.weight overlaps blk.0.attn_q.weight"),
        (b"blk.0.attn_", 0, b"k", "blk.0.attn_k.weight is listed twice"),
    ],
)
def test_a_damaged_header(tmp_path, after, skip, replacement, expected):
    (path,) = write(tmp_path / "m.gguf")
    data = path.read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + replacement + data[at + len(replacement) :])
    assert expected in refusal(path)


def test_a_file_cut_anywhere(tmp_path):
    (path,) = write(tmp_path / "m.gguf")
    size, header = path.stat().st_size, gguf.GGUFReader(path).data_offset
    for length in [size - 1, *range(header, 4, -157), 23, 5]:
        os.truncate(path, length)
        assert "cut short" in refusal(path)
