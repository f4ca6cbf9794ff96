"""Allocates what a forward pass returns, or takes the caller's output."""

from collections.abc import Callable

import torch
from torch import Tensor

from undivided.backends.common import layouts
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operand
from undivided.backends.common.plans import Machine
from undivided.core.problem import Result, Sizes
from undivided.core.spec import Spec


class Results:
    """The output in the caller's axes, and the LSE and the stats where the spec wants them.

    `operand` is what the kernels ask of an output, and `lay_out` gives them its layout whenever that has changed.
    """

    def __init__(self, spec: Spec, machine: Machine, operand: Operand, lay_out: Callable[[Layout], None]) -> None:
        self._spec, self._empty, self._operand, self._lay_out = spec, machine.empty, operand, lay_out
        self._alignment = operand.vector * operand.dtype.itemsize
        self._has_stats = spec.options.needs_grad or spec.options.return_max
        self._has_lse = spec.options.return_lse or self._has_stats
        self._given_strides: tuple[int, ...] | None = None  # while the kernels have those of a caller's output

    def resize(self, sizes: Sizes) -> None:
        options = self._spec.options
        self._dense = out = layouts.dense(sizes.batch, sizes.seq_q, sizes.heads, self._spec.dim_v, options.heads_first)
        self._of_out = *out.in_order(options.axes.out), self._spec.out_dtype
        if self._has_lse:
            self._of_lse = *layouts.of_lse(sizes), torch.float32
            self._of_stats = *layouts.of_stats(sizes, options.return_max), torch.float32
        self._lay_out(out)
        self._given_strides = None

    def allocate(self, out: Tensor | None) -> Result:
        """Its output is `out` only if the kernels can write to that."""
        empty = self._empty
        lse = empty(*self._of_lse) if self._has_lse else None
        if out is None or not self._take(out):
            out = empty(*self._of_out)
            if self._given_strides is not None:
                self._lay_out(self._dense)
                self._given_strides = None
        return Result(out, lse, empty(*self._of_stats) if self._has_stats else None)

    def _take(self, out: Tensor) -> bool:
        if out.data_ptr() % self._alignment:
            return False
        if (strides := out.stride()) != self._given_strides:
            layout = layouts.of(out, self._operand.order)
            if not self._operand.fits(layout):
                return False
            self._given_strides = strides
            self._lay_out(layout)
        return True
