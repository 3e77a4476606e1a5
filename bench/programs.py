"""Finds and runs the programs that the benchmarks time."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("TINE_BUILD", Path(__file__).resolve().parents[1] / "build"))


def run_json(program: Path, *arguments: object) -> Any:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{program} failed:\n{done.stderr}")
    return json.loads(done.stdout)
