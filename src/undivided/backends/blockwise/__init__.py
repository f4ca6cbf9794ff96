"""Attention one tile at a time, in PyTorch operators: any device, dtype and option, in linear memory.

`bounds` says which keys each query sees, `masking` reads a Mask, `nodes` a tree and `chosen` the indices, `tiles` cuts
the work up, `scores` evaluates one tile, and `passes` holds the loops. On the CPU, `groups` and `rows` first make dense
batches of packed or paged sequences. Arithmetic is in float32, or float64 for float64 inputs.
"""

from collections.abc import Iterator

from undivided.backends.blockwise.passes import backward, differentiable, forward
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import EVERY_FEATURE, Spec

__all__ = ["FEATURES", "backward", "differentiable", "forward", "refusals", "size_refusals"]


FEATURES = EVERY_FEATURE


def refusals(spec: Spec) -> Iterator[str]:
    yield from ()


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    yield from ()
