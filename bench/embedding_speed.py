"""Tine beside sentence-transformers and ONNX Runtime: texts of mixed length, and one short query.

Each is timed in this process, from strings to vectors on the host, with the same threads. They take
turns, and each ratio is the median of the rounds'. A peer sorts its texts by length, and gets the
batch size that it was fastest with in a trial. On a GPU sentence-transformers runs in bfloat16.

A folder with a config.json and a tokenizer but no weights gets seeded ones, and needs no network.
"""

import argparse
import functools
import itertools
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from library import Embedder
from numpy.typing import NDArray
from tokenizers import Tokenizer

Vectors: TypeAlias = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]

QUERY = "how long does it take to boil an egg"
QUERY_RUNS = 40
BATCH_SIZES = {"cpu": (1, 2, 4, 8, 16, 32), "cuda": (64, 128, 256, 512, 1024)}
CPU_TRIAL_TEXTS = 128
ONNX_FILES = {"ONNX Runtime": "onnx/model.onnx", "ONNX Runtime int8": "onnx/model_quantized.onnx"}
SETTLING_SECONDS = 0.3  # for the last one's threads to stop spinning
WORDS = 20_000


def make_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    """Words by Zipf's law, a tenth of them compounds, in texts of 3 to 180 with a median of 40."""
    pieces = tokenizer.decode_batch([[i] for i in range(tokenizer.get_vocab_size())])
    words = [word for word in map(str.strip, pieces) if word.isascii() and word.isalpha()]
    words = [word for word in words if len(word) > 1][:WORDS]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    draw = random.Random(0)

    def text() -> str:
        length = min(max(round(draw.lognormvariate(3.7, 0.8)), 3), 180)
        joints = draw.choices(["", " ", ", ", ". "], [10, 80, 5, 5], k=length)
        chosen = draw.choices(words, cum_weights=weights, k=length)
        return "".join(map(str.__add__, chosen, joints)).strip().capitalize()

    return [text() for _ in range(count)]


def seed_weights(folder: Path, scratch: Path, device: str) -> Path:
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import AutoConfig, AutoModel

    shutil.copytree(folder, scratch / "bare", copy_function=shutil.copyfile)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModel.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    model.save_pretrained(scratch / "bare")
    pipeline = SentenceTransformer(str(scratch / "bare"), device="cpu", local_files_only=True)
    pipeline.save(str(scratch / "seeded"), create_model_card=False)
    return scratch / "seeded"


