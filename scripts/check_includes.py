"""Checks that each part of Tine includes only the parts below it."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What each folder may include besides itself and tine.h. The longest matching folder rules.
# "backend/*" is the back ends' shared headers, and none of the back ends.
BACK_END = ["base/", "format/", "program/", "backend/*"]
ALLOWED = {
    "src/base/": [],
    "src/format/": ["base/"],
    "src/checkpoint/": ["base/", "format/"],
    "src/text/": ["base/"],
    "src/image/": ["base/", "checkpoint/fields.h"],
    "src/program/": ["base/", "format/"],
    "src/models/": ["base/", "format/", "checkpoint/", "image/", "program/"],
    "src/backend/": BACK_END,
    "src/backend/ref/": BACK_END,
    "src/backend/cpu/": BACK_END,
    "src/backend/cuda/": BACK_END,
    "src/tune/": BACK_END,
    "src/runtime/": [*BACK_END, "checkpoint/", "image/", "models/", "text/", "tune/"],
    "app/": ["base/", "cli/", "hub/", "server/"],
    "app/server/": ["base/", "server/"],
    "examples/": [],
}


def is_allowed(header: str, folder: str) -> bool:
    own = [folder.removeprefix("src/")] if folder != "src/backend/" else []
    return header == "tine.h" or any(
        str(Path(header).parent / "*") == rule or header.startswith(rule)
        for rule in own + ALLOWED[folder]
    )


def faults_in(path: Path) -> list[str]:
    name = path.relative_to(ROOT).as_posix()
    folder = max((known for known in ALLOWED if name.startswith(known)), key=len, default=None)
    if folder is None:
        return [f"{name}: its folder has no include rule"]
    headers = re.findall(r'^#\s*include "([^"]+)"', path.read_text(), re.MULTILINE)
    return [f"{name}: may not include {item}" for item in headers if not is_allowed(item, folder)]


def main() -> None:
    sources = [
        path
        for top in ("src", "app", "examples")
        for path in sorted((ROOT / top).rglob("*"))
        if path.suffix in (".c", ".h", ".cu", ".cuh")
    ]
    faults = [fault for path in sources for fault in faults_in(path)]
    sys.exit("\n".join(faults) if faults else 0)


if __name__ == "__main__":
    main()
