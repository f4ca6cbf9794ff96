"""The biases for a paged cache, whose keys come as (1, pages * page size, heads, dim)."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.compat.xformers.ops.fmha._blocks import Blocks
from undivided.compat.xformers.ops.fmha._lengths import Gappy, Packed, Padded, integers
from undivided.compat.xformers.ops.fmha._whole import Band, Device, additive


def _slots(table: Tensor, page_size: int, keys: Tensor) -> Tensor:
    """The rows of the cache that hold each block's (blocks, n) keys."""
    return table.gather(1, (keys // page_size).clamp(0, table.shape[1] - 1)) * page_size + keys % page_size


def attend_to_stretches(
    mask: Blocks, q: Tensor, k: Tensor, v: Tensor, table: Tensor, ends: Tensor, options: dict[str, Any]
) -> Any:
    """Each block sees its keys from `k_seqinfo.seqstart` to `ends`. k and v are (pages, page size, heads, dim)."""
    queries, starts = mask.q_seqinfo, mask.k_seqinfo.seqstart[:-1]
    if queries.min_seqlen == queries.max_seqlen and q.shape[1] == len(starts) * queries.max_seqlen:
        q = q.squeeze(0).unflatten(0, (len(starts), queries.max_seqlen))
        causal = mask._band().causal
        result = ud.attention_with_cache(q, k, v, ends, block_table=table, kv_starts=starts, causal=causal, **options)
        if not options["return_lse"]:
            return result.flatten(0, 1)[None]
        return result[0].flatten(0, 1)[None], result[1].transpose(0, 1).flatten(1)[None]
    # Packed queries take no `kv_starts`, so each key becomes a page of its own.
    keys = starts[:, None] + torch.arange(max(mask.k_seqinfo.max_seqlen, 1), device=starts.device)
    table = _slots(table, max(k.shape[1], 1), keys)
    k, v = k.flatten(0, 1).unsqueeze(1), v.flatten(0, 1).unsqueeze(1)
    return mask._varlen(q, k, v, block_table=table, kv_lengths=ends - starts, **options)


@dataclass
class Paged(Blocks):
    k_seqinfo: Gappy
    block_tables: Tensor
    page_size: int

    def materialize(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """Whatever the last size of `shape`, the result has a column for every slot up to the highest page."""
        table, rows = self.block_tables.cpu(), self.q_seqinfo.seqstart_py[-1]
        if shape[-2] != rows:
            raise ValueError(f"shape must have a row for each of the blocks' {rows} queries, got {tuple(shape)}")
        visible = torch.zeros(rows, (int(table.max()) + 1) * self.page_size, dtype=torch.bool, device="cpu")
        for pages, (top, bottom), (first, stop) in zip(table, self.q_seqinfo.intervals(), self._in_use(), strict=True):
            slots = _slots(pages[None], self.page_size, torch.arange(first, stop, device="cpu")[None])[0]
            visible[top:bottom, slots] = self._band().visible(bottom - top, stop - first)
        return additive(visible, dtype, device).expand(*shape[:-1], -1)

    def to(self, device: Device) -> Any:
        return dataclasses.replace(super().to(device), block_tables=self.block_tables.to(device))

    def _in_use(self) -> Iterable[tuple[int, int]]:
        return [(0, length) for length in self.k_seqinfo.seqlen_py]

    def _pages(self, cache: Tensor) -> Tensor:
        if cache.shape[1] % self.page_size:
            raise ValueError(f"key and value must hold whole pages of {self.page_size} tokens, got {cache.shape[1]}")
        return cache.squeeze(0).unflatten(0, (-1, self.page_size))


@dataclass
class PagedBlockDiagonalPaddedKeysMask(Paged):
    """Block n sees the first `kv_seqlen[n]` keys of the pages in row n of `block_tables`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> "PagedBlockDiagonalPaddedKeysMask":
        lengths, device = integers("q_seqlen", q_seqlen), block_tables.device if device is None else device
        keys = Padded._every(block_tables.shape[1] * page_size, kv_seqlen, len(lengths), device)
        return cls(Packed._of(lengths, device), keys, block_tables, page_size)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        options |= {"block_table": self.block_tables, "kv_lengths": self.k_seqinfo.seqlen}
        return self._varlen(q, self._pages(k), self._pages(v), **options)


@dataclass
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """The same, and causal with the last query at the last key in use."""

    def _band(self) -> Band:
        return Band(True)


@dataclass
class PagedBlockDiagonalGappyKeysMask(Paged):
    """Block n sees `kv_seqlen[n]` keys of its pages, from its own key `kv_seqstarts[n]` on."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> "PagedBlockDiagonalGappyKeysMask":
        lengths, device = integers("q_seqlen", q_seqlen), block_tables.device if device is None else device
        starts = [*integers("kv_seqstarts", kv_seqstarts, len(lengths)), -1]
        keys = Gappy._at(starts, integers("kv_seqlen", kv_seqlen, len(lengths)), device)
        return cls(Packed._of(lengths, device), keys._with_ends(), block_tables, page_size)

    def _in_use(self) -> Iterable[tuple[int, int]]:
        return zip(self.k_seqinfo.seqstart_py, self.k_seqinfo.seqlen_py, strict=False)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        k, v = self._pages(k), self._pages(v)
        return attend_to_stretches(self, q, k, v, self.block_tables, self.k_seqinfo.seqlen, options)


@dataclass
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """The same, and causal with the last query at the last key in use."""

    def _band(self) -> Band:
        return Band(True)
