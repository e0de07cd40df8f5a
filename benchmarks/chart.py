"""The chart: a panel of bars for each race."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from benchmarks.report import number

_OURS, _PEER, _LIMIT = "#1f6feb", "#8c959f", "#d0d7de"


def draw(panels: Mapping[str, Mapping[str, list[float]]], path: Path) -> None:
    """Bars are medians, and whiskers the range of the runs."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(speeds) + 1 for speeds in panels.values()]
    figure = Figure((8, 0.3 * sum(heights) + 0.3), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, speeds) in zip(all_axes, panels.items(), strict=True):
        for name in sorted(speeds, key=lambda name: statistics.median(speeds[name])):
            low, middle, high = (pick(speeds[name]) for pick in (min, statistics.median, max))
            color = _OURS if "chunkdata" in name else _LIMIT if "alone" in name else _PEER
            axes.barh(name, middle, color=color, xerr=[[middle - low], [high - middle]])
            axes.text(high, name, f" {number(middle)}", va="center")
        axes.set_title(title, loc="left", fontweight="bold", fontsize="medium")
        axes.set_xticks([])
        axes.margins(x=0.1)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text, and equal figures give an equal file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chunkdata"}):
        figure.savefig(path, metadata={"Date": None})
