"""Draw the times that `compare.py --json` wrote: python benchmarks/chart.py TIMES.json CHART.svg"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

OURS = {"docc, exported": "#c8442c", "docc": "#e69480"}
PEERS = {
    "OpenVINO": "#46688c",
    "ONNX Runtime": "#86a6c4",
    "Inductor": "#9a9a9a",
    "eager": "#cfcfcf",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.times.read_text())
    fastest = [min(times[name] for name in PEERS) for times in results.values()]

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(11, 3.8), layout="constrained")
    for n, (name, colour) in enumerate((OURS | PEERS).items()):
        speeds = [best / times[name] for best, times in zip(fastest, results.values(), strict=True)]
        places = [model + (n - 2.5) * 0.14 for model in range(len(results))]
        bars = axes.bar(places, speeds, 0.14, color=colour, label=name)
        if n == 0:
            axes.bar_label(bars, fmt="%.2f", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(results)), results, fontsize=9)
    axes.set_ylabel("speed, with the fastest peer as 1")
    figure.legend(ncols=6, frameon=False, loc="outside upper center")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
