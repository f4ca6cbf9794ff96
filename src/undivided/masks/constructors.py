"""The built-in masks. Each copies what it needs of its arguments."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from undivided.core import checks, torch_internals
from undivided.core.checks import INTEGERS
from undivided.masks import forms, words
from undivided.masks.extent import Extent
from undivided.masks.forms import Forms
from undivided.masks.mask import Mask, Site, Stored, size

_IDS = (*INTEGERS, torch.int16, torch.int8, torch.uint8, torch.bool)
_LONGEST_DRAWN_PREFIX = 2**20  # a drawing takes memory for each key, and a huge length may just mean "all"


class _Default(int):
    """Tells an argument that was left out from the same number given."""


_ONE = _Default(1)


def intervals(starts: Tensor, ends: Tensor) -> Mask:
    """Hides key j from the queries start <= i < end of each of its n intervals. It fits any number of queries.

    Args:
        starts: (batch or 1, heads or 1, Sk, n) integers of any size.
        ends: The same, or a shape that broadcasts with it. An interval with start >= end is empty.
    """
    checks.tensor("starts", starts, INTEGERS)
    checks.tensor("ends", ends, INTEGERS, starts.device)
    sizes = list(zip(starts.shape[::-1], ends.shape[::-1], strict=False))
    if max(starts.ndim, ends.ndim) < 4 or any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise ValueError(
            "starts and ends must broadcast to one shape (batch or 1, heads or 1, Sk, n), "
            f"got {tuple(starts.shape)} and {tuple(ends.shape)}"
        )
    pairs = forms.pairs(starts, ends)
    if pairs.shape[-2] == 0:
        raise ValueError(f"starts and ends must hold at least one interval for each key, got {tuple(pairs.shape[:-1])}")
    return Stored(Extent(tuple(pairs.shape[:-3]), None, pairs.shape[-3], pairs.device), Forms(pairs, None))


def documents(ids: Tensor) -> Mask:
    """Each token sees its own run of equal ids, both ways. An id that comes back later starts a new document.

    Args:
        ids: (batch, seq) integers, or (seq,) for every batch row alike.
    """
    if checks.tensor("ids", ids, _IDS).ndim == 0:
        raise ValueError("ids must have shape (batch, seq), got ()")
    ids = torch.atleast_2d(ids).unsqueeze(-2)
    run = (ids != ids.roll(1, -1)).cumsum(-1).contiguous()
    first, stop = torch.searchsorted(run, run), torch.searchsorted(run, run, right=True)
    seq = ids.shape[-1]
    return Stored(Extent(tuple(ids.shape[:-1]), seq, seq, ids.device), Forms(forms.outside(first, stop), None))


def prefix(lengths: Tensor) -> Mask:
    """Shows key j if j < lengths[b] or j <= p, the query's position. Use it without `causal=True`.

    Args:
        lengths: (batch,) integers, or a scalar tensor for every batch row alike.
    """
    return _Prefix(torch.atleast_1d(checks.tensor("lengths", lengths, INTEGERS)).clone())


def neighborhood(shape: int | Sequence[int], kernel: int | Sequence[int]) -> Mask:
    """Each token of a grid sees a box around itself, shifted inward at the borders. It fits any device.

    Args:
        shape: The grid, such as (height, width) or (frames, height, width). The tokens lie in row-major order.
        kernel: The box's size on each axis, or one size for all. An even size reaches one further back than forward.
    """
    shape = [size("each size in shape", x, 1) for x in (shape if isinstance(shape, Sequence) else [shape])]
    kernel = kernel if isinstance(kernel, Sequence) else [kernel] * len(shape)
    kernel = [size("each size in kernel", x, 1) for x in kernel]
    if not shape:
        raise ValueError("shape must have at least one axis, got ()")
    if len(kernel) != len(shape) or any(box > grid for box, grid in zip(kernel, shape, strict=True)):
        raise ValueError(f"kernel must have the axes of shape, {tuple(shape)}, and be no larger, got {tuple(kernel)}")
    size("the product of shape", math.prod(shape), 1)
    return _Neighborhood(tuple(shape), tuple(kernel))


def blocks(selection: Tensor, size: int | Sequence[int]) -> Mask:
    """Shows whole blocks of keys to whole blocks of queries. It fits any lengths that have as many blocks.

    Args:
        selection: (batch or 1, heads or 1, blocks of queries, blocks of keys) booleans, True where visible.
        size: The tokens in a block, or a pair of (queries, keys). The last block of each may have fewer.
    """
    if checks.tensor("selection", selection, (torch.bool,)).ndim < 2:
        raise ValueError(
            "selection must have shape (batch or 1, heads or 1, blocks of queries, blocks of keys), "
            f"got {tuple(selection.shape)}"
        )
    rows, keys = _block_sizes(size)
    selection = selection[(None,) * max(4 - selection.ndim, 0)]
    *outer, of_queries, of_keys = selection.shape
    spare = rows - 1 if of_queries else 0, keys - 1 if of_keys else 0
    extent = Extent(tuple(outer), of_queries * rows, of_keys * keys, selection.device, *spare)
    return _Blocks(extent, Forms(None, words.from_blocks(selection, rows), keys, rows))


def _block_sizes(given: object) -> list[int]:
    if isinstance(given, Sequence) and not isinstance(given, str) and len(given) != 2:
        raise ValueError(f"size must be an integer or a pair of (queries, keys), got {tuple(given)}")
    pair = given if isinstance(given, Sequence) and not isinstance(given, str) else (given, given)
    return [operator.index(size("size", x, 1)) for x in pair]  # a traced size must be a constant


def from_dense(tensor: Tensor) -> Mask:
    """Keeps a boolean tensor that broadcasts to (batch, heads, Sq, Sk), True where visible, at one bit a pair."""
    checks.tensor("tensor", tensor, (torch.bool,))
    tensor = tensor[(None,) * max(4 - tensor.ndim, 0)]
    seq_q, seq_k = [None if length == 1 else length for length in tensor.shape[-2:]]
    distinct = tensor[tuple([slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride()])]
    bits = words.from_booleans(lambda rows: distinct[..., rows, :], tuple(distinct.shape), tensor.device)
    return Stored(Extent(tuple(tensor.shape[:-2]), seq_q, seq_k, tensor.device), Forms(None, bits))


def from_function(
    fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    seq_q: int,
    seq_k: int,
    *,
    batch: int = _ONE,
    heads: int = _ONE,
    device: torch.device | str | int | None = None,
) -> Mask:
    """Evaluates a predicate now, a few rows at a time, and keeps one bit a pair.

    Args:
        fn: Takes int64 tensors b, h, i and j that broadcast together, and returns True where query i sees key j.
        seq_q: The number of queries.
        seq_k: The number of keys.
        batch: The batch size, or 1 if `fn` is the same for every batch row. Leaving it out warns if `fn` reads b.
        heads: The number of query heads, or 1 if `fn` is the same for each. Leaving it out warns if `fn` reads h.
        device: Where `fn` runs and the mask lies. By default PyTorch's default device.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (b, h, i, j), got {type(fn).__name__}")
    left_out = [axis for axis, value in enumerate((batch, heads)) if value is _ONE]
    batch, heads = 1 if batch is _ONE else batch, 1 if heads is _ONE else heads
    shape = size("batch", batch, 1), size("heads", heads, 1), size("seq_q", seq_q, 0), size("seq_k", seq_k, 0)
    place = torch.empty(0).device if device is None else checks.device("device", device)

    def visible(rows: slice) -> Tensor:
        # New indices for each piece, in case `fn` changes them in place.
        b, h, i, j = [torch.arange(length, device=place) for length in shape]
        piece = shape[0], shape[1], rows.stop - rows.start, shape[3]
        seen = fn(b[:, None, None, None], h[None, :, None, None], i[None, None, rows, None], j[None, None, None])
        checks.tensor("the result of fn", seen, (torch.bool,), place)
        if seen.ndim > 4 or any(a != 1 and a != b for a, b in zip(seen.shape[::-1], piece[::-1], strict=False)):
            raise ValueError(f"the result of fn must broadcast to its arguments' {piece}, got {tuple(seen.shape)}")
        return seen.expand(piece)

    with torch.no_grad():
        bits = words.from_booleans(visible, shape, place)
        for axis in left_out:
            if _reads(fn, axis, shape, place):
                _warn_of_default(axis)
    return Stored(Extent(shape[:2], shape[2], shape[3], place), Forms(None, bits))


