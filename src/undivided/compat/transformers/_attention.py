"""The attention function, which transformers calls in every layer."""

from typing import Any

import torch
from torch import Tensor, nn

import undivided as ud
from undivided.api.arguments.shared import Shared
from undivided.api.eager import Dense
from undivided.compat.transformers import _packing, _sparse, _support
from undivided.compat.transformers._plan import Plan, Window
from undivided.compat.transformers._selection import Selection
from undivided.core.axes import Axes
from undivided.masks import Mask

_FORM = Dense(Axes(q="bhsd", kv="bhsd", out="bshd"))
# Models pass on whatever keywords they get, so only those known to change the result can be refused.
_UNSUPPORTED = {
    "output_attentions": "attention weights",
    "head_mask": "masks on the weights",
    "sinks": "sinks for each token",
    "read_index": "continuous batching",
    "block_table": "continuous batching",
}
_RARE = {*_UNSUPPORTED, "indices", "block_indices"}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Plan | Selection | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | Window | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    mask_is_complete: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, dim) and returns (batch, Sq, heads, V's dim).

    As under "eager" and "sdpa", a mask says everything: `is_causal` and `sliding_window` count only without one.
    `mask_is_complete` is our own word for an additive mask that only hides keys, and keeps documents apart already.
    """
    selection = None
    for name in others:
        if name in _RARE and others[name] is not None and others[name] is not False:
            selection = _rare_keyword(name, others[name], module, key, attention_mask)
    q, k, v = query, key, value
    (batch, _, seq_q, _), (k_batch, _, seq_k, _) = q.shape, k.shape
    if batch != k_batch and batch == 1:  # learned queries
        q, batch = q.expand(k_batch, -1, -1, -1), k_batch
    deterministic = deterministic or None  # a model's default of False must not overrule PyTorch's switch

    shape = batch, 1, seq_q, seq_k
    mask: Tensor | Mask | None = None
    bias = position_bias
    if isinstance(attention_mask, Plan):
        plan = attention_mask if attention_mask.shape == shape else _checked(attention_mask, shape)
        plan = plan if plan.device == q.device else plan.on(q.device)
    elif attention_mask is None:
        causal = is_causal
        if causal is None:
            causal = getattr(module, "is_causal", False) and not _support.ignores_is_causal(type(module))
        plan = Plan(shape, q.device, _window(sliding_window, causal), {}, ())
    else:
        plan = Plan(shape, q.device, (None, None), {}, ())
        if isinstance(attention_mask, Selection):  # of single keys, so it may say more than `block_indices`
            selection = attention_mask
        elif mask_is_complete:
            mask, cu_seq_lens_q, cu_seq_lens_k = attention_mask == 0, None, None
        else:
            mask, bias = _dense(attention_mask, bias)

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        offsets = _packing.checked_offsets(cu_seq_lens_q, cu_seq_lens_k)
        if mask is not None:
            raise ValueError("cu_seq_lens_q must be None with a boolean attention_mask of four axes, got offsets")
        if plan.window != (None, None) and shape[2] != shape[3] and attention_mask is not None:
            raise ValueError(
                f"cu_seq_lens_q must be None once a cache holds other tokens, got it with {shape[2]} queries and "
                f"{shape[3]} keys; pass use_cache=False"
            )
        if plan.mask is None and not plan.positions and bias is None and selection is None:
            out = ud.attention_varlen(
                *[x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)],
                *[x.to(q.device) for x in offsets],
                window=plan.window,
                scale=scaling,
                softcap=softcap,
                sinks=s_aux,
                dropout=dropout,
                deterministic=deterministic,
            )
            return out.unflatten(0, (batch, seq_q)), None
        plan = _packing.by_offsets(plan, *offsets)
    elif plan.queries is not None:
        plan = _packing.by_positions(plan, position_ids)
    positions = plan.positions
    shared = Shared(
        window=plan.window,
        q_offset=positions.get("q_offset"),
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        deterministic=deterministic,
    )
    starts, lengths, mask = positions.get("kv_starts"), positions.get("kv_lengths"), plan.mask if mask is None else mask
    if selection is not None:
        return _sparse.attend(
            q, k, v, selection, shared, {"kv_starts": starts, "kv_lengths": lengths}, mask, bias
        ), None
    return _FORM.attend(q, k, v, shared, kv_starts=starts, kv_lengths=lengths, mask=mask, bias=bias)[0], None


def _rare_keyword(name: str, value: Any, module: Any, k: Tensor, attention_mask: object) -> Selection:
    """The keys that it chooses, or an error."""
    if name in _UNSUPPORTED:
        feature = _UNSUPPORTED[name]
        raise ValueError(f'{name} cannot be used: attn_implementation="undivided" has no {feature}; use "eager"')
    if name == "indices":
        return attention_mask if isinstance(attention_mask, Selection) else Selection(value, k.shape[2], k.dtype)
    size = getattr(getattr(module, "indexer", None), "block_size", None)  # as transformers' own kernel finds it
    if size is None or attention_mask is None:
        raise ValueError(
            "block_indices cannot be used without an attention_mask and the indexer's block_size; give "
            'attn_implementation="undivided" when you load the model, and not afterwards'
        )
    return Selection(value, k.shape[2], k.dtype, size)


def _checked(plan: Plan, shape: tuple[int, int, int, int]) -> Plan:
    banded = plan.window != (None, None)
    if (banded and plan.shape[2] != shape[2]) or ((banded or plan.positions) and plan.shape[3] != shape[3]):
        raise ValueError(
            f"attention_mask must be planned for the lengths {shape[2:]}, got one for {plan.shape[2:]}; a model that "
            'adds keys and extends only a tensor to them needs attn_implementation="eager", and not "undivided"'
        )
    return plan


def _window(sliding_window: int | Window | None, causal: bool) -> Window:
    """A single size counts the query itself."""
    if isinstance(sliding_window, (tuple, list)):
        left, right = sliding_window
    else:
        left = right = None if sliding_window is None else sliding_window - 1
    return left, 0 if causal else right


def _dense(attention_mask: object, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias, given a mask that the caller or the model has built."""
    if isinstance(attention_mask, Tensor):
        if attention_mask.dtype == torch.bool:
            return attention_mask, bias
        if attention_mask.is_floating_point():
            return None, attention_mask if bias is None else attention_mask + bias
    got = attention_mask.dtype if isinstance(attention_mask, Tensor) else type(attention_mask).__name__
    raise TypeError(f"a finished attention_mask must be a boolean or floating-point tensor, got {got}")
