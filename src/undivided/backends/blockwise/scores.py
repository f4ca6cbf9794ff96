"""What happens on one tile. Nothing here writes in place or reads a value, so every kind of derivative can pass."""

import torch
from torch import Tensor

from undivided.backends.blockwise import chosen, nodes
from undivided.backends.blockwise.bounds import Bounds
from undivided.backends.blockwise.tiles import Tile
from undivided.backends.common import dropout, score_functions
from undivided.backends.common.precision import cast_bias
from undivided.core import pages
from undivided.core.problem import Problem


def _load(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Always a copy, since the strides and alignment of an operand can change the order in which a product is summed.
    return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True)


def load_rows(problem: Problem, x: Tensor, band: Tile) -> Tensor:
    """The band's part of a tensor laid out like Q, as (batch, heads, rows, dim)."""
    return _load(x[band.batch, band.rows], problem.lse_dtype)


def load_keys(problem: Problem, bounds: Bounds, tile: Tile) -> tuple[Tensor, Tensor]:
    """K and V as (batch, KV heads, keys, dim), with zeros for padding, where 0 * NaN would be NaN.

    Under `indices` they have an axis of rows before the keys.
    """
    if tile.listed is not None:
        return chosen.load(problem, tile.batch, tile.listed)
    if problem.block_table is None:
        k, v = problem.k[tile.batch, tile.keys], problem.v[tile.batch, tile.keys]
    else:
        table = problem.block_table.view(len(problem.q), -1)[tile.batch]
        k, v = (pages.gather(x, table, tile.key_numbers(problem)) for x in (problem.k, problem.v))
    k, v = _load(k, problem.lse_dtype), _load(v, problem.lse_dtype)
    if bounds.padding is None or tile.within_bounds:
        return k, v
    padding = tile.of(bounds.padding.mT).mT
    return k.masked_fill(padding, 0), v.masked_fill(padding, 0)


def descale(problem: Problem, bounds: Bounds, band: Tile, factors: Tensor) -> Tensor:
    """The FP8 factor for each row and query head. Those of K and V apply there too, since a row has one of each."""
    factors = factors.repeat_interleave(problem.q.shape[2] // factors.shape[1], dim=1)
    per_row = factors[:, None] if len(factors) == 1 else factors[band.of(bounds.sequence)[:, 0, :, 0]]
    return per_row.mT[..., None]


def _stack_groups(x: Tensor, kv_heads: int) -> Tensor:
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def _by_rows(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, KV heads, rows, their query heads, n)."""
    return x.unflatten(1, (kv_heads, -1)).transpose(2, 3)


def per_row(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where x has the query heads and y the KV heads."""
    if y.ndim == 5:
        return (_by_rows(x, y.shape[1]) @ y).transpose(2, 3).flatten(1, 2)
    return (_stack_groups(x, y.shape[1]) @ y).view(*x.shape[:3], y.shape[3])


def per_key(x: Tensor, y: Tensor, kv_heads: int) -> Tensor:
    """x.mT @ y, summed over the query heads of each KV head."""
    return _stack_groups(x, kv_heads).mT @ _stack_groups(y, kv_heads)


def per_listed_key(x: Tensor, y: Tensor, kv_heads: int) -> Tensor:
    """As `per_key`, for each row apart."""
    return _by_rows(x, kv_heads).mT @ _by_rows(y, kv_heads)


def capped_products(problem: Problem, scaled_q: Tensor, k: Tensor) -> Tensor:
    products, cap = per_row(scaled_q, k.mT), problem.options.softcap
    return products if cap is None else cap * torch.tanh(products / cap)


def hidden(problem: Problem, bounds: Bounds, tile: Tile) -> Tensor | None:
    """The pairs that the bounds, the mask, the tree or the indices hide, or None if there is known to be none."""
    visible = None if tile.within_mask else tile.mask(problem)
    masked = None if visible is None else ~visible
    if bounds.tree is not None:
        off_branch = nodes.hidden(problem, bounds, tile, tile.key_numbers(problem))
        masked = off_branch if masked is None else masked | off_branch
    if tile.within_bounds:
        return masked
    if tile.listed is None:
        key = tile.key_numbers(problem)
        outside = (key < tile.of(bounds.first)) | (key >= tile.of(bounds.stop))
    else:
        outside = tile.for_each_head(problem, tile.listed < 0)
    return outside if masked is None else outside | masked


def finish_scores(problem: Problem, bounds: Bounds, tile: Tile, products: Tensor) -> Tensor:
    """From the capped products, with -inf where hidden. May return its argument."""
    scores, hide = biased(problem, bounds, tile, products), hidden(problem, bounds, tile)
    if problem.options.score is not None:
        return score_functions.apply(problem, scores, coordinates(problem, bounds, tile), hide)
    return scores if hide is None else torch.where(hide, -torch.inf, scores)


def biased(problem: Problem, bounds: Bounds, tile: Tile, scores: Tensor) -> Tensor:
    """With the bias and ALiBi added. May return its argument."""
    if problem.bias is not None:
        scores = scores + cast_bias(tile.per_score(problem, problem.bias), scores.dtype)
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes.to(scores.dtype)
        slopes = slopes[:, None] if len(slopes) == 1 else slopes[tile.of(bounds.sequence)[:, 0, :, 0]]
        distance = (tile.of(bounds.position) - _key_positions(problem, bounds, tile)).abs().to(scores.dtype)
        scores = torch.addcmul(scores, slopes.mT[..., None], distance, value=-1)
    return scores


def coordinates(problem: Problem, bounds: Bounds, tile: Tile) -> tuple[Tensor, ...]:
    """A score function's b, h, p and j."""
    head, origin = torch.arange(problem.q.shape[2], device=problem.q.device).view(1, -1, 1, 1), tile.of(bounds.origin)
    p, j = tile.of(bounds.position) - origin, _key_positions(problem, bounds, tile) - origin
    return tile.of(bounds.sequence), head, p, j


def _key_positions(problem: Problem, bounds: Bounds, tile: Tile) -> Tensor:
    keys = tile.key_numbers(problem)
    return keys if bounds.tree is None else nodes.key_positions(bounds, tile, keys)


def dropout_factors(problem: Problem, bounds: Bounds, tile: Tile, like: Tensor) -> Tensor | None:
    if problem.seed is None:
        return None
    head = torch.arange(problem.q.shape[2], device=like.device).view(1, -1, 1, 1)
    i, j = tile.of(bounds.place), tile.key_numbers(problem) - tile.of(bounds.origin)
    return dropout.factors(problem.options.dropout, problem.seed, tile.of(bounds.sequence), head, i, j, like)
