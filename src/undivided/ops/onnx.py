"""Writes a call as one `Attention` node of opset 23, while `torch.onnx.export` traces a model.

The node has scale, softcap, grouped heads and top-left causal. All else that hides or moves a score goes into its mask.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from undivided.core.fp8 import FP8
from undivided.core.problem import Problem
from undivided.masks import forms

_OPSET = 23


def attention(problem: Problem) -> Tensor:
    """Returns what a back end would: (batch, Sq, heads, V's dim)."""
    _refuse(problem)
    options, dtype = problem.options, _dtype(problem)
    q, k, v = (x.to(dtype) for x in problem[:3])
    seq_q, seq_k = q.shape[1], k.shape[1]
    i, j = torch.arange(seq_q, device=q.device)[:, None], torch.arange(seq_k, device=q.device)

    # Padding may hold NaN, which a weight of zero would not remove.
    conditions = []
    if problem.q_lengths is not None:
        conditions.append(i < _per_sequence(problem.q_lengths))
        q = q.where(conditions[-1].transpose(1, 2), 0)
    if (exists := _existing_keys(problem, j)) is not None:
        conditions.append(exists)
        k, v = (x.where(exists.transpose(1, 3), 0) for x in (k, v))

    offset = _offset(problem)
    ahead = j - i - offset
    if options.left is not None:
        conditions.append(ahead >= -options.left)
    if problem.mask is not None:
        conditions.append(_flat_batch(problem.mask, problem.batch_shape))
    if problem.mask_intervals is not None or problem.mask_bits is not None:
        conditions.append(forms.visible(forms.of(problem), i[:, 0], slice(0, seq_k)))
    needs_mask = conditions or any(x is not None for x in (problem.bias, problem.alibi_slopes, problem.sinks))
    is_causal = options.right == 0 and not needs_mask and _always(offset == 0)
    if options.right is not None and not is_causal and not _always(offset + options.right >= seq_k - 1):
        conditions.append(ahead <= options.right)
    if (mask := _mask(problem, conditions, ahead, dtype)) is None:
        return _node(problem, q, k, v, None, is_causal)

    # onnxruntime broadcasts neither of the last two axes, and the operator pads the last.
    mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, seq_q, seq_k)
    if problem.sinks is not None:  # one more key, whose product and value are zero
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        sinks = problem.sinks.to(dtype)[:, None, None].expand(mask.shape[0], -1, seq_q, 1)
        mask = torch.cat([mask.expand(-1, q.shape[2], -1, -1), sinks], dim=3)
    # Only since onnx 1.23 does the standard give zeros for a query without keys.
    sees_keys = (mask if mask.dtype == torch.bool else mask != -torch.inf).any(-1, keepdim=True)
    out = _node(problem, q, k, v, mask, is_causal=False)
    if options.heads_first:
        return out.transpose(1, 2).where(sees_keys, 0).transpose(1, 2)
    return out.where(sees_keys.transpose(1, 2), 0)


def _node(problem: Problem, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """In the caller's layout, since the operator has both."""
    options, scale = problem.options, problem.options.scale
    if isinstance(scale, torch.SymFloat) or scale <= 0:  # the attribute is a constant, whose root is taken
        q, scale = q * scale, 1.0
    attributes: dict[str, Any] = {"is_causal": int(is_causal), "scale": scale, "softcap": options.softcap or 0.0}
    (batch, seq, heads, _), dim = q.shape, v.shape[3]
    if options.heads_first:
        inputs, shape = [x.transpose(1, 2) for x in (q, k, v)], [batch, heads, seq, dim]
    else:
        inputs, shape = [x.flatten(2) for x in (q, k, v)], [batch, seq, heads * dim]
        attributes |= {"q_num_heads": int(heads), "kv_num_heads": int(k.shape[2])}
    # Not torch.onnx.ops.attention, which gives the output Q's head size.
    out = torch.onnx.ops.symbolic("Attention", (*inputs, mask), attributes, dtype=q.dtype, shape=shape, version=_OPSET)
    out = out.to(q.device, problem.out_dtype)
    return out.transpose(1, 2) if options.heads_first else out.unflatten(2, (heads, dim))


def _refuse(problem: Problem) -> None:
    lacking = {
        "return_lse": problem.options.return_lse,
        "dropout": problem.options.dropout > 0,
        "FP8 tensors or descale": problem.k.dtype is FP8,
        "block_table": problem.block_table is not None,
        "cu_seqlens_q": problem.packed,
        "tree_mask": problem.tree_mask is not None,
        "score": problem.options.score is not None,
        "return_max": problem.options.return_max,
        "indices": problem.indices is not None,
    }
    if names := [name for name, used in lacking.items() if used]:
        raise NotImplementedError(f"ONNX's Attention operator has no {' and no '.join(names)}; export a call without")


def _dtype(problem: Problem) -> torch.dtype:
    """The mask must have the dtype of q, so q is widened where that would round what is added to the scores."""
    dtypes = [x.dtype for x in (problem.q, problem.bias, problem.sinks) if x is not None]
    return functools.reduce(torch.promote_types, dtypes if problem.alibi_slopes is None else [*dtypes, torch.float32])


def _per_sequence(entries: Tensor) -> Tensor:
    return entries.long()[:, None, None, None]


def _existing_keys(problem: Problem, j: Tensor) -> Tensor | None:
    exists = None if problem.kv_lengths is None else j < _per_sequence(problem.kv_lengths)
    if problem.kv_starts is None:
        return exists
    started = j >= _per_sequence(problem.kv_starts)
    return started if exists is None else exists & started


def _offset(problem: Problem) -> int | Tensor:
    if problem.q_offsets is not None:
        return _per_sequence(problem.q_offsets)
    if problem.q_offset is not None:
        return problem.q_offset
    length_q = problem.q.shape[1] if problem.q_lengths is None else _per_sequence(problem.q_lengths)
    length_k = problem.k.shape[1] if problem.kv_lengths is None else _per_sequence(problem.kv_lengths)
    return length_k - length_q


def _always(condition: bool | Tensor) -> bool:
    """Whether it holds for all inputs, of every size that the export allows."""
    return not isinstance(condition, Tensor) and statically_known_true(condition)


def _flat_batch(x: Tensor, batch_shape: tuple[int, ...] | None) -> Tensor:
    return x if batch_shape is None else x.expand(*batch_shape, -1, -1, -1).flatten(0, -4)


def _mask(problem: Problem, conditions: list[Tensor], ahead: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Booleans if that is enough, and otherwise what to add."""
    visible = functools.reduce(torch.logical_and, conditions) if conditions else None
    terms = []
    if problem.bias is not None:
        bias = _flat_batch(problem.bias, problem.batch_shape).to(dtype)
        # A finite bias hides nothing, but onnxruntime takes the lowest number for -inf.
        limits = torch.finfo(dtype)
        # As tensors, because the exporter writes Python numbers in float32.
        lowest, above = (bias.new_tensor(limits.min * factor) for factor in (1, 1 - limits.eps))
        terms.append(torch.where(bias == lowest, above, bias))
    if problem.alibi_slopes is not None:
        terms.append(-problem.alibi_slopes.to(dtype)[:, :, None, None] * ahead.abs().to(dtype))
    if not terms and problem.sinks is None:
        return visible
    added = functools.reduce(torch.add, terms) if terms else ahead.new_zeros((), dtype=dtype)
    return added if visible is None else added.where(visible, -torch.inf)
