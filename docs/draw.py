"""Redraws the pictures that the pages make from their own text.

In masks.md and scores.md, `name.png` shows what the page's code calls `name`. In performance.md, `ratios/name.png`
shows the last column under the heading `name` of performance/tables.md.
"""

import re
from pathlib import Path

import torch
from matplotlib import image
from matplotlib.figure import Figure

HERE = Path(__file__).parent


def draw_mask(mask, path):
    path.write_bytes(mask._repr_png_())


def draw_weights(weights, path):
    shades = (weights / weights.amax(1, keepdim=True)).sqrt()
    image.imsave(path, shades.kron(torch.ones(2, 2)), cmap="Blues", metadata={"Software": None})


def ratios_under(anchor):
    for section in re.split(r"^#+ ", (HERE / "performance" / "tables.md").read_text("utf-8"), flags=re.MULTILINE):
        if section.partition("\n")[0].lower().replace(" ", "-") == anchor:
            rows = re.findall(r"^\| (.+?) \|.* ([\d.]+) \|$", section, re.MULTILINE)
            return [(case, float(ratio)) for case, ratio in rows]
    raise ValueError(f"performance/tables.md has no heading for {anchor}")


def draw_ratios(rows, path):
    cases, ratios = zip(*rows, strict=True)
    figure = Figure(figsize=(8, 0.6 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#9ecae1" if ratio >= 1 else "#d55e00" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")  # so that half the speed is as long a bar as twice the speed
    axes.set(xlim=(min(ratios) / 1.12, max(ratios) * 1.12), ylim=(len(rows) - 0.4, -0.6), xticks=[])
    axes.set_xlabel("Our speed over the fastest peer's, on a log scale", fontsize=8)
    axes.set_yticks(range(len(rows)), cases, fontsize=8)
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    for name in re.findall(r"\(performance/ratios/([\w-]+)\.png\)", (HERE / "performance.md").read_text("utf-8")):
        draw_ratios(ratios_under(name), HERE / "performance" / "ratios" / f"{name}.png")
    for topic, draw in (("masks", draw_mask), ("scores", draw_weights)):
        page, names = (HERE / f"{topic}.md").read_text("utf-8"), {}
        torch.manual_seed(0)
        for block in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            exec(block, names)
        for name in set(re.findall(rf"\({topic}/(\w+)\.png\)", page)):
            draw(names[name], HERE / topic / f"{name}.png")
