"""Joins the results of attention over disjoint sets of keys."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from undivided.core import checks
from undivided.ops import merges


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, layout: Literal["bshd", "bhsd"] = "bshd"
) -> tuple[Tensor, Tensor]:
    """The output and LSE that one call over all the parts' keys would give. Differentiable; sums in float32 or better.

    Args:
        outs: The parts' outputs, dense or packed: a sequence, or one tensor with the parts on its first axis.
        lses: Their LSEs. Where one is -inf, that part adds nothing.
        layout: The layout of the outputs.
    """
    heads_first = checks.heads_first(layout)
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if (merged := merges.by_kernel(outs, lses, heads_first)) is not None:
        return merged
    outs, lses = list(outs), list(lses)
    _check(outs, lses, heads_first)
    return _by_operations(outs, lses, heads_first)


def _by_operations(outs: list[Tensor], lses: list[Tensor], heads_first: bool) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if outs[0].dtype == torch.float64 else torch.float32

    stacked = torch.stack(lses).to(dtype)
    # Unlike torch.logsumexp and torch.softmax, this keeps NaN out of the values and gradients of rows without keys.
    peak = stacked.detach().amax(0)
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0)
    weights = (stacked - peak).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    lse = (peak + total.log()).masked_fill(empty, -torch.inf)

    weights, unused = weights / total, stacked == -torch.inf
    if not heads_first:
        weights, unused = weights.mT, unused.mT
    out = torch.zeros_like(outs[0], dtype=dtype, memory_format=torch.contiguous_format)
    for part, weight, skip in zip(outs, weights.unsqueeze(-1), unused.unsqueeze(-1), strict=True):
        out = out + part.masked_fill(skip, 0) * weight
    return out.to(outs[0].dtype), lse


def _parts(name: str, value: object) -> list[Tensor] | Tensor:
    if isinstance(value, Tensor) and checks.plain(name, value).ndim == 0:
        raise ValueError(f"{name} must have the parts on its first axis, got a tensor of shape ()")
    if not isinstance(value, (Tensor, Iterable)):
        raise TypeError(f"{name} must be a sequence of tensors or one tensor, got {type(value).__name__}")
    return value if isinstance(value, Tensor) else list(value)


def _check(outs: list[Tensor], lses: list[Tensor], heads_first: bool) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must have the same length, at least 1, got {len(outs)} and {len(lses)}")
    first = checks.tensor("outs[0]", outs[0], checks.FLOATS)
    if first.ndim < 3:
        raise ValueError(f"outs[0] must have axes for tokens, heads and the head size, got shape {tuple(first.shape)}")
    rows = tuple((first if heads_first else first.transpose(-2, -3)).shape[:-1])
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.tensor(f"outs[{index}]", out, (first.dtype,), first.device)
        checks.shape(f"outs[{index}]", out, "of outs[0]", first.shape)
        checks.tensor(f"lses[{index}]", lse, checks.FLOATS, first.device)
        checks.shape(f"lses[{index}]", lse, "(batch, heads, Sq) or (heads, tokens)", rows)
