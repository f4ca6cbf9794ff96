"""What `hopper` and `triton` both do on the host around their backward kernels."""

import torch
from torch import Tensor

from undivided.backends.common import layouts
from undivided.backends.common.layouts import Layout
from undivided.backends.common.plans import Allocate
from undivided.core.axes import Order
from undivided.core.problem import Problem, Result


class Gradient:
    """Allocates dQ, dK or dV. Unless `heads_first`, it gets its input's layout, which spares autograd a copy.

    The kernels write `parts` heads for each of its own, which `total` adds up.
    """

    def __init__(self, of_input: Layout, order: Order, parts: int = 1, heads_first: bool = False) -> None:
        batch, seq, heads, dim = of_input[:4]
        heads_first = heads_first or of_input.head_stride > of_input.row_stride
        whole = layouts.dense(batch, seq, heads, dim, heads_first)
        self.layout, self.total_geometry = whole, None
        self.geometry = whole.in_order(order)  # of what the kernels write
        if parts > 1:
            self.layout, self.total_geometry = layouts.dense(batch, seq, heads * parts, dim, heads_first), self.geometry
            step = self.layout.head_stride
            shape, strides = self.layout._replace(heads=heads, head_stride=parts * step).in_order(order)
            self.geometry = (parts, *shape), (step, *strides)

    def total(self, written: Tensor, empty: Allocate) -> Tensor:
        if self.total_geometry is None:
            return written
        return torch.sum(written, 0, out=empty(*self.total_geometry, written.dtype))


def own_stats(problem: Problem, result: Result) -> Tensor:
    """Each row's base and shift, as the kernels read them."""
    assert result.stats is not None
    return (result.stats[..., :2] if problem.options.return_max else result.stats).contiguous()


def sinks_gradient(logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink's value is 0, so each query adds -weight * delta, where delta = sum(out * d_out) - d_lse."""
    weights = (logits[:, None] - lse).exp().where(lse != -torch.inf, 0)
    return -(weights * delta).sum((0, 2))
