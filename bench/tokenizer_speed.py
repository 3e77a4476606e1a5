"""Tine's tokenizer beside the tokenizers library, each on one thread.

Every timing is the first use of a freshly loaded tokenizer, and the best of the rounds counts. The
library is called through encode_batch_fast, which works out no offsets, and its ids are not read.
It gets a long text both whole and in pieces, and the faster counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "tokenizer")]

import sample_text  # noqa: E402
from support.locations import BUILD, CHAT_MODEL, download  # noqa: E402

MODELS = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    CHAT_MODEL,
]
SIZE = 400_000
PIECE = 2000


def workloads() -> dict[str, list[str]]:
    lines = (sample_text.prose(SIZE // 2) + sample_text.scripts(SIZE // 4)).splitlines()
    return {
        "English": [sample_text.prose(SIZE)],
        "code": [sample_text.code(SIZE)],
        "12 scripts": [sample_text.scripts(SIZE)],
        "a mixed MB": [sample_text.mixture(1 << 20).replace("\0", "")],  # NULs part the texts
        "single lines": [line for line in dict.fromkeys(lines) if 0 < len(line) < 100],
    }


def time_tine(folder: Path, texts: list[str]) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file:
        file.write("".join(text + "\0" for text in texts).encode())
        file.flush()
        output = subprocess.check_output([BUILD / "tokenizer_speed", folder, file.name])
    return dict(json.loads(output))


def time_library(folder: Path, texts: list[str]) -> dict[str, float]:
    start = time.perf_counter()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = time.perf_counter()
    encodings = tokenizer.encode_batch_fast(texts)
    end = time.perf_counter()
    return {"load_s": loaded - start, "encode_s": end - loaded, "tokens": sum(map(len, encodings))}


def best(runs: list[dict[str, float]], key: str) -> float:
    return min(run[key] for run in runs)


def table_row(model: str, rounds: int) -> list[str]:
    folder = Path(model) if Path(model).is_dir() else download(model, weights=False)
    row = [Path(model).name]
    for texts in workloads().values():
        pieces = [text[at : at + PIECE] for text in texts for at in range(0, len(text), PIECE)]
        ours = [time_tine(folder, texts) for _ in range(rounds)]
        theirs = [time_library(folder, form) for _ in range(rounds) for form in (texts, pieces)]
        if ours[0]["tokens"] != theirs[0]["tokens"]:
            sys.exit(f"{model}: the two give different numbers of tokens")
        megabytes = len("".join(texts).encode()) / 1e6
        speed, peer = (megabytes / best(runs, "encode_s") for runs in (ours, theirs))
        row.append(f"{speed:.0f} / {peer:.1f} ({speed / peer:.1f}x)")
    load = f"{best(ours, 'load_s') * 1e3:.0f} / {best(theirs, 'load_s') * 1e3:.0f}"
    return [*row, load, f"{best(ours, 'resident_kb') / 1024:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub names or folders")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    header = ["MB/s, Tine / library", *workloads(), "load, ms", "Tine's resident MB"]
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header))
    for model in arguments.models:
        print("|", " | ".join(table_row(model, arguments.rounds)), "|", flush=True)


if __name__ == "__main__":
    main()
