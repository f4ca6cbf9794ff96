"""The arguments of the top-k kernels, declared as those of the others are."""

from typing import Annotated

from undivided.backends.common.topk import Lists
from undivided.backends.triton.arguments import Call, Descale, Floats, Pages, Rows, Splits
from undivided.jit.structs import I64, struct


@struct
class Sum:
    """Like `Rows`, in float32 and zero at first.

    It promises no alignment, so that a warp's atomic additions go to adjacent words. Otherwise each thread would take
    four words, and before Hopper add them one at a time, so that every sector went to L2 four times.
    """

    data: Floats
    batch_stride: I64
    row_stride: I64
    head_stride: I64


@struct
class Backward:
    d_out: Annotated[Rows, "Rows<Element>"]
    dq: Annotated[Rows, "Rows<Element>"]
    dk: Sum
    dv: Sum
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
