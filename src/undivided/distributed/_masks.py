"""Cuts a Mask of the whole sequence down to what one rank needs, once for all the layers that share it."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from undivided.core.problem import Problem
from undivided.distributed import _agreement, _chunks
from undivided.distributed._blocks import ALL_PAIRS, Block, Geometry, Pairs, Plan, as_slice
from undivided.masks import forms, words
from undivided.masks.forms import Forms
from undivided.masks.mask import _MOST_KEPT, Mask, Site, cache_key

_T = TypeVar("_T")

_kept: "weakref.WeakKeyDictionary[Mask, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()


class WholeMask:
    """A Mask that fits the whole sequence of which `shards` has one part in `size`."""

    def __init__(self, mask: object, shards: Problem, size: int) -> None:
        if not isinstance(mask, Mask):
            hint = "; wrap a boolean tensor in masks.from_dense" if isinstance(mask, Tensor) else ""
            raise TypeError(f"mask must be a Mask from undivided.masks, got {type(mask).__name__}{hint}")
        batch, seq, heads, _ = shards.q.shape
        site = Site(seq * size, seq * size, 0, shards.q.device)
        try:
            mask._extent.check_call((batch, heads), site.seq_q, site.seq_k, site.device)
        except ValueError as error:
            raise ValueError(f"{error}; it describes the whole sequence, not a shard") from None
        self._mask, self._key = mask, None if mask._changing() else cache_key(site, None)
        self.forms = mask._forms(site)

    def checksums(self) -> list[object]:
        return [*map(_agreement.checksum, (self.forms.intervals, self.forms.bits)), self.forms.key_block]

    def for_heads(self, heads: range) -> Forms:
        def build() -> Forms:
            own = forms.mapped(lambda x: x if x.shape[1] == 1 else x[:, as_slice(heads)], self.forms)
            return forms.for_keeping(own)

        return self._keep(heads, build)

    def plan(self, geometry: Geometry, rank: int) -> Plan:
        """Blocks with masks of their own. A plan that can be kept is worth one read by the host, to drop blocks."""

        def build() -> Plan:
            shown = [ALL_PAIRS] * geometry.size if self._key is None else _shown(self.forms, geometry, rank)
            return tuple(
                tuple(
                    block._replace(mask=_of_block(self.forms, geometry, rank, source, block))
                    for block in geometry.blocks(rank, source, pairs)
                )
                for source, pairs in enumerate(shown)
            )

        return self._keep((geometry, rank), build)

    def _keep(self, purpose: Hashable, build: Callable[[], _T]) -> _T:
        """Back ends know their tile plans by the identity of a mask's tensors."""
        if self._key is None:
            return build()
        kept, key = _kept.setdefault(self._mask, {}), (self._key, purpose)
        if key not in kept:
            if len(kept) >= _MOST_KEPT:
                kept.clear()
            kept[key] = build()
        return kept[key]


def _shown(whole: Forms, geometry: Geometry, rank: int) -> list[Pairs]:
    """For each rank's keys, the pairs of chunks that may hold something visible."""
    size, chunk = geometry.size, geometry.chunk
    starts = [index * chunk for index in _chunks.held_by(rank, size)]
    flags = torch.stack([_seen(whole, start, start + chunk, 2 * size * chunk) for start in starts])
    seen = flags.expand(2, 2 * size * chunk).unflatten(1, (2 * size, chunk)).any(2).tolist()
    return [
        frozenset((row, key) for row, key in ALL_PAIRS if seen[row][_chunks.held_by(source, size)[key]])
        for source in range(size)
    ]


def _seen(whole: Forms, start: int, stop: int, seq_k: int) -> Tensor:
    """(keys or 1,), False for a key that one interval, or the bits, hide from these rows in every batch and head."""
    seen = []
    if whole.intervals is not None:
        starts, ends = whole.intervals.unbind(-1)
        seen.append(((start < starts) | (ends < stop)).all(-1))
    if (bits := whole.bits) is not None:
        bits = bits if bits.shape[2] == 1 else bits[:, :, start // words.WORD : words.count(stop)]
        seen.append(forms.regrouped(whole._replace(bits=bits.any(2)), 1, seq_k))
    return (seen[0] & seen[-1]).flatten(0, 1).any(0)


def _of_block(whole: Forms, geometry: Geometry, rank: int, source: int, block: Block) -> Forms:
    """With a word for each key, since a shard need not start where a block of the mask does."""
    intervals, bits = whole.intervals, whole.bits
    device = forms.device(whole)
    rows, keys = _positions(geometry, rank, block.rows, device), _positions(geometry, source, block.keys, device)
    if intervals is not None:
        # The rows are in order, so an interval of positions is an interval of rows.
        intervals = torch.searchsorted(rows.int(), intervals[:, :, keys].contiguous(), out_int32=True)
    if bits is not None:
        bits = bits if bits.shape[3] == 1 else bits[..., keys // whole.key_block]
        rows_are_alike = bits.shape[2] < words.count(2 * geometry.size * geometry.chunk)
        if not rows_are_alike:
            columns, shape = Forms(None, bits), (*bits.shape[:2], len(rows), bits.shape[3])
            every_key = slice(0, shape[3])
            bits = words.from_booleans(lambda part: forms.visible(columns, rows[part], every_key), shape, device)
    return forms.for_keeping(Forms(intervals, bits))


def _positions(geometry: Geometry, rank: int, tokens: range, device: torch.device) -> Tensor:
    """Where some tokens of a rank's shard lie in the whole sequence."""
    early, late = _chunks.held_by(rank, geometry.size)
    local = torch.arange(tokens.start, tokens.stop, device=device)
    return local + geometry.chunk * torch.where(local < geometry.chunk, early, late - 1)
