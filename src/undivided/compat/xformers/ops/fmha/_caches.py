"""The biases for a cache without pages, of which each block uses a stretch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from undivided.compat.xformers.ops.fmha._blocks import Blocks
from undivided.compat.xformers.ops.fmha._lengths import Gappy, Packed, Padded, integers
from undivided.compat.xformers.ops.fmha._paged import (
    PagedBlockDiagonalGappyKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    attend_to_stretches,
)
from undivided.compat.xformers.ops.fmha._whole import Band, Device, at_least


def _padded(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Device | None
) -> tuple[Packed, Padded]:
    lengths = integers("q_seqlen", q_seqlen)
    return Packed._of(lengths, device), Padded._every(kv_padding, kv_seqlen, len(lengths), device)


@dataclass
class BlockDiagonalPaddedKeysMask(Blocks):
    """Block n sees `kv_seqlen[n]` keys, from key `n * kv_padding` on."""

    k_seqinfo: Padded

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device | None = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        """`causal_diagonal` has no meaning in xFormers either."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(
        self, block_tables: Tensor, page_size: int, paged_type: type[PagedBlockDiagonalPaddedKeysMask]
    ) -> PagedBlockDiagonalPaddedKeysMask:
        keys = dataclasses.replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        keys = self.k_seqinfo
        options |= {"cu_seqlens_k": keys.seqstart, "kv_lengths": keys.seqlen, "max_seqlen_k": keys.padding}
        return self._varlen(q, k.squeeze(0), v.squeeze(0), **options)


@dataclass
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """The same, and causal with the last query at the last key in use."""

    causal_diagonal: Any = None

    def _band(self) -> Band:
        return Band(True)


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys, and a window on both sides of each query, with the last query at the last key in use."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        at_least("window_left", self.window_left, 0)
        at_least("window_right", self.window_right, 0)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_left, window_right)

    def _band(self) -> Band:
        return Band(False, (self.window_left, self.window_right))


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys, and a causal window that counts the query's own key."""

    _window_size: int

    def __post_init__(self) -> None:
        at_least("window_size", self._window_size, 1)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_size)

    def _band(self) -> Band:
        return Band(True, (self._window_size - 1, 0))


@dataclass
class BlockDiagonalGappyKeysMask(Blocks):
    """Block n sees `kv_seqlen[n]` keys, from key `kv_seqstarts[n]` on. Blocks may share keys, and lie in any order."""

    k_seqinfo: Gappy

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device | None = None,
    ) -> "BlockDiagonalGappyKeysMask":
        """`kv_seqstarts` has one more entry: the number of keys in the cache."""
        lengths = integers("q_seqlen", q_seqlen)
        starts = integers("kv_seqstarts", kv_seqstarts, len(lengths) + 1)
        return cls(
            Packed._of(lengths, device), Gappy._at(starts, integers("kv_seqlen", kv_seqlen, len(lengths)), device)
        )

    def make_paged(
        self,
        block_tables: Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type[PagedBlockDiagonalGappyKeysMask],
    ) -> PagedBlockDiagonalGappyKeysMask:
        """Key `n * notional_padding` of this mask becomes the first slot of block n's pages."""
        if notional_padding % page_size:
            raise ValueError(f"notional_padding must be a multiple of page_size, {page_size}, got {notional_padding}")
        keys = self.k_seqinfo
        starts = [start - n * notional_padding for n, start in enumerate(keys.seqstart_py[:-1])]
        integers("kv_seqstarts less the notional_padding before it", starts, most=block_tables.shape[1] * page_size)
        block = torch.arange(len(starts) + 1, dtype=torch.int32, device=keys.seqstart.device)
        keys = dataclasses.replace(keys, seqstart=keys.seqstart - block * notional_padding, seqstart_py=[*starts, -1])
        return paged_type(self.q_seqinfo, keys._with_ends(), block_tables, page_size)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        starts = self.k_seqinfo.seqstart[:-1]
        one_page = starts.new_zeros(len(starts), 1)  # the whole cache, for every block
        return attend_to_stretches(self, q, k, v, one_page, starts + self.k_seqinfo.seqlen, options)


@dataclass
class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """The same, and causal with the last query at the last key in use."""

    def _band(self) -> Band:
        return Band(True)
