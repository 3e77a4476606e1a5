"""Times the cases that have a target on an H100, by `tine bench`, beside PyTorch where that runs
the model; and then what sampling costs. The weights are seeded."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from programs import BUILD, print_cells, print_heading, try_json

Result = dict[str, Any]
FOUR_BITS = {"quantization": {"bits": 4, "group_size": 64}}  # as MLX has it, embeddings included


@dataclass(frozen=True)
class Row:
    """A prefill if it has a prompt, and else decode."""

    config: str
    weights: str
    target: int
    prompt: int = 0
    depth: int = 0
    batch: int = 1
    has_baseline: bool = False

    @property
    def title(self) -> str:
        verb = f"{self.batch} sequences" if self.batch > 1 else "decode"
        case = f"prefill of {self.prompt:,}" if self.prompt else f"{verb} at depth {self.depth:,}"
        return f"{self.config.split('--')[1]} {self.weights}, {case}"

    @property
    def sizes(self) -> list[str]:
        return [f"--prompt={self.prompt}", f"--depth={self.depth}", f"--batch={self.batch}"]


ROWS = {
    "0.6b": Row("Qwen--Qwen3-0.6B", "bf16", 1425, depth=2048, has_baseline=True),
    "4b-4bit": Row("Qwen--Qwen3-4B", "4-bit", 715, depth=2048),
    "4b": Row("Qwen--Qwen3-4B", "bf16", 320, depth=2048, has_baseline=True),
    "4b-deep": Row("Qwen--Qwen3-4B", "bf16", 210, depth=32768, has_baseline=True),
    "4b-batch": Row("Qwen--Qwen3-4B", "bf16", 4900, depth=2048, batch=32, has_baseline=True),
    "4b-prefill": Row("Qwen--Qwen3-4B", "bf16", 75000, prompt=2048, has_baseline=True),
    "4b-4bit-prefill": Row("Qwen--Qwen3-4B", "4-bit", 55000, prompt=2048),
    "30b-a3b": Row("Qwen--Qwen3-30B-A3B", "bf16", 400, depth=128),
    "gpt-oss": Row("openai--gpt-oss-20b", "MXFP4", 550, depth=128),
}

SAMPLED_ROW = "4b"
# Seeded weights give flat logits, on which top-p by itself has the most tokens to consider.
SAMPLINGS = [
    "--temperature 0.7 --top-k 40 --top-p 0.95 --repetition-penalty 1.1",
    "--temperature 0.7 --top-p 0.95 --repetition-penalty 1.1",
]


class Baseline:
    """PyTorch on one row. It compiles from the start, and is then idle until it is asked."""

    def __init__(self, row: Row, options: argparse.Namespace) -> None:
        script = Path(__file__).with_name("torch_decoder.py")
        command = [sys.executable, script, config_path(row, options), "--pause", *row.sizes]
        self.process = subprocess.Popen(
            [*map(str, command), "--device", options.device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},  # the rows compile at once
        )

    def await_compilation(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def measure(self, timeout: float) -> Result | None:
        with contextlib.suppress(subprocess.TimeoutExpired, json.JSONDecodeError):
            return dict(json.loads(self.process.communicate("\n", timeout)[0]))
        self.close()
        return None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def config_path(row: Row, options: argparse.Namespace) -> Path:
    return Path(options.configs, f"{row.config}.json")


def bench(row: Row, options: argparse.Namespace, sampling: str = "") -> Result | None:
    config = json.loads(config_path(row, options).read_text())
    # A process's first long prompt is its slowest, so prefill gets more runs.
    runs = ("--generate", 0, "--repeat", 7) if row.prompt else ("--generate", 128, "--repeat", 3)
    words = ("--json", "--device", options.device, *row.sizes, *runs, *sampling.split())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config | (FOUR_BITS if row.weights == "4-bit" else {})))
        found = try_json(
            options.tine, "bench", path, *words, *options.others, timeout=options.timeout
        )
    phase = "prefill" if row.prompt else "decode"
    keys = ("tok_s", "repeats_tok_s", "limit_tok_s", "share")
    if found is None:
        return None
    return {key: found[f"{phase}_{key}"] for key in keys} | {"device_name": found["device_name"]}


def print_row(row: Row, tine: Result | None, torch: Result | None, tried_torch: bool) -> None:
    ours = ["failed", "", "", ""]
    if tine:
        rate = tine["tok_s"]
        ours = [f"{rate:,.0f}", f"{rate / row.target:.0%}", f"{tine['limit_tok_s']:,.0f}"]
        ours.append(f"{tine['share']:.0%}")
    theirs = f"{torch['tok_s']:,.0f}" if torch else "failed" if tried_torch else ""
    ratio = f"{tine['tok_s'] / torch['tok_s']:.2f}" if tine and torch else ""
    print_cells(row.title, f"{row.target:,}", *ours, theirs, ratio)


def save(results: dict[str, Result], options: argparse.Namespace) -> None:
    if options.save:
        options.save.write_text(json.dumps(results, indent=2) + "\n")


def time_rows(results: dict[str, Result], options: argparse.Namespace) -> None:
    rows = {name: row for name, row in ROWS.items() if name in options.rows}
    with contextlib.ExitStack() as stack:
        baselines = {
            name: stack.enter_context(contextlib.closing(Baseline(row, options)))
            for name, row in rows.items()
            if row.has_baseline and not options.no_baseline
        }
        for baseline in baselines.values():
            baseline.await_compilation()
        print_heading(
            "case", "target", "Tine", "of the target", "limit", "of the limit", "PyTorch", "ratio"
        )
        for name, row in rows.items():
            tine = bench(row, options)
            torch = baselines[name].measure(options.timeout) if name in baselines else None
            print_row(row, tine, torch, name in baselines)
            results["rows"][row.title] = {"target": row.target, "tine": tine, "pytorch": torch}
            save(results, options)
    print()


def time_sampling(results: dict[str, Result], options: argparse.Namespace) -> None:
    row = ROWS[SAMPLED_ROW]
    greedy = results["rows"].get(row.title, {}).get("tine") or bench(row, options)
    print_heading(row.title, "Tine", "slower than greedy")
    for sampling in ["", *SAMPLINGS]:
        found = bench(row, options, sampling) if sampling else greedy
        cost = f"{1 - found['tok_s'] / greedy['tok_s']:.1%}" if found and greedy else ""
        rate = f"{found['tok_s']:,.1f}" if found else "failed"
        print_cells(f"`{sampling}`" if sampling else "greedy", rate, cost if sampling else "")
        results["sampling"][sampling or "greedy"] = found
        save(results, options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to tine bench.", allow_abbrev=False
    )
    names = [*ROWS, "sampling"]
    parser.add_argument("configs", type=Path, help="a folder with a file ORG--NAME.json for each")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--no-baseline", action="store_true", help="leave PyTorch out")
    parser.add_argument("--save", type=Path, help="write the results here too, as JSON")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one measurement")
    options, others = parser.parse_known_args()
    options.others = others
    results: dict[str, Result] = {"rows": {}, "sampling": {}}
    if set(options.rows) & set(ROWS):
        time_rows(results, options)
    if "sampling" in options.rows:
        time_sampling(results, options)


if __name__ == "__main__":
    main()
