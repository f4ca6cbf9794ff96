"""Runs packed, padded or paged sequences as a few dense batches, each of like lengths. It reads the lengths.

A call for each sequence would cost far more than a short sequence does.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided.backends.blockwise.rows import Rows, from_pages
from undivided.core import pages, trees
from undivided.core.problem import Gradients, Problem, Result

# These count the elements of q and k. The copies of a batch stay in the cache, and shared pages cannot multiply.
_MOST_IN_A_BATCH = 2**20
_MOST_TO_PAD = 2**16  # padding more would cost more than a call of their own
_MOST_TO_GATHER = 2**23  # of one sequence, for a back end that can read pages tile by tile
_SHORTEST_PADDED = 16
_PASSED_ON = ("sinks", "alibi_slopes", "seed", "descale_q", "descale_k", "descale_v", "score_tensors")


class Group(NamedTuple):
    problem: Problem  # dense, unless it keeps its pages. What `_PASSED_ON` names is still that of all sequences
    sequences: list[int]
    first_key: int  # the number that the problem's key 0 has in each sequence
    queries: Rows
    keys: Rows | None  # None for pages


class _Box(NamedTuple):
    """What the sequences of a batch have in common."""

    queries: int
    keys: range
    position: int | None  # of query 0, unless it makes no difference


class _Members(NamedTuple):
    """The sequences of a box, and how much of it each one fills."""

    sequences: list[int]
    queries: list[int]
    keys: list[int]


def is_ragged(problem: Problem) -> bool:
    tensors = problem.cu_seqlens_q, problem.q_lengths, problem.kv_lengths, problem.kv_starts, problem.q_offsets
    return any(x is not None for x in tensors)


def forward(problem: Problem, run: Callable[[Group], Result], *, has_stats: bool, reads_pages: bool) -> Result:
    """For a problem without a mask or a bias. The results start as those of queries that see no key."""
    boxes, options = _boxes(problem), problem.options
    out, lse = _cleared(problem.new_out(), _count(boxes)[0]), None
    if has_stats or options.return_lse or options.needs_grad:
        lse = problem.new_lse()
        lse[:] = -math.inf if problem.sinks is None else problem.sinks.detach()[:, None]
    stats = lse.new_full((*lse.shape, 2 + options.return_max), -math.inf) if has_stats and lse is not None else None
    whole = _by_rows(Result(out, lse, stats))
    for group in _groups(problem, boxes, reads_pages):
        for x, part in zip(whole, _by_rows(run(group)), strict=True):
            if x is not None:
                group.queries.put(x, part)
    return Result(out, lse, stats)


def backward(
    problem: Problem,
    result: Result,
    d_out: Tensor,
    d_lse: Tensor | None,
    run: Callable[[Group, Result, Tensor, Tensor | None], Gradients],
) -> Gradients:
    """The gradient of the sinks is left to the caller, since queries outside every group have a share in it."""
    boxes, whole = _boxes(problem), _by_rows(result)
    all_queries, all_keys = _count(boxes)
    d_q = _cleared(torch.empty_like(problem.q), all_queries)
    d_k, d_v = (_cleared(torch.empty_like(x), all_keys) for x in (problem.k, problem.v))
    for group in _groups(problem, boxes):
        queries, keys = group.queries, group.keys
        assert keys is not None
        saved = Result(*_by_rows([None if x is None else queries.take(x) for x in whole]))
        part = run(group, saved, queries.take(d_out), None if d_lse is None else queries.take(d_lse.mT).mT)
        queries.put(d_q, part.q)
        keys.put(d_k, part.k)
        keys.put(d_v, part.v)
    return Gradients(d_q, d_k, d_v)


def _by_rows(result: Sequence[Any]) -> list[Any]:
    """The output, the LSE and the stats with the queries on axis 1, or back."""
    return [result[0], *(None if x is None else x.transpose(1, 2) for x in result[1:3])]


def _count(boxes: dict[_Box, _Members]) -> tuple[int, int]:
    """The queries and the keys that the groups will write."""
    queries = sum(box.queries * len(members.sequences) for box, members in boxes.items())
    return queries, sum(len(box.keys) * len(members.sequences) for box, members in boxes.items())


def _cleared(x: Tensor, written: int) -> Tensor:
    return x if written == x.shape[0] * x.shape[1] else x.zero_()


def _boxes(problem: Problem) -> dict[_Box, _Members]:
    """Sequences without a query that sees a key are in none. Bad lengths are clamped."""
    sizes, options = problem.sizes(), problem.options
    left, right = (math.inf if side is None else side for side in (options.left, options.right))
    lengths_q = _lengths(sizes.sequences, sizes.seq_q, problem.cu_seqlens_q, problem.q_lengths)
    lengths_k = _lengths(sizes.sequences, sizes.seq_k, problem.cu_seqlens_k, problem.kv_lengths)
    starts = itertools.repeat(0) if problem.kv_starts is None else problem.kv_starts.tolist()
    has_tree = problem.tree_mask is not None
    if has_tree:  # its nodes are the last keys, so a box keeps those and is never padded
        left = right = math.inf
        starts = starts if problem.block_table is None else pages.reach(problem)[0].tolist()
    offsets = itertools.repeat(problem.q_offset) if problem.q_offsets is None else problem.q_offsets.tolist()
    alike: dict[tuple[int, int, int, int | None], list[int]] = {}
    for sequence, kind in enumerate(zip(lengths_q, lengths_k, starts, offsets, strict=False)):
        alike.setdefault(kind, []).append(sequence)

    # What follows a packed sequence is another one. And padding changes the order of the sums.
    may_pad = len(alike) > 2 and problem.cu_seqlens_k is None and not options.deterministic and not has_tree
    reads_positions = problem.alibi_slopes is not None or options.score is not None or has_tree
    boxes: dict[_Box, _Members] = {}
    for (queries, length, start, offset), sequences in alike.items():
        position = length - queries if offset is None else offset
        keys = range(int(max(start, 0, position - left)), int(min(length, position + queries + right)))
        if queries <= 0 or not keys:
            continue
        sees_all = position + queries - 1 - left <= keys.start and keys[-1] <= position + right
        box = _Box(queries, keys, None if sees_all and not reads_positions else position)
        if may_pad:
            rows = queries if problem.packed else _padded(queries, sizes.seq_q)
            padded = _Box(rows, range(keys.start, _padded(keys.stop, sizes.seq_k)), box.position)
            box = padded if len(sequences) * _elements(problem, padded) <= _MOST_TO_PAD else box
        members = boxes.setdefault(box, _Members([], [], []))
        members.sequences.extend(sequences)
        members.queries.extend([queries] * len(sequences))
        members.keys.extend([len(keys)] * len(sequences))
    return boxes


def _lengths(count: int, size: int, offsets: Tensor | None, limits: Tensor | None) -> list[int]:
    if offsets is None:
        return [size] * count if limits is None else limits.clamp(max=size).tolist()
    lengths = offsets.clamp(0, size).diff()
    return (lengths if limits is None else lengths.minimum(limits)).tolist()


def _padded(length: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), _SHORTEST_PADDED), most)


def _elements(problem: Problem, box: _Box) -> int:
    _, _, heads, dim = problem.q.shape
    return (box.queries * heads + len(box.keys) * problem.k.shape[2]) * dim


def _groups(problem: Problem, boxes: dict[_Box, _Members], reads_pages: bool = False) -> Iterator[Group]:
    q, k, v, options = problem[:4]
    q_origins, k_origins = (
        None if offsets is None else offsets.clamp(0, x.shape[1]).tolist()
        for offsets, x in ((problem.cu_seqlens_q, q), (problem.cu_seqlens_k, k))
    )
    table = None if problem.block_table is None else problem.block_table.clamp(0, len(k) - 1)
    windowed = options._replace(heads_first=False)
    unbounded = windowed._replace(left=None, right=None)
    kept = {name: getattr(problem, name) for name in _PASSED_ON}
    for box, members in boxes.items():
        own_options = unbounded if box.position is None else windowed
        step = max(_MOST_IN_A_BATCH // _elements(problem, box), 1)
        for at in range(0, len(members.sequences), step):
            sequences, lengths_q, lengths_k = (each[at : at + step] for each in members)
            queries, keys = Rows(sequences, range(box.queries), q_origins), None
            if problem.tree_mask is not None:
                tree = trees.rows(problem)[..., : box.queries]
                kept["tree_mask"] = queries.take(tree) if problem.packed or len(tree) > 1 else tree
            if table is None:
                keys = Rows(sequences, box.keys, k_origins)
                own_k, own_v = keys.take(k), keys.take(v)
            elif reads_pages and _elements(problem, box) > _MOST_TO_GATHER:
                start, stop = table.new_tensor([[box.keys.start], [box.keys.stop]])
                paged = {"block_table": table[sequences], "kv_starts": start, "kv_lengths": stop}
                part = Problem(queries.take(q), k, v, own_options, q_offset=box.position or 0, **kept | paged)
                yield Group(part, sequences, 0, queries, None)
                continue
            else:
                own_k, own_v = from_pages(k, v, table, sequences, box.keys)
            part = Problem(
                queries.take(q),
                own_k,
                own_v,
                own_options,
                q_lengths=_unless_full(lengths_q, box.queries),
                kv_lengths=_unless_full(lengths_k, len(box.keys)),
                q_offset=0 if box.position is None else box.position - box.keys.start,
                **kept,
            )
            yield Group(part, sequences, box.keys.start, queries, keys)


def _unless_full(lengths: list[int], size: int) -> Tensor | None:
    return None if min(lengths) == size else torch.tensor(lengths, dtype=torch.int32, device="cpu")
