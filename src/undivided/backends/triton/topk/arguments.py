"""The arguments of the top-k kernels, declared as those of the others are."""

from typing import Annotated

from undivided.backends.common.topk import Lists
from undivided.backends.triton.arguments import Call, Descale, Floats, Pages, Rows, Splits
from undivided.jit.structs import struct


@struct
class Backward:
    d_out: Annotated[Rows, "Rows<Element>"]
    dq: Annotated[Rows, "Rows<Element>"]
    # These two sums are zero at first.
    dk: Annotated[Rows, "Rows<float>"]
    dv: Annotated[Rows, "Rows<float>"]
    d_lse: Floats
    deltas: Floats  # (batch, heads, Sq), for the sinks' gradient: sum(out * d_out) - d_lse


@struct
class ForwardArguments:
    call: Call
    lse: Floats
    lists: Lists
    pages: Pages
    descale: Descale
    splits: Splits


@struct
class BackwardArguments:
    call: Call
    lists: Lists
    back: Backward