def _reads(fn: Callable[..., Tensor], axis: int, shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether the result for one query grows with b or h. It gets index 0 twice, as no other need be valid."""

    def attempt(copies: int) -> "Tensor | None":  # torch 2.9 cannot trace a union
        b, h, i, j = [torch.arange(length, device=device) for length in (*shape[:2], min(shape[2], 1), shape[3])]
        b, h = (b.repeat(copies), h) if axis == 0 else (b, h.repeat(copies))
        try:
            return fn(b[:, None, None, None], h[None, :, None, None], i[None, None, :, None], j[None, None, None])
        except Exception:  # the mask is already built, and a warning is no reason to lose it
            return None

    if (seen := attempt(2)) is None:  # as from `int(b)`, unless it is the single query that `fn` cannot take
        return attempt(1) is not None
    return seen.ndim >= 4 - axis and seen.shape[axis - 4] == 2


@torch_internals.assume_constant_result
def _warn_of_default(axis: int) -> None:
    index, name, each = (("b", "batch", "batch row"), ("h", "heads", "head"))[axis]
    warnings.warn(
        f"fn reads {index}, but {name}= is not given, so every {each} gets the mask of {index} = 0; "
        f"pass the number, or {name}=1 if that is meant",
        stacklevel=3,
    )


class _Blocks(Mask):
    def __init__(self, extent: Extent, whole: Forms) -> None:
        super().__init__(extent)
        self._whole = forms.for_keeping(whole)  # for the longest call

    def _build(self, site: Site) -> Forms:
        return forms.mapped(lambda bits: bits[..., : words.count(site.seq_q), :], self._whole)

    def _device(self) -> torch.device:
        return forms.device(self._whole)

    def _copy(self, device: torch.device, non_blocking: bool) -> Mask:
        copies = forms.mapped(lambda x: x.to(device, non_blocking=non_blocking), self._whole)
        return _Blocks(self._extent._replace(device=device), copies)


class _Prefix(Mask):
    def __init__(self, lengths: Tensor) -> None:
        super().__init__(Extent((*lengths.shape, 1), None, None, lengths.device), positional=True)
        self._lengths = lengths

    def _build(self, site: Site) -> Forms:
        key = torch.arange(site.seq_k, device=site.device)
        first_row = torch.where(key < self._lengths[..., None, None], 0, key - site.offset)
        return Forms(forms.pairs(key.new_zeros(()), first_row[..., None]), None)

    def _device(self) -> torch.device:
        return self._lengths.device

    def _copy(self, device: torch.device, non_blocking: bool) -> Mask:
        return _Prefix(self._lengths.to(device, non_blocking=non_blocking))

    def _drawing_length(self) -> int:
        first = self._lengths.flatten()[:1].clamp(0, _LONGEST_DRAWN_PREFIX)
        return max([super()._drawing_length(), *(2 * first).tolist()])


class _Neighborhood(Mask):
    def __init__(self, shape: tuple[int, ...], kernel: tuple[int, ...]) -> None:
        super().__init__(Extent((1, 1), math.prod(shape), math.prod(shape), None))
        self._shape, self._kernel = shape, kernel

    def _build(self, site: Site) -> Forms:
        if len(self._shape) == 1:
            key = torch.arange(self._shape[0], device=site.device)
            return Forms(forms.outside(*self._seen_from(0, key))[None, None], None)
        # The box is a product, so each axis is packed by itself and nothing but the result has Sq * Sk of anything.
        bits = self._axis_words(0, site)
        for axis in range(1, len(self._shape)):
            bits = (bits[:, :, None] & self._axis_words(axis, site)[:, None, :]).flatten(1)
        return Forms(None, bits[None, None])

    def _sample(self, site: Site, rows: Tensor, keys: Tensor) -> Tensor:
        """Without its bits, of which a large grid has more than any memory holds."""
        visible = torch.ones((), dtype=torch.bool, device=site.device)
        for axis in range(len(self._shape)):
            first, stop = self._seen_from(axis, self._coordinates(axis, keys))
            query = self._coordinates(axis, rows)[:, None]
            visible = visible & (first <= query) & (query < stop)
        return visible

    def _coordinates(self, axis: int, tokens: Tensor) -> Tensor:
        return tokens // math.prod(self._shape[axis + 1 :]) % self._shape[axis]

    def _seen_from(self, axis: int, key: Tensor) -> tuple[Tensor, Tensor]:
        """For key coordinates of an axis, the query coordinates first <= x < stop whose box holds each."""
        grid, box = self._shape[axis], self._kernel[axis]
        stop = key + box // 2 + 1
        return torch.where(key < box, 0, stop - box), torch.where(key >= grid - box, grid, stop)

    def _axis_words(self, axis: int, site: Site) -> Tensor:
        grid = self._shape[axis]
        first, stop = self._seen_from(axis, torch.arange(grid, device=site.device))
        query = self._coordinates(axis, torch.arange(site.seq_q, device=site.device))[:, None]
        return words.from_booleans(
            lambda rows: (first <= query[rows]) & (query[rows] < stop), (site.seq_q, grid), site.device
        )
