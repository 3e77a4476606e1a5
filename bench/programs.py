"""Finds and runs the programs that the benchmarks time."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("TINE_BUILD", Path(__file__).resolve().parents[1] / "build"))


def try_json(program: Path, *arguments: object, timeout: float | None = None) -> Any:
    """None after a failure, whose cause goes to standard error."""
    command = [str(word) for word in (program, *arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        print(f"{program} was stopped after {timeout} s", file=sys.stderr)
        return None
    if done.returncode != 0:
        print(f"{program} failed with status {done.returncode}:\n{done.stderr}", file=sys.stderr)
        return None
    return json.loads(done.stdout)


def run_json(program: Path, *arguments: object) -> Any:
    found = try_json(program, *arguments)
    if found is None:
        sys.exit(1)
    return found


def print_cells(*cells: object) -> None:
    """A row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*names: object) -> None:
    """The start of a Markdown table that has figures in all columns but the first."""
    print_cells(*names)
    print("|---|" + "---:|" * (len(names) - 1), flush=True)
