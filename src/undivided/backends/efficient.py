"""PyTorch's efficient attention kernels."""

from collections.abc import Iterator

from torch import Tensor

from undivided.problem import Gradients, Problem, Result


def refusals(problem: Problem) -> Iterator[str]:
    yield "takes no calls yet"


def forward(problem: Problem) -> Result:
    raise NotImplementedError


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    raise NotImplementedError
