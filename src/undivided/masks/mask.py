"""The Mask value: how it combines, and how it becomes the tensors of a call."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided.core import checks, torch_internals
from undivided.core.problem import Problem, Sizes
from undivided.masks import expressions, forms, pictures
from undivided.masks.expressions import Expression
from undivided.masks.extent import Extent
from undivided.masks.forms import Forms

_MOST_KEPT = 16  # decoding asks for a new size at every step


class Site(NamedTuple):
    """What a mask may need to know of a call."""

    seq_q: int
    seq_k: int
    offset: int | Tensor  # p = i + offset; a tensor is (batch..., 1, 1)
    device: torch.device


class Mask:
    """Says which keys each query sees. Made by the functions of `undivided.masks`, and never changed afterwards.

    `a & b` shows a key where both do and `a | b` where either does. `print` draws the first batch row and head.
    """

    def __init__(self, extent: Extent, positional: bool = False) -> None:
        self._extent = extent
        self._positional = positional  # it depends on `Site.offset`
        self._kept: dict[Hashable, Forms] = {}
        self._replayed = _recording(extent.device)  # a graph may write its tensors again

    def __init_subclass__(cls) -> None:
        # Errors from Python, PyTorch and us name a value's type, and only Mask is public. Pickle reads `__qualname__`.
        cls.__name__ = "Mask"

    def __and__(self, other: "Mask") -> "Mask":
        return _combine(self, other, union=False)

    def __or__(self, other: "Mask") -> "Mask":
        return _combine(self, other, union=True)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("a Mask has no truth value; combine masks with & and |, not with `and` and `or`")

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Mask":
        """A copy on that device, or this mask itself if it fits calls there. `non_blocking` is as for a tensor."""
        device, non_blocking = checks.device("device", device), checks.flag("non_blocking", non_blocking)
        return self if self._extent.device in (None, device) else self._copy(device, non_blocking)

    def to_dense(self, seq_q: int | None = None, seq_k: int | None = None) -> Tensor:
        """Booleans of shape (batch..., heads, Sq, Sk), True where visible, for a call with p = i + Sk - Sq.

        A length defaults to the longest that the mask was built for, or else to the other length.
        """
        site = self._site(seq_q, seq_k)
        visible = forms.visible(self._forms(site), torch.arange(site.seq_q, device=site.device), slice(0, site.seq_k))
        return visible.expand(*self._extent.outer, site.seq_q, site.seq_k).contiguous()

    def __repr__(self) -> str:
        return f"Mask for {self._extent.describe()}"

    def __str__(self) -> str:
        if (site := self._drawing_site()) is None:
            return repr(self)
        return "\n".join([repr(self), *pictures.text(self._picture(site), site.seq_q, site.seq_k)])

    def _repr_png_(self) -> bytes | None:
        site = self._drawing_site()
        return None if site is None else pictures.png(self._picture(site), site.seq_q, site.seq_k)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._extent = self._extent._replace(device=self._device())  # `map_location` moves the tensors alone

    def _build(self, site: Site) -> Forms:
        raise NotImplementedError("a Mask comes from one of the functions in undivided.masks")

    def _device(self) -> torch.device | None:
        """That of its tensors. A mask that has any also has `_copy`."""
        return None

    def _copy(self, device: torch.device, non_blocking: bool) -> "Mask":
        return self

    def _expression(self) -> "Expression[Mask]":
        return (self,)

    def _sample(self, site: Site, rows: Tensor, keys: Tensor) -> Tensor:
        """Booleans that broadcast to (rows, keys), of the first batch row and head."""
        return forms.visible(forms.first(self._forms(site)), rows, keys)

    def _picture(self, site: Site) -> Tensor:
        rows, keys = (pictures.samples(length, site.device) for length in (site.seq_q, site.seq_k))
        return self._sample(site, rows, keys).expand(len(rows), len(keys))

    def _forms(self, site: Site, batch: tuple[int, ...] | None = None) -> Forms:
        """Flattens `batch`, if given. Back ends know their plans by the identity of these tensors, so they are kept."""
        site = site if self._positional else Site(site.seq_q, site.seq_k, 0, site.device)
        changing = self._changing()
        key = None if changing else cache_key(site, batch)
        if key is not None and (kept := self._kept.get(key)) is not None:
            return kept
        built = self._build(site)
        built = forms.for_keeping(built if batch is None else forms.flatten_batch(built, batch))
        if key is None:
            return forms.aliases(built) if changing else built
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        return self._kept.setdefault(key, built)

    def _changing(self) -> bool:
        """Whether nothing may be kept for its tensors. A compiled call keeps nothing, and must not guard on this."""
        return not torch.compiler.is_compiling() and self._replayed

    def _site(self, seq_q: int | None, seq_k: int | None) -> Site:
        own = self._extent
        seq_q = own.seq_q if seq_q is None else size("seq_q", seq_q, 0)
        seq_k = own.seq_k if seq_k is None else size("seq_k", seq_k, 0)
        seq_q, seq_k = seq_k if seq_q is None else seq_q, seq_q if seq_k is None else seq_k
        if seq_q is None or seq_k is None:
            raise ValueError("seq_q must be given for a mask that fits any length, got None")
        device = torch.empty(0).device if own.device is None else own.device
        own.check_call(own.outer, seq_q, seq_k, device)
        return Site(seq_q, seq_k, seq_k - seq_q, device)

    def _drawing_site(self) -> Site | None:
        """None for a mask without a single pair, or without values."""
        if self._extent.device == torch.device("meta"):
            return None
        if any(axis == 0 for axis in (*self._extent.outer, self._extent.seq_q, self._extent.seq_k)):
            return None
        any_length = self._extent.seq_q is None and self._extent.seq_k is None
        return self._site(self._drawing_length() if any_length else None, None)

    def _drawing_length(self) -> int:
        """One that shows the pattern, for a mask that fits any."""
        return 16


class Stored(Mask):
    """A mask whose tensors are the same for every call."""

    def __init__(self, extent: Extent, stored: Forms) -> None:
        super().__init__(extent)
        self._stored = forms.for_keeping(stored)

    def _build(self, site: Site) -> Forms:
        return self._stored

    def _forms(self, site: Site, batch: tuple[int, ...] | None = None) -> Forms:
        return self._stored if batch is None and not self._changing() else super()._forms(site, batch)

    def _device(self) -> torch.device:
        return forms.device(self._stored)

    def _copy(self, device: torch.device, non_blocking: bool) -> Mask:
        copies = forms.mapped(lambda x: x.to(device, non_blocking=non_blocking), self._stored)
        return Stored(self._extent._replace(device=device), copies)


class _Combined(Mask):
    """Masks that cannot be combined until the call is known."""

    def __init__(self, parts: Expression[Mask], extent: Extent, positional: bool, changing: bool) -> None:
        super().__init__(extent, positional)
        self._parts, self._replayed = parts, self._replayed or changing

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_a" in state:  # as version 0.1.0 stored it
            a, b, union = (state.pop(name) for name in ("_a", "_b", "_union"))
            state["_parts"] = expressions.joined(a._expression(), b._expression(), union)
        super().__setstate__(state)

    def _build(self, site: Site) -> Forms:
        return expressions.evaluate(
            self._parts,
            lambda mask: mask._forms(site),
            lambda a, b, union: forms.either(a, b, site.seq_q, site.seq_k) if union else forms.both(a, b, site.seq_k),
        )

    def _device(self) -> torch.device | None:
        return next(filter(None, (mask._device() for mask in expressions.leaves(self._parts))), None)

    def _copy(self, device: torch.device, non_blocking: bool) -> Mask:
        parts = [x if isinstance(x, tuple) else x._copy(device, non_blocking) for x in self._parts]
        return _Combined(tuple(parts), self._extent._replace(device=device), self._positional, changing=False)

    def _expression(self) -> Expression[Mask]:
        return self._parts

    def _sample(self, site: Site, rows: Tensor, keys: Tensor) -> Tensor:
        return expressions.evaluate(
            self._parts, lambda mask: mask._sample(site, rows, keys), lambda a, b, union: a | b if union else a & b
        )

    def _drawing_length(self) -> int:
        return max(mask._drawing_length() for mask in expressions.leaves(self._parts))


def attach(mask: Mask, problem: Problem, batch: tuple[int, ...]) -> Problem:
    """The problem with the mask's tensors. `batch` has the caller's batch axes."""
    sizes, device = problem.sizes(), problem.q.device
    mask._extent.check_call((*batch, sizes.heads), sizes.seq_q, sizes.seq_k, device)
    site = Site(sizes.seq_q, sizes.seq_k, _offset(problem, sizes, batch) if mask._positional else 0, device)
    return forms.given_to(problem, mask._forms(site, None if len(batch) == 1 else batch))


def stored_forms(mask: object) -> tuple[Extent, Forms] | None:
    """For a Mask that gives the very same tensors to every eager call that it fits."""
    return (mask._extent, mask._stored) if type(mask) is Stored and not mask._replayed else None


def size(name: str, value: object, least: int) -> int:
    number = checks.integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if not torch.compiler.is_compiling() and number > forms.BEYOND:  # a traced size must stay unbounded
        raise ValueError(f"{name} must be at most {forms.BEYOND}, got {number}")
    return number


def _offset(problem: Problem, sizes: Sizes, batch: tuple[int, ...]) -> int | Tensor:
    if problem.q_offset is not None:
        return problem.q_offset
    offset: int | Tensor | None = problem.q_offsets
    if offset is None:
        seq_q, seq_k = sizes.seq_q, sizes.seq_k
        length_q = seq_q if problem.q_lengths is None else problem.q_lengths.clamp(0, seq_q)
        length_k = seq_k if problem.kv_lengths is None else problem.kv_lengths.clamp(0, seq_k)
        offset = length_k - length_q
    return offset.view(*batch, 1, 1) if isinstance(offset, Tensor) else offset


def _combine(a: Mask, b: object, union: bool) -> Mask:
    if not isinstance(b, Mask):
        hint = "; wrap a boolean tensor in masks.from_dense" if isinstance(b, Tensor) else ""
        raise TypeError(f"a Mask combines with another Mask, got {type(b).__name__}{hint}")
    parts, extent = expressions.joined(a._expression(), b._expression(), union), a._extent.join(b._extent)
    combined = _Combined(parts, extent, a._positional or b._positional, a._changing() or b._changing())
    # What can be done now is not repeated in each compiled or captured call.
    if combined._positional or extent.device is None or extent.spare_q or extent.spare_k:
        return combined
    if combined._replayed and not _recording(extent.device):  # it follows the replays that write its parts
        return combined
    if extent.seq_q is not None:
        return Stored(extent, combined._build(combined._site(None, None)))
    if isinstance(a, Stored) and isinstance(b, Stored):
        if not union:
            return Stored(extent, forms.both(a._stored, b._stored, seq_k=0))
        if a._stored.bits is None and b._stored.bits is None:
            return Stored(extent, forms.either(a._stored, b._stored, seq_q=0, seq_k=0))
    return combined


def _recording(device: torch.device | None) -> bool:
    """Whether tensors made now may belong to a CUDA graph: a captured one, or one that a compiler makes."""
    if device is None:
        return False
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def cache_key(site: Site, batch: tuple[int, ...] | None) -> Hashable:
    """None where tensors made now must not serve a later call, nor those of an earlier call this one."""
    if torch_internals.is_tracing() or isinstance(site.offset, Tensor) or torch_internals.are_transforms_active():
        return None
    if site.device.type != "cuda":
        return site, batch
    # A capture computes nothing yet, and its graph would outlive a kept tensor. Another stream could run ahead.
    if torch.cuda.is_current_stream_capturing():
        return None
    return site, batch, torch_internals.current_stream(site.device.index)
