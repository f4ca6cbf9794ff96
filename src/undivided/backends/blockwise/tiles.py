"""Cuts a problem into bands of queries, and each band into the tiles of keys that it may see."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.blockwise import chosen, masking
from undivided.backends.blockwise.bounds import Bounds, key_count
from undivided.core.problem import Problem

_ALL = slice(None)


class Tile(NamedTuple):
    """A box of scores, over all heads."""

    batch: slice
    batch_axes: tuple[int | slice, ...]  # the same batch rows, as an index into `Problem.batch_shape`
    rows: slice
    keys: slice = _ALL
    within_bounds: bool = False  # known to lie within every row's bounds
    within_mask: bool = False  # the mask is known to hide none of it
    listed: Tensor | None = None  # under `indices`, the result of `chosen.keys`. `keys` then are places in the lists

    def of(self, x: Tensor) -> Tensor:
        """The view of this tile in a tensor that broadcasts to the scores. Axes of size 1 stay so."""
        index = (*((self.batch,) if x.dim() == 4 else self.batch_axes), _ALL, self.rows, self.keys)
        whole = (_ALL if isinstance(part, slice) else 0 for part in index)
        return x[tuple(w if size == 1 else part for size, part, w in zip(x.shape, index, whole, strict=True))]

    def key_numbers(self, problem: Problem) -> Tensor:
        """They broadcast to the scores, and all are valid."""
        if self.listed is None:
            return torch.arange(self.keys.start, self.keys.stop, device=problem.q.device)
        return self.for_each_head(problem, self.listed.clamp(min=0))

    @staticmethod
    def for_each_head(problem: Problem, x: Tensor) -> Tensor:
        """From one for each KV head, or one for all."""
        return x if x.shape[1] == 1 else x.repeat_interleave(problem.q.shape[2] // x.shape[1], dim=1)

    def per_score(self, problem: Problem, x: Tensor) -> Tensor:
        """As `of`, for a tensor that may have an axis of keys. Under `indices` it is a copy."""
        return self.of(x) if self.listed is None else pick(self._replace(keys=_ALL).of(x), self.key_numbers(problem))

    def mask(self, problem: Problem) -> Tensor | None:
        """What the problem's mask, if it has one, shows of this tile."""
        if not masking.is_prepared(problem):
            return None if problem.mask is None else self.per_score(problem, problem.mask)
        if self.listed is None:
            return masking.visible(problem, self.batch, self.rows, self.keys)
        return masking.visible_at(problem, self.batch, self.rows, self.key_numbers(problem))


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Along the last axis, while the others broadcast. An index that is out of range gives some other entry."""
    outer = torch.broadcast_shapes(values.shape[:-1], index.shape[:-1])
    return values.expand(*outer, -1).gather(-1, index.clamp(0, values.shape[-1] - 1).expand(*outer, -1))


class Shape(NamedTuple):
    batch: int
    rows: int
    keys: int


def tile_shape(problem: Problem) -> Shape:
    """On the CPU a tile should stay in the cache; elsewhere it should outweigh the launches that it costs."""
    if problem.indices is not None:
        return _gathered_shape(problem)
    _, seq_q, heads, _ = problem.q.shape
    scores, keys = (2**19, 512) if problem.q.is_cpu else (2**24, 2048)
    rows = min(max(scores // (heads * keys), 128), keys)
    if problem.options.deterministic:
        # A matrix product may sum in another order when its batch size changes.
        return Shape(1, rows, keys)
    rows = min(rows, seq_q)
    keys = min(max(keys, scores // (heads * rows)), key_count(problem))
    return Shape(max(scores // (heads * rows * keys), 1), rows, keys)


def _gathered_shape(problem: Problem) -> Shape:
    """Every row has copies of its own keys and values, and they set the size."""
    (_, seq_q, heads, dim), (_, _, kv_heads, dim_v) = problem.q.shape, problem.v.shape
    places = max((2**21 if problem.q.is_cpu else 2**26) // (heads + kv_heads * (dim + dim_v)), 1)
    keys = min(chosen.list_length(problem), places)
    if problem.options.deterministic:  # the rows are the batch of a product, and must not come from two sequences
        return Shape(1, 1 if problem.packed else places // keys, keys)
    rows = min(places // keys, seq_q)
    return Shape(places // (rows * keys), rows, keys)


def columns(problem: Problem) -> int:
    """Of a whole band."""
    return key_count(problem) if problem.indices is None else chosen.list_length(problem)


def can_read(problem: Problem) -> bool:
    """Whether the host can look at lengths and masks without waiting for a device."""
    return problem.q.is_cpu


def _cut(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def bands(problem: Problem, shape: Shape, read: bool) -> Iterator[Tile]:
    """Tiles over all keys that together hold each query once, in order."""
    batch, seq_q = problem.q.shape[:2]
    *outer_axes, inner = problem.batch_shape or (batch,)
    for count, outer in enumerate(itertools.product(*map(range, outer_axes))):
        for part in _cut(0, inner, shape.batch):
            flat = slice(count * inner + part.start, count * inner + part.stop)
            ends = []  # a band that ends with its sequence is the same whatever lies beside it
            if read and problem.q_lengths is not None:
                ends = [int(problem.q_lengths[flat].max().clamp(0, seq_q))]
            for start, stop in itertools.pairwise(sorted({0, *ends, seq_q})):
                for rows in _cut(start, stop, shape.rows):
                    yield Tile(flat, (*outer, part), rows)


def tiles(problem: Problem, bounds: Bounds, band: Tile, shape: Shape, read: bool) -> Iterator[Tile]:
    """The tiles of a band that are not known to be empty."""
    if problem.indices is not None:
        reach = band.of(bounds.origin), band.of(bounds.first), band.of(bounds.stop)
        for places in _cut(0, columns(problem), shape.keys):
            listed = chosen.keys(problem, band.batch, band.rows, places, reach)
            if not read or listed.max() >= 0:
                yield band._replace(keys=places, listed=listed)
        return
    some, every = _read_reach(bounds, band) if read else _static_reach(problem, band)
    some = range(max(some.start, 0), min(some.stop, key_count(problem)))
    if read and masking.is_prepared(problem):
        ranges = masking.key_ranges(problem, bounds.chunk_intervals, band.batch, band.rows, some, shape.keys)
    else:
        ranges = _cut(some.start, some.stop, shape.keys)
    for keys in ranges:
        tile = band._replace(keys=keys, within_bounds=every.start <= keys.start and keys.stop <= every.stop)
        if read and (visible := tile.mask(problem)) is not None:
            lowest, highest = torch.aminmax(visible.view(torch.uint8))
            if not highest:
                continue
            tile = tile._replace(within_mask=bool(lowest))
        yield tile


def _read_reach(bounds: Bounds, band: Tile) -> tuple[range, range]:
    """The keys that some query of the band sees, and those that every one sees."""
    first, stop = torch.broadcast_tensors(band.of(bounds.first), band.of(bounds.stop))
    sees = first < stop
    if not sees.any():
        return range(0), range(0)
    return range(int(first[sees].min()), int(stop[sees].max())), range(int(first.max()), int(stop.min()))


def _static_reach(problem: Problem, band: Tile) -> tuple[range, range]:
    """As `_read_reach` from the shapes and options alone: the first range may be too wide, the second too narrow."""
    options, seq_k = problem.options, key_count(problem)
    has_lengths = problem.q_lengths is not None or problem.kv_lengths is not None
    has_own_positions = problem.packed or problem.q_offsets is not None or problem.tree_mask is not None
    if has_own_positions or (has_lengths and problem.q_offset is None):
        return range(seq_k), range(0)

    offset = seq_k - problem.q.shape[1] if problem.q_offset is None else problem.q_offset

    def window(row: int) -> range:
        first = 0 if options.left is None else row + offset - options.left
        return range(first, seq_k if options.right is None else row + offset + options.right + 1)

    top, bottom = window(band.rows.start), window(band.rows.stop - 1)
    padded = has_lengths or problem.kv_starts is not None
    return range(top.start, bottom.stop), range(0) if padded else range(bottom.start, top.stop)
