"""Turns the arguments of a call on a KV cache into a Problem and an Append."""

import torch
from torch import Tensor

from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared, factors, with_options
from undivided.api.arguments.tensors import per_score, per_sequence, table, tree
from undivided.core import checks
from undivided.core.axes import CANONICAL
from undivided.core.checks import FLOATS, INPUTS, INTEGERS
from undivided.core.fp8 import FP8
from undivided.core.problem import Append, Problem, Rotation
from undivided.masks.mask import Mask, attach

_NAMES = ("q", "k_cache", "v_cache")


def cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    block_table: Tensor | None,
    kv_starts: Tensor | None,
    mask: Tensor | Mask | None,
    bias: Tensor | None,
    tree_mask: Tensor | None,
    shared: Shared,
) -> tuple[Problem, Append | None]:
    """The problem's `kv_lengths` are still those before the append."""
    q = problems.query_of_cache(q, k_cache, v_cache, _NAMES)
    if q.ndim != 4 or k_cache.ndim != 4 or v_cache.ndim != 4:
        axes = "batch, capacity" if block_table is None else "pages, page size"
        raise ValueError(
            f"q must have shape (batch, Sq, heads, dim) and each cache ({axes}, kv heads, dim), "
            f"got {checks.shapes(q, k_cache, v_cache)}"
        )
    checks.qkv_sizes(q.shape, k_cache.shape, v_cache.shape, paged=block_table is not None)

    batch, device, seq_k = (q.shape[0],), q.device, k_cache.shape[1]
    lengths = per_sequence("cache_lengths", cache_lengths, batch, device)
    tensors = {"kv_lengths": lengths}
    if kv_starts is not None:
        tensors["kv_starts"] = per_sequence("kv_starts", kv_starts, batch, device)
    if block_table is not None:
        tensors["block_table"] = block_table = table(block_table, batch[0], device)
        seq_k = seq_k * block_table.shape[1]
    if tree_mask is not None:
        tensors["tree_mask"] = tree(tree_mask, q)
    if mask is not None or bias is not None:
        tensors |= per_score(mask, bias, (*batch, q.shape[2], q.shape[1], seq_k), device)
    problem = with_options(shared, q, k_cache, v_cache, CANONICAL, False, batch, tensors)

    job = None
    if k is not None or v is not None:
        k, v = _new_tokens(k_cache, v_cache, k, v, "batch, new tokens", batch)
        job = Append(k_cache, v_cache, k, v, lengths, block_table, problem.descale_k, problem.descale_v, False)
        if problem.options.needs_grad and not torch.compiler.is_compiling():
            _check_savable(problem)
    if isinstance(mask, Mask):
        after = problem if job is None else problem._replace(kv_lengths=lengths + job.k.shape[1])
        problem = attach(mask, after, batch)._replace(kv_lengths=lengths)
    return problem, job


def slotted(k_cache: Tensor, v_cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, descale: object) -> Append:
    checks.tensor("k_cache", k_cache, INPUTS)
    checks.tensor("v_cache", v_cache, (k_cache.dtype,), k_cache.device)
    if k_cache.ndim != 4 or v_cache.ndim != 4 or k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            "k_cache and v_cache must each have shape (pages, page size, kv heads, dim) and differ in dim at most, "
            f"got {tuple(k_cache.shape)} and {tuple(v_cache.shape)}"
        )
    if checks.tensor("slots", slots, INTEGERS, k_cache.device).ndim != 1:
        raise ValueError(f"slots must have shape (tokens,), got {tuple(slots.shape)}")
    tokens = (slots.shape[0],)
    k, v = _new_tokens(k_cache, v_cache, k, v, "tokens", tokens)
    given = {} if descale is None else factors(descale, None, k_cache, v_cache, tokens, k_cache.shape[2], "tokens")
    descale_k, descale_v = given.get("descale_k"), given.get("descale_v")
    return Append(k_cache, v_cache, k, v, slots.contiguous(), None, descale_k, descale_v, True)


def check_rotation(rotation: Rotation, q: Tensor) -> None:
    """For a q that has passed its checks."""
    (batch, _, _, dim), device = q.shape, q.device
    shape = checks.tensor("cos", rotation.cos, INPUTS, device).shape
    if checks.tensor("sin", rotation.sin, INPUTS, device).shape != shape or len(shape) != 2 or 2 * shape[1] > dim:
        raise ValueError(
            f"cos and sin must each have shape (positions, at most {dim // 2}), "
            f"got {tuple(shape)} and {tuple(rotation.sin.shape)}"
        )
    if checks.tensor("starts", rotation.starts, INTEGERS, device).shape != (batch,):
        checks.shape("starts", rotation.starts, "(batch,)", (batch,))


def _check_savable(problem: Problem) -> None:
    """Autograd would refuse these too, but only after the append. That replaces the lengths."""
    names = {"k": "k_cache", "v": "v_cache", "q_offsets": "q_offset"}
    for field, x in problem._replace(kv_lengths=None).named_tensors().items():
        if isinstance(x, Tensor) and x.is_inference():
            raise ValueError(
                f"{names.get(field, field)} was made in inference mode, so it cannot be kept for the gradient that an "
                "input requires; use torch.no_grad(), or clone it"
            )


def _new_tokens(
    k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, axes: str, first: tuple[int]
) -> tuple[Tensor, Tensor]:
    """`axes` names those before the heads, and `first` has the size of the first."""
    if k is None or v is None:
        raise ValueError(f"k and v must be given together, got no {'k' if k is None else 'v'}")
    dtype, device = k_cache.dtype, k_cache.device
    if dtype is not FP8 and problems.autocast_dtype(k_cache) is not None:
        k, v = checks.tensor("k", k, FLOATS).to(dtype), checks.tensor("v", v, FLOATS).to(dtype)
    checks.tensor("k", k, INPUTS if dtype is FP8 else (dtype,), device)
    checks.tensor("v", v, (k.dtype,), device)
    if k.ndim != axes.count(",") + 3:
        raise ValueError(f"k must have shape ({axes}, kv heads, dim), got {tuple(k.shape)}")
    leading = *first, *k.shape[1:-2]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        sizes = tuple(cache.shape)
        checks.shape(name, new, f"({axes}, kv heads, dim)", (*leading, *sizes[2:]))
        if 0 in cache.stride() and any(
            step == 0 and size > 1 for step, size in zip(cache.stride(), sizes, strict=True)
        ):
            raise ValueError(f"{name}_cache must not be expanded if it is written to, got strides {cache.stride()}")
        if (new.requires_grad or cache.requires_grad) and torch.is_grad_enabled():
            raise ValueError(
                f"writing to a cache has no gradient, but {name if new.requires_grad else name + '_cache'} "
                "requires one; use torch.no_grad(), or detach it"
            )
    return k, v
