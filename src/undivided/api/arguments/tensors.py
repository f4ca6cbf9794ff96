"""Checks the tensors that come beside q, k and v, and gives them the form that a Problem promises."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from undivided.core import checks
from undivided.core.checks import FLOATS, INTEGERS
from undivided.masks.mask import Mask


def per_sequence(name: str, value: object, batch: Sequence[int], device: torch.device) -> Tensor:
    entries = checks.tensor(name, value, INTEGERS, device)
    if entries.ndim != len(batch) or entries.shape != batch:
        checks.shape(name, entries, "(batch,)", tuple(batch))
    return int32(entries if len(batch) == 1 else entries.flatten())


def table(value: object, sequences: int, device: torch.device) -> Tensor:
    entries = checks.tensor("block_table", value, INTEGERS, device)
    if entries.ndim != 2 or entries.shape[0] != sequences:
        raise ValueError(f"block_table must have shape (batch = {sequences}, most pages), got {tuple(entries.shape)}")
    return int32(entries)


def tree(value: object, q: Tensor) -> Tensor:
    """For a packed q, or one of (batch, Sq, heads, dim)."""
    mask = checks.tensor("tree_mask", value, (torch.bool,), q.device)
    if q.ndim == 4:
        batch, seq_q = q.shape[:2]
        checks.shape("tree_mask", mask, "(batch or 1, Sq, Sq)", (batch, seq_q, seq_q), (1, seq_q, seq_q))
        return mask
    if mask.ndim != 2 or mask.shape[0] != q.shape[0]:
        wanted = f"(tokens = {q.shape[0]}, at least the most queries of a sequence)"
        raise ValueError(f"tree_mask must have shape {wanted}, got {tuple(mask.shape)}")
    if mask.shape[1] == 0 and q.shape[0] != 0:
        raise ValueError(f"tree_mask must have at least one column, got shape {tuple(mask.shape)}")
    return mask


def int32(value: Tensor) -> Tensor:
    if value.dtype != torch.int32:
        # The values of a CPU tensor are checked later, so a huge one must not wrap into a valid one.
        value = (value.clamp(-(2**31), 2**31 - 1) if value.is_cpu else value).int()
    return value.contiguous()


def own_mask(mask: Any, q: Tensor, heads_first: bool) -> Any:
    """A Mask in place of FlexAttention's BlockMask, which nobody has before its module is imported.

    That breaks a compiled graph, so it comes first in a call: torch 2.11 cannot resume among the checks.
    """
    if isinstance(mask, (Tensor, Mask)) or (flex := sys.modules.get("torch.nn.attention.flex_attention")) is None:
        return mask
    if not isinstance(mask, flex.BlockMask) or checks.plain("q", q).ndim < 4:  # the checks will say what is wrong
        return mask
    from undivided.masks import block_masks

    return block_masks.converted(mask, tuple(q.shape[:-3]), q.shape[-3 if heads_first else -2])


def per_score(
    mask: Tensor | Mask | None, bias: Tensor | None, full: tuple[int, ...], device: torch.device
) -> dict[str, Any]:
    """The fields for the mask and the bias, which stay unexpanded. `full` is (batch..., heads, Sq, Sk)."""
    if isinstance(mask, Mask):
        mask = None  # it is attached to the finished problem
    elif mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a boolean tensor or a Mask from undivided.masks, got {type(mask).__name__}")
    tensors = {}
    for name, value, dtypes in (("mask", mask, (torch.bool,)), ("bias", bias, FLOATS)):
        if value is not None:
            checks.tensor(name, value, dtypes, device)
            if not checks.broadcasts(value.shape, full):
                raise ValueError(f"{name} must broadcast to (batch, heads, Sq, Sk) = {full}, got {tuple(value.shape)}")
            missing = len(full) - value.ndim
            tensors[name] = value[(None,) * missing] if missing else value
    if len(full) == 4:
        return tensors
    batch = full[:-3]
    if all(math.prod(t.shape[:-3]) == 1 or (t.shape[:-3] == batch and flattens(t)) for t in tensors.values()):
        return {name: t.flatten(0, -4) for name, t in tensors.items()}
    return {**tensors, "batch_shape": batch}


def flattens(x: Tensor) -> bool:
    """Whether the batch axes merge without a copy. They do not if some are expanded, sliced or transposed."""
    axes = [axis for axis in range(x.ndim - 3) if x.shape[axis] != 1]
    return all(x.stride(outer) == x.stride(inner) * x.shape[inner] for outer, inner in itertools.pairwise(axes))
