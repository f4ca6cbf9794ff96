"""What a call is, once its arguments are checked, and what a back end gives back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided.core import fp8
from undivided.core.axes import CANONICAL, Axes, canonical, canonical_entries
from undivided.core.fp8 import FP8


class Options(NamedTuple):
    """The part of a call that is neither a tensor nor a length. Hashable, and part of its `Spec`."""

    scale: float
    # The query at position p sees keys p - left <= j <= p + right. None is unbounded; causal is right == 0,
    # except under a `tree_mask`.
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    return_lse: bool = False
    needs_grad: bool = False  # `backward` may follow
    traced: bool = False  # run by the operator, which must be pure and cannot carry `Result.rng`
    heads_first: bool = False  # the output is contiguous as (batch, heads, seq, dim), and the caller wants that order
    axes: Axes = CANONICAL  # only a back end's `Plan` and its `size_refusals` meet any others
    tree_causal: bool = False  # causal under a `tree_mask`, where it compares slots and the window compares positions
    score: str | None = None  # a function of each score, in the form of `programs`
    return_max: bool = False
    index_block: int = 1  # keys for each entry of `indices`
    mask_key_block: int = 1  # keys for each word of `mask_bits`
    mask_query_block: int = 1  # its bits are alike in runs of so many queries, which only guides the choice of tiles
    sm_margin: int = 0  # SMs that persistent kernels leave free. A hint and no feature: any back end may pass it over


class Sizes(NamedTuple):
    """What may change between the calls of one `Spec`."""

    batch: int  # 1 for packed sequences
    seq_q: int
    heads: int
    kv_batch: int  # the pages, if there are any
    kv_rows: int  # their size
    kv_heads: int
    sequences: int
    seq_k: int  # the logical key slots, which masks and biases index


class Problem(NamedTuple):
    """One attention call. All tensors are on one device, and no size but the head counts and sizes is known to be > 0.

    q, k and v are (batch, seq, heads, dim) with any strides, once they are `canonical`. Packed sequences have batch 1
    and `cu_seqlens_*`; the "per sequence" tensors then have one entry for each of them. Integer tensors are contiguous
    int32, and their values are unchecked on a GPU.

    k and v have one dtype: that of q, or `FP8` under a 16-bit q. A call with FP8 or pages never needs a gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    # Unexpanded: each axis of (batch, heads, Sq, Sk) may be 1. With `batch_shape`, those axes replace the batch axis.
    bias: Tensor | None = None
    mask: Tensor | None = None
    # A `Mask` comes as one or both of the next two, never with `mask`. They are contiguous and never change, and have
    # one batch axis even with `batch_shape`. A key is visible if both agree.
    # int32 (batch|1, heads|1, Sk, n, 2): key j is hidden from the rows start <= i < end of each of its n >= 1 pairs.
    # Any values are valid.
    mask_intervals: Tensor | None = None
    # int64 (batch|1, heads|1, ceil(Sq / 64)|1, ceil(Sk / mask_key_block)|1): bit b of word [c, j // mask_key_block],
    # from the least significant, says that query 64 c + b sees key j. The bits past Sq are arbitrary.
    mask_bits: Tensor | None = None
    sinks: Tensor | None = None  # (heads,)
    alibi_slopes: Tensor | None = None  # (1 or sequences, heads)
    q_lengths: Tensor | None = None  # per sequence
    kv_lengths: Tensor | None = None  # per sequence, counted from key 0
    kv_starts: Tensor | None = None  # per sequence
    q_offsets: Tensor | None = None  # per sequence: p = i + q_offsets[b]
    cu_seqlens_q: Tensor | None = None  # (sequences + 1,); both are given or neither, except with `block_table`
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None  # an int64 scalar, given when dropout > 0
    # (sequences, most pages). With it, k and v are (pages, page size, kv heads, dim), key j of sequence b is slot
    # j % page size of page [b, j // page size], `kv_lengths` is given, and `cu_seqlens_k` is not.
    block_table: Tensor | None = None
    # Contiguous float32 (sequences|1, kv heads|1), and only for an FP8 tensor: real value = FP8 value * factor.
    descale_q: Tensor | None = None
    descale_k: Tensor | None = None
    descale_v: Tensor | None = None
    # Booleans with any strides: (batch|1, Sq, Sq), or for packed sequences (tokens, n >= 1), never with `q_lengths`.
    # Query i sees key Lk - Lq + t, for 0 <= t < Lq, only if entry t of its row exists and is True. Its depth is the
    # count of those, less one. For the window and ALiBi, depths replace i in p, and t in that key's position.
    tree_mask: Tensor | None = None
    # int32 or int64 with any strides: (batch, Sq, kv heads|1, n >= 1), or for packed sequences without the batch axis.
    # A query sees only the logical keys e * index_block <= j < (e + 1) * index_block of its entries e. Any values are
    # valid, and those that name a key are distinct within a row.
    indices: Tensor | None = None
    # Those of `Options.score`, if it has any: of any dtype, shape and strides, but not empty.
    score_tensors: tuple[Tensor, ...] | None = None
    # p = i + q_offset. None means p = i + Lk - Lq, unless there are `q_offsets`. Top-left alignment is 0.
    q_offset: int | None = None
    max_seqlen_q: int | None = None  # upper bounds on the lengths of packed sequences
    max_seqlen_k: int | None = None
    batch_shape: tuple[int, ...] | None = None  # the axes flattened into the batch, if `mask` or `bias` still has them

    @staticmethod
    def of(options: Options, tensors: Sequence[Any], numbers: Sequence[Any]) -> "Problem":
        """The inverse of `tensors` and `numbers`."""
        return Problem._make((*tensors[:3], options, *tensors[3:_COUNT], tuple(tensors[_COUNT:]) or None, *numbers))

    def tensors(self) -> tuple[Any, ...]:
        """The fields named in `TENSORS` and then the score's tensors, flat, as autograd and the operators need them."""
        return self[:3] + self[4 : _COUNT + 1] + (self.score_tensors or ())

    def named_tensors(self) -> dict[str, Any]:
        return dict(zip(tensor_names(len(self.score_tensors or ())), self.tensors(), strict=True))

    def with_tensors(self, named: dict[str, Any]) -> "Problem":
        return Problem.of(self.options, list((self.named_tensors() | named).values()), self.numbers())

    def numbers(self) -> tuple[Any, ...]:
        """Those named in `NUMBERS`."""
        return self[-len(NUMBERS) :]

    def canonical(self) -> "Problem":
        axes = self.options.axes
        if axes == CANONICAL:
            return self
        q, k, v = canonical(self.q, axes.q), canonical(self.k, axes.kv), canonical(self.v, axes.kv)
        return self._replace(q=q, k=k, v=v, options=self.options._replace(axes=CANONICAL))

    def sizes(self) -> Sizes:
        axes, offsets, table = self.options.axes, self.cu_seqlens_q, self.block_table
        batch, seq_q, heads, _ = canonical_entries(self.q.shape, axes.q)
        kv_batch, kv_rows, kv_heads, _ = canonical_entries(self.k.shape, axes.kv)
        sequences = batch if offsets is None else offsets.shape[0] - 1
        seq_k = kv_rows if table is None else table.shape[1] * kv_rows
        return Sizes(batch, seq_q, heads, kv_batch, kv_rows, kv_heads, sequences, seq_k)

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    # What Dynamo meets is a method, because torch 2.9 cannot trace a property of a named tuple.
    def differentiable(self) -> bool:
        return self.block_table is None and self.k.dtype is not FP8

    def seq_k(self) -> int:
        return self.sizes().seq_k

    def most_keys(self) -> int:
        """That one query can see."""
        if self.indices is None:
            return self.seq_k()
        return min(self.indices.shape[-1] * self.options.index_block, self.seq_k())

    @property
    def out_dtype(self) -> torch.dtype:
        return fp8.out_dtype(self.q.dtype)

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def new_out(self) -> Tensor:
        """An uninitialised (batch, Sq, heads, V's dim) output that is contiguous in the caller's layout."""
        q = self.q
        batch, seq, heads, _ = q.shape
        dim = self.v.shape[3]
        if self.options.heads_first:
            strides = heads * seq * dim, dim, seq * dim, 1
            return q.new_empty_strided((batch, seq, heads, dim), strides, dtype=self.out_dtype)
        if q.dtype is FP8:
            return q.new_empty(batch, seq, heads, dim, dtype=self.out_dtype)
        return q.new_empty(batch, seq, heads, dim)  # naming the dtype would slow every call

    def new_lse(self) -> Tensor:
        batch, seq, heads, _ = self.q.shape
        return self.q.new_empty((batch, heads, seq), dtype=self.lse_dtype)


