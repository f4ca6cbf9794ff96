"""Turns FlexAttention's `BlockMask` into a Mask, once for as long as it stays the same.

As in PyTorch's kernels, a full block shows every pair, a partial one those that `mask_mod` shows, and any other none.
This module is imported only once a call has a BlockMask, as it loads Dynamo.
"""

import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from undivided.core import index_lists, programs, torch_internals
from undivided.masks import constructors
from undivided.masks.mask import Mask, Site, cache_key
from undivided.scores import tracing

_B, _H = 1, 2  # among a program's values


class _Seen(NamedTuple):
    """A tensor as a conversion found it. One that was made in inference mode counts no writes, and so is copied."""

    tensor: Tensor
    state: int | Tensor

    @staticmethod
    def of(x: Tensor) -> "_Seen":
        return _Seen(x, x.clone() if x.is_inference() else torch_internals.version(x))

    def is_still(self, x: Tensor) -> bool:
        if isinstance(self.state, Tensor):
            return x is self.tensor and torch.equal(x, self.state)
        return x is self.tensor and torch_internals.version(x) == self.state


_kept: weakref.WeakKeyDictionary[BlockMask, tuple[Hashable, list[_Seen], Mask]] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def converted(block_mask: BlockMask, batch: tuple[int, ...], heads: int) -> Mask:
    """For a call with these batch axes and heads. Each call traces `mask_mod`, to see what it closes over by now."""
    device, mask_mod = block_mask.kv_indices.device, block_mask.mask_mod
    program, tensors = tracing.of_closure("mask_mod", lambda _, *pair: mask_mod(*pair), device, is_score=False)
    own_batch, own_heads = (1, 1, *block_mask.shape[:-2])[-2:]
    if 1 < own_batch < math.prod(batch) or own_heads not in (1, heads) or len(block_mask.shape) > 4:
        raise ValueError(
            f"a BlockMask must be for (batch, heads) = {(*batch, heads)} or 1, got {block_mask.shape[:-2]}"
        )
    # PyTorch gives `mask_mod` the call's own b and h, even if all share the blocks.
    by_batch, by_head = own_batch > 1 or programs.reads(program, _B), own_heads > 1 or programs.reads(program, _H)
    if by_batch and len(batch) > 1:
        raise ValueError(f"a BlockMask that depends on b needs a call with one batch axis, got {batch}")
    outer = max(batch[0], 1) if by_batch else 1, heads if by_head else 1

    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    sources = [x for x in (*lists, *tensors) if x is not None]
    where = cache_key(Site(*block_mask.seq_lengths, 0, device), outer)
    if where is None:
        return _built(block_mask, program, tensors, outer)
    key = where, program, tuple(block_mask.BLOCK_SIZE), len(sources)
    kept = _kept.get(block_mask)
    if kept is None or kept[0] != key or not all(map(_Seen.is_still, kept[1], sources)):
        kept = _kept[block_mask] = key, [*map(_Seen.of, sources)], _built(block_mask, program, tensors, outer)
    return kept[2]


def _built(block_mask: BlockMask, program: str, tensors: tuple[Tensor, ...], outer: tuple[int, int]) -> Mask:
    (seq_q, seq_k), (rows, keys), device = block_mask.seq_lengths, block_mask.BLOCK_SIZE, block_mask.kv_indices.device
    shape = math.ceil(seq_q / rows), math.ceil(seq_k / keys)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, shape)
    full = None
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, shape)
    no_score, tensors = torch.zeros((1, 1, 1, 1), device=device), tracing.moved(tensors, device)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        def of_pairs(blocks: Tensor) -> Tensor:
            return blocks[: outer[0]].index_select(2, i.flatten() // rows).index_select(3, j.flatten() // keys)

        seen = of_pairs(partial) & programs.evaluate(program, (no_score, b, h, i, j), tensors)
        return seen if full is None else seen | of_pairs(full)

    return constructors.from_function(visible, seq_q, seq_k, batch=outer[0], heads=outer[1], device=device)


def _listed(counts: Tensor, indices: Tensor, shape: tuple[int, int]) -> Tensor:
    """Booleans of (batch or 1, heads or 1, blocks of queries, blocks of keys)."""
    rows, columns = shape
    if indices.shape[-2] < rows:
        raise ValueError(f"a BlockMask must have {rows} rows of blocks for its seq_lengths, got {indices.shape[-2]}")
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blocks = index_lists.named(indices.where(is_used, -1), columns)
    return blocks[(None,) * (4 - blocks.ndim)]