def seconds_of(embed: Embed, texts: list[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def with_best_batch(
    name: str, embed: Callable[..., Vectors], texts: list[str], device: str
) -> Embed:
    """On a CPU the trial is a run of like lengths, which is padded as little as the whole is."""
    if device == "cpu":
        middle = max(len(texts) - CPU_TRIAL_TEXTS, 0) * 2 // 3
        texts = sorted(texts, key=len)[middle : middle + CPU_TRIAL_TEXTS]
    sized = {size: functools.partial(embed, batch_size=size) for size in BATCH_SIZES[device]}
    trials = [{size: seconds_of(each, texts) for size, each in sized.items()} for _ in range(2)]
    best = min(sized, key=lambda size: min(trial[size] for trial in trials))
    print(f"{name}: batches of {best}", flush=True)
    return sized[best]


def load_sentence_transformers(folder: Path, options: argparse.Namespace) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options.threads)
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    return SentenceTransformer(
        str(folder), device=options.device, local_files_only=True, model_kwargs={"dtype": dtype}
    )


class OnnxEmbedder:
    """With mean pooling, as the table's cosine will show if that is wrong for the model."""

    def __init__(self, file: str, tokenizer: Tokenizer, threads: int) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(file, settings, ["CPUExecutionProvider"])
        self.names = [each.name for each in self.session.get_inputs()]
        self.tokenizer = tokenizer

    def pool(self, rows: list[list[int]]) -> Vectors:
        ids: NDArray[np.int64] = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self.session.run(None, {name: given[name] for name in self.names})[0]
        return unit((mask[:, None, :].astype(np.float32) @ states)[:, 0])

    def __call__(self, texts: list[str], batch_size: int) -> Vectors:
        rows = [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        parts = [order[i : i + batch_size] for i in range(0, len(rows), batch_size)]
        vectors = np.concatenate([self.pool([rows[i] for i in part]) for part in parts])
        return np.asarray(vectors[np.argsort(order)])


def unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def load_peers(
    folder: Path, tokenizer: Tokenizer, texts: list[str], options: argparse.Namespace
) -> dict[str, Embed]:
    pipeline = load_sentence_transformers(folder, options)
    tokenizer.enable_truncation(pipeline.max_seq_length)
    peers = {"sentence-transformers": pipeline.encode}
    for name, file in ONNX_FILES.items() if options.onnx and options.device == "cpu" else ():
        local = Path(options.onnx, file)
        path = str(local) if local.exists() else hf_hub_download(options.onnx, file)
        peers[name] = OnnxEmbedder(path, tokenizer, options.threads)
    return {name: with_best_batch(name, peers[name], texts, options.device) for name in peers}


def compare(sides: dict[str, Embed], texts: list[str], rounds: int) -> None:
    """Ratios are to the fastest peer that is not quantised, and cosines to the first side."""
    vectors = {name: unit(embed(texts[:256])) for name, embed in sides.items()}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    waits: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, embed) in itertools.product(range(rounds), sides.items()):
        time.sleep(SETTLING_SECONDS)
        rates[name].append(len(texts) / seconds_of(embed, texts))
        waits[name] += [seconds_of(embed, [QUERY]) for _ in range(QUERY_RUNS)]
    first = next(iter(sides))
    floats = [name for name in sides if not name.startswith("Tine") and "int8" not in name]
    peer = max(floats or [first], key=lambda name: statistics.median(rates[name]))
    print(f"{'':<22}{'texts/s':>10}{'query, ms':>11}{'least cosine':>14}{'ratio':>7}  each round's")
    for name in sides:
        ratios = [own / theirs for own, theirs in zip(rates[name], rates[peer], strict=True)]
        cosine = (vectors[name] * vectors[first]).sum(axis=1).min()
        print(
            f"{name:<22}{statistics.median(rates[name]):>10.1f}"
            f"{1e3 * statistics.median(waits[name]):>11.3f}{cosine:>14.6f}"
            f"{statistics.median(ratios):>7.2f}  {' '.join(f'{ratio:.2f}' for ratio in ratios)}"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hub")
    parser.add_argument("--onnx", help=f"likewise, with {' and '.join(ONNX_FILES.values())}")
    parser.add_argument("--device", choices=BATCH_SIZES, default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prefill-chunk", type=int, default=0, help="Tine's tokens in a step")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="time no peers")
    return parser.parse_args()


def run(options: argparse.Namespace, scratch: Path) -> None:
    folder = Path(options.model)
    if not folder.exists():
        kinds = ["*.json", "*.txt", "*.safetensors"]
        folder = Path(snapshot_download(options.model, allow_patterns=kinds))
    if not any(folder.glob("*.safetensors")):
        folder = seed_weights(folder, scratch, options.device)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = make_texts(tokenizer, options.texts)
    lengths = [len(each) for each in tokenizer.encode_batch(texts)]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    sides = {} if options.alone else load_peers(folder, tokenizer, texts, options)
    settings = (options.device, options.threads, options.prefill_chunk)
    for name in ("Tine", "Tine int8") if options.device == "cpu" else ("Tine",):
        sides[name] = Embedder(folder, scratch / "profiles", *settings, int8="int8" in name)
    compare(sides, texts, options.rounds)


def main() -> None:
    options = parse_options()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)  # the peers' tokenizer reads it
    with tempfile.TemporaryDirectory() as scratch:
        run(options, Path(scratch))


if __name__ == "__main__":
    main()
