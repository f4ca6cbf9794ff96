"""Redraws the pictures of masks.md. `name.png` shows the Mask that the page's own code calls `name`."""

import re
from pathlib import Path

import torch

HERE = Path(__file__).parent

if __name__ == "__main__":
    page, names = (HERE.parent / "masks.md").read_text("utf-8"), {}
    torch.manual_seed(0)
    for block in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(block, names)
    for name in set(re.findall(r"\(masks/(\w+)\.png\)", page)):
        (HERE / f"{name}.png").write_bytes(names[name]._repr_png_())
