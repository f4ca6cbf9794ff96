"""Attention to the keys of a `Selection`: by gathering them where that is faster, and otherwise under a mask."""

from typing import Any

import torch
from torch import Tensor

from undivided.api.arguments.shared import Shared
from undivided.api.eager import Dense
from undivided.compat.transformers import _gathering
from undivided.compat.transformers._selection import Selection
from undivided.core.axes import Axes
from undivided.masks import Mask

_FORM = Dense(Axes(q="bhsd", kv="bhsd", out="bshd"))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Selection,
    shared: Shared,
    bounds: dict[str, Any],
    mask: Tensor | Mask | None,
    bias: Tensor | None,
) -> Tensor:
    """A chosen key is seen only if the window, the mask, and the `kv_starts` and `kv_lengths` in `bounds` show it."""
    (batch, heads, seq_q, _), (_, kv_heads, seq_k, _) = q.shape, k.shape
    visible = mask.to_dense(seq_q, seq_k) if isinstance(mask, Mask) else mask
    list_heads = selection.lists.shape[1]
    is_shared = visible is None or visible.ndim < 3 or visible.shape[-3] == 1
    can_gather = bias is None and is_shared and list_heads in (1, kv_heads) and selection.shape[0] == batch
    if can_gather and _gathering.pays(q, k, v, shared, selection.most_keys(), list_heads):
        if visible is not None:  # the kernels take no mask beside indices
            selection = selection.within(visible)
        shared = shared._replace(indices=selection.indices(), index_block=selection.block)
        return _FORM.attend(q, k, v, shared, **bounds)[0]

    chosen = selection.chosen()
    if not is_shared and list_heads != 1:
        chosen = chosen.repeat_interleave(heads // list_heads, dim=1)
    chosen = chosen if visible is None else chosen & visible
    if chosen.shape[1] not in (1, heads):
        if list_heads == kv_heads and bias is None and shared.sinks is None:
            return _by_kv_head(q, k, v, shared, bounds, chosen.expand(batch, -1, -1, -1))
        chosen = chosen.repeat_interleave(heads // list_heads, dim=1)
    return _FORM.attend(q, k, v, shared, **bounds, mask=chosen, bias=bias)[0]


def _by_kv_head(q: Tensor, k: Tensor, v: Tensor, shared: Shared, bounds: dict[str, Any], mask: Tensor) -> Tensor:
    """Makes each KV head a sequence of its own, so that its mask is not copied for each of its query heads."""
    batch, kv_heads = k.shape[:2]

    def spread(x: Any) -> Any:
        return x.repeat_interleave(kv_heads) if isinstance(x, Tensor) else x

    q, k, v, mask = [x.unflatten(1, (kv_heads, -1)).flatten(0, 1) for x in (q, k, v, mask)]
    shared, bounds = shared._replace(q_offset=spread(shared.q_offset)), {name: spread(x) for name, x in bounds.items()}
    out = _FORM.attend(q, k, v, shared, **bounds, mask=mask)[0]
    return torch.movedim(out.unflatten(0, (batch, kv_heads)), 1, 2).flatten(2, 3)
