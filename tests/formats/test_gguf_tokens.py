"""Published vocabularies in GGUF, against the ids that llama.cpp gives."""

import json
import struct
import subprocess

import pytest
from support import llama_cpp
from support.locations import BUILD

pytestmark = llama_cpp.needs_source

# name: a control token
VOCABULARIES = {
    "llama-spm": "</s>",
    "phi-3": "<|end|>",
    "gpt-2": "<|endoftext|>",
    "starcoder": "<fim_prefix>",
    "deepseek-coder": "<|EOT|>",
    "llama-bpe": "<|eot_id|>",
    "qwen2": "<|im_end|>",
    "qwen35": "<|im_end|>",
    "gemma-4": "<turn|>",
}
SMALL = ("llama-spm", "phi-3", "gpt-2")
NAMES = [
    name if name in SMALL else pytest.param(name, marks=pytest.mark.slow) for name in VOCABULARIES
]


def path_of(name):
    return llama_cpp.SOURCE / "models" / f"ggml-vocab-{name}.gguf"


def tine_ids(path, text):
    command = [BUILD / "tine", "tokenize", path]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["tokens"]


def samples_of(name):
    texts = path_of(name).with_suffix(".gguf.inp").read_bytes().decode()
    return texts.split("\n__ggml_vocab_test__\n")[:-1]


def check_against_llama_tokenize(path, name):
    samples = [*samples_of(name), "parseHTTPHeader 20270102 WE'LL\r\n\r\n", " " * 70 + "x;\n/" * 2]
    text = VOCABULARIES[name].join(samples)
    options = ("--stdin", "--ids", "--no-escape", "--log-disable")
    expected = llama_cpp.run("llama-tokenize", "-m", path, *options, feed=text.encode())
    assert tine_ids(path, text) == json.loads(expected)


@pytest.mark.parametrize("name", NAMES)
def test_the_ids_of_llama_tokenize(name):
    check_against_llama_tokenize(path_of(name), name)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["tekken", "gpt-4o", "dbrx"])
def test_patterns_that_none_of_those_has(tmp_path, pattern):
    def entry(value):
        return b"tokenizer.ggml.pre" + struct.pack("<IQ", 8, len(value)) + value.encode()

    before, after = path_of("llama-bpe").read_bytes().split(entry("llama-bpe"))
    (tmp_path / "m.gguf").write_bytes(before + entry(pattern) + after + bytes(32))
    check_against_llama_tokenize(tmp_path / "m.gguf", "llama-bpe")


@pytest.mark.parametrize("name", SMALL)
def test_the_ids_that_llama_cpp_recorded(name):
    """These need none of its programs. They are without BOS."""
    path = path_of(name)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    text, line = max(zip(samples_of(name), lines, strict=True), key=lambda pair: len(pair[0]))
    assert tine_ids(path, text) == tine_ids(path, "") + [int(word) for word in line.split()]
