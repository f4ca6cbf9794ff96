"""A report as a picture: a panel for each suite, with ours as bars and the other contenders as marks on them."""

import itertools
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from undivided.cli.bench.report import Results

BAR_COLOUR = "#9ecae1"
# Shapes as well as colours, which also stay apart for colour-blind readers.
MARKS = (("D", "#d55e00"), ("o", "#000000"), ("s", "#009e73"), ("^", "#cc79a7"), ("v", "#0072b2"), ("P", "#e69f00"))
WIDTH_INCHES = 10
ROW_INCHES = 0.25
PANEL_INCHES = 1.2  # the title, the legend and the axis


def plot(report: list[Results], path: Path) -> None:
    heights = [len(results.rows) * ROW_INCHES for results in report]
    figure = Figure(figsize=(WIDTH_INCHES, sum(heights) + len(report) * PANEL_INCHES), layout="constrained")
    panels = figure.subplots(len(report), squeeze=False, height_ratios=heights)
    for axes, results in zip(panels.flat, report, strict=True):
        _panel(axes, results)
    figure.savefig(path, dpi=150)


def _panel(axes: Axes, results: Results) -> None:
    rows = results.rows
    positions = range(len(rows))
    figures = {name: [row.figures.get(name, math.nan) for row in rows] for name in results.contenders}
    subject, *others = results.contenders
    bars = axes.barh(positions, figures[subject], height=0.72, color=BAR_COLOUR, label=subject)
    marks = [
        axes.scatter(figures[name], positions, s=30, marker=shape, color=colour, edgecolors="white", label=name)
        for name, (shape, colour) in zip(others, itertools.cycle(MARKS))
        if name in results.columns
    ]

    axes.set_title(results.title, loc="left", fontweight="bold", pad=22)
    axes.legend(
        handles=[bars, *marks], loc="lower left", bbox_to_anchor=(0, 1), ncols=len(figures), frameon=False, borderpad=0
    )
    axes.set_xlabel(f"{results.unit} on {results.setting()}\n{results.summary()}", fontsize="small")
    axes.set_xlim(left=0)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_yticks(positions, [row.case for row in rows])
    axes.tick_params(length=0, labelsize="small")
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    for position, row in enumerate(rows):
        label = f"{row.ratio:.2f}\N{MULTIPLICATION SIGN}" if row.ratio else row.fault
        colour = "red" if results.is_marked(row) else "black"
        axes.text(1.01, position, label, transform=axes.get_yaxis_transform(), va="center", size="small", color=colour)
