"""Eager calls that record gradients: a plain autograd Function, which costs a fraction of an operator."""

from typing import Any

import torch
from torch import Tensor

from undivided.backends.dispatch import NAMES, Choice
from undivided.core import axes, torch_internals
from undivided.core.problem import Gradients, Problem, Result
from undivided.ops import derivatives, operators, passes
from undivided.ops.schema import Settings

# If checkpointing recomputes a call on another back end, whose saved tensors mean something else, the shape of its
# tag makes it raise.
with torch.inference_mode(False):
    _TAGS = {name: torch.empty((0, index), dtype=torch.uint8, device="cpu") for index, name in enumerate(("", *NAMES))}


def attention(choice: Choice, problem: Problem) -> passes.Results:
    options, of_score = problem.options, problem.score_tensors or ()
    apply = _bare_apply if choice.is_planned else _Attention.apply
    results = apply(choice, problem, problem.q, problem.k, problem.v, problem.bias, problem.sinks, *of_score)
    return results if options.return_lse or options.return_max else (results, None, None)


class _Attention(torch.autograd.Function):
    """Without `setup_context`, with which every `apply` would inspect the signature of `forward`."""

    @staticmethod
    def forward(ctx: Any, choice: Choice, problem: Problem, *_: Tensor | None) -> Tensor | passes.Results:
        """The remaining arguments show autograd the tensors that have `Gradients`."""
        out, lse, stats, rng = passes.forward(choice, problem)
        ctx.kept = choice, problem.options, problem.numbers(), rng
        ctx.save_for_backward(*problem.tensors(), out, lse, stats, _TAGS[choice.name])
        if not problem.options.return_max:
            return (out, lse, None) if problem.options.return_lse else out
        ctx.mark_non_differentiable(largest := passes.largest(stats))
        return out, lse if problem.options.return_lse else None, largest

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None = None, _: object = None) -> tuple[Tensor | None, ...]:
        *tensors, out, lse, stats, _ = ctx.saved_tensors
        choice, options, numbers, rng = ctx.kept
        problem, result = Problem.of(options, tensors, numbers), Result(out, lse, stats, rng)
        if torch_internals.is_plain_backward(d_out):
            return None, None, *passes.backward(choice, problem, result, d_out, d_lse).flat()
        again = torch.is_grad_enabled() or derivatives.in_forward_mode((d_out, d_lse))
        if again and rng:
            raise NotImplementedError(
                f"only a first derivative can replay the dropout of the {choice.name} back end; "
                'pass backend="blockwise"'
            )
        if rng:
            return None, None, *passes.backward(choice, problem, result, d_out, d_lse).flat()
        return None, None, *_through_operator(choice.name, problem, result, d_out, d_lse).flat()


_bare_apply = torch_internals.bare_apply(_Attention)


def _through_operator(name: str, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    assert result.lse is not None
    order, problem = problem.options.axes, problem.canonical()
    stats = operators.no_stats(result.lse) if result.stats is None else result.stats
    results = axes.canonical(result.out, order.out), result.lse, stats
    settings = Settings.of(problem, name, needs_grad=True)
    grads = derivatives.gradients(settings, problem.tensors(), results, axes.canonical(d_out, order.out), d_lse)
    return grads._replace(
        q=axes.restored(grads.q, order.q), k=axes.restored(grads.k, order.kv), v=axes.restored(grads.v, order.kv)
    )
