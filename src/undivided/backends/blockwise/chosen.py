"""Reads `indices` one tile at a time. Such a tile's columns are places in each query's own list of keys."""

import torch
from torch import Tensor

from undivided.core.fp8 import movable
from undivided.core.problem import Problem


def list_length(problem: Problem) -> int:
    """In keys."""
    assert problem.indices is not None
    return problem.indices.shape[-1] * _span(problem)


def _span(problem: Problem) -> int:
    return min(problem.options.index_block, problem.seq_k())


def keys(problem: Problem, batch: slice, rows: slice, places: slice, reach: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """(batch, KV heads or 1, rows, places), numbered as in `Bounds`, with -1 for a key that is empty or out of reach.

    `reach` has the rows' `origin`, `first` and `stop`.
    """
    assert problem.indices is not None
    indices, block = problem.indices[None] if problem.packed else problem.indices, problem.options.index_block
    place, (origin, first, stop) = torch.arange(places.start, places.stop, device=indices.device), reach
    # Clamped so that the product cannot overflow. The ends are empty too.
    entries = indices[batch, rows].transpose(1, 2)[..., place // _span(problem)].long().clamp(-1, problem.seq_k())
    numbers = origin + entries * block + place % _span(problem)
    return numbers.where((first <= numbers) & (numbers < stop), -1)


def slots(problem: Problem, batch: slice, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Indices into the first three axes of K, which broadcast to (batch, KV heads, rows, places)."""
    (count, size, kv_heads, _), numbers = problem.k.shape, numbers.clamp(min=0)
    row = torch.arange(batch.start, batch.stop, device=numbers.device).view(-1, 1, 1, 1)
    head = torch.arange(kv_heads, device=numbers.device).view(1, -1, 1, 1)
    if problem.block_table is None:
        return row, numbers, head
    page = problem.block_table.view(len(problem.q), -1)[row, numbers // size]
    return page.clamp(0, count - 1), numbers % size, head


def load(problem: Problem, batch: slice, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """K and V as (batch, KV heads, rows, places, dim), with zeros where there is no key."""
    where, absent = slots(problem, batch, numbers), (numbers < 0)[..., None]
    k, v = (movable(x)[where].view(x.dtype) if x.itemsize == 1 else x[where] for x in (problem.k, problem.v))
    return k.to(problem.lse_dtype).masked_fill(absent, 0), v.to(problem.lse_dtype).masked_fill(absent, 0)
