"""What a kernel gives a score function, whose own code `functions/source.py` writes."""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Call
from undivided.backends.triton.kernels.scores import Head, Pairs, score


class Inputs(NamedTuple):
    """A score is `product * gain`. The positions are a column and a row, and `h` is a column or a scalar."""

    product: tl.tensor
    gain: tl.tensor
    b: tl.tensor
    h: tl.tensor
    p: tl.tensor
    j: tl.tensor
    arguments: tl.tuple


@triton.jit
def inputs_of(
    products: tl.tensor,
    pairs: Pairs,
    b: tl.tensor,
    h: tl.tensor,
    head: Head,
    call: "Call",
    arguments: tl.tuple,
    partial: tl.constexpr,
    c: tl.constexpr,
) -> tuple[Inputs, tl.tensor]:
    """In place of `score`, and with its second result. Where it can, it leaves the last factor for the function."""
    scores, capped = score(products, pairs, head, call, partial, c)
    if c.bias or c.alibi:
        product, gain = scores, tl.full((), 1.0, tl.float32)
    elif c.softcap:
        product, gain = capped, call.scoring.softcap
    else:
        product, gain = products, head.factor
    return Inputs(product, gain, b, h, pairs.i + head.offset, pairs.j, arguments), capped
