"""Writes a Qwen3 checkpoint of full size in seconds: repeated noise, and a made-up tokenizer."""

import json
import math
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from qwen3_tensors import Config, matrices, norms
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Shapes = dict[str, tuple[int, ...]]

SHARDS = 8  # a file takes one writer at a time
NOISE_NUMBERS = 1 << 22
LONGEST_TOKEN = 12
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def shapes_of(config: Config) -> Shapes:
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer, name, _, rows, columns in matrices(config):
        shapes[f"model.layers.{layer}.{name}.weight"] = (rows, columns)
    return shapes | {f"{name}.weight": (width,) for name, _, width in norms(config)}


def bfloat16_bytes(numbers: np.ndarray) -> memoryview:
    return memoryview((numbers.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes())


def write_shard(path: Path, shapes: Shapes, noise: memoryview) -> None:
    """By hand, as the library would first want all the tensors in memory."""
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    header, offset = {}, 0
    for name, size in sizes.items():
        place = [offset, offset + size]
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": place}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, size in sizes.items():
            source = bfloat16_bytes(np.ones(shapes[name])) if len(shapes[name]) == 1 else noise
            for done in range(0, size, len(source)):
                file.write(source[: size - done])


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE, with a merge for every token but the bytes, as Qwen's has."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(tokens)}
    pieces, merges, draws = [*string.ascii_lowercase, "Ġ"], [], random.Random(0)
    while len(vocabulary) < size - len(CONTROL_TOKENS):
        # Early pieces are short, so favouring them keeps most pairs within the length.
        left, right = (pieces[int(len(pieces) * draws.random() ** power)] for power in (2, 8))
        if len(left + right) <= LONGEST_TOKEN and left + right not in vocabulary:
            vocabulary[left + right] = len(vocabulary)
            pieces.append(left + right)
            merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": CONTROL_TOKENS[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder: Path, config: Config) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = list(shapes_of(config).items())
    shards = {
        f"model-{index + 1:05}-of-{SHARDS:05}.safetensors": dict(shapes[index::SHARDS])
        for index in range(SHARDS)
    }
    index = {"weight_map": {name: file for file, own in shards.items() for name in own}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    noise = bfloat16_bytes(np.random.default_rng(0).normal(scale=0.02, size=NOISE_NUMBERS))
    with ThreadPoolExecutor(SHARDS) as pool:
        jobs = [pool.submit(write_shard, folder / file, own, noise) for file, own in shards.items()]
        write_tokenizer(folder, config["vocab_size"])
        for job in jobs:
            job.result()
