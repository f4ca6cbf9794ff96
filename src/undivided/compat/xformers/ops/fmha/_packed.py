"""The biases for sequences whose keys lie end to end, as their queries do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from undivided.compat.xformers.ops.fmha._blocks import Blocks
from undivided.compat.xformers.ops.fmha._lengths import Packed, integers
from undivided.compat.xformers.ops.fmha._whole import Band, Device, at_least


@dataclass
class BlockDiagonalMask(Blocks):
    """Each block's queries see all of its keys."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device | None = None
    ) -> "BlockDiagonalMask":
        """`device` must be that of the queries. By default it is CUDA, if there is one."""
        q_lengths = integers("q_seqlen", q_seqlen)
        k_lengths = q_lengths if kv_seqlen is None else integers("kv_seqlen", kv_seqlen, len(q_lengths))
        queries = Packed._of(q_lengths, device)
        return cls(queries, queries if k_lengths == q_lengths else Packed._of(k_lengths, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Packs tensors of (batch, tokens, ...) into one of (1, all tokens, ...), with a block for each batch row."""
        return cls._of_rows(tensors, tensors), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        """The same for queries, keys and values."""
        q_batches, k_batches = [len(x) for x in tensors_q], [len(x) for x in tensors_k]
        if q_batches != k_batches:
            raise ValueError(f"tensors_k must have the batch sizes of tensors_q, {q_batches}, got {k_batches}")
        if tensors_v is not None and [x.shape[:2] for x in tensors_v] != [x.shape[:2] for x in tensors_k]:
            k_rows, v_rows = ([tuple(x.shape[:2]) for x in tensors] for tensors in (tensors_k, tensors_v))
            raise ValueError(f"tensors_v must have the batch sizes and tokens of tensors_k, {k_rows}, got {v_rows}")
        values = None if tensors_v is None else _joined(tensors_v)
        return cls._of_rows(tensors_q, tensors_k), _joined(tensors_q), _joined(tensors_k), values

    @classmethod
    def _of_rows(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> "BlockDiagonalMask":
        lengths = [[x.shape[1] for x in tensors for _ in range(len(x))] for tensors in (queries, keys)]
        mask = cls.from_seqlens(*lengths, device=queries[0].device)
        mask._batch_sizes = [len(x) for x in queries]
        return mask

    def split_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """The inverse of `from_tensor_list`."""
        if self.q_seqinfo is not self.k_seqinfo:
            raise ValueError("split needs the same lengths for queries and keys; use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    def _fields(self) -> tuple[Packed, Packed, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _spare_queries(self) -> int:
        """The most by which a block's queries outnumber its keys."""
        blocks = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return max((bottom - top) - (right - left) for (top, bottom), (left, right) in blocks)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        keys = self.k_seqinfo
        return self._varlen(
            q, k.squeeze(0), v.squeeze(0), cu_seqlens_k=keys.seqstart, max_seqlen_k=keys.max_seqlen, **options
        )


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal in each block, with its first query at its first key."""

    def _band(self) -> Band:
        return Band("top_left")


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """The same, within a window that counts the query's own key."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        at_least("window_size", self._window_size, 1)
        if (spare := self._spare_queries()) >= self._window_size:
            raise RuntimeError(
                f"window_size must be more than {spare}, or some query sees no key, got {self._window_size}"
            )

    def _band(self) -> Band:
        return Band("top_left", (self._window_size - 1, 0))


@dataclass
class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Causal in each block, with its last query at its last key."""

    def __post_init__(self) -> None:
        if (spare := self._spare_queries()) > 0:
            raise ValueError(f"kv_seqlen must be at least q_seqlen in every block, got one with {spare} keys too few")

    def _band(self) -> Band:
        return Band(True)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """The same, within a window that counts the query's own key."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least("window_size", self._window_size, 1)

    def _band(self) -> Band:
        return Band(True, (self._window_size - 1, 0))
