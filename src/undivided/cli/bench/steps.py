"""A contender prepares everything it can in advance and hands back the bare call, as a `Step`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from undivided.cli.bench.cases import Case, Inputs
from undivided.core import devices

Scope = Callable[[], contextlib.AbstractContextManager[Any]]
View = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Step:
    run: Callable[[], Sequence[Tensor]]  # gives the output, or the gradients of q, k, v and what else is learned
    restore: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # brings those to the shapes of `Inputs`, untimed
    scope: Scope = contextlib.nullcontext  # entered around many runs, so that its cost is not counted in one
    instead: tuple[Any, Any] | None = None  # a baseline's own case and inputs, which get a reference of their own

    def results(self) -> Sequence[Tensor]:
        with self.scope():
            return self.restore(self.run())


Contender = Callable[[Case, Inputs], Step]


class UnavailableError(Exception):
    """A contender cannot run this case on this machine."""


def is_hopper(device: torch.device) -> bool:
    gpu = devices.describe(device)
    return gpu is not None and gpu.is_hopper


def views(case: Case, axes: str) -> tuple[View, View]:
    """The view that gives a tensor these axes, and the view that leads back."""
    pairs: dict[str, tuple[View, View]] = {
        "bshd": (lambda tensor: tensor, lambda tensor: tensor),
        "bhsd": (lambda tensor: tensor.transpose(1, 2), lambda tensor: tensor.transpose(1, 2)),
        "thd": (lambda tensor: tensor.flatten(0, 1), lambda tensor: tensor.unflatten(0, (case.batch, -1))),
        "gbshd": (lambda tensor: tensor.unflatten(0, (case.groups, -1)), lambda tensor: tensor.flatten(0, 1)),
    }
    return pairs[axes]


def step_of(case: Case, inputs: Inputs, attend: Callable[..., Any], axes: str) -> Step:
    """The forward or the backward of `attend(q, k, v)`, which takes its tensors with these axes."""
    there, back = views(case, axes)
    q, k, v = (there(tensor).detach().requires_grad_(case.backward) for tensor in inputs[:3])
    d_out = there(inputs.d_out)

    def restore(results: Sequence[Tensor]) -> list[Tensor]:
        return [*map(back, results[:3]), *results[3:]]

    if not case.backward:
        return Step(lambda: [attend(q, k, v)], restore)
    out = attend(q, k, v)
    others = inputs.bias, *inputs.score_tensors, inputs.sinks
    learned = [tensor for tensor in others if tensor is not None and tensor.requires_grad]
    return Step(lambda: torch.autograd.grad(out, (q, k, v, *learned), d_out, retain_graph=True), restore)


def packing(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """The arguments that every varlen call takes, in FlashAttention's order."""
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
    longest = max(lengths)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
