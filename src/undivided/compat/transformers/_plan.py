"""What travels through a model in place of its dense mask."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided import masks
from undivided.compat.transformers import _support
from undivided.compat.transformers._lazy_tensor import LazyTensor
from undivided.masks import Mask

Window = tuple[int | None, int | None]
Part = Callable[[torch.device], Mask]  # a model's layers may lie on several devices
Origin = tuple[Any, torch.dtype]  # the config of the model that asked for a mask, and the dtype that it computes in

_ALL = slice(None)


class Queries(NamedTuple):
    """Where the queries lie among the keys."""

    offset: int | Tensor  # query i is key i + offset
    real_keys: Tensor | None  # (batch, Sk) booleans, False for padding
    position_ids: Tensor | None  # those that the model gave to its mask function
    is_encoder: bool  # they look both ways, by no rule of the model's own


class Plan(LazyTensor):
    """A mask as arguments of `attention`. A key is visible if the window, the padding and every part show it."""

    _dense: Tensor | None = None

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        device: torch.device,
        window: Window,
        positions: dict[str, Any],
        parts: Sequence[Part],
        queries: Queries | None = None,
        origin: Origin = (None, torch.float32),
    ) -> None:
        self.shape, self.device, self.window, self.parts, self.origin = shape, device, window, parts, origin
        self.positions = positions  # those of q_offset, kv_starts and kv_lengths that are needed
        self.mask = functools.reduce(operator.and_, [part(device) for part in parts]) if parts else None
        self._moved: dict[torch.device, Plan] = {}
        self.queries = queries  # given if the layers must look for documents in the position ids
        self.packing: tuple[tuple[Tensor, ...], Plan | None] | None = None  # what a layer last got, and made of it

    def on(self, device: torch.device) -> "Plan":
        if device not in self._moved:
            positions = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in self.positions.items()}
            self._moved[device] = Plan(
                self.shape, device, self.window, positions, self.parts, self.queries, self.origin
            )
        return self._moved[device]

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if _support.dense_form(type(self.origin[0])) == "boolean" else self.origin[1]

    def to(self, *args: Any, **kwargs: Any) -> "Plan | Tensor":
        """Accelerate calls this on every argument of a layer, which must not make the mask dense."""
        values = [*args, *kwargs.values()]
        if any(isinstance(x, Tensor) or (isinstance(x, torch.dtype) and x != self.dtype) for x in values):
            return self.tensor().to(*args, **kwargs)
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return self if device == self.device else self.on(device)

    def __getitem__(self, index: Any) -> Tensor:
        is_slices = type(index) is tuple and len(index) == 4 and all(isinstance(x, slice) for x in index)
        if is_slices and index[2] != _ALL:  # Gemma 4 keeps only the last queries of a prompt for its last layers
            return self._rows(index[2])[index[0], index[1], :, index[3]]
        return self.tensor()[index]

    def tensor(self) -> Tensor:
        if self._dense is not None:
            return self._dense
        dense = self._rows(_ALL)
        if not torch.compiler.is_compiling():  # a checkpointed region may change nothing outside it
            self._dense = dense
            warnings.warn(
                f"{getattr(self.origin[0], 'model_type', None) or 'this model'} computes with its attention_mask as a "
                'tensor, so attn_implementation="undivided" builds a dense one, whose size is quadratic in the length',
                stacklevel=1,
            )
        return dense

    def _rows(self, rows: slice) -> Tensor:
        from undivided.compat.transformers._packing import by_positions  # which imports this module

        form = _support.dense_form(type(self.origin[0]))
        if form == "none":
            raise TypeError(
                "this model computes with its attention_mask as a dense tensor, in attention code of its own that "
                'attn_implementation="undivided" cannot replace; load it with attn_implementation="eager"'
            )
        plan, dtype = by_positions(self, None), self.origin[1]
        if rows is _ALL and plan._hides_nothing():
            if form == "boolean":
                return torch.ones(self.shape[2:], dtype=torch.bool, device=self.device).expand(self.shape)
            return torch.zeros(self.shape, dtype=dtype, device=self.device)
        visible = plan._visible(rows)
        if form == "boolean":
            return visible
        return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)

    def _hides_nothing(self) -> bool:
        """As in a decoding step without padding. A tracer is not asked, since it would fix the lengths."""
        if self.mask is not None or self.positions or torch.compiler.is_compiling():
            return False
        (_, _, seq_q, seq_k), (left, right) = self.shape, self.window
        if not type(seq_q) is type(seq_k) is int:
            return False
        return (left is None or left >= seq_k - 1) and (right is None or right >= seq_q - 1)

    def _visible(self, rows: slice) -> Tensor:
        (batch, _, seq_q, seq_k), (left, right) = self.shape, self.window
        each = {name: x.view(-1, 1, 1, 1) if isinstance(x, Tensor) else x for name, x in self.positions.items()}
        keys, queries = torch.arange(seq_k, device=self.device), torch.arange(seq_q, device=self.device)[rows, None]
        own = queries + each.get("q_offset", seq_k - seq_q)
        terms = []
        if "kv_starts" in each:
            terms.append(keys >= each["kv_starts"])
        if "kv_lengths" in each:
            terms.append(keys < each["kv_lengths"])
        if left is not None:
            terms.append(keys >= own - left)
        if right is not None:
            terms.append(keys <= (own + right if right else own))
        if self.mask is not None:
            terms.append(self.mask.to_dense(seq_q, seq_k)[..., rows, :])
        visible = functools.reduce(operator.and_, terms) if terms else torch.ones_like(keys, dtype=torch.bool)
        return visible.expand(batch, 1, queries.shape[0], seq_k)


def hidden_from(starts: Tensor, ends: Tensor) -> Part:
    """Both are (batch, Sk, n)."""
    return lambda device: masks.intervals(starts[:, None].to(device), ends[:, None].to(device))


def seen_by(first: Tensor, stop: Tensor, seq_q: int) -> Part:
    """Shows each key to the queries first <= i < stop. Both are (batch, Sk)."""
    starts = torch.stack([torch.zeros_like(first), stop], dim=-1)
    return hidden_from(starts, torch.stack([first, torch.full_like(stop, seq_q)], dim=-1))


class Chunks:
    """The part that shows each key to the queries of its chunk."""

    def __init__(self, size: int, places: Tensor, own_queries: Tensor, seq_q: int) -> None:
        self.size, self.seq_q = size, seq_q
        self.places = places  # (batch, Sk): how far each key lies from where the chunks are counted
        self.own_queries = own_queries  # (Sk,): each key's index as a query

    def __call__(self, device: torch.device) -> Mask:
        first = self.own_queries - self.places % self.size
        return seen_by(first, first + self.size, self.seq_q)(device)

    def within_documents(self, places: Tensor) -> "Chunks":
        """A key whose new place is negative keeps its old one."""
        places = places.to(self.places.device)
        return Chunks(self.size, places.where(places >= 0, self.places), self.own_queries, self.seq_q)
