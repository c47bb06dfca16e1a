"""Draw the figures that `hopper.py --json` wrote.

python benchmarks/hopper_plot.py RESULTS.json docs/hopper.svg
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"bf16": "bf16", "fp8": "fp8", "fused": "silu(x @ w.T + b) * r"}
OURS, PEER = "#1f6fb2", "#b8bec6"


def draw(axes, kind, table):
    rows = table["rows"]
    ratios = [row["rocroller"] / row["peer"] for row in rows]
    for key, label, color, shift in (
        ("rocroller", "rocroller", OURS, -0.2),
        ("peer", table["peer"], PEER, 0.2),
    ):
        places = [place + shift for place in range(len(rows))]
        bars = axes.barh(places, [row[key] for row in rows], 0.38, color=color, label=label)
        if key == "rocroller":
            axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), ["×".join(map(str, row["shape"])) for row in rows])
    axes.set_title(f"{TITLES[kind]}: {statistics.geometric_mean(ratios):.2f}×", loc="left")
    axes.set_xlabel("TFLOP/s")
    axes.margins(x=0.18)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)


def main(source, target):
    results = json.loads(Path(source).read_text())
    tables = results["tables"]
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(
        1, len(tables), figsize=(12, 4.2), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (kind, table) in zip(panels[0], tables.items(), strict=True):
        draw(axes, kind, table)
    panels[0][0].invert_yaxis()
    figure.suptitle(f"Measured on {results['setup']}", fontsize=10)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
