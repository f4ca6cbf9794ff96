"""What a launch tells an expression about its tensors, and the sums in which their gradients arrive."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from undivided.backends.common.expressions.lowering import SUM_BYTES, lower, obstacle
from undivided.backends.common.expressions.nodes import LONGEST_AXIS, Node
from undivided.core.problem import Problem
from undivided.core.spec import ScoreFunction, Spec

# Additions to one address take turns, so small sums have several copies.
_MOST_COPIES, _MOST_FLOATS = 128, 2**20


def refusals(spec: Spec, has_code: Callable[[Node], bool], most_arguments: int) -> Iterator[str]:
    """Why a back end cannot take the call's score function."""
    function, needs_grad = spec.score, spec.options.needs_grad
    if function is None:
        return
    if spec.options.deterministic and function.learns:
        yield "adds up the gradients of a score function's tensors in no fixed order, so takes no deterministic=True"
    if reason := obstacle(function, needs_grad, has_code):
        yield reason
    elif len(lower(function, needs_grad).arguments()) > most_arguments:
        yield f"takes at most {most_arguments} addresses, sizes and strides for a score function's tensors"


def size_refusals(problem: Problem) -> Iterator[str]:
    if any(size > LONGEST_AXIS for x in problem.score_tensors or () for size in x.shape):
        yield "takes a score function's tensors with at most 2^29 entries on an axis"


class Sums:
    """Zeros for one backward pass."""

    def __init__(self, function: ScoreFunction, tensors: Sequence[Tensor]) -> None:
        self._tensors = [x if kind.is_learned else None for x, kind in zip(tensors, function.tensors, strict=True)]
        *self._starts, floats = itertools.accumulate((0, *(0 if x is None else x.numel() for x in self._tensors)))
        self.copies = min(1 << max(_MOST_FLOATS // floats, 1).bit_length() - 1, _MOST_COPIES)
        self.copy_stride = SUM_BYTES * floats
        self._all = tensors[0].new_zeros((self.copies, floats), dtype=torch.float32)

    def address(self, number: int) -> int:
        return self._all.data_ptr() + SUM_BYTES * self._starts[number]

    def gradients(self) -> tuple[Tensor | None, ...]:
        total = self._all.sum(0) if self.copies > 1 else self._all[0]
        return tuple(
            None if x is None else total[start : start + x.numel()].view(x.shape).to(x.dtype)
            for x, start in zip(self._tensors, self._starts, strict=True)
        )


def values(arguments: Sequence[Node], tensors: Sequence[Tensor], sums: Sums | None) -> list[int]:
    """Of `Expression.arguments`. Strides are in bytes."""
    return [_value(node.op, tensors, sums, *node.value) for node in arguments]


def _value(op: str, tensors: Sequence[Tensor], sums: Sums | None, number: int = 0, axis: int = 0) -> int:
    if op == "address":
        return tensors[number].data_ptr()
    if op == "size":
        return tensors[number].shape[axis]
    if op == "stride":
        return tensors[number].stride(axis) * tensors[number].itemsize
    assert sums is not None
    return sums.address(number) if op == "sum" else sums.copies - 1 if op == "copy_mask" else sums.copy_stride
