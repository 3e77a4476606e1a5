"""What tuning gains, end to end: `tine bench` with a full profile beside `--tuning off`.

The two take turns, in the order off, tuned, tuned, off. The noise is the larger spread of either's
rounds: half the distance from its slowest to its fastest, over its median.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from programs import BUILD, run_json

Rates = dict[str, list[float]]


def bench(options: argparse.Namespace, config: Path, batch: int, mode: str) -> dict[str, float]:
    sizes = ("--prompt", options.prompt if batch == 1 else 0, "--generate", options.generate)
    repeat = options.repeat if batch == 1 else 1
    sizes_of_batch = ("--batch", batch, "--depth", options.depth, "--repeat", repeat)
    command = ("bench", config, "--json", "--device", options.device, "--tuning", mode)
    result = run_json(options.tine, *command, *sizes, *sizes_of_batch)
    found = {"prefill": result["prefill_tok_s"], f"batch {batch}": result["decode_tok_s"]}
    return {case: rate for case, rate in found.items() if rate}


def noise_of(rates: list[float]) -> float:
    return (max(rates) - min(rates)) / 2 / statistics.median(rates)


def print_row(model: str, case: str, off: list[float], tuned: list[float]) -> None:
    before, after = statistics.median(off), statistics.median(tuned)
    digits = 1 if before < 1000 else 0
    print(
        f"| {model} | {case} | {before:,.{digits}f} | {after:,.{digits}f} "
        f"| {after / before - 1:+.1%} | {max(noise_of(off), noise_of(tuned)):.1%} |",
        flush=True,
    )


def compare(options: argparse.Namespace, config: Path) -> str:
    model = config.stem.split("--")[-1]
    start = time.monotonic()
    limits = ("--batch", max(options.batches), "--context", options.context)
    report = run_json(options.tine, "tune", config, "--json", "--device", options.device, *limits)
    seconds = time.monotonic() - start
    if options.reports:
        (options.reports / f"{model}.json").write_text(json.dumps(report))
    for batch in options.batches:
        rates: dict[str, Rates] = {"off": {}, "cached": {}}
        for turn in range(2 * options.rounds):
            mode = "off" if turn % 4 in (0, 3) else "cached"
            for case, rate in bench(options, config, batch, mode).items():
                rates[mode].setdefault(case, []).append(rate)
        for case, off in rates["off"].items():
            print_row(model, case, off, rates["cached"][case])
    changed = sum(key["chosen"] != key["fallback"] for key in report["keys"])
    return (
        f"{model} on {report['device_name']}: tuned in {seconds:.0f} s; "
        f"{changed} of {len(report['keys'])} keys left the estimate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+", help="models' config.json files")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--generate", type=int, default=8)
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--context", type=int, default=256, help="to tune for; covers the above")
    parser.add_argument("--repeat", type=int, default=1, help="runs in one process, at batch 1")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--reports", type=Path, help="keep what `tine tune` found in this folder")
    options = parser.parse_args()
    print("| model | case | off | tuned | gain | noise |\n|---|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as profiles:
        os.environ["XDG_CACHE_HOME"] = profiles
        notes = [compare(options, config) for config in options.configs]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
