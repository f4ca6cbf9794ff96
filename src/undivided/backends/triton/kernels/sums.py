"""Adds a block's terms to the gradient of a score function's tensor. Its rows are queries, and its columns keys."""

import triton
import triton.language as tl


@triton.jit
def add_at(address: tl.tensor, totals: tl.tensor) -> None:
    address, totals = tl.broadcast(address, totals)
    tl.atomic_add(address.to(tl.pointer_type(tl.float32)), totals, mask=totals != 0, sem="relaxed")


@triton.jit
def diagonals(terms: tl.tensor, corner: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sum of each diagonal, and the positions of its first pair. `corner` has those of the block's first."""
    if terms.shape[0] >= terms.shape[1]:
        totals, lead = _tall_diagonals(terms)
    else:
        totals, lag = _tall_diagonals(tl.trans(terms))
        lead = -lag
    return totals, corner[0] + tl.maximum(lead, 0), corner[1] + tl.maximum(-lead, 0)


@triton.jit
def _tall_diagonals(terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums, and each one's row less its column. With every column rolled up by its number, a row has two."""
    height: tl.constexpr = terms.shape[0]
    rows = tl.arange(0, height)[:, None]
    sources = rows + tl.arange(0, terms.shape[1])[None, :]
    rolled = tl.gather(terms, sources & (height - 1), 0)
    below, above = tl.where(sources < height, rolled, 0.0), tl.where(sources < height, 0.0, rolled)
    return tl.join(tl.sum(below, 1), tl.sum(above, 1)), rows - height * tl.arange(0, 2)[None, :]
