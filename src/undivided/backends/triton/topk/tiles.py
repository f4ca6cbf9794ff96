"""Chooses the tiles of the top-k kernels by rule. A tile's rows are query heads of one query and one KV head.

No product has 64 rows, so every card multiplies with mma.sync. Both passes then find the very same scores, and the
wgmma that ptxas gets wrong for narrow rows (see `Variant.widths`) cannot arise, which dS^T Q would otherwise risk.
"""

import torch

from undivided.backends.triton.configs import Config, Tiles
from undivided.backends.triton.variants import Variant
from undivided.core import devices
from undivided.core.problem import Sizes

_SMALL_SHARED_BYTES = 99 * 1024

# For each widest head size: the forward's largest tiles, and the backward's.
_Table = dict[int, tuple[Tiles, Tiles]]
_LARGE: _Table = {
    64: (Tiles(32, 64, 4, 3), Tiles(32, 32, 4, 3)),
    128: (Tiles(32, 64, 4, 3), Tiles(32, 32, 4, 2)),
    256: (Tiles(32, 32, 4, 3), Tiles(32, 32, 8, 2)),
    512: (Tiles(32, 32, 8, 3), Tiles(32, 16, 8, 2)),
}
_SMALL: _Table = _LARGE | {
    128: (Tiles(32, 32, 4, 3), Tiles(32, 32, 4, 2)),
    256: (Tiles(32, 32, 4, 2), Tiles(32, 32, 8, 2)),
    512: (Tiles(32, 32, 8, 2), Tiles(32, 16, 8, 2)),
}
# Where V has a buffer of its own.
_LARGE_APART: _Table = _LARGE | {512: _SMALL[512]}
_SMALL_APART: _Table = _SMALL | {512: (Tiles(16, 32, 8, 2), Tiles(16, 16, 8, 2))}
_FLOAT32: _Table = dict.fromkeys((64, 128), (Tiles(16, 32, 4, 2), Tiles(16, 16, 4, 2)))


def may_read_v_in_k(variant: Variant) -> bool:
    """Whether K's tile can stand for that of a V which is a view of it."""
    width, width_v = variant.widths
    return variant.dim_v <= variant.dim and width == width_v


def forward(variant: Variant, group: int) -> Config:
    return Config("topk_forward", variant, _fitted(_rule(variant)[0], variant, group))


def backward(variant: Variant, group: int, sums_dv: bool) -> Config:
    """Without `sums_dv`, V's gradient is added to K's."""
    return Config("topk_backward", variant, _fitted(_rule(variant)[1], variant, group), dv=sums_dv)


def count(config: Config, sizes: Sizes) -> int:
    """Of a call's tiles."""
    return sizes.batch * sizes.seq_q * sizes.kv_heads * -(-(sizes.heads // sizes.kv_heads) // config.tiles.rows)


def _rule(variant: Variant) -> tuple[Tiles, Tiles]:
    is_small = devices.typical(variant.capability).shared_bytes <= _SMALL_SHARED_BYTES
    if variant.dtype is torch.float32:
        table = _FLOAT32
    elif variant.vector(variant.dtype) < 8:  # loading such rows takes more registers, and may hold even a view apart
        table = _SMALL_APART
    elif variant.v_in_k:
        table = _SMALL if is_small else _LARGE
    else:
        table = _SMALL_APART if is_small else _LARGE_APART
    return table[max(*variant.widths, 64)]


def _fitted(tiles: Tiles, variant: Variant, group: int) -> Tiles:
    """Triton shares the stages out between the page numbers and the keys."""
    stages = 2 * tiles.stages - 1 if variant.paged else tiles.stages
    return tiles._replace(rows=16 if group <= 16 else tiles.rows, stages=stages)
