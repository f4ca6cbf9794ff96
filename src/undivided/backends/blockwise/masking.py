"""Reads a mask, in whichever form it comes, one tile at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from undivided.core.problem import Problem
from undivided.masks import forms, words

_CHUNK = 64  # keys that are judged together when a band looks for its tiles


def is_prepared(problem: Problem) -> bool:
    return problem.mask_intervals is not None or problem.mask_bits is not None


def visible(problem: Problem, batch: slice, rows: slice, keys: slice) -> Tensor:
    """What the intervals and bits show of a tile."""
    given = forms.mapped(lambda x: _of(x, batch), forms.of(problem))
    return forms.visible(given, torch.arange(rows.start, rows.stop, device=problem.q.device), keys)


def visible_at(problem: Problem, batch: slice, rows: slice, keys: Tensor) -> Tensor:
    """As `visible`, where each query has keys of its own: (batch, heads or 1, rows, n)."""
    row = torch.arange(rows.start, rows.stop, device=keys.device)[:, None]

    def at(x: Tensor, *inner: Tensor) -> Tensor:
        x = _of(x, batch)
        b, h = (torch.arange(size, device=keys.device) for size in x.shape[:2])
        within = (index % size for index, size in zip(inner, x.shape[2:], strict=False))  # an axis may broadcast
        return x[(b.view(-1, 1, 1, 1), h.view(-1, 1, 1), *within)]

    seen = torch.ones((), dtype=torch.bool, device=keys.device)
    if problem.mask_intervals is not None:
        for pairs in problem.mask_intervals.unbind(3):
            starts, ends = at(pairs, keys).unbind(-1)
            seen = seen & ((row < starts) | (row >= ends))
    if problem.mask_bits is not None:
        bits = at(problem.mask_bits, row // words.WORD, keys // problem.options.mask_key_block)
        seen = seen & (bits & (1 << row % words.WORD)).bool()
    return seen


def chunk_intervals(problem: Problem) -> Tensor | None:
    """(batch|1, heads|1, n, 2, chunks): the rows from which one interval hides every key of a chunk."""
    if problem.mask_intervals is None:
        return None
    starts, ends = problem.mask_intervals.movedim(2, -1).unbind(-2)
    return torch.stack([_chunks(starts, 0).amax(-1), _chunks(ends, forms.BEYOND).amin(-1)], dim=-2)


def key_ranges(
    problem: Problem, hidden: Tensor | None, batch: slice, rows: slice, reach: range, step: int
) -> Iterator[slice]:
    """At most `step` keys each, which together hold all of `reach` that the rows may see. Reads the mask.

    `hidden` is from `chunk_intervals`. Trying each tile in turn would take quadratic time for a long, sparse mask.
    """
    live = torch.ones((problem.seq_k() + _CHUNK - 1) // _CHUNK, dtype=torch.bool, device=problem.q.device)
    if hidden is not None:
        starts, ends = _of(hidden, batch).unbind(-2)
        live = live & ((rows.start < starts) | (ends < rows.stop)).all(-2)
    if problem.mask_bits is not None:
        bits = _of(problem.mask_bits, batch)
        bits = bits if bits.shape[2] == 1 else bits[:, :, rows.start // words.WORD : words.count(rows.stop)]
        by_key = forms.regrouped(forms.of(problem)._replace(bits=bits.any(-2)), 1, problem.seq_k())
        live = live & _chunks(by_key, False).any(-1)

    start = stop = reach.start
    for chunk in live.flatten(0, 1).any(0).nonzero().flatten().tolist():
        first, last = max(chunk * _CHUNK, reach.start), min((chunk + 1) * _CHUNK, reach.stop)
        if first >= last:
            continue
        if start == stop or last - start > step:
            if start < stop:
                yield slice(start, stop)
            start = first
        stop = last
    if start < stop:
        yield slice(start, stop)


def _of(x: Tensor, batch: slice) -> Tensor:
    return x if len(x) == 1 else x[batch]


def _chunks(x: Tensor, filler: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % _CHUNK), value=filler).unflatten(-1, (-1, _CHUNK))
