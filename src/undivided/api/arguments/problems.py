"""Turns the arguments of a dense or a packed call into a Problem."""

from typing import Any

import torch
from torch import Tensor

from undivided.api.arguments.shared import Shared, with_options
from undivided.api.arguments.tensors import int32, per_score, per_sequence, table, tree
from undivided.core import checks
from undivided.core.axes import CANONICAL, Axes, canonical_entries
from undivided.core.checks import INTEGERS
from undivided.core.problem import Problem
from undivided.masks.mask import Mask, attach

_PACKED, _PAGED = Axes("thd", "thd", "thd"), Axes("thd", "bshd", "thd")
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shared: Shared,
    axes: Axes = CANONICAL,
    heads_first: bool = False,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    kv_starts: Tensor | None = None,
    mask: Tensor | Mask | None = None,
    bias: Tensor | None = None,
) -> Problem:
    """Several batch axes are flattened into one."""
    q, k, v = _qkv(q, k, v)
    rank = q.ndim
    if rank < 4 or k.ndim != rank or v.ndim != rank:
        names = "heads, seq" if axes.q == "bhsd" else "seq, heads"
        raise ValueError(
            f"q, k and v must each have shape (batch..., {names}, dim), got {checks.shapes(q, k, v)}; "
            "attention_varlen takes packed (tokens, heads, dim)"
        )
    batch = tuple(q.shape)[:-3]
    if rank > 4:
        if k.shape[:-3] != batch or v.shape[:-3] != batch:
            raise ValueError(f"q, k and v must have the same batch axes, got {checks.shapes(q, k, v)}")
        q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)
    of_q, of_k = canonical_entries(q.shape, axes.q), canonical_entries(k.shape, axes.kv)
    checks.qkv_sizes(of_q, of_k, canonical_entries(v.shape, axes.kv))

    fields = {}
    if q_lengths is not None:
        fields["q_lengths"] = per_sequence("q_lengths", q_lengths, batch, q.device)
    if kv_lengths is not None:
        fields["kv_lengths"] = per_sequence("kv_lengths", kv_lengths, batch, q.device)
    if kv_starts is not None:
        fields["kv_starts"] = per_sequence("kv_starts", kv_starts, batch, q.device)
    if mask is not None or bias is not None:
        fields |= per_score(mask, bias, (*batch, of_q[2], of_q[1], of_k[1]), q.device)
    problem = with_options(shared, q, k, v, axes, heads_first, batch, fields)
    return attach(mask, problem, batch) if isinstance(mask, Mask) else problem


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    kv_lengths: Tensor | None,
    kv_starts: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    tree_mask: Tensor | None,
    shared: Shared,
) -> Problem:
    if block_table is None:
        q, k, v = _qkv(q, k, v)
        if q.ndim != 3 or k.ndim != 3 or v.ndim != 3:
            raise ValueError(f"q, k and v must each have shape (tokens, heads, dim), got {checks.shapes(q, k, v)}")
        axes, of_k, of_v = _PACKED, (1, *k.shape), (1, *v.shape)
    else:
        q = query_of_cache(q, k, v, ("q", "k", "v"))
        if q.ndim != 3 or k.ndim != 4 or v.ndim != 4:
            raise ValueError(
                "with block_table, q must have shape (tokens, heads, dim) and k and v each "
                f"(pages, page size, kv heads, dim), got {checks.shapes(q, k, v)}"
            )
        if kv_lengths is None or cu_seqlens_k is not None:
            got = "no kv_lengths" if cu_seqlens_k is None else "cu_seqlens_k"
            raise ValueError(f"block_table goes with kv_lengths in place of cu_seqlens_k, got {got}")
        axes, of_k, of_v = _PAGED, tuple(k.shape), tuple(v.shape)
    checks.qkv_sizes((1, *q.shape), of_k, of_v, paged=block_table is not None)

    device = q.device
    cu_q = checks.tensor("cu_seqlens_q", cu_seqlens_q, INTEGERS, device)
    if cu_q.ndim != 1 or cu_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(cu_q.shape)}")
    cu_q = cu_k = int32(cu_q)
    if cu_seqlens_k is not None:
        cu_k = int32(checks.tensor("cu_seqlens_k", cu_seqlens_k, INTEGERS, device))
        checks.shape("cu_seqlens_k", cu_k, "(sequences + 1,)", cu_q.shape)

    batch, seq_k = (cu_q.shape[0] - 1,), of_k[1]
    fields: dict[str, Any] = {"cu_seqlens_q": cu_q}
    if block_table is None:
        fields["cu_seqlens_k"] = cu_k
    else:
        fields["block_table"] = table(block_table, batch[0], device)
        seq_k = seq_k * block_table.shape[1]
    if kv_lengths is not None:
        fields["kv_lengths"] = per_sequence("kv_lengths", kv_lengths, batch, device)
    if kv_starts is not None:
        fields["kv_starts"] = per_sequence("kv_starts", kv_starts, batch, device)
    if tree_mask is not None:
        fields["tree_mask"] = tree(tree_mask, q)
    if max_seqlen_q is not None:
        fields["max_seqlen_q"] = _bound("max_seqlen_q", max_seqlen_q, q.shape[0])
    if max_seqlen_k is not None:
        fields["max_seqlen_k"] = _bound("max_seqlen_k", max_seqlen_k, seq_k)
    elif max_seqlen_q is not None and cu_seqlens_k is None and block_table is None:
        fields["max_seqlen_k"] = fields["max_seqlen_q"]
    return with_options(shared, q, k, v, axes, False, batch, fields)


def _bound(name: str, value: object, tokens: int) -> int:
    if type(value) is not int and isinstance(value, Tensor):
        raise TypeError(f"{name} must be an integer, got Tensor; it is optional and can be left out")
    # A traced bound may come from `.item()`, and then cannot be branched on.
    bound = checks.integer(name, value, None if torch.compiler.is_compiling() else 0)
    if isinstance(bound, int) and isinstance(tokens, int):  # torch 2.9 cannot trace `sym_max` of constants
        return min(max(bound, 0), tokens)
    return torch.sym_min(torch.sym_max(bound, 0), tokens)


def _qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.plain_tensors(("q", "k", "v"), q, k, v)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (t.to(dtype) if t.dtype in _AUTOCAST else t for t in (q, k, v))
    checks.qkv_types(q, k, v)
    return q, k, v


def query_of_cache(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, ...]) -> Tensor:
    """As `_qkv`, but autocast must not copy a cache, so q follows the cache instead."""
    checks.plain_tensors(names, q, k, v)
    if (dtype := autocast_dtype(q)) is not None and q.dtype in _AUTOCAST:
        q = q.to(k.dtype if k.dtype in _AUTOCAST else dtype)
    checks.qkv_types(q, k, v)
    return q


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None
