"""Checks `out`, before anything is written to it or to a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from undivided.core import checks, fp8, overlap, torch_internals
from undivided.core.problem import Problem
from undivided.ops import derivatives, wrappers


def check(out: Tensor, problem: Problem, q: Tensor, new: Sequence[Tensor | None] = ()) -> None:
    """`q` is the caller's, and `new` has the tokens to append."""
    checks.tensor("out", out, (fp8.out_dtype(problem.q.dtype),), problem.q.device)
    checks.shape("out", out, "of q with V's head size", (*q.shape[:-1], problem.v.shape[-1]))
    values = out, *problem.tensors(), *new
    if wrappers.has_dtensor(values):
        raise NotImplementedError("out does not work with DTensors; use the returned tensor")
    if torch_internals.are_transforms_active():
        raise NotImplementedError("out does not work under torch.func's transforms; use the returned tensor")
    needs_grad = problem.options.needs_grad or (out.requires_grad and torch.is_grad_enabled())
    if needs_grad or derivatives.in_forward_mode(values):
        raise ValueError("a call with out has no gradient, but a tensor requires one; use torch.no_grad(), or drop out")
    if not (torch_internals.is_tracing() or out.is_meta or wrappers.has_wrapper(values)):
        check_memory(out, problem, new)
    elif any([step == 0 and size > 1 for step, size in zip(out.stride(), out.shape, strict=True)]):  # noqa: C419  (for Dynamo)
        raise ValueError("out must not overlap itself, got an expanded tensor")


def check_memory(out: Tensor, problem: Problem, new: Sequence[Tensor | None] = ()) -> None:
    """The part that depends on addresses and strides, and so runs in a call with a shortcut too."""
    storage = out.untyped_storage()
    if overlap.within(out):
        raise ValueError(f"out must not overlap itself, got strides {out.stride()} for shape {tuple(out.shape)}")
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for x in (*problem.tensors(), *new):
        if x is not None and start <= x.data_ptr() < end and _share_memory(out, x):
            name = next((name for name, value in problem.named_tensors().items() if value is x), "the new tokens")
            raise ValueError(f"out must share no memory with an input, got one that overlaps {name}")


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and b.numel() > 0 and overlap.between(a, b)
