"""The checks on single arguments. Each error names the argument, what it was and what would do."""

import math
import numbers
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from undivided.problem import Problem

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
# Positions and lengths stay within this and window sides within twice this, so that their sums fit in int32.
MAX_POSITION = 2**29


def tensor(name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        hint = "; pass scores to add as bias" if name == "mask" else ""
        hint = "; pass booleans as mask" if name == "bias" and value.dtype == torch.bool else hint
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}{hint}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the same device as the other tensors, {device}, got {value.device}")
    return value


def shape(name: str, value: Tensor, meaning: str, *allowed: tuple[int, ...]) -> None:
    if not any(value.ndim == len(sizes) and value.shape == sizes for sizes in allowed):
        sizes = " or ".join(str(tuple(sizes)) for sizes in allowed)
        raise ValueError(f"{name} must have shape {meaning} = {sizes}, got {tuple(value.shape)}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, or None for no bound, got {value}")
    return value


def number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def heads_first(layout: str) -> bool:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'layout must be "bshd" or "bhsd", got {layout!r}')
    return layout == "bhsd"


def qkv_types(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype, device = q.dtype, q.device
    if dtype not in FLOATS:
        tensor("q", q, FLOATS)
    if k.dtype is not dtype or v.dtype is not dtype:
        raise TypeError(f"q, k and v must have one dtype, got {dtype}, {k.dtype} and {v.dtype}")
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, got {device}, {k.device} and {v.device}")


def qkv_sizes(q: Tensor, k: Tensor, v: Tensor) -> None:
    """For tensors that are (batch, seq, heads, dim) by now."""
    batch, _, heads, dim = q.shape
    k_batch, k_seq, k_heads, k_dim = k.shape
    v_batch, v_seq, v_heads, v_dim = v.shape
    if k_batch != batch or v_batch != batch:
        raise ValueError(f"q, k and v must have the same batch size, got {batch}, {k_batch} and {v_batch}")
    if k_seq != v_seq:
        raise ValueError(f"k and v must have the same number of tokens, got {k_seq} and {v_seq}")
    if k_heads != v_heads:
        raise ValueError(f"k and v must have the same number of heads, got {k_heads} and {v_heads}")
    if heads == 0 or k_heads == 0 or heads % k_heads != 0:
        raise ValueError(
            f"the heads of q must be a positive multiple of those of k and v, got {heads} and {k_heads}; "
            "check the order of the axes"
        )
    if k_dim != dim:
        raise ValueError(f"q and k must have the same head size, got {dim} and {k_dim}")
    if dim == 0 or v_dim == 0:
        raise ValueError(f"the head sizes of q and v must be at least 1, got {dim} and {v_dim}")


def values(problem: Problem) -> None:
    """Check lengths and offsets, where reading them makes nobody wait or the user has asked for it."""
    if not problem.q.is_cpu:
        if os.environ.get("UNDIVIDED_CHECK") != "1":
            return
        if problem.q.is_cuda and torch.cuda.is_current_stream_capturing():
            return
    batch, seq_q = problem.q.shape[:2]
    seq_k = problem.k.shape[1]
    room = [seq_k] * batch
    if problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None:
        _offsets("q", problem.cu_seqlens_q, seq_q, problem.options.max_seqlen_q)
        room = _offsets("k", problem.cu_seqlens_k, seq_k, problem.options.max_seqlen_k)
    _within("q_lengths", problem.q_lengths, 0, [seq_q] * len(room))
    _within("kv_lengths", problem.kv_lengths, 0, room)
    _within("kv_starts", problem.kv_starts, 0, room)
    _within("q_offset", problem.q_offsets, -MAX_POSITION, [MAX_POSITION] * len(room))


def _within(name: str, entries: Tensor | None, low: int, highs: list[int]) -> None:
    if entries is not None:
        for index, (value, high) in enumerate(zip(entries.tolist(), highs, strict=True)):
            if not low <= value <= high:
                raise ValueError(f"{name}[{index}] must be between {low} and {high}, got {value}")


def _offsets(side: str, cu_seqlens: Tensor, tokens: int, bound: int | None) -> list[int]:
    """Returns the sequences' lengths."""
    name, offsets = f"cu_seqlens_{side}", cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise(offsets)]
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    for index, length in enumerate(lengths):
        if length < 0:
            raise ValueError(f"{name} must never decrease, got {offsets[index]} then {offsets[index + 1]}")
    if offsets[-1] > tokens:
        raise ValueError(f"{name} must end within the {tokens} tokens of {side}, got {offsets[-1]}")
    if bound is not None and max(lengths, default=0) > bound:
        raise ValueError(f"max_seqlen_{side} must be at least the longest length, {max(lengths)}, got {bound}")
    return lengths
