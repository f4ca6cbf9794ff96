"""Applies a problem's score function to some of its scores, for `math` and `blockwise`.

The function may give NaN for a hidden pair, as log(p - j) does. So may its derivative, which a weight of zero would not
remove. Each gradient is therefore cut off at the hidden pairs, where it enters the function's arguments.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from undivided.backends.common import scattering
from undivided.core import programs, torch_internals
from undivided.core.problem import Problem


def apply(problem: Problem, scores: Tensor, where: Sequence[Tensor], hidden: Tensor | None) -> Tensor:
    """New scores, with -inf where hidden. `where` has b, h, p and j. Every kind of derivative can pass."""
    program, tensors = problem.options.score, problem.score_tensors or ()
    assert program is not None
    with torch.no_grad():
        result = programs.evaluate(program, (scores, *where), tensors).expand_as(scores)
    unseen = result == -torch.inf if hidden is None else hidden | (result == -torch.inf)

    def guarded(x: Tensor) -> Tensor:
        return torch.where(unseen, x.detach(), x)

    def read(number: int, indices: tuple[Tensor, ...]) -> Tensor:
        x = tensors[number]
        return guarded(scattering.take(_widened(x, scores.dtype), indices)) if x.is_floating_point() else x[indices]

    if torch.is_grad_enabled():
        result = programs.evaluate(program, (guarded(scores), *where), tensors, read)
    return torch.where(unseen, -torch.inf, result)


def with_pull_back(
    problem: Problem, scores: Tensor, where: Sequence[Tensor], hidden: Tensor, sums: Sequence[Tensor | None]
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """As `apply`, and a function from the gradient of that result to the gradient of `scores`.

    That also adds to the `sums` of the tensors that have one. Autograd would make a whole gradient for every tile.
    """
    program, tensors = problem.options.score, problem.score_tensors or ()
    assert program is not None
    loads: list[tuple[Tensor, tuple[Tensor, ...]]] = []  # the sum and the indices of each

    # The gradient of a zero that is added to a loaded value is that of the value, for each pair.
    def function(scores: Tensor, zeros: list[Tensor]) -> Tensor:
        def read(number: int, indices: tuple[Tensor, ...]) -> Tensor:
            if (total := sums[number]) is None:
                return tensors[number].detach()[indices]
            loads.append((total, indices))
            return _widened(tensors[number].detach()[indices], scores.dtype) + zeros[len(loads) - 1]

        return programs.evaluate(program, (scores, *where), tensors, read).expand_as(scores)

    count = sum(step.op == "load" and sums[step.args[0]] is not None for step in programs.steps_of(program))
    with torch_internals.allowing_transforms():
        result, vjp, *_ = torch.func.vjp(function, scores, [scores.new_zeros(()).expand_as(scores)] * count)
    unseen = hidden | (result == -torch.inf)

    def pull_back(d_result: Tensor) -> Tensor:
        with torch_internals.allowing_transforms():
            d_scores, d_loads = vjp(d_result)
            for (total, indices), d_load in zip(loads, d_loads, strict=True):
                scattering.add(total, indices, d_load.masked_fill(unseen, 0))
        return d_scores.masked_fill(unseen, 0)

    return result.masked_fill(unseen, -torch.inf), pull_back


def zero_sums(problem: Problem) -> tuple[Tensor | None, ...]:
    """For the gradient of each of its tensors that requires one."""
    tensors = problem.score_tensors or ()
    return tuple(_widened(x.new_zeros(x.shape), problem.lse_dtype) if x.requires_grad else None for x in tensors)


def gradients(problem: Problem, sums: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pairs = zip(sums, problem.score_tensors or (), strict=True)
    return tuple(None if total is None else total.to(x.dtype) for total, x in pairs)


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(torch.promote_types(x.dtype, dtype))
