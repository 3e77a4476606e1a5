"""Times `tine run` from the start of its process to its first token, and the parts of that time.

The checkpoint is seeded, with a tokenizer of the real size. It has just been written, and so it is
in the page cache. The profile is the first start's.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from programs import BUILD, print_cells, print_heading, try_json
from seeded_checkpoint import write_checkpoint

Trial = Callable[[], float | None]
PROMPT = "Why is the sky blue in the day, and red at dusk?"


def seconds_to_output(*command: object) -> float | None:
    start = time.monotonic()
    words = list(map(str, command))
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        seconds = time.monotonic() - start
        process.communicate()
    return seconds if process.returncode == 0 else None


def print_trial(name: str, trial: Trial, rounds: int) -> None:
    times = [seconds for _ in range(rounds) if (seconds := trial()) is not None]
    median = f"{statistics.median(times):.3f}" if len(times) == rounds else "failed"
    print_cells(name, median, " ".join(f"{seconds:.3f}" for seconds in times))


def time_starts(model: Path, options: argparse.Namespace) -> None:
    tine, loading = options.tine, ("--device", options.device, *options.others)

    def first_token() -> float | None:
        return seconds_to_output(tine, "run", model, PROMPT, "--json", "--max-tokens=1", *loading)

    def load(path: Path) -> float | None:
        """`tine bench` has opened the device by the time that its clock starts."""
        sizes = ("--prompt=1", "--generate=0", "--repeat=1", "--tuning=cached")
        found = try_json(tine, "bench", path, "--json", *sizes, *loading)
        return found and float(found["load_s"])

    parts: dict[str, Trial] = {
        "the program alone: `--version`": lambda: seconds_to_output(tine, "--version"),
        "with the tokenizer: `tokenize`": lambda: seconds_to_output(tine, "tokenize", model),
        "with the device: `inspect`": lambda: seconds_to_output(tine, "inspect", model, *loading),
        "a load from the files, once the device is open": lambda: load(model),
        "the same with no tokenizer, and seeded weights": lambda: load(model / "config.json"),
    }
    print_heading("", "seconds", "each round's")
    print_trial("to the first token, with no profile", first_token, 1)
    print_trial("to the first token", first_token, options.rounds)
    for name, trial in parts.items():
        print_trial(name, trial, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to tine.", allow_abbrev=False
    )
    parser.add_argument("config", type=Path, help="of a dense Qwen3 model")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    options, others = parser.parse_known_args()
    options.others = others
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        model = Path(folder, "model")
        start = time.monotonic()
        write_checkpoint(model, json.loads(options.config.read_text()))
        weights = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        tokenizer = (model / "tokenizer.json").stat().st_size
        print(
            f"{weights / 1e9:.2f} GB of weights and a tokenizer of {tokenizer / 1e6:.1f} MB, "
            f"written in {time.monotonic() - start:.1f} s\n",
            flush=True,
        )
        time_starts(model, options)


if __name__ == "__main__":
    main()
