"""Rotary position embeddings from FlashAttention's tables, which have one column for each pair of channels."""

import torch
from torch import Tensor

from undivided.compat import _flash, _values
from undivided.core import checks, fp8
from undivided.core.fp8 import FP8


def positions(x: Tensor, starts: Tensor, cu_seqlens: Tensor | None, advance: bool = True) -> Tensor:
    """Those of x's tokens, counting up from each sequence's start, or all at the start without `advance`."""
    if cu_seqlens is not None:
        sequence, place, real = _flash.locate(cu_seqlens, x.shape[0])
        return (starts[sequence] + place * int(advance)).where(real, 0)
    if advance and x.shape[1] != 1:
        return starts[:, None] + torch.arange(x.shape[1], device=x.device)
    return starts[:, None]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, prefix: str = "") -> Tensor:
    """x is (..., heads, dim), and `positions` broadcasts to the axes before those. `prefix` completes the names."""
    checks.tensor(f"{prefix}cos", cos, checks.INPUTS, x.device)
    checks.tensor(f"{prefix}sin", sin, checks.INPUTS, x.device)
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{prefix}cos and {prefix}sin must each have shape (positions, at most {x.shape[-1] // 2}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    rows, pairs = cos.shape
    inside = positions.clamp(0, rows - 1)
    if _values.readable(positions) and (outside := positions[inside != positions]).numel():
        raise ValueError(f"{prefix}cos must have a row for position {int(outside[0])}, got {rows} rows")

    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    cos, sin = cos[inside].to(dtype).unsqueeze(-2), sin[inside].to(dtype).unsqueeze(-2)
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].to(dtype).unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([(a * cos).addcmul(b, sin, value=-1), (a * sin).addcmul(b, cos)], axis).flatten(-2)
    turned = fp8.rounded(turned, None) if x.dtype is FP8 else turned.to(x.dtype)  # a channel may grow past 448
    if 2 * pairs == x.shape[-1]:
        return turned
    rotated = x.clone(memory_format=torch.contiguous_format)  # under autocast, `torch.cat` refuses some dtypes
    rotated[..., : 2 * pairs] = turned
    return rotated
