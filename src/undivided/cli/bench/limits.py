"""The least time that a call could take, from what this card is measured to read and to multiply."""

import functools
from typing import NamedTuple

import torch

from undivided.cli.bench import clocks
from undivided.cli.bench.steps import Step

BUFFER_BYTES = 2**30
MATRIX_SIDE = 8192


class Rates(NamedTuple):
    """In a second."""

    bytes: float
    flops: float

    def __str__(self) -> str:
        return f"limits from {self.bytes / 1e9:,.0f} GB/s and {self.flops / 1e12:,.0f} TFLOP/s"

    def limit(self, size: float, flops: float) -> float:
        return max(size / self.bytes, flops / self.flops)


@functools.cache
def measure(device: torch.device) -> Rates:
    """The better of a copy and a read, and a product in bf16. Zeros would draw less power, and so run faster."""
    source, target = torch.randn(2, BUFFER_BYTES // 4, device=device, dtype=torch.float32)
    left, right = torch.randn(2, MATRIX_SIDE, MATRIX_SIDE, device=device, dtype=torch.bfloat16)
    steps = {
        "copy": Step(lambda: [target.copy_(source)], list),
        "read": Step(lambda: [source.sum()], list),
        "product": Step(lambda: [left @ right.T], list),
    }
    for step in steps.values():
        step.run()
    seconds = clocks.take_turns(steps, clocks.device_seconds, device)
    bandwidth = max(2 * BUFFER_BYTES / seconds["copy"], BUFFER_BYTES / seconds["read"])
    return Rates(bandwidth, 2 * MATRIX_SIDE**3 / seconds["product"])
