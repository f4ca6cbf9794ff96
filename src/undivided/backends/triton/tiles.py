"""Chooses tiles by rule, from the head sizes, the dtype and the architecture. Nothing is tuned at run time."""

import bisect

import torch

from undivided.backends.common.expressions import lowering
from undivided.backends.triton.configs import Config, Tiles
from undivided.backends.triton.variants import TAIL_WIDTH, WIDEST_TILE, Variant
from undivided.core import devices

_SMALL_SHARED_BYTES = 99 * 1024
_SPARE_SHARED_BYTES = 4 * 1024  # for a block's weights, and what its warps exchange
ANY_ROWS = 2**30
ROW_CLASSES = 16, 64, ANY_ROWS
MOST_CHUNKS = 64  # of a sequence's keys, which `merge` takes as one block

# For each widest head size: the forward pass, the pass by queries, the pass by keys, and perhaps one for dV alone.
_Table = dict[int, tuple[Tiles, ...]]
_HOPPER: _Table = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3)),
    256: (Tiles(128, 32, 8, 4), Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 3)),
    512: (Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2)),
}
# Where a bias's blocks leave room for one program on an SM, that needs eight warps.
_HOPPER_BIAS: _Table = _HOPPER | {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 2)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2)),
}
_LARGE: _Table = {
    64: (Tiles(128, 64, 4, 3), Tiles(128, 32, 4, 3), Tiles(128, 32, 8, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 3)),
    256: (Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    512: (Tiles(32, 32, 8, 2), Tiles(16, 32, 8, 2), Tiles(16, 32, 8, 2)),
}
_SMALL: _Table = {
    64: _LARGE[64],
    128: (Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 3)),
    256: (Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2)),
    512: (Tiles(16, 32, 8, 2), Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2)),
}
# In float32, an element's terms take 6 bytes of shared memory, and a block's product has registers apart from the sum.
_HOPPER_FLOAT32: _Table = {
    64: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2)),
    128: (Tiles(128, 32, 8, 3), Tiles(64, 64, 4, 1), Tiles(64, 64, 4, 1), Tiles(128, 64, 8, 1)),
}
_HOPPER_TF32: _Table = {
    64: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    128: (Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 2), Tiles(128, 32, 8, 2)),
}
_LARGE_FLOAT32: _Table = {
    64: (Tiles(128, 32, 8, 2), Tiles(128, 32, 8, 2), Tiles(128, 32, 8, 2)),
    128: (Tiles(128, 32, 8, 2), Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2)),
}
_SMALL_FLOAT32: _Table = {
    64: (Tiles(128, 32, 8, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    128: (Tiles(32, 32, 4, 2), Tiles(16, 32, 4, 1), Tiles(16, 32, 4, 1)),
}
# From 64 rows on, Triton 3.6 gives each of the six products tensor memory of its own, and that runs out.
_TENSOR_MEMORY_FLOAT32: _Table = dict.fromkeys((64, 128), (Tiles(32, 32, 4, 2),) * 3)
# These products run on the ordinary cores, with both operands in registers.
_WIDE_FLOAT32: _Table = {
    256: (Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2)),
    512: (Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}


def _rule(variant: Variant) -> tuple[Tiles, ...]:
    if variant.dtype is torch.float32:
        table = _float32_table(variant)
    elif variant.capability == (9, 0):
        table = _HOPPER if variant.bias is None else _HOPPER_BIAS
    else:
        table = _SMALL if _is_small(variant) else _LARGE
    return table[max(*variant.widths, 64)]


def _float32_table(variant: Variant) -> _Table:
    if not (variant.bf16x6 or variant.tf32):
        return _WIDE_FLOAT32
    if variant.capability == (9, 0):
        return _HOPPER_TF32 if variant.tf32 else _HOPPER_FLOAT32
    if variant.capability[0] in (10, 11):
        return _TENSOR_MEMORY_FLOAT32
    return _SMALL_FLOAT32 if _is_small(variant) else _LARGE_FLOAT32


def _is_small(variant: Variant) -> bool:
    return devices.typical(variant.capability).shared_bytes <= _SMALL_SHARED_BYTES


def _with_tail(variant: Variant, rows: int) -> Tiles:
    """Eight warps share out the output's columns, and each holds all of Q in registers, which limits the rows."""
    if variant.dtype is torch.float32:
        return _WIDE_FLOAT32[WIDEST_TILE][0]
    room = devices.typical(variant.capability).shared_bytes - _SPARE_SHARED_BYTES
    block, row_bytes = 32, (WIDEST_TILE + TAIL_WIDTH) * variant.dtype.itemsize
    # A loop that Triton does not pipeline, such as a tree's partial one, holds V apart from K even if it is a view.
    rows = 32 if rows > 16 and (32 + 2 * block) * row_bytes <= room else 16
    buffers = (room - rows * row_bytes) // (block * row_bytes * (1 if variant.v_in_k else 2))
    return Tiles(rows, block, 8, min(buffers, 2) + 1)


def row_class(rows: int) -> int:
    """A bound on a sequence's rows, rounded up to one of the few that have a kernel."""
    return ROW_CLASSES[bisect.bisect_left(ROW_CLASSES, rows)]


def forward(variant: Variant, rows: int) -> Config:
    tiles = _with_tail(variant, rows) if any(variant.tails) else _rule(variant)[0]
    if rows < tiles.rows:
        tiles = Tiles(rows, tiles.block, 4, tiles.stages)
    if variant.tree and tiles.rows > 64:  # four warps would spill
        tiles = tiles._replace(warps=8)
    if variant.paged:  # Triton shares the stages out between the page numbers and the keys
        tiles = tiles._replace(stages=2 * tiles.stages - 1)
    return Config("forward", variant, tiles)


def merge(variant: Variant) -> Config:
    """All options but `return_max` share one kernel. It keeps the head sizes, which say how rows are aligned."""
    plain = Variant(variant.capability, variant.dtype, variant.dim, variant.dim_v, return_max=variant.return_max)
    return Config("merge", plain, Tiles(1, MOST_CHUNKS, max(variant.widths[1] // 32, 4), 1))


def backward(variant: Variant, bias_axes: str) -> tuple[Config, ...]:
    """The passes, in order. `bias_axes` is "qk", "q" or "k" for a bias that needs a gradient and varies so."""
    variant = variant._replace(return_max=False)
    _, by_queries, by_keys, *for_dv = _rule(variant)
    first = Config("backward", variant, by_queries, bias_pairs=bias_axes == "qk", bias_rows=bias_axes == "q")
    if variant.score is not None and lowering.lower(variant.score, True).gradients:
        first = first._replace(learns=True)
    both = Config("backward", variant, by_keys, by_keys=True, dv=True, bias_rows=bias_axes == "k")
    # A thread has 255 registers, and the sums of dK and dV may take 128 of them.
    if not for_dv and by_keys.rows * sum(variant.widths) <= 128 * 32 * by_keys.warps:
        return first, both
    dv_tiles = for_dv[0] if for_dv else by_keys
    return first, both._replace(dv=False), both._replace(tiles=dv_tiles, dx=False, bias_rows=False)
