"""Derivatives of the operators. First ones come from the back end; second and forward-mode ones from `blockwise`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from undivided.backends import empty
from undivided.core import checks, torch_internals
from undivided.core.problem import Gradients, Problem
from undivided.ops import operators, schema
from undivided.ops.schema import Settings

_QUIET_SCORES = 2**24  # keeping more scores than this earns a warning


def in_forward_mode(values: Sequence[Any]) -> bool:
    if not torch_internals.has_dual_level():
        return False
    # One transform hides another's tangents.
    return torch_internals.are_transforms_active() or any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    )


def plain(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The output, LSE and largest scores, from operations that PyTorch differentiates in any way and to any order."""
    from undivided.backends import blockwise

    checks.differentiable(problem)
    if empty.applies(problem):
        return empty.differentiable(problem)
    scores = problem.q.shape[:3].numel() * problem.most_keys()
    if problem.options.needs_grad and scores > _QUIET_SCORES:
        warnings.warn(
            f"Second derivatives of attention, and forward-mode ones of inputs that require gradients, keep every "
            f"visible score: memory is quadratic in the length, here up to {scores:,} scores several times over.",
            stacklevel=1,
        )
    with torch_internals.DisableAutocast():
        return blockwise.differentiable(problem)


def gradients(
    settings: Settings, tensors: Sequence[Any], results: Sequence[Tensor], d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    """First derivatives that can be traced, mapped and differentiated again."""
    d_lse = d_lse if settings.options.return_lse else None
    if in_forward_mode((d_out, d_lse)):
        function, inputs = _plain_gradients(settings, tensors, d_out, d_lse)
        return Gradients.of(function(inputs), len(settings.score_grads))
    flat = _Gradients.apply(settings, *tensors, *(t.detach() for t in results), d_out, d_lse)
    named = {name: x for (name, wanted), x in zip(settings.wanted().items(), flat, strict=True) if wanted}
    return Gradients.of(named, len(settings.score_grads))


class Attention(torch.autograd.Function):
    """The operator for torch.func, which cannot differentiate a custom operator by itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(settings: Settings, *tensors: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return operators.forward(settings, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, ctx.needs_input_grad[1:], d_out, d_lse)


def _save(ctx: Any, settings: Settings, tensors: Sequence[Tensor | None], output: Sequence[Tensor]) -> None:
    ctx.settings = settings
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(*output[2 if settings.options.return_lse else 1 :])


def _backward(ctx: Any, wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor) -> list[Tensor | None]:
    saved, settings = ctx.saved_tensors, ctx.settings
    *tensors, out, lse, stats = saved
    results, wants = (out, lse, stats), dict(zip(settings.names(), wanted, strict=False))
    checks.differentiable(settings.problem(tensors))
    known = settings.wanted()
    if not settings.options.needs_grad or any(wants[name] > was_wanted for name, was_wanted in known.items()):
        # The forward did not know of these gradients (it was exported without them, or vmap hid them), so it may have
        # taken a back end that cannot give them.
        options, (bias, sinks, *score) = settings.options._replace(needs_grad=True), [wants[x] for x in known][3:]
        settings = Settings(options, settings.numbers, settings.candidates, bias, sinks, tuple(score))
        with torch.no_grad():
            results = operators.forward(settings, tensors)
    grads = dict(zip(known, gradients(settings, tensors, results, d_out, d_lse).flat(), strict=True))
    return [grads.get(name) if want else None for name, want in wants.items()]


def _setup_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, settings = schema.parse(inputs)
    ctx.outline = schema.outline(inputs)
    _save(ctx, settings, tensors, output)


def _differentiate_operator(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    wanted = [bool(want) for want in schema.of_tensors(ctx.needs_input_grad, ctx.outline)]
    return schema.of_arguments(_backward(ctx, wanted, d_out, d_lse), ctx.outline)


for _operator in (operators.attention, operators.attention_extended):
    _operator.register_autograd(_differentiate_operator, setup_context=_setup_operator)


class _Gradients(torch.autograd.Function):
    """The backward operator. Recording it is free: only a second derivative that is really taken keeps scores."""

    generate_vmap_rule = True

    @staticmethod
    def forward(settings: Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return operators.backward(settings, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.settings, *tensors, _, _, _, d_out, d_lse = inputs
        ctx.save_for_backward(*tensors, d_out, d_lse)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, d_out, d_lse = ctx.saved_tensors
        function, inputs = _plain_gradients(ctx.settings, tensors, d_out, d_lse)
        first, pull_back = torch.func.vjp(function, inputs)[:2]
        named = dict(zip(ctx.settings.wanted(), upstream, strict=True))
        (second,) = pull_back({name: named[name] for name in first})
        return None, *(second.get(name) for name in (*ctx.settings.names(), "out", "lse", "stats", "d_out", "d_lse"))


def _plain_gradients(
    settings: Settings, tensors: Sequence[Any], d_out: Tensor, d_lse: Tensor | None
) -> tuple[Callable[[dict[str, Tensor]], dict[str, Tensor]], dict[str, Tensor]]:
    """The backward pass as a differentiable function from named tensors to named gradients, and its argument."""
    problem = settings.problem(tensors)
    names = [name for name, wanted in settings.wanted().items() if wanted]

    def outputs(inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        return plain(problem.with_tensors(inputs))[: 1 if d_lse is None else 2]

    def function(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        pull_back = torch.func.vjp(outputs, {name: inputs[name] for name in names})[1]
        return pull_back(tuple(inputs[name] for name in upstream))[0]

    upstream = {"d_out": d_out} if d_lse is None else {"d_out": d_out, "d_lse": d_lse}
    named = problem.named_tensors()
    return function, {name: named[name] for name in names} | upstream
