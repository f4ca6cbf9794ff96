"""The options that every attention call takes, which finish its Problem."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided.api.arguments import indices, scalars
from undivided.api.arguments.tensors import per_sequence
from undivided.core import checks
from undivided.core.axes import Axes, canonical_entries
from undivided.core.checks import FLOATS, MAX_POSITION
from undivided.core.fp8 import FP8
from undivided.core.problem import Options, Problem
from undivided.scores import score as scores


class Shared(NamedTuple):
    """The options of every public call, unchecked."""

    causal: Any = False
    window: Any = None
    q_offset: Any = None
    scale: Any = None
    softcap: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    dropout: Any = 0.0
    descale: Any = None
    return_lse: Any = False
    deterministic: Any = None
    score: Any = None
    return_max: Any = False
    indices: Any = None
    index_block: Any = 1


class WithMargin(NamedTuple):
    """What an adapter passes as `deterministic` to set `Options.sm_margin`, which has no keyword.

    It is thus part of a shortcut's signature, and costs other calls nothing. The adapter checks the margin.
    """

    deterministic: bool | None
    sm_margin: int


def with_options(
    shared: Shared,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axes: Axes,
    heads_first: bool,
    batch: Sequence[int],
    fields: dict[str, Any],
) -> Problem:
    """`fields` are those of the problem that only this kind of call has. `batch` has the caller's batch axes."""
    needs_grad = q.requires_grad or k.requires_grad or v.requires_grad
    if shared.descale is not None or shared.sinks is not None or shared.alibi_slopes is not None:
        per_head = _per_head(shared, q, k, v, axes, batch)
        needs_grad = needs_grad or any([x.requires_grad for x in per_head.values()])  # noqa: C419  (for Dynamo)
        fields |= per_head
    later = _later_options(shared, q, k, axes, batch, fields)
    if "score_tensors" in fields:
        needs_grad = needs_grad or any([x.requires_grad for x in fields["score_tensors"]])  # noqa: C419  (for Dynamo)
    needs_grad = (needs_grad or ("bias" in fields and fields["bias"].requires_grad)) and torch.is_grad_enabled()

    causal, offset = shared.causal, shared.q_offset
    if causal is not False and causal is not True:
        if not (isinstance(causal, str) and causal == "top_left"):
            raise ValueError(f'causal must be True, False or "top_left", got {causal!r}')
        offset = 0 if offset is None else offset
    left, right = (None, None) if shared.window is None else _window(shared.window)
    has_tree = "tree_mask" in fields
    right = 0 if causal and not has_tree else right
    if isinstance(offset, Tensor):
        fields["q_offsets"] = per_sequence("q_offset", offset, batch, q.device)
    elif offset is not None:
        offset = checks.integer("q_offset", offset)
        left, right, fields["q_offset"] = _near(left, right, offset, "alibi_slopes" in fields or "score" in later)

    deterministic = shared.deterministic
    if type(deterministic) is WithMargin:
        deterministic, later["sm_margin"] = deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    given = shared.scale, left, right, shared.softcap, shared.dropout, deterministic, shared.return_lse
    options = _once(q.dtype, q.shape[-1], *given, needs_grad, heads_first, axes)
    if causal and has_tree:
        later["tree_causal"] = True
    problem = Problem(q, k, v, options._replace(**later) if later else options, **fields)
    if needs_grad:
        checks.differentiable(problem)
    return problem


def _later_options(
    shared: Shared, q: Tensor, k: Tensor, axes: Axes, batch: Sequence[int], fields: dict[str, Any]
) -> dict[str, Any]:
    """Those of `score`, `return_max` and `indices` that are in use. Their tensors are added to `fields`."""
    options: dict[str, Any] = {}
    if checks.flag("return_max", shared.return_max):
        options["return_max"] = True
    if (block := indices.block(shared.index_block, shared.indices is not None)) != 1:
        options["index_block"] = block
    if shared.indices is None and shared.score is None:
        return options
    _, seq_q, heads, _ = canonical_entries(q.shape, axes.q)
    if shared.indices is not None:
        queries = (seq_q,) if axes.q == "thd" else (*batch, seq_q)
        fields["indices"] = indices.lists(shared.indices, queries, canonical_entries(k.shape, axes.kv)[2], q)
    if shared.score is not None:
        options["score"], tensors = scores.fields(shared.score, heads, q.device)
        for index, x in enumerate(tensors):
            if x.numel() == 0 and q.numel() != 0 and k.numel() != 0:
                raise ValueError(f"tensor {index} of score must have an element to read, got shape {tuple(x.shape)}")
        if tensors:
            fields["score_tensors"] = tensors
    return options


