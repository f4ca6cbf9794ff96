"""What the operators count in `FlopCounterMode`, by PyTorch's rule for its own attention.

That counts the products over every pair of a query and a key in a sequence, whatever is masked. Under
`indices`, a query has at most the keys that its list has room for.
"""

from typing import Any

import torch
from torch import Tensor

from undivided.core import torch_internals
from undivided.core.problem import Problem
from undivided.ops import operators, schema  # noqa: F401  (the operators must exist)


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    ours = torch.ops.undivided
    register_flop_formula([ours.attention, ours.attention_extended], get_raw=True)(_forward)
    register_flop_formula([ours.attention_backward, ours.attention_backward_extended], get_raw=True)(_backward)


def _forward(*args: Any, **_: Any) -> int:
    """S and O."""
    return _flops(args, of_dim=1, of_dim_v=1)


def _backward(*args: Any, **_: Any) -> int:
    """S, dQ and dK, and dP and dV."""
    return _flops(args, of_dim=3, of_dim_v=2)


def _flops(args: tuple[Any, ...], of_dim: int, of_dim_v: int) -> int:
    """For so many products over each of the two head sizes."""
    tensors, settings = schema.parse(args)
    problem = settings.problem(tensors)
    _, _, heads, dim = problem.q.shape
    pairs = _pairs(problem) if torch_internals.has_values(problem.q) else _most_pairs(problem)
    return 2 * heads * pairs * (of_dim * dim + of_dim_v * problem.v.shape[3])


def _pairs(problem: Problem) -> int:
    sizes = problem.sizes()
    queries = _lengths(sizes.sequences, sizes.seq_q, problem.cu_seqlens_q, problem.q_lengths)
    keys = _lengths(sizes.sequences, sizes.seq_k, problem.cu_seqlens_k, problem.kv_lengths)
    starts = [0] * sizes.sequences if problem.kv_starts is None else problem.kv_starts.tolist()
    most = problem.most_keys()
    seen = (min(max(stop - start, 0), most) for start, stop in zip(starts, keys, strict=True))
    return sum(rows * columns for rows, columns in zip(queries, seen, strict=True))


def _lengths(sequences: int, room: int, offsets: Tensor | None, given: Tensor | None) -> list[int]:
    if given is not None:
        return given.clamp(0, room).tolist()
    return [room] * sequences if offsets is None else offsets.diff().tolist()


def _most_pairs(problem: Problem) -> int:
    """Every sequence is taken to be as long as it may be."""
    sizes = problem.sizes()
    queries = sizes.batch * sizes.seq_q if problem.max_seqlen_q is None else sizes.sequences * problem.max_seqlen_q
    most = problem.most_keys()
    return queries * (most if problem.max_seqlen_k is None else min(problem.max_seqlen_k, most))
