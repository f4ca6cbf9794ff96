"""The loops over tiles.

`Result.stats` holds each row's peak, its largest score over the keys (-inf if it sees none), and LSE - peak. Their sum
would round the second away beside a huge score.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from undivided.backends.blockwise import chosen, groups, masking
from undivided.backends.blockwise import tiles as tiling
from undivided.backends.blockwise.bounds import Bounds, find_bounds
from undivided.backends.blockwise.scores import (
    biased,
    capped_products,
    coordinates,
    descale,
    dropout_factors,
    finish_scores,
    hidden,
    load_keys,
    load_rows,
    per_key,
    per_listed_key,
    per_row,
)
from undivided.backends.blockwise.tiles import Tile
from undivided.backends.common import scattering, score_functions
from undivided.backends.common.precision import without_autocast
from undivided.core.problem import Gradients, Problem, Result


def _finite(peak: Tensor) -> Tensor:
    """A peak that can be subtracted from -inf."""
    return peak.clamp(min=torch.finfo(peak.dtype).min)


def _weights(scores: Tensor, shift: Tensor) -> Tensor:
    """exp(scores - shift), in place."""
    scores.sub_(shift)
    if not scores.is_cpu:
        return scores.exp_()
    # On a CPU, exp is several times slower than exp2 where it underflows, and subnormal weights slow every product
    # that follows. Weights this far below the row's largest, which is 1, cannot change a sum.
    negligible = math.log2(torch.finfo(scores.dtype).tiny) * 0.75
    return torch.threshold_(scores.mul_(math.log2(math.e)), negligible, -torch.inf).exp2_()


def _sinks(problem: Problem) -> Tensor | None:
    return None if problem.sinks is None else problem.sinks.to(problem.lse_dtype).view(1, -1, 1, 1)


def _runs_in_groups(problem: Problem) -> bool:
    """A padded batch does not, since one tile can hold sequences of different lengths."""
    if problem.indices is not None:
        return False
    has_per_score = problem.bias is not None or problem.mask is not None or masking.is_prepared(problem)
    return (problem.packed or problem.block_table is not None) and tiling.can_read(problem) and not has_per_score


def _group_bounds(group: groups.Group) -> Bounds:
    """Dropout, ALiBi, FP8 and a score function go by the numbers that sequences and keys have in the whole call."""
    bounds = find_bounds(group.problem)
    sequence = bounds.sequence.new_tensor(group.sequences).view(-1, 1, 1, 1)
    return bounds._replace(sequence=sequence, origin=bounds.origin - group.first_key)


def forward(problem: Problem) -> Result:
    if _runs_in_groups(problem):
        return groups.forward(
            problem, lambda group: _forward(group.problem, _group_bounds(group)), has_stats=True, reads_pages=True
        )
    return _forward(problem, find_bounds(problem))


def _forward(problem: Problem, bounds: Bounds) -> Result:
    out, lse = problem.new_out(), problem.new_lse()
    stats = lse.new_empty(*lse.shape, 2 + problem.options.return_max)
    shape, read = tiling.tile_shape(problem), tiling.can_read(problem)
    sinks = _sinks(problem)
    with torch.no_grad(), without_autocast(out.device):
        for band in tiling.bands(problem, shape, read):
            tiles = tiling.tiles(problem, bounds, band, shape, read)
            values, peak, total = _forward_band(problem, bounds, band, tiles)
            log_total = total.log()
            band_lse = peak + log_total
            if sinks is not None:
                band_lse = torch.logaddexp(band_lse, sinks)
                log_total = torch.logaddexp(log_total, sinks - _finite(peak))
                total = total + (sinks - _finite(peak)).exp()
            out[band.batch, band.rows] = values.div_(total).masked_fill_(peak == -torch.inf, 0).transpose(1, 2)
            lse[band.batch, :, band.rows] = band_lse.squeeze(-1)
            stats[band.batch, :, band.rows] = torch.cat([peak, log_total, peak][: stats.shape[-1]], dim=-1)
    return Result(out, lse, stats)


def _forward_band(problem: Problem, bounds: Bounds, band: Tile, tiles: Iterable[Tile]) -> tuple[Tensor, Tensor, Tensor]:
    """Online softmax. For each row: the sum of exp(score - peak) * v, the peak, and the sum of exp(score - peak)."""
    q = load_rows(problem, problem.q, band).mul_(problem.options.scale)
    for factors in (problem.descale_q, problem.descale_k):
        if factors is not None:
            q.mul_(descale(problem, bounds, band, factors))
    values = q.new_zeros(*q.shape[:3], problem.v.shape[3])
    total = q.new_zeros(*q.shape[:3], 1)
    peak = torch.full_like(total, -torch.inf)
    for tile in tiles:
        k, v = load_keys(problem, bounds, tile)
        scores = finish_scores(problem, bounds, tile, capped_products(problem, q, k))
        old_peak, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        shift = _finite(peak)
        decay = (old_peak - shift).exp_()
        weights = _weights(scores, shift)
        total.mul_(decay).add_(weights.sum(-1, keepdim=True))
        if (factors := dropout_factors(problem, bounds, tile, weights)) is not None:
            weights.mul_(factors)
        values.mul_(decay).add_(per_row(weights, v))
    if problem.descale_v is not None:
        values.mul_(descale(problem, bounds, band, problem.descale_v))
    return values, peak, total


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    with torch.no_grad(), without_autocast(d_out.device):
        of_score = score_functions.zero_sums(problem)
        if _runs_in_groups(problem):
            gradients = groups.backward(
                problem,
                result,
                d_out,
                d_lse,
                lambda group, *rest: _backward(group.problem, _group_bounds(group), of_score, *rest),
            )
        else:
            gradients = _backward(problem, find_bounds(problem), of_score, result, d_out, d_lse)
        of_score = score_functions.gradients(problem, of_score)
        return gradients._replace(sinks=_sinks_gradient(problem, result, d_out, d_lse), score=of_score)


def _sinks_gradient(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Tensor | None:
    """A sink is a key whose value is zero, so its dS is -P * delta."""
    if problem.sinks is None or not problem.sinks.requires_grad:
        return None
    assert result.stats is not None
    assert result.lse is not None
    lse, sinks = result.lse, problem.sinks.to(problem.lse_dtype)[:, None]
    delta = d_out.to(lse.dtype, copy=True).mul_(result.out).sum(-1).mT
    delta.masked_fill_(result.stats[..., 0] == -torch.inf, 0)
    if d_lse is not None:
        delta -= d_lse
    return -((sinks - lse).exp() * delta).masked_fill_(lse == -torch.inf, 0).sum((0, 2)).to(problem.sinks.dtype)


def _backward(
    problem: Problem,
    bounds: Bounds,
    of_score: tuple[Tensor | None, ...],
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> Gradients:
    """It adds to `of_score`, which all groups share."""
    shape, read = tiling.tile_shape(problem), tiling.can_read(problem)
    sums = _zero_gradients(problem)._replace(score=of_score)
    for band in tiling.bands(problem, shape, read):
        tiles = tiling.tiles(problem, bounds, band, shape, read)
        _backward_band(problem, bounds, band, tiles, result, d_out, d_lse, sums)
    if bounds.padding is not None:
        # A visible NaN spreads over its tile, padding included.
        sums.k.masked_fill_(bounds.padding.transpose(1, 2), 0)
        sums.v.masked_fill_(bounds.padding.transpose(1, 2), 0)
    return Gradients(
        sums.q,
        sums.k.to(problem.k.dtype),
        sums.v.to(problem.v.dtype),
        None if sums.bias is None or problem.bias is None else sums.bias.to(problem.bias.dtype),
    )


def _zero_gradients(problem: Problem) -> Gradients:
    """Those that several tiles add to are in the dtype of the arithmetic."""
    q, bias, wide = problem.q, problem.bias, problem.lse_dtype
    layout = torch.preserve_format if problem.indices is None else torch.contiguous_format
    d_k, d_v = (torch.zeros_like(x, dtype=wide, memory_format=layout) for x in (problem.k, problem.v))
    d_bias = None
    if bias is not None and bias.requires_grad:
        broadcast = bias.numel() < math.prod(q.shape[:3]) * problem.seq_k()
        d_bias = bias.new_zeros(bias.shape, dtype=wide if broadcast else bias.dtype)
    return Gradients(torch.zeros_like(q), d_k, d_v, d_bias)


def _backward_band(
    problem: Problem,
    bounds: Bounds,
    band: Tile,
    tiles: Iterable[Tile],
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
    sums: Gradients,
) -> None:
    """Adds the band's share to `sums`. With P the probabilities, dS = P * (dP - delta) and delta = dO . O - dLSE."""
    assert result.stats is not None
    options = problem.options
    peak, log_total = result.stats[band.batch, :, band.rows, :2].split(1, dim=-1)
    fully_masked, shift = peak == -torch.inf, _finite(peak)  # rows that see no key may hold anything
    q = load_rows(problem, problem.q, band).mul_(options.scale).masked_fill_(fully_masked, 0)
    d_out = load_rows(problem, d_out, band).masked_fill_(fully_masked, 0)
    delta = (d_out * load_rows(problem, result.out, band)).sum(-1, keepdim=True)
    if d_lse is not None:
        delta -= d_lse[band.batch, :, band.rows, None]

    # Normalising dO and delta once is cheaper than normalising the weights of every tile.
    norm = (-log_total).exp_().masked_fill_(fully_masked, 0)
    d_out.mul_(norm)
    delta.mul_(norm).masked_fill_(fully_masked, 0)
    d_q = torch.zeros_like(q)
    for tile in tiles:
        k, v = load_keys(problem, bounds, tile)
        products = capped_products(problem, q, k)
        slope = None if options.softcap is None else 1 - (products / options.softcap).square_()
        if options.score is None:
            scores, pull_back = finish_scores(problem, bounds, tile, products), None
        else:  # a function might show a row that it hid, now that its query is zero
            hide = fully_masked if (hide := hidden(problem, bounds, tile)) is None else hide | fully_masked
            scores, where = biased(problem, bounds, tile, products), coordinates(problem, bounds, tile)
            scores, pull_back = score_functions.with_pull_back(problem, scores, where, hide, sums.score)
        weights = _weights(scores, shift)
        d_scores, kept = per_row(d_out, v.mT), weights
        if (factors := dropout_factors(problem, bounds, tile, weights)) is not None:
            d_scores.mul_(factors)
            kept = factors.mul_(weights)
        d_scores.sub_(delta).mul_(weights)
        if pull_back is not None:
            d_scores = pull_back(d_scores)
        if sums.bias is not None:
            _add_to_bias(problem, tile, sums.bias, d_scores)
        if slope is not None:
            d_scores.mul_(slope)
        d_q.add_(per_row(d_scores, k))
        _add_to_keys(problem, tile, sums.k, d_scores, q)
        _add_to_keys(problem, tile, sums.v, kept, d_out)
    sums.q[band.batch, band.rows] = d_q.mul_(options.scale).masked_fill_(fully_masked, 0).transpose(1, 2)


