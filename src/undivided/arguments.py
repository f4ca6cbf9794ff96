"""Turns the arguments of a public call into a Problem."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from undivided import checks
from undivided.checks import FLOATS, INPUTS, INTEGERS, MAX_POSITION
from undivided.masks.mask import Mask, attach
from undivided.problem import FP8, Options, Problem

# The options of every public call, which travel as one tuple in this order. A named tuple would add a microsecond.
SHARED = (
    "causal", "window", "q_offset", "scale", "softcap",
    "alibi_slopes", "sinks", "dropout", "descale", "return_lse", "deterministic",
)  # fmt: skip
Shared = tuple[Any, ...]

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    kv_starts: Tensor | None,
    layout: str,
    mask: Tensor | Mask | None,
    bias: Tensor | None,
    shared: Shared,
) -> Problem:
    q, k, v = _qkv(q, k, v)
    heads_first = checks.heads_first(layout)
    rank = q.ndim
    if rank < 4 or k.ndim != rank or v.ndim != rank:
        axes = "heads, seq" if heads_first else "seq, heads"
        raise ValueError(
            f"q, k and v must each have shape (batch..., {axes}, dim), got {checks.shapes(q, k, v)}; "
            "attention_varlen takes packed (tokens, heads, dim)"
        )
    batch = tuple(q.shape)[:-3]
    if rank > 4:
        if k.shape[:-3] != batch or v.shape[:-3] != batch:
            raise ValueError(f"q, k and v must have the same batch axes, got {checks.shapes(q, k, v)}")
        q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    checks.qkv_sizes(q, k, v)

    tensors = {}
    if q_lengths is not None:
        tensors["q_lengths"] = per_sequence("q_lengths", q_lengths, batch, q.device)
    if kv_lengths is not None:
        tensors["kv_lengths"] = per_sequence("kv_lengths", kv_lengths, batch, q.device)
    if kv_starts is not None:
        tensors["kv_starts"] = per_sequence("kv_starts", kv_starts, batch, q.device)
    if mask is None and bias is None:
        return with_options(shared, q, k, v, batch, tensors, heads_first, ())
    scores, batch_shape = per_score(mask, bias, batch, q, k.shape[1])
    problem = with_options(shared, q, k, v, batch, {**tensors, **scores}, heads_first, batch_shape)
    return attach(mask, problem, batch) if isinstance(mask, Mask) else problem


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    kv_lengths: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    shared: Shared,
) -> Problem:
    if block_table is None:
        q, k, v = _qkv(q, k, v)
        if q.ndim != 3 or k.ndim != 3 or v.ndim != 3:
            raise ValueError(f"q, k and v must each have shape (tokens, heads, dim), got {checks.shapes(q, k, v)}")
        k, v = k.unsqueeze(0), v.unsqueeze(0)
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
    q = q.unsqueeze(0)
    checks.qkv_sizes(q, k, v, paged=block_table is not None)

    device = q.device
    cu_q = checks.tensor("cu_seqlens_q", cu_seqlens_q, INTEGERS, device)
    if cu_q.ndim != 1 or cu_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(cu_q.shape)}")
    cu_q = cu_k = _int32(cu_q)
    if cu_seqlens_k is not None:
        cu_k = _int32(checks.tensor("cu_seqlens_k", cu_seqlens_k, INTEGERS, device))
        checks.shape("cu_seqlens_k", cu_k, "(sequences + 1,)", cu_q.shape)

    batch, seq_k = (cu_q.shape[0] - 1,), k.shape[1]
    if block_table is None:
        tensors = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    else:
        tensors = {"cu_seqlens_q": cu_q, "block_table": table(block_table, batch[0], device)}
        seq_k = seq_k * block_table.shape[1]
    if kv_lengths is not None:
        tensors["kv_lengths"] = per_sequence("kv_lengths", kv_lengths, batch, device)
    if max_seqlen_q is not None:
        max_seqlen_q = _bound("max_seqlen_q", max_seqlen_q, q.shape[1])
    if max_seqlen_k is not None:
        max_seqlen_k = _bound("max_seqlen_k", max_seqlen_k, seq_k)
    elif cu_seqlens_k is None and block_table is None:
        max_seqlen_k = max_seqlen_q
    return with_options(shared, q, k, v, batch, tensors, False, (), max_seqlen_q, max_seqlen_k)


def with_options(
    shared: Shared,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: tuple[int, ...],
    tensors: dict[str, Tensor],
    heads_first: bool,
    batch_shape: tuple[int, ...],
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Problem:
    """Add the options that all calls share."""
    causal, window, offset, scale, softcap, alibi_slopes, sinks, dropout, descale, return_lse, deterministic = shared
    if descale is not None:
        tensors |= factors(descale, q, k, v, batch)
    if sinks is not None:
        tensors["sinks"] = checks.tensor("sinks", sinks, FLOATS, q.device)
        checks.shape("sinks", tensors["sinks"], "(heads,)", (q.shape[2],))
    if alibi_slopes is not None:
        tensors["alibi_slopes"] = _slopes(alibi_slopes, batch, q)

    left, right = _window(causal, window)
    if offset is None:
        offset = 0 if causal == "top_left" else None
    elif isinstance(offset, Tensor):
        tensors["q_offsets"] = per_sequence("q_offset", offset, batch, q.device)
        offset = None
    else:
        left, right, offset = _near(left, right, checks.integer("q_offset", offset), "alibi_slopes" in tensors)
    if left is not None and left >= 2 * MAX_POSITION:
        left = None
    if right is not None and right >= 2 * MAX_POSITION:
        right = None

    scale = q.shape[3] ** -0.5 if scale is None else checks.number("scale", scale, q.dtype)
    if softcap is not None:
        softcap = checks.softcap(softcap, scale, q.dtype)
    if type(dropout) is not float:
        dropout = checks.number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {dropout}")
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    else:
        checks.flag("deterministic", deterministic)
    needs_grad = q.requires_grad or k.requires_grad or v.requires_grad
    for value in tensors.values():
        needs_grad = needs_grad or value.requires_grad
    # Positional, because keywords would double the cost of building it.
    options = Options(
        scale,
        left,
        right,
        offset,
        softcap,
        dropout,
        deterministic,
        checks.flag("return_lse", return_lse),
        needs_grad and torch.is_grad_enabled(),
        False,
        heads_first,
        max_seqlen_q,
        max_seqlen_k,
        batch_shape,
    )
    problem = Problem(q, k, v, options, **tensors)
    if needs_grad and options.needs_grad:
        checks.differentiable(problem)
    return problem


def _qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, value in (("q", q), ("k", k), ("v", v)):
            checks.tensor(name, value, INPUTS)
    if q.is_nested:
        raise TypeError("q must be a plain tensor, got a nested one; pass its values() to attention_varlen")
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (t.to(dtype) if t.dtype in _AUTOCAST else t for t in (q, k, v))
    checks.qkv_types(q, k, v)
    return q, k, v


def query_of_cache(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, ...]) -> Tensor:
    """As `_qkv`, but autocast must not copy a cache, so q follows the cache instead."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, value in zip(names, (q, k, v), strict=True):
            checks.tensor(name, value, INPUTS)
    if (dtype := autocast_dtype(q)) is not None and q.dtype in _AUTOCAST:
        q = q.to(k.dtype if k.dtype in _AUTOCAST else dtype)
    checks.qkv_types(q, k, v)
    return q


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _window(causal: object, window: object) -> tuple[int | None, int | None]:
    if causal is not True and causal is not False and not (isinstance(causal, str) and causal == "top_left"):
        raise ValueError(f'causal must be True, False or "top_left", got {causal!r}')
    left = right = None
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right) of integers or None, got {window!r}")
        left = None if window[0] is None else checks.integer("the left side of window", window[0], 0)
        right = None if window[1] is None else checks.integer("the right side of window", window[1], 0)
    return left, 0 if causal else right


