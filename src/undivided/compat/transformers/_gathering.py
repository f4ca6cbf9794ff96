"""Whether gathering each query's chosen keys is faster than masking the others. Nothing here reads from the device."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import dispatch
from undivided.core import devices

# An H100's rates, in bytes and operations a picosecond. Only their ratios count, which are similar on other cards.
_BANDWIDTH, _GATHERED_RATE, _DENSE_RATE = 3, 400, 500
_BACKWARD_BYTES, _BACKWARD_OPERATIONS = 3.5, 2.5  # times the forward's
_MARGIN = 2  # under a causal model's mask, the kernels skip up to half of the pairs
# On a CPU, how many keys there must be for each chosen one: so many for each query, up to a limit. Gathering broke even
# at 2 to 8 with one query, and at 13 to 129 with 128.
_CPU_KEYS_A_QUERY, _CPU_MOST_KEYS = 8, 128


class Work(NamedTuple):
    """The sizes of one sequence's attention."""

    queries: int
    keys: int
    chosen: int  # for each query, and at most `keys`
    heads: int
    kv_heads: int
    mask_heads: int
    channels: int  # of K and V together
    itemsize: int
    needs_grad: bool


def pays(q: Tensor, k: Tensor, v: Tensor, shared: Shared, chosen: int, mask_heads: int) -> bool:
    """q, k and v are (batch, heads, seq, dim)."""
    (_, heads, seq_q, dim), (_, kv_heads, seq_k, dim_v) = q.shape, v.shape
    dtype = q.dtype if q.dtype is torch.float64 else problems.autocast_dtype(q) or q.dtype
    learns = q.requires_grad or k.requires_grad or v.requires_grad
    needs_grad = torch.is_grad_enabled() and (learns or (shared.sinks is not None and shared.sinks.requires_grad))
    work = Work(seq_q, seq_k, chosen, heads, kv_heads, mask_heads, dim + dim_v, dtype.itemsize, needs_grad)
    if not (wins_on_cpu(work) if q.is_cpu else wins_on_gpu(work)):
        return False
    dropout = 0.5 if shared.dropout else 0.0  # a constant, also for a tracer
    options = dropout, shared.softcap is not None, shared.sinks is not None, needs_grad
    deterministic = bool(shared.deterministic) or torch.are_deterministic_algorithms_enabled()
    sizes = operator.index(dim), operator.index(dim_v)  # which makes a tracer fix them
    return _has_kernels(dispatch.candidates(None), q.device, dtype, *sizes, *options, deterministic)


def wins_on_gpu(work: Work) -> bool:
    """Each way takes the longer of its time in memory and its time in the tensor cores."""
    row_bytes = work.kv_heads * work.channels * work.itemsize
    pair_operations = 2 * work.heads * work.channels * (1 + _BACKWARD_OPERATIONS * work.needs_grad)
    passes = 1 + _BACKWARD_BYTES * work.needs_grad
    for_chosen_pair = max(passes * row_bytes / _BANDWIDTH, pair_operations / _GATHERED_RATE)
    dense_bytes = passes * (row_bytes + work.mask_heads * work.queries)
    for_key = max(dense_bytes / _BANDWIDTH, work.queries * pair_operations / _DENSE_RATE)
    return _MARGIN * work.queries * work.chosen * for_chosen_pair < work.keys * for_key


def wins_on_cpu(work: Work) -> bool:
    return work.chosen * min(_CPU_KEYS_A_QUERY * work.queries, _CPU_MOST_KEYS) <= work.keys


@torch.compiler.assume_constant_result
def _has_kernels(names: str, device: torch.device, *kind: object) -> bool:
    backend = _backend(names, devices.describe(device), device, *kind)
    return backend == "blockwise" if device.type == "cpu" else backend not in (None, "blockwise", "math")


@functools.lru_cache(256)
def _backend(
    names: str,
    _gpu: devices.Gpu | None,  # part of the key, as the meta device may stand for any card
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    dim_v: int,
    dropout: float,
    has_softcap: bool,
    has_sinks: bool,
    needs_grad: bool,
    deterministic: bool,
) -> str | None:
    """The one that would run such a call with `indices`."""
    q, k, v = (torch.empty(1, 1, 1, size, device=device, dtype=dtype) for size in (dim, dim, dim_v))
    shared = Shared(
        softcap=1.0 if has_softcap else None,
        sinks=q.new_empty(1) if has_sinks else None,
        deterministic=deterministic,
        indices=q.new_empty(1, 1, 1, 1, dtype=torch.int32),
    )
    problem = problems.dense(q, k, v, shared)
    options = problem.options._replace(needs_grad=needs_grad, dropout=dropout)
    return dispatch.explain(problem._replace(options=options), names, stop_at_choice=True).backend
