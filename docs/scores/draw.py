"""Redraws the pictures of scores.md. `name.png` shows the weights that the page's own code calls `name`."""

import re
from pathlib import Path

import torch
from matplotlib import image

HERE = Path(__file__).parent

if __name__ == "__main__":
    page, names = (HERE.parent / "scores.md").read_text("utf-8"), {}
    torch.manual_seed(0)
    for block in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(block, names)
    for name in set(re.findall(r"\(scores/(\w+)\.png\)", page)):
        shades = (names[name] / names[name].amax(1, keepdim=True)).sqrt()
        image.imsave(HERE / f"{name}.png", shades.kron(torch.ones(2, 2)), cmap="Blues", metadata={"Software": None})
