"""Stands in for a back end when a call has no sequences, no queries or no keys, so that no kernel has to."""

import torch
from torch import Tensor

from undivided.backends.common import score_functions
from undivided.core.problem import Gradients, Problem, Result


def applies(problem: Problem) -> bool:
    return 0 in problem.sizes()


def differentiable(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the largest scores."""
    sinks, lse = problem.sinks, problem.new_lse().zero_()
    of_sinks = -torch.inf if sinks is None else sinks.to(lse.dtype)[:, None]
    return problem.new_out().zero_(), lse + of_sinks, lse - torch.inf


def forward(problem: Problem) -> Result:
    out, lse, peak = differentiable(problem)
    return Result(out, lse, torch.stack([peak] * 3, dim=-1) if problem.options.return_max else None)


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    q, k, v = (torch.zeros_like(t) for t in (problem.q, problem.k, problem.v))
    bias, sinks = (None if t is None else torch.zeros_like(t) for t in (problem.bias, problem.sinks))
    if sinks is not None and d_lse is not None:
        sinks += d_lse.sum((0, 2))
    return Gradients(q, k, v, bias, sinks, score_functions.gradients(problem, score_functions.zero_sums(problem)))
