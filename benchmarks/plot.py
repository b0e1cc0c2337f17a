"""`python -m benchmarks.plot RESULTS.json OUT.svg`: the overcommit mechanisms, each on and off."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

MEASURES = (
    "Slowdown of timed work, load at 50%",
    "Slowdown of timed work, load at 300%",
    "Memory over time",
    "One command at 50 a second, p99",
)


def main(results: Path, target: Path) -> None:
    figures = json.loads(results.read_text())["figures"]
    pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    picture, panels = pyplot.subplots(len(MEASURES), figsize=(7, 5.5), layout="constrained")
    for panel, measure in zip(panels, MEASURES, strict=True):
        rows = [row for row in figures if row["measure"] == measure][::-1]
        bars = panel.barh([row["system"] for row in rows], [row["value"] for row in rows])
        panel.bar_label(bars, [f"{row['value']:,.1f} {row['unit']}" for row in rows], padding=3)
        panel.set_title(measure, loc="left", fontsize=10)
        panel.margins(x=0.2)
    picture.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
