"""Runs a chosen back end on real tensors. Every route ends here."""

import torch
from torch import Tensor

from undivided.backends import dispatch
from undivided.backends.dispatch import Choice
from undivided.core import torch_internals, value_checks
from undivided.core.problem import Gradients, Problem, Result

# The output, and where they were asked for, the LSE and each query's largest score.
Results = tuple[Tensor, Tensor | None, Tensor | None]


def largest(stats: Tensor | None) -> Tensor:
    """From the stats of a call under `return_max`."""
    assert stats is not None
    return stats.detach()[..., 2].clone(memory_format=torch.contiguous_format)


def choose(problem: Problem, candidates: str) -> Choice:
    """For a forward pass, after the last checks: those of the values, where they can be read."""
    if value_checks.has_values(problem):
        value_checks.attention(problem)
    return dispatch.choose(problem, candidates)


def forward(choice: Choice, problem: Problem) -> Result:
    if not torch_internals.is_any_autocast_enabled():
        return choice.plan.forward(problem)
    with torch_internals.DisableAutocast():  # a back end picks its own precisions
        return choice.plan.forward(problem)


def backward(choice: Choice, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    if choice.is_planned and not torch_internals.is_any_autocast_enabled():
        return choice.plan.backward(problem, result, d_out, d_lse)
    with torch_internals.DisableAutocast():
        return choice.plan.backward(problem, result, d_out, d_lse)
