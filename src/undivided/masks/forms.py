"""The two forms in which a Mask reaches a back end, and the operations on them. None of these reads a value."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.core.problem import Problem
from undivided.masks import words
from undivided.masks.words import WORD

BEYOND = 2**31 - 1  # past every row


class Forms(NamedTuple):
    """`Problem.mask_intervals` and `Problem.mask_bits`, but with any number of batch axes. At least one is given."""

    intervals: Tensor | None
    bits: Tensor | None
    key_block: int = 1  # these two are `Options.mask_key_block` and `mask_query_block`
    query_block: int = 1


def of(problem: Problem) -> Forms:
    options = problem.options
    return Forms(problem.mask_intervals, problem.mask_bits, options.mask_key_block, options.mask_query_block)


def given_to(problem: Problem, forms: Forms) -> Problem:
    """For a problem that has no mask yet."""
    problem = problem._replace(mask_intervals=forms.intervals, mask_bits=forms.bits)
    if forms.key_block == 1:
        return problem
    keys, queries = _blocks(forms)
    return problem._replace(options=problem.options._replace(mask_key_block=keys, mask_query_block=queries))


def mapped(function: Callable[[Tensor], Tensor], forms: Forms) -> Forms:
    intervals, bits = [None if x is None else function(x) for x in (forms.intervals, forms.bits)]
    return Forms(intervals, bits, forms.key_block, forms.query_block)


def pairs(starts: Tensor, ends: Tensor) -> Tensor:
    """Intervals in new memory, from integers of any size that broadcast together."""
    bounds = [x.clamp(0, BEYOND).int() for x in (starts, ends)]
    return torch.stack(torch.broadcast_tensors(*bounds), dim=-1)


def outside(first: Tensor, stop: Tensor) -> Tensor:
    """The intervals that show each key to the rows first <= i < stop alone."""
    bounds = torch.zeros_like(first), first, stop, torch.full_like(stop, BEYOND)
    return torch.stack(bounds, dim=-1).int().unflatten(-1, (2, 2))


def both(a: Forms, b: Forms, seq_k: int) -> Forms:
    """`seq_k` matters only where blocks of keys differ."""
    intervals = b.intervals if a.intervals is None else a.intervals
    if a.intervals is not None and b.intervals is not None:
        keys = torch.broadcast_shapes(a.intervals.shape[:-2], b.intervals.shape[:-2])
        intervals = torch.cat([x.expand(*keys, -1, 2) for x in (a.intervals, b.intervals)], dim=-2)
    if a.bits is None or b.bits is None:
        return (b if a.bits is None else a)._replace(intervals=intervals)
    return _joined_bits(a, b, seq_k, union=False)._replace(intervals=intervals)


def either(a: Forms, b: Forms, seq_q: int, seq_k: int) -> Forms:
    """The lengths matter only where intervals meet bits, or blocks of keys differ."""
    if a.bits is None and b.bits is None:
        assert a.intervals is not None
        assert b.intervals is not None
        return Forms(_hidden_by_both(a.intervals, b.intervals), None)
    if a.intervals is None and b.intervals is None:
        return _joined_bits(a, b, seq_k, union=True)

    a, b = [Forms(x.intervals, None if x.bits is None else regrouped(x, 1, seq_k)) for x in (a, b)]
    intervals = [x for x in (a.intervals, b.intervals) if x is not None]
    shapes = [(*x.shape[:-3], words.count(seq_q), x.shape[-3]) for x in intervals]
    shape = torch.broadcast_shapes(*shapes, *[x.shape for x in (a.bits, b.bits) if x is not None])
    work = 8 * sum([x.shape[-2] for x in intervals])
    return Forms(
        None, words.in_pieces(lambda part: _words(a, part) | _words(b, part), shape, intervals[0].device, work)
    )


def regrouped(forms: Forms, key_block: int, seq_k: int) -> Tensor:
    """Its bits with a word for so many keys, which must divide its own blocks."""
    bits = forms.bits
    assert bits is not None
    if key_block == forms.key_block or bits.shape[-1] == 1:
        return bits
    return bits.index_select(-1, torch.arange(0, seq_k, key_block, device=bits.device) // forms.key_block)


def visible(forms: Forms, rows: Tensor, keys: Tensor | slice) -> Tensor:
    """Booleans that broadcast to (batch..., heads, rows, keys), for a vector of rows. A slice has both its ends."""
    seen = torch.ones((), dtype=torch.bool, device=rows.device)
    if forms.intervals is not None:
        row = rows.int()[:, None]
        for pair in forms.intervals[..., None, keys, :, :].unbind(-2):
            seen = seen & ((row < pair[..., 0]) | (row >= pair[..., 1]))
    if forms.bits is not None:
        bits = forms.bits
        if forms.key_block == 1 and bits.shape[-1] != 1:
            bits = bits[..., keys]
        bits = bits if bits.shape[-2] == 1 else bits[..., rows // WORD, :]
        if forms.key_block > 1 and bits.shape[-1] != 1:  # after the rows, or every line would get a word for each key
            keys = torch.arange(keys.start, keys.stop, device=rows.device) if isinstance(keys, slice) else keys
            bits = bits[..., keys // forms.key_block]
        seen = seen & (bits & (1 << rows % WORD)[:, None]).bool()
    return seen


def first(forms: Forms) -> Forms:
    """The first batch row and head, without their axes."""
    intervals = None if forms.intervals is None else forms.intervals.flatten(0, -4)[0]
    return forms._replace(intervals=intervals, bits=None if forms.bits is None else forms.bits.flatten(0, -3)[0])


def device(forms: Forms) -> torch.device:
    return next(x.device for x in (forms.intervals, forms.bits) if x is not None)


def flatten_batch(forms: Forms, batch: tuple[int, ...]) -> Forms:
    """With one batch axis, of size 1 or of the whole `batch`."""
    intervals, bits = _flatten(forms.intervals, batch, inner=4), _flatten(forms.bits, batch, inner=3)
    return forms._replace(intervals=intervals, bits=bits)


def for_keeping(forms: Forms) -> Forms:
    """Contiguous, and fit to be saved for a backward pass even if made in inference mode."""
    return mapped(_keep, forms)


def aliases(forms: Forms) -> Forms:
    """The same memory as new tensor objects, for which no back end has a plan."""
    return mapped(lambda x: x.detach(), forms)


def _flatten(x: Tensor | None, batch: tuple[int, ...], inner: int) -> Tensor | None:
    if x is None:
        return None
    shared = math.prod(x.shape[:-inner]) == 1
    return (x if shared else x.expand(*batch, *x.shape[-inner:])).flatten(0, -inner - 1)


def _keep(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not x.is_inference():
        return x.contiguous()
    with torch.inference_mode(False):
        return x.clone(memory_format=torch.contiguous_format)


def _blocks(forms: Forms) -> tuple[int, int]:
    """As constants. Dynamo makes a symbol of any integer that has changed."""
    return operator.index(forms.key_block), operator.index(forms.query_block)


def _joined_bits(a: Forms, b: Forms, seq_k: int, union: bool) -> Forms:
    """In the largest blocks that divide those of both. Bits that are alike for all keys fit any."""
    key_blocks = [_blocks(x)[0] for x in (a, b) if x.bits is not None and x.bits.shape[-1] != 1] or [1]
    key_block = math.gcd(key_blocks[0], key_blocks[-1])
    of_a, of_b = regrouped(a, key_block, seq_k), regrouped(b, key_block, seq_k)
    return Forms(None, of_a | of_b if union else of_a & of_b, key_block, math.gcd(_blocks(a)[1], _blocks(b)[1]))


def _words(forms: Forms, part: slice) -> Tensor:
    bits = forms.bits if forms.bits is None or forms.bits.shape[-2] == 1 else forms.bits[..., part, :]
    if forms.intervals is None:
        assert bits is not None
        return bits
    converted = words.from_intervals(forms.intervals, part)
    return converted if bits is None else converted & bits


def _hidden_by_both(a: Tensor, b: Tensor) -> Tensor:
    starts = torch.maximum(a[..., :, None, 0], b[..., None, :, 0]).flatten(-2)
    ends = torch.minimum(a[..., :, None, 1], b[..., None, :, 1]).flatten(-2)
    # Unions of m and n intervals meet in at most m + n - 1 pieces, so a chain of `|` need not multiply them.
    most = a.shape[-2] + b.shape[-2] - 1
    return pairs(starts, ends) if starts.shape[-1] == most else _merged(starts, ends)[..., :most, :]


def _merged(starts: Tensor, ends: Tensor) -> Tensor:
    """The same rows as disjoint intervals in rising order, followed by empty ones."""
    empty = starts >= ends
    starts, order = starts.masked_fill(empty, BEYOND).sort(-1)
    reach = ends.masked_fill(empty, BEYOND).gather(-1, order).cummax(-1).values
    joined = starts[..., 1:] <= reach[..., :-1]
    starts = torch.cat([starts[..., :1], starts[..., 1:].masked_fill(joined, BEYOND)], dim=-1)
    ends = torch.cat([reach[..., :-1].masked_fill(joined, BEYOND), reach[..., -1:]], dim=-1)
    return pairs(starts.sort(-1).values, ends.sort(-1).values)