def _add_to_keys(problem: Problem, tile: Tile, total: Tensor, weights: Tensor, rows: Tensor) -> None:
    if tile.listed is None:
        total[tile.batch, tile.keys].add_(per_key(weights, rows, total.shape[2]).transpose(1, 2))
        return
    shares = per_listed_key(weights, rows, total.shape[2]).masked_fill_((tile.listed < 0)[..., None], 0)
    scattering.add(total, chosen.slots(problem, tile.batch, tile.listed), shares)


def _add_to_bias(problem: Problem, tile: Tile, total: Tensor, d_scores: Tensor) -> None:
    if tile.listed is None:
        part = tile.of(total)
        part.add_(d_scores.sum_to_size(part.shape))
        return
    # Each entry's number within the bias, from those of the tile's rows.
    part = tile._replace(keys=slice(None)).of(total)
    starts = torch.full((), int(part.storage_offset()), device=total.device)
    for size, stride in zip(part.shape[:3], part.stride(), strict=False):
        starts = starts[..., None] + stride * torch.arange(size, device=total.device)
    entries = starts[..., None] + tile.key_numbers(problem) % part.shape[3]
    scattering.add(total.view(-1), (entries,), d_scores.masked_fill(tile.for_each_head(problem, tile.listed < 0), 0))


