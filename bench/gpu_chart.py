"""Draws what `gpu_table.py --save` wrote: each case's speeds as shares of the device's limit."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

ENGINES = {"tine": ("Tine", "#1f6fb2"), "pytorch": ("PyTorch", "#b0b7be")}
BAR_HEIGHT = 0.38


def draw(rows: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 1.3 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    legend: dict[str, Any] = {}
    for place, row in enumerate(rows.values()):
        limit = row["tine"]["limit_tok_s"]
        engines = [engine for engine in ENGINES if row[engine]]
        for order, engine in enumerate(engines):
            name, colour = ENGINES[engine]
            rate = row[engine]["tok_s"]
            middle = place + BAR_HEIGHT * (order - (len(engines) - 1) / 2)
            legend[name] = axes.barh(middle, rate / limit, BAR_HEIGHT, color=colour)
            ink = "white" if engine == "tine" else "black"
            axes.text(0.01, middle, f"{rate:,.0f}", color=ink, va="center", size="small")
        ends = (place - BAR_HEIGHT, place + BAR_HEIGHT)
        (legend["target"],) = axes.plot([row["target"] / limit] * 2, ends, color="#d9480f")
    device = next(iter(rows.values()))["tine"]["device_name"]
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set(xlim=(0, 1), xlabel="share of the limit", title=f"Tokens a second on {device}")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend.keys(), loc="outside lower right", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="the .svg file to write")
    options = parser.parse_args()
    rows = json.loads(options.results.read_text())["rows"]
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tine"})
    figure = draw({title: row for title, row in rows.items() if row["tine"]})
    figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