def _near(left: int | None, right: int | None, offset: int, alibi: bool) -> tuple[int | None, int | None, int]:
    """Bring a huge offset within int32, and move the window so that every query sees the same keys."""
    if -MAX_POSITION <= offset <= MAX_POSITION:
        return left, right, offset
    if alibi:
        raise ValueError(f"q_offset must be between {-MAX_POSITION} and {MAX_POSITION} with ALiBi, got {offset}")
    near = MAX_POSITION if offset > 0 else -MAX_POSITION
    shift = offset - near
    return None if left is None else max(left - shift, 0), None if right is None else max(right + shift, 0), near


def _bound(name: str, value: object, tokens: int) -> int:
    if type(value) is not int and isinstance(value, Tensor):
        raise TypeError(f"{name} must be an integer, got Tensor; it is optional and can be left out")
    # A traced bound may come from `.item()`, and then cannot be branched on.
    bound = checks.integer(name, value, None if torch.compiler.is_compiling() else 0)
    if isinstance(bound, int) and isinstance(tokens, int):  # torch 2.9 cannot trace `sym_max` of constants
        return min(max(bound, 0), tokens)
    return torch.sym_min(torch.sym_max(bound, 0), tokens)


def _int32(value: Tensor) -> Tensor:
    if value.dtype != torch.int32:
        # The values of a CPU tensor are checked later, so a huge one must not wrap into a valid one.
        value = (value.clamp(-(2**31), 2**31 - 1) if value.is_cpu else value).int()
    return value.contiguous()