def differentiable(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """`forward`'s output, LSE and peaks from operators that autograd and `torch.func` differentiate to any order.

    Reverse mode keeps every band's scores, so it takes quadratic memory. No value is read, since `vmap` forbids that.
    """
    bounds, shape = find_bounds(problem), tiling.tile_shape(problem)
    batches: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = {}
    with without_autocast(problem.q.device):
        for band in tiling.bands(problem, shape, read=False):
            # An empty band gets a hidden key, so that the result depends on every input.
            whole = tiling.tiles(problem, bounds, band, shape._replace(keys=tiling.columns(problem)), read=False)
            tile = next(whole, band._replace(keys=slice(0, 1)))
            batches.setdefault(band.batch.start, []).append(_differentiable_band(problem, bounds, tile))
        joined = [[torch.cat(x, dim=2) for x in zip(*parts, strict=True)] for parts in batches.values()]
        out, lse, peak = map(torch.cat, zip(*joined, strict=True))
    out = out.to(problem.q.dtype).transpose(1, 2)
    return out if problem.options.heads_first else out.contiguous(), lse, peak


def _differentiable_band(problem: Problem, bounds: Bounds, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    q = load_rows(problem, problem.q, tile) * problem.options.scale
    if (hide := hidden(problem, bounds, tile)) is not None:
        q = torch.where(hide.all(-1, keepdim=True), 0, q)
    k, v = load_keys(problem, bounds, tile)
    scores = finish_scores(problem, bounds, tile, capped_products(problem, q, k))
    key_peak = scores.detach().amax(-1, keepdim=True)
    sinks = _sinks(problem)
    peak = key_peak if sinks is None else key_peak.maximum(sinks.detach())

    weights = (scores - _finite(peak)).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks - _finite(peak)).exp()
    total = total.where(peak != -torch.inf, 1)
    if (factors := dropout_factors(problem, bounds, tile, weights)) is not None:
        weights = weights * factors
    out = (per_row(weights, v) / total).where(key_peak != -torch.inf, 0)
    return out, (peak + total.log()).squeeze(-1), key_peak.squeeze(-1)
