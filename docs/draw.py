"""Redraws the pictures of masks.md and scores.md. `name.png` shows what the page's own code calls `name`."""

import re
from pathlib import Path

import torch
from matplotlib import image

HERE = Path(__file__).parent


def draw_mask(mask, path):
    path.write_bytes(mask._repr_png_())


def draw_weights(weights, path):
    shades = (weights / weights.amax(1, keepdim=True)).sqrt()
    image.imsave(path, shades.kron(torch.ones(2, 2)), cmap="Blues", metadata={"Software": None})


if __name__ == "__main__":
    for topic, draw in (("masks", draw_mask), ("scores", draw_weights)):
        page, names = (HERE / f"{topic}.md").read_text("utf-8"), {}
        torch.manual_seed(0)
        for block in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            exec(block, names)
        for name in set(re.findall(rf"\({topic}/(\w+)\.png\)", page)):
            draw(names[name], HERE / topic / f"{name}.png")
