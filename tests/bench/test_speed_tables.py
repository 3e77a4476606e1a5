"""The scripts behind the GPU's tables, on the CPU and a small model."""

import json
import subprocess
import sys

import pytest
from support.checkpoints import SMALL
from support.locations import ROOT

pytestmark = pytest.mark.slow

MODEL = "Qwen--Qwen3-0.6B"
QUICKLY = ("--device", "cpu", "--threads", 1, "--tuning", "off")


@pytest.fixture
def configs(tmp_path):
    config = {"model_type": "qwen3", **SMALL, "head_dim": 16, "max_position_embeddings": 4096}
    (tmp_path / f"{MODEL}.json").write_text(json.dumps(config))
    (tmp_path / "openai--gpt-oss-20b.json").write_text(json.dumps({"model_type": "unknown"}))
    return tmp_path


def table_from(script, *words):
    """The cells of each row but the heading's, by the first."""
    command = [sys.executable, ROOT / "bench" / script, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split("|")[1:-1] for line in done.stdout.splitlines()[2:] if line]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in rows}


def test_the_table_outlasts_a_failure_and_is_drawn(configs):
    saved, chart = configs / "results.json", configs / "chart.svg"
    rows = ("--rows", "0.6b", "gpt-oss", "--no-baseline", "--save", saved)
    (title, good), (_, bad) = table_from("gpu_table.py", configs, *rows, *QUICKLY).items()
    rate = json.loads(saved.read_text())["rows"][title]["tine"]["tok_s"]
    assert (good[1], bad[1]) == (f"{rate:,.0f}", "failed")
    table_from("gpu_chart.py", saved, chart)
    assert f">{title}<" in chart.read_text() and f">{good[1]}<" in chart.read_text()


def test_the_sweep_says_why_a_cell_has_no_figure(configs):
    sizes = ("--batches", 1, 3, "--lengths", 37, 5000, "--most-tokens", 5000, "--generate", 2)
    table = table_from("gpu_sweep.py", configs, "--models", MODEL, *sizes, *QUICKLY)
    assert list(table) == ["prefill", "decode, batch 1", "decode, batch 3"]
    assert all(short.endswith("%)") for short, _ in table.values())
    assert [long for _, long in table.values()] == ["no room", "no room", ""]