def _options(
    dtype: torch.dtype,
    dim: int,
    scale: Any,
    left: int | None,
    right: int | None,
    softcap: Any,
    dropout: Any,
    deterministic: object,
    return_lse: object,
    needs_grad: bool,
    heads_first: bool,
    axes: Axes,
) -> Options:
    scale = dim**-0.5 if scale is None else checks.number("scale", scale, dtype)
    softcap = None if softcap is None else checks.softcap(softcap, scale, dtype)
    dropout = checks.number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {dropout}")
    return Options(
        scale=scale,
        left=None if left is None or left >= 2 * MAX_POSITION else left,
        right=None if right is None or right >= 2 * MAX_POSITION else right,
        softcap=softcap,
        dropout=dropout,
        deterministic=checks.flag("deterministic", deterministic),
        return_lse=checks.flag("return_lse", return_lse),
        needs_grad=needs_grad,
        heads_first=heads_first,
        axes=axes,
    )


_kept_options = functools.lru_cache(1024, typed=True)(_options)  # typed, because 1 must not pass for True


def _once(*given: Any) -> Options:
    """`_options`, which an eager call runs only for values that it has not seen."""
    if not torch.compiler.is_compiling():
        try:
            return _kept_options(*given)
        except TypeError:  # perhaps only because a value has no hash
            pass
    return _options(*given)


def _window(window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right) of integers or None, got {window!r}")
    left = None if window[0] is None else checks.integer("the left side of window", window[0], 0)
    right = None if window[1] is None else checks.integer("the right side of window", window[1], 0)
    return left, right


def _near(left: int | None, right: int | None, offset: int, is_read: bool) -> tuple[int | None, int | None, int]:
    """Bring a huge offset within int32, and move the window so that every query sees the same keys."""
    if -MAX_POSITION <= offset <= MAX_POSITION:
        return left, right, offset
    if is_read:
        limits = f"between {-MAX_POSITION} and {MAX_POSITION}"
        raise ValueError(f"q_offset must be {limits} with ALiBi or a score function, got {offset}")
    near = MAX_POSITION if offset > 0 else -MAX_POSITION
    shift = offset - near
    return None if left is None else max(left - shift, 0), None if right is None else max(right + shift, 0), near


def _per_head(shared: Shared, q: Tensor, k: Tensor, v: Tensor, axes: Axes, batch: Sequence[int]) -> dict[str, Tensor]:
    heads, kv_heads = canonical_entries(q.shape, axes.q)[2], canonical_entries(k.shape, axes.kv)[2]
    tensors = {} if shared.descale is None else factors(shared.descale, q, k, v, batch, kv_heads)
    if shared.sinks is not None:
        tensors["sinks"] = checks.tensor("sinks", shared.sinks, FLOATS, q.device)
        checks.shape("sinks", tensors["sinks"], "(heads,)", (heads,))
    if shared.alibi_slopes is not None:
        tensors["alibi_slopes"] = _slopes(shared.alibi_slopes, batch, heads, q.device)
    return tensors


def factors(
    descale: object, q: Tensor | None, k: Tensor, v: Tensor, batch: Sequence[int], heads: int, axis: str = "batch"
) -> dict[str, Tensor]:
    """The `descale_*` fields of a Problem. Without q, its entry is passed over."""
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        got = f"{len(descale)} entries" if isinstance(descale, (tuple, list)) else type(descale).__name__
        raise TypeError(f"descale must be a triple (q, k, v) of tensors, numbers or None, got {got}")
    tensors = {}
    allowed = (), (*batch, heads), (1, heads), (heads,), (*batch, 1), (1, 1), (1,)
    for letter, x, value in zip("qkv", (q, k, v), descale, strict=True):
        if x is None or value is None:
            continue
        name = f"the descale of {letter}"
        if not isinstance(value, Tensor):
            if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
                raise TypeError(f"{name} must be a tensor, a number or None, got {type(value).__name__}")
            value = scalars.factor(name, value, x)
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


def _slopes(value: object, batch: Sequence[int], heads: int, device: torch.device) -> Tensor:
    slopes = checks.tensor("alibi_slopes", value, FLOATS, device)
    checks.shape("alibi_slopes", slopes, "(heads,) or (batch, heads)", (heads,), (1, heads), (*batch, heads))
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient but requires one; detach it, or learn the slopes through score")
    return slopes.reshape(-1, heads)
