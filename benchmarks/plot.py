"""Plots error against 16-bit share: ``python benchmarks/plot.py FIGURES.json OUTPUT.png``. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import PercentFormatter

_PEER_STYLES = (("s", "tab:orange"), ("X", "tab:red"))


def plot(figures: Path, output: Path) -> None:
    models = json.loads(figures.read_text())
    figure, (panels,) = plt.subplots(1, len(models), figsize=(4 * len(models), 3.6), sharey=True, squeeze=False)
    for panel, (model, points) in zip(panels, models.items(), strict=True):
        own = points["tolerances"]
        panel.plot(*([point[key] for point in own.values()] for key in ("error", "low_macs")), "o-", label="autocast")
        for (peer, point), (marker, colour) in zip(points["peers"].items(), _PEER_STYLES, strict=False):
            panel.plot(point["error"], point["low_macs"], marker, color=colour, fillstyle="none", ms=10, label=peer)
        panel.set(title=model, xscale="log", xlim=(1e-4, 2), ylim=(-0.04, 1.06), xlabel="error on unseen data")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("multiply-adds in FP16")
    panels[0].legend(loc="lower right")
    figure.savefig(output, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    plot(*map(Path, sys.argv[1:]))
