"""Checks lengths, offsets, pages, slots and indices, where reading them makes nobody wait or the user asks for it."""

import os
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from undivided.core import aliased_keys, overlap, pages
from undivided.core.checks import MAX_POSITION
from undivided.core.problem import Append, Problem

# `os.environ.get` takes a twentieth of a call, because a missing name raises inside it.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_CHECK, _ON = os.environ.encodekey("UNDIVIDED_CHECK"), os.environ.encodevalue("1")


def may_read(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return True
    return _ENVIRONMENT.get(_CHECK) == _ON and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def has_values(problem: Problem) -> bool:
    """Whether `attention` would have anything to check."""
    return (
        not problem.cu_seqlens_q
        is problem.q_lengths
        is problem.kv_lengths
        is problem.kv_starts
        is problem.q_offsets
        is problem.indices
        is None
    )


def attention(problem: Problem, appended: int = 0) -> None:
    """The lengths count `appended` keys that are yet to be written."""
    if not may_read(problem.q):
        return
    problem, table = problem.canonical(), problem.block_table
    batch, seq_q = problem.q.shape[:2]
    room = [problem.seq_k()] * (batch if table is None else len(table))
    if problem.cu_seqlens_q is not None:
        longest = max(_offsets("q", problem.cu_seqlens_q, seq_q, problem.max_seqlen_q), default=0)
        if problem.tree_mask is not None and (entries := problem.tree_mask.shape[1]) < longest:
            raise ValueError(f"tree_mask must have a column for each of a sequence's {longest} queries, got {entries}")
    if problem.cu_seqlens_k is not None:
        room = _offsets("k", problem.cu_seqlens_k, problem.seq_k(), problem.max_seqlen_k)
    _within("q_lengths", problem.q_lengths, 0, [seq_q] * len(room))
    _within("kv_lengths", problem.kv_lengths, 0, room)
    _within("kv_starts", problem.kv_starts, 0, room)
    _within("q_offset", problem.q_offsets, -MAX_POSITION, [MAX_POSITION] * len(room))
    if table is not None and problem.kv_lengths is not None:
        _bounded("k", problem.kv_lengths.tolist(), problem.max_seqlen_k)
        _pages(table, problem.k, *pages.reach(problem))
        aliased_keys.check(problem, appended)
    if problem.indices is not None:
        _distinct_entries(problem, problem.indices, room)


def append(job: Append) -> None:
    if not may_read(job.k):
        return
    if job.k.numel() and job.k_cache.numel():
        _separate(job.k_cache, job.v_cache)
    if job.by_slot:
        _within("slots", job.starts, -1, [job.capacity - 1] * len(job.starts))
        if (repeat := _repeat(slots := job.starts.tolist())) is not None:
            first, second = repeat
            raise ValueError(f"slots must be distinct, got {slots[first]} at both slots[{first}] and slots[{second}]")
        return
    new = job.k.shape[1]
    cache_lengths(job.starts, job.capacity, new)
    if job.block_table is not None and new:
        _pages(job.block_table, job.k_cache, job.starts, job.starts + new)
        _own_slots(job.block_table, job.k_cache.shape[1], job.starts, new)


def cache_lengths(lengths: Tensor, capacity: int, new: int) -> None:
    _within("cache_lengths", lengths, 0, [capacity] * len(lengths))
    for index, length in enumerate(lengths.tolist()):
        if length + new > capacity:
            raise ValueError(
                f"cache_lengths[{index}] must leave room for {new} new tokens in a capacity of {capacity}, got {length}"
            )


def _distinct_entries(problem: Problem, indices: Tensor, room: list[int]) -> None:
    """Padding rows and empty entries may repeat."""
    lengths = indices.new_tensor(room, dtype=torch.int64) if problem.kv_lengths is None else problem.kv_lengths
    row = torch.arange(problem.q.shape[1], device=indices.device)
    if problem.cu_seqlens_q is None:
        keys = lengths[:, None] * (1 if problem.q_lengths is None else row < problem.q_lengths[:, None])
    else:
        keys = F.pad(lengths, (0, 1))[torch.searchsorted(problem.cu_seqlens_q[1:].long(), row, right=True)]
    ordered, blocks = indices.sort().values, (keys.long() - 1) // problem.options.index_block + 1
    entries = ordered[..., 1:]
    repeats = (entries == ordered[..., :-1]) & (entries >= 0) & (entries < blocks[..., None, None])
    if repeats.any():
        *where, _ = at = repeats.nonzero()[0].tolist()
        raise ValueError(f"the entries of indices{where} must be distinct, got {entries[tuple(at)]} more than once")


def _separate(k_cache: Tensor, v_cache: Tensor) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if overlap.within(cache):
            raise ValueError(
                f"{name} must not overlap itself if it is written to, "
                f"got strides {cache.stride()} for shape {tuple(cache.shape)}"
            )
    if v_cache.numel() and overlap.between(k_cache, v_cache) and not overlap.is_channels_of(v_cache, k_cache):
        raise ValueError(
            "v_cache must share no memory with k_cache if they are written to, or else be some of its channels, "
            "as k_cache[..., :dim] is; got caches that overlap otherwise"
        )


def _own_slots(table: Tensor, size: int, starts: Tensor, new: int) -> None:
    keys = starts[:, None] + torch.arange(new, device=starts.device)
    slots = (table.gather(1, keys // size).long() * size + keys % size).flatten().tolist()
    if (repeat := _repeat(slots)) is not None:
        first, second = (f"token {index % new} of sequence {index // new}" for index in repeat)
        page, slot = divmod(slots[repeat[0]], size)
        raise ValueError(
            f"block_table must give each new token a slot of its own, got slot {slot} of page {page} for both "
            f"{first} and {second}; copy a shared page before appending to it"
        )


def _repeat(slots: list[int]) -> tuple[int, int] | None:
    """The indices of two equal slots, other than -1."""
    seen: dict[int, int] = {}
    for index, slot in enumerate(slots):
        if slot >= 0 and seen.setdefault(slot, index) != index:
            return seen[slot], index
    return None


def _pages(table: Tensor, cache: Tensor, first: Tensor, stop: Tensor) -> None:
    """Only the entries that hold the keys first <= j < stop of each sequence."""
    count, size = cache.shape[:2]
    bad = pages.holding(table, size, first, stop) & ((table < 0) | (table >= count))
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        raise ValueError(f"block_table[{row}, {column}] must be between 0 and {count - 1}, got {table[row, column]}")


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
    _bounded(side, lengths, bound)
    return lengths


def _bounded(side: str, lengths: list[int], bound: int | None) -> None:
    if bound is not None and max(lengths, default=0) > bound:
        raise ValueError(f"max_seqlen_{side} must be at least the longest length, {max(lengths)}, got {bound}")
