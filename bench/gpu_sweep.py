"""Times several models over batches and prompt lengths, by `tine bench`, on seeded weights.

Each model is loaded once. Its cells go to standard error as they come, and then its table to
standard output: tokens a second, with the share of the limit in brackets.
"""

import argparse
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from programs import BUILD, print_cells, print_heading

Report = dict[str, Any]

MODELS = [
    "meta-llama--Llama-3.2-1B-Instruct",
    "meta-llama--Meta-Llama-3.1-8B",
    "Qwen--Qwen2.5-7B-Instruct",
    "google--gemma-3-4b-it",
    "google--gemma-4-26B-A4B",
    "Qwen--Qwen3.5-35B-A3B",
]
# A short run is cheap to repeat, and is the kind that a first use of some kernel would distort.
MOST_REPEATED_TOKENS = 6000
MOST_LOADS = 3


class Cell(NamedTuple):
    """The prefill of one prompt or, with a batch, decode after such prompts."""

    length: int
    batch: int = 0

    @property
    def tokens(self) -> int:
        return self.length * max(self.batch, 1)

    @property
    def case(self) -> str:
        decode = f"prompt=0,depth={self.length},batch={self.batch}"
        sizes = decode if self.batch else f"prompt={self.length},generate=0"
        return f"{sizes},repeat={3 if self.tokens <= MOST_REPEATED_TOKENS else 1}"


def describe(cell: Cell, report: Report) -> str:
    if "error" in report:
        return "failed" if report["fits"] else "no room"
    phase = "decode" if cell.batch else "prefill"
    return f"{report[f'{phase}_tok_s']:,.0f} ({report[f'{phase}_share']:.0%})"


def bench(model: str, cells: list[Cell], options: argparse.Namespace) -> Iterator[Report]:
    command = [options.tine, "bench", options.configs / f"{model}.json", "--json"]
    command += ["--max-image-tokens", 256]  # or a vision tower keeps gigabytes from the KV
    command += ["--device", options.device, "--generate", options.generate, *options.others]
    command += [f"--case={cell.case}" for cell in cells]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout
        while True:
            watchdog = threading.Timer(options.timeout, process.kill)
            watchdog.start()
            line = process.stdout.readline()
            watchdog.cancel()
            if not line:
                return
            yield json.loads(line)


def sweep(model: str, cells: list[Cell], options: argparse.Namespace) -> dict[Cell, Report]:
    """A cell that ends its process is left out, and the rest get another."""
    reports = {}
    waiting = {cell.case: cell for cell in cells}
    for _ in range(MOST_LOADS):
        last: Report = {}
        for last in bench(model, list(waiting.values()), options):
            cell = waiting.pop(last["case"])
            reports[cell] = last
            cause = f": {last['error']}" if "error" in last else ""
            sys.stderr.write(f"{model} {cell.case}: {describe(cell, last)}{cause}\n")
        if waiting and not last.get("fits"):  # it ended without naming the cell that it was in
            del waiting[next(iter(waiting))]
        if not waiting:
            break
    return {cell: reports.get(cell, {"error": "it did not end", "fits": True}) for cell in cells}


def print_table(model: str, reports: dict[Cell, Report], options: argparse.Namespace) -> None:
    print_heading(model.split("--")[-1], *(f"{length:,} tokens" for length in options.lengths))
    for batch in [0, *options.batches]:
        cells = [Cell(length, batch) for length in options.lengths]
        texts = [describe(cell, reports[cell]) if cell in reports else "" for cell in cells]
        print_cells(f"decode, batch {batch}" if batch else "prefill", *texts)
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to tine bench.", allow_abbrev=False
    )
    parser.add_argument("configs", type=Path, help="a folder with a file ORG--NAME.json for each")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=MODELS, help="each as ORG--NAME")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 3, 8, 24, 64, 256])
    parser.add_argument("--lengths", type=int, nargs="+", default=[37, 700, 5000, 30000])
    parser.add_argument("--generate", type=int, default=32)
    parser.add_argument(
        "--most-tokens", type=int, default=180_000, help="skip a cell that would prefill more"
    )
    parser.add_argument("--save", type=Path, help="write the reports here too, as JSON")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one cell")
    options, others = parser.parse_known_args()
    options.others = others
    cells = [Cell(length, batch) for length in options.lengths for batch in [0, *options.batches]]
    cells = [cell for cell in cells if cell.tokens <= options.most_tokens]
    if not cells:
        parser.error("--most-tokens leaves no cell")
    # The first cell's prompts then map the memory for KV, which would slow a later one's decode.
    cells.sort(key=lambda cell: (cell.tokens, cell.batch), reverse=True)
    saved = {}
    for model in options.models:
        reports = sweep(model, cells, options)
        # A load shares its memory out for its longest context, which may crowd out a wide batch.
        crowded = [cell for cell, report in reports.items() if report.get("fits") is False]
        if 0 < len(crowded) < len(cells):
            reports |= sweep(model, crowded, options)
        print_table(model, reports, options)
        saved[model] = [report | {"case": cell.case} for cell, report in reports.items()]
        if options.save:
            options.save.write_text(json.dumps(saved, indent=2) + "\n")


if __name__ == "__main__":
    main()
