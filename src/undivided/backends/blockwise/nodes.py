"""Reads a `tree_mask` one tile at a time. A sequence's nodes are its queries, and also its last Lq keys."""

import torch
from torch import Tensor

from undivided.backends.blockwise.bounds import Bounds
from undivided.backends.blockwise.tiles import Tile, pick
from undivided.core import trees
from undivided.core.problem import Problem


def key_positions(bounds: Bounds, tile: Tile, keys: Tensor) -> Tensor:
    """As each query of the tile sees them: a node lies at its depth, and an earlier key at its slot."""
    assert bounds.tree is not None
    first_node, depths = tile.of(bounds.tree.first_node), bounds.tree.depths
    node = keys - first_node
    row = torch.arange(tile.rows.start, tile.rows.stop, device=keys.device)[:, None] - tile.of(bounds.place) + node
    depth = pick(depths if len(depths) == 1 else depths[tile.batch], row)
    return torch.where(node < 0, keys, first_node + depth)


def hidden(problem: Problem, bounds: Bounds, tile: Tile, keys: Tensor) -> Tensor:
    """The pairs that the tree or the window hides."""
    assert bounds.tree is not None
    options, node = problem.options, keys - tile.of(bounds.tree.first_node)
    entries = tile._replace(keys=slice(None)).of(trees.rows(problem)[:, None])
    hide = (node >= 0) & ~(pick(entries, node) & (node < entries.shape[3]))
    if options.left is None and options.right is None:
        return hide
    ahead = key_positions(bounds, tile, keys) - tile.of(bounds.position)
    if options.left is not None:
        hide = hide | (ahead < -options.left)
    return hide if options.right is None else hide | (ahead > options.right)
