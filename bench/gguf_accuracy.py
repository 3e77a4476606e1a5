"""Checks real models in GGUF against llama.cpp, and measures what each type loses.

    bench/gguf_accuracy.py [--text FILE] [--chunks N] [--device DEVICE]

It needs scripts/setup and a build with -DTINE_TESTS=ON. LLAMA_CPP_SOURCE and LLAMA_CPP_PROGRAMS
name another llama.cpp. It fails unless the ids are the same and the perplexities within 1%.
llama.cpp gets the weights decoded to F32, since how it rounds inputs depends on its build.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from programs import BUILD
from safetensors.numpy import load_file, save_file

HOME = Path(__file__).resolve().parents[1] / ".venv" / "llama.cpp"
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", HOME / "source"))
PROGRAMS = Path(os.environ.get("LLAMA_CPP_PROGRAMS", HOME / "programs" / "bin"))

# SmolLM2's width is no multiple of 256, so the quantiser gives it K-quants in few places.
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TYPES = "Q8_0 Q6_K Q5_1 Q5_K Q5_0 Q4_1 Q4_K Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K Q2_K"
CHUNK = 512
SCORED = CHUNK // 2  # llama-perplexity scores the tokens that follow these last positions


def run(*command: object, feed: bytes = b"") -> str:
    done = subprocess.run([*map(str, command)], input=feed, capture_output=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return (done.stdout or done.stderr).decode(errors="replace")


def convert(name: str, scratch: Path) -> Path:
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    source = snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
    folder = shutil.copytree(source, scratch / name)
    if name == GPT2:  # the converter stumbles over its stored masks
        tensors = load_file(folder / "model.safetensors")
        kept = {key: value for key, value in tensors.items() if not key.endswith(".attn.bias")}
        save_file(kept, folder / "model.safetensors")
    path = folder / "f32.gguf"
    converter = SOURCE / "convert_hf_to_gguf.py"
    run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", path)
    return path


def quantise(path: Path, preset: str, *options: str) -> Path:
    out = path.with_name("quantised.gguf")
    run(PROGRAMS / "llama-quantize", *options, path, out, preset)
    return out


def logits_of(path: Path, chunks: list[list[int]], device: str) -> Any:
    """[round, chunk, position, token]. The first round has the usual kernels, and the last has none
    that rounds its inputs."""
    script, output = path.with_name("script.json"), path.with_name("logits")
    steps = [[[index, CHUNK, SCORED]] for index in range(len(chunks))]
    script.write_text(json.dumps({"sequences": chunks, "steps": steps}))
    rounds = run(BUILD / "dump_logits", path, device, script, output).splitlines()
    return np.memmap(output, np.float32, "r").reshape(len(rounds), len(chunks), SCORED, -1)


def log_chances(by_chunk: Any) -> Iterator[Any]:
    for logits in by_chunk:
        shifted = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
        yield shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def divergence(exact: Iterable[Any], other: Iterable[Any]) -> float:
    pairs = zip(exact, other, strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs]))


def perplexity(by_chunk: Any, chunks: list[list[int]]) -> float:
    pairs = zip(log_chances(by_chunk), chunks, strict=True)
    scores = [rows[np.arange(SCORED - 1), chunk[SCORED + 1 :]] for rows, chunk in pairs]
    return float(np.exp(-np.mean(scores)))


def their_perplexity(path: Path, text: Path, chunks: int) -> float:
    options = ("-m", path, "-f", text, "--no-escape", "-c", CHUNK, "--chunks", chunks)
    return float(
        re.findall(rf"\[{chunks}\]([\d.]+)", run(PROGRAMS / "llama-perplexity", *options))[0]
    )


def tokenize(path: Path, text: Path) -> list[int]:
    ids: list[int] = json.loads(run(BUILD / "tine", "tokenize", path, feed=text.read_bytes()))[
        "tokens"
    ]
    return ids


def chunks_of(ids: list[int], most: int) -> list[list[int]]:
    return [ids[at : at + CHUNK] for at in range(0, len(ids) - CHUNK + 1, CHUNK)][:most]


def agrees(name: str, path: Path, options: argparse.Namespace) -> bool:
    ids = tokenize(path, options.text)
    words = ("-m", path, "-f", options.text, "--no-escape", "--ids", "--log-disable")
    passed: bool = ids == json.loads(run(PROGRAMS / "llama-tokenize", *words))
    print(f"{name}: {len(ids)} token ids, {'the same' if passed else 'DIFFERENT'}")
    chunks = chunks_of(ids, options.chunks)
    rounds = logits_of(path, chunks, options.device)
    decoded = path.with_name("decoded.gguf")
    run(PROGRAMS / "llama-quantize", "--allow-requantize", path, decoded, "F32")
    theirs = their_perplexity(decoded, options.text, len(chunks))
    for kind, logits in (("usual", rounds[0]), ("unrounded", rounds[-1])):
        ours = perplexity(logits, chunks)
        print(f"  {kind}: Tine {ours:.3f}, llama.cpp {theirs:.3f}, {ours / theirs - 1:+.2%}")
        passed &= abs(ours / theirs - 1) < 0.01
    loss = divergence(log_chances(rounds[-1]), log_chances(rounds[0]))
    print(f"  mean KL of Tine's usual run from its unrounded one: {loss:.4f}", flush=True)
    return passed


def print_losses(path: Path, options: argparse.Namespace) -> None:
    """With the layers' matrices in one type, and the embedding, which is also the head, in F16."""
    print("\n| type | bits per weight | mean KL |\n|---|---:|---:|")
    chunks = chunks_of(tokenize(path, options.text), 2)
    exact = list(log_chances(logits_of(path, chunks, options.device)[0]))
    for kind in TYPES.split():
        choice = ("--tensor-type", f"blk={kind.lower()}", "--token-embedding-type", "f16")
        quantised = quantise(path, "Q8_0", *choice)
        tensors = gguf.GGUFReader(quantised).tensors
        matrices = [item for item in tensors if item.name.startswith("blk") and len(item.shape) > 1]
        assert {item.tensor_type.name for item in matrices} == {kind}
        bits = (
            8 * sum(item.n_bytes for item in matrices) / sum(item.n_elements for item in matrices)
        )
        loss = divergence(exact, log_chances(logits_of(quantised, chunks, options.device)[0]))
        print(f"| {kind} | {bits:.2f} | {loss:.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: convert(name, Path(scratch)) for name in (SMOL, GPT2)}
        results = [agrees(name, quantise(path, "Q4_K_M"), options) for name, path in paths.items()]
        print_losses(paths[GPT2], options)
    sys.exit(0 if all(results) else "Tine and llama.cpp disagree")


if __name__ == "__main__":
    main()
