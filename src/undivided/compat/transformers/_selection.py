"""The keys that an indexer has chosen for each query, as in DeepSeek's sparse attention."""

from typing import Any

import torch
from torch import Tensor

from undivided.compat.transformers._lazy_tensor import LazyTensor
from undivided.core import index_lists


class Selection(LazyTensor):
    """Lists of keys, which also stand in for the additive mask that a model would build of them.

    An entry names the `block` keys from entry * `block` on. It may be out of range, or repeat another.
    """

    def __init__(self, lists: Tensor, seq_k: int, dtype: torch.dtype, block: int = 1, repeats: int = 1) -> None:
        """`lists` is (batch, Sq, n) or (batch, heads, Sq, n). The mask has each of those heads `repeats` times."""
        self.lists = lists[:, None] if lists.ndim == 3 else lists
        batch, heads, seq_q, _ = self.lists.shape
        self.shape, self.dtype, self.device = (batch, heads * repeats, seq_q, seq_k), dtype, lists.device
        self.block, self.repeats = block, repeats

    def most_keys(self) -> int:
        """That one query can have chosen."""
        return min(self.lists.shape[3] * self.block, self.shape[3])

    def chosen(self) -> Tensor:
        """(batch, the lists' heads, Sq, Sk) booleans."""
        seq_k, block = self.shape[3], self.block
        named = index_lists.named(self.lists, (seq_k + block - 1) // block)
        return named if block == 1 else named.repeat_interleave(block, dim=-1)[..., :seq_k]

    def indices(self) -> Tensor:
        """As `attention` takes them. A mask shows a key once however often it is listed, so repeats are emptied."""
        ordered = self.lists.sort().values
        later = ordered[..., 1:]
        later.masked_fill_(later == ordered[..., :-1], -1)  # in place, as a decoding step pays for each launch
        return ordered.transpose(1, 2)

    def within(self, visible: Tensor) -> "Selection":
        """The chosen keys that these booleans show too, one by one. Their shape is (batch or 1, 1, Sq or 1, Sk)."""
        keys, seq_k = self.lists.long(), self.shape[3]
        if self.block != 1:
            keys = (keys[..., None] * self.block + torch.arange(self.block, device=self.device)).flatten(-2)
        shown = visible.expand(*keys.shape[:3], seq_k).gather(-1, keys.clamp(0, seq_k - 1))
        return Selection(keys.where(shown, -1), seq_k, self.dtype)

    def repeat_interleave(self, repeats: Any, dim: int | None = None, **options: Any) -> "Selection | Tensor":
        """MiniMax-M3 does this to get from its KV heads to its query heads."""
        if isinstance(repeats, int) and dim == 1:
            return Selection(self.lists, self.shape[3], self.dtype, self.block, self.repeats * repeats)
        return self.tensor().repeat_interleave(repeats, dim, **options)

    def tensor(self) -> Tensor:
        chosen = self.chosen().repeat_interleave(self.repeats, dim=1)
        return torch.zeros_like(chosen, dtype=self.dtype).masked_fill(~chosen, torch.finfo(self.dtype).min)
