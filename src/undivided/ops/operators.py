"""The operators `undivided::attention` and `undivided::attention_backward`, and their extended twins."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from undivided.backends import dispatch
from undivided.core import checks
from undivided.core.problem import Problem, Result, as_promised
from undivided.ops import passes, schema
from undivided.ops.schema import Settings

_RESULTS = "Tensor out", "Tensor lse", "Tensor stats", "Tensor d_out", "Tensor? d_lse"
# Under vmap, a call with any other tensor runs in a loop.
_FOLDABLE = "q", "k", "v", "q_lengths", "kv_lengths", "kv_starts", "q_offsets"


def forward(settings: Settings, tensors: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
    """Takes a Problem's tensors. Returns the output, the LSE and the stats."""
    args, ours = settings.arguments(tensors), torch.ops.undivided
    return (ours.attention_extended if schema.is_extended(args) else ours.attention).default(*args)


def backward(settings: Settings, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Takes those, the three results, d_out and d_lse. Returns `Gradients.flat`; unwanted ones are empty."""
    args, ours = settings.arguments(tensors), torch.ops.undivided
    operator = ours.attention_backward_extended if schema.is_extended(args) else ours.attention_backward
    return tuple(operator.default(*args))


def wanting(problem: Problem, bias_grad: bool, sinks_grad: bool, score_grads: Sequence[bool] = ()) -> Problem:
    """Tell the back ends which of the optional gradients are wanted."""
    if score_grads:
        pairs = zip(problem.score_tensors or (), score_grads, strict=True)
        problem = problem._replace(score_tensors=tuple(x.detach().requires_grad_(wanted) for x, wanted in pairs))
    return problem._replace(
        bias=None if problem.bias is None else problem.bias.detach().requires_grad_(bias_grad),
        sinks=None if problem.sinks is None else problem.sinks.detach().requires_grad_(sinks_grad),
    )


def no_stats(lse: Tensor, return_max: bool = False) -> Tensor:
    return lse.new_zeros((*lse.shape, 2 + return_max))


def _real_problem(settings: Settings, tensors: Sequence[Tensor | None]) -> Problem:
    problem = settings.problem(as_promised(settings.names(), tensors))
    if problem.bias is problem.sinks is None and problem.score_tensors is None:
        return problem
    return wanting(problem, settings.bias_grad, settings.sinks_grad, settings.score_grads)


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    tensors, settings = schema.parse(args)
    problem = _real_problem(settings, tensors)
    # An exported program may be run under an autocast that it was not traced with.
    checks.qkv_types(problem.q, problem.k, problem.v)
    with torch.no_grad():
        out, lse, stats, _ = passes.forward(passes.choose(problem, settings.candidates), problem)
    lse = problem.new_lse().zero_() if lse is None else _dense(lse)
    return _dense(out, settings.options.heads_first), lse, no_stats(lse) if stats is None else _dense(stats)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    tensors, settings = schema.parse(args)
    problem = settings.problem(tensors)
    lse = problem.new_lse()
    return problem.new_out(), lse, no_stats(lse, settings.options.return_max)


def _backward(*args: Any) -> Sequence[Tensor]:
    (*tensors, out, lse, stats, d_out, d_lse), settings = schema.parse(args)
    problem, result = _real_problem(settings, tensors), Result(out, lse.contiguous(), stats.contiguous())
    if problem.v is problem.k:  # a compiler may have dropped a detach between them, so dV must not join dK
        problem = problem._replace(v=problem.v.detach())
    with torch.no_grad():
        grads = passes.backward(dispatch.choose(problem, settings.candidates), problem, result, d_out, d_lse)
    optional = list(zip(grads.flat(), settings.wanted().values(), strict=True))[3:]
    return _as_returned(
        args,
        *(_dense(grad, settings.options.heads_first) for grad in (grads.q, grads.k, grads.v)),
        *(_dense(cast(Tensor, grad)) if wanted else out.new_empty(0) for grad, wanted in optional),
    )


def _fake_backward(*args: Any) -> Sequence[Tensor]:
    tensors, settings = schema.parse(args)
    named, optional = settings.problem(tensors).named_tensors(), list(settings.wanted().items())[3:]
    order = (0, 2, 1, 3) if settings.options.heads_first else (0, 1, 2, 3)
    return _as_returned(
        args,
        *(torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device) for t in tensors[:3]),
        *(named[name].new_empty(named[name].shape) if wanted else tensors[0].new_empty(0) for name, wanted in optional),
    )


def _as_returned(args: Sequence[Any], *gradients: Tensor) -> Sequence[Tensor]:
    """The extended operator returns a list, since a score function has any number of tensors."""
    return list(gradients) if schema.is_extended(args) else gradients


def _dense(tensor: Tensor, heads_first: bool = False) -> Tensor:
    """Give a back end's result the layout that the fake implementations promise, which seldom takes a copy."""
    if heads_first:
        return _dense(tensor.transpose(1, 2)).transpose(1, 2)
    if tensor.is_contiguous() and tensor.storage_offset() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _mapped(run: Callable[..., Any], size: int, in_dims: Sequence[Any], args: Sequence[Any]) -> tuple[Tensor, ...]:
    """Fold the mapped axis into the batch if that keeps the meaning and expands no mask, and otherwise loop over it."""
    tensors, settings = schema.parse(args)
    stacked = [
        None if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(tensors, schema.of_tensors(in_dims, args), strict=True)
    ]
    others = (t for name, t in zip(settings.names(), stacked, strict=False) if name not in _FOLDABLE)
    if settings.options.score is not None or any(t is not None for t in others):  # a score function reads b
        results = [run(settings, [None if t is None else t[i] for t in stacked]) for i in range(size)]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    batch = cast(Tensor, stacked[0]).shape[1]
    folded = [None if t is None else t.flatten(0, 1) for t in stacked]
    return tuple(t.unflatten(0, (size, batch if t.ndim > 1 else 0)) for t in run(settings, folded))


def _define(name: str, is_backward: bool, extended: bool) -> Any:
    run, real, fake = (backward, _backward, _fake_backward) if is_backward else (forward, _forward, _fake_forward)
    returns = "Tensor[]" if is_backward and extended else f"({', '.join(['Tensor'] * (5 if is_backward else 3))})"
    text = schema.text(_RESULTS if is_backward else (), returns, extended=extended)

    def mapped(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Sequence[Tensor], Sequence[int]]:
        results = _mapped(run, info.batch_size, dims, args)
        return (list(results), [0] * len(results)) if returns == "Tensor[]" else (results, (0,) * len(results))

    operator = torch.library.custom_op(f"undivided::{name}", real, mutates_args=(), schema=text)
    operator.register_fake(fake)
    operator.register_vmap(mapped)
    return operator


attention = _define("attention", is_backward=False, extended=False)
attention_backward = _define("attention_backward", is_backward=True, extended=False)
attention_extended = _define("attention_extended", is_backward=False, extended=True)
attention_backward_extended = _define("attention_backward_extended", is_backward=True, extended=True)