def per_sequence(name: str, value: object, batch: tuple[int, ...], device: torch.device) -> Tensor:
    entries = checks.tensor(name, value, INTEGERS, device)
    if entries.ndim != len(batch) or entries.shape != batch:
        checks.shape(name, entries, "(batch,)", batch)
    return _int32(entries if len(batch) == 1 else entries.flatten())


def table(value: object, sequences: int, device: torch.device) -> Tensor:
    entries = checks.tensor("block_table", value, INTEGERS, device)
    if entries.ndim != 2 or entries.shape[0] != sequences:
        raise ValueError(f"block_table must have shape (batch = {sequences}, most pages), got {tuple(entries.shape)}")
    return _int32(entries)


def factors(
    descale: object, q: Tensor | None, k: Tensor, v: Tensor, batch: tuple[int, ...], axis: str = "batch"
) -> dict[str, Tensor]:
    """The `descale_*` fields of a Problem. Without q, its entry is passed over."""
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        got = f"{len(descale)} entries" if isinstance(descale, (tuple, list)) else type(descale).__name__
        raise TypeError(f"descale must be a triple (q, k, v) of tensors or None, got {got}")
    heads, tensors = k.shape[2], {}
    allowed = (), (*batch, heads), (1, heads), (heads,), (*batch, 1), (1, 1), (1,)
    for letter, x, value in zip("qkv", (q, k, v), descale, strict=True):
        if x is None or value is None:
            continue
        name = f"the descale of {letter}"
        checks.tensor(name, value, FLOATS, x.device)
        if x.dtype is not FP8:
            raise ValueError(f"{name} must be None unless {letter} is {FP8}, got a factor for {x.dtype}")
        if value.shape not in allowed:
            wanted = f"({axis}, kv heads) = {(*batch, heads)}"
            raise ValueError(f"{name} must be a scalar or broadcast to {wanted}, got {tuple(value.shape)}")
        if value.ndim != 2:
            value = value.reshape(-1, value.shape[-1] if value.ndim else 1)
        tensors[f"descale_{letter}"] = value.float().contiguous()
    return tensors


def _slopes(value: object, batch: tuple[int, ...], q: Tensor) -> Tensor:
    slopes, heads = checks.tensor("alibi_slopes", value, FLOATS, q.device), q.shape[2]
    checks.shape("alibi_slopes", slopes, "(heads,) or (batch, heads)", (heads,), (1, heads), (*batch, heads))
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient but requires one; detach it, or learn the slopes through bias")
    return slopes.reshape(-1, heads)


def per_score(
    mask: Tensor | Mask | None, bias: Tensor | None, batch: tuple[int, ...], q: Tensor, seq_k: int
) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """The mask and the bias, unexpanded, and the batch axes if they have to keep them."""
    if isinstance(mask, Mask):
        mask = None  # it is attached to the finished problem
    elif mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a boolean tensor or a Mask from undivided.masks, got {type(mask).__name__}")
    full = (*batch, q.shape[2], q.shape[1], seq_k)
    tensors = {}
    for name, value, dtypes in (("mask", mask, (torch.bool,)), ("bias", bias, FLOATS)):
        if value is not None:
            checks.tensor(name, value, dtypes, q.device)
            missing = len(full) - value.ndim
            if missing < 0 or any(size != full[missing + axis] and size != 1 for axis, size in enumerate(value.shape)):
                raise ValueError(f"{name} must broadcast to (batch, heads, Sq, Sk) = {full}, got {tuple(value.shape)}")
            tensors[name] = value[(None,) * missing] if missing else value
    if len(batch) == 1:
        return tensors, ()
    if all(math.prod(t.shape[:-3]) == 1 or (t.shape[:-3] == batch and _flattens(t)) for t in tensors.values()):
        return {name: t.flatten(0, -4) for name, t in tensors.items()}, ()
    return tensors, batch


def _flattens(x: Tensor) -> bool:
    """Whether the batch axes merge without a copy. They do not if some are expanded, sliced or transposed."""
    axes = [axis for axis in range(x.ndim - 3) if x.shape[axis] != 1]
    return all(x.stride(outer) == x.stride(inner) * x.shape[inner] for outer, inner in itertools.pairwise(axes))