NUMBERS = Problem._fields[Problem._fields.index("q_offset") :]
TENSORS = tuple(name for name in Problem._fields if name not in ("options", "score_tensors", *NUMBERS))
_COUNT = len(TENSORS)
# The fields of Problem and Append that back ends may take to be contiguous.
_CONTIGUOUS = frozenset((
    "mask_intervals", "mask_bits", "q_lengths", "kv_lengths", "kv_starts", "q_offsets", "cu_seqlens_q", "cu_seqlens_k",
    "block_table", "descale_q", "descale_k", "descale_v", "starts",
))  # fmt: skip


def score_names(count: int) -> tuple[str, ...]:
    """Of the score's tensors, wherever each tensor needs one."""
    return tuple([f"score_{index}" for index in range(count)])


def tensor_names(count: int) -> tuple[str, ...]:
    """Of `Problem.tensors`, for a score with so many."""
    return *TENSORS, *score_names(count)


def as_promised(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """An operator's arguments, contiguous where promised: tracing drops a `contiguous()` that had nothing to do."""
    return [
        value.contiguous() if value is not None and name in _CONTIGUOUS else value
        for name, value in zip(names, values, strict=False)
    ]


class Result(NamedTuple):
    """What `forward` returns, and `backward` of the same back end gets back."""

    out: Tensor  # (batch, Sq, heads, V's dim), in the order of the problem's axes
    # (batch, heads, Sq); may be None unless `return_lse` or `needs_grad`. Padding gets the sink, or -inf.
    lse: Tensor | None
    # Contiguous (batch, heads, Sq, 2) in the LSE's dtype, for a back end that needs more than the rounded LSE to
    # rebuild the probabilities: a row's maximum and the log of its sum, kept apart, in that back end's own units.
    # Under `return_max` it is given, with a third entry: each row's largest visible score, or -inf.
    stats: Tensor | None = None
    rng: tuple[Tensor, ...] = ()  # the generator state of a borrowed kernel's dropout


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input. Those after `v` are None where that is absent or frozen."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    score: tuple[Tensor | None, ...] = ()  # one for each of the score's tensors

    @staticmethod
    def names(count: int) -> tuple[str, ...]:
        """Of `flat`, for a score with so many tensors."""
        return *Gradients._fields[:-1], *score_names(count)

    @staticmethod
    def of(named: dict[str, Any], count: int) -> "Gradients":
        q, k, v, bias, sinks, *score = (named.get(name) for name in Gradients.names(count))
        return Gradients(q, k, v, bias, sinks, tuple(score))  # type: ignore[arg-type]

    def flat(self) -> tuple[Tensor | None, ...]:
        return self[:5] + self.score


class Append(NamedTuple):
    """Tokens to write into a cache. On a GPU the integers are unchecked, and a token with no valid slot is dropped."""

    k_cache: Tensor  # (batch, capacity, kv heads, dim) or (pages, page size, kv heads, dim), with any strides
    v_cache: Tensor  # may be a view of `k_cache`, which then wins
    # (sequences, new tokens, kv heads, dim), in the cache's dtype unless that is FP8. Until the job is `canonical`, one
    # new token for each may come without that axis.
    k: Tensor
    v: Tensor
    starts: Tensor  # contiguous (sequences,): where each sequence's first new token goes; int32 unless `by_slot`
    block_table: Tensor | None  # these three are as in `Problem`
    descale_k: Tensor | None
    descale_v: Tensor | None
    by_slot: bool  # `starts` counts through the whole cache, as page * page size + slot

    def canonical(self) -> "Append":
        return self if self.k.ndim == 4 else self._replace(k=self.k.unsqueeze(1), v=self.v.unsqueeze(1))

    @property
    def capacity(self) -> int:
        """The bound on `starts`."""
        count, size = self.k_cache.shape[:2]
        return size * (count if self.by_slot else 1 if self.block_table is None else self.block_table.shape[1])


class Rotation(NamedTuple):
    """A rotary embedding of a call's queries and of the keys that it appends. Positions are clamped to the tables."""

    cos: Tensor  # (positions, pairs), for the first 2 * pairs channels
    sin: Tensor
    starts: Tensor  # (sequences,) int32 or int64 with any stride: the position of each one's first query and new key
    interleaved: bool  # pair i is channels 2i and 2i + 1, and otherwise i and i + pairs
    advance_queries: bool  # otherwise all of a sequence's queries take its first position
