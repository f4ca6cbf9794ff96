"""Lets an eager call skip its checks and its dispatch, if an earlier one differed in addresses and lengths alone.

A signature holds all else that those two read: the options, PyTorch's modes, and each tensor's dtype, device and shape.
Of a length it holds the number of bits, and which axes of other tensors agree with it.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from undivided.api.arguments import scalars
from undivided.api.arguments.shared import Shared
from undivided.api.arguments.tensors import int32
from undivided.backends import dispatch
from undivided.backends.dispatch import Choice
from undivided.core import torch_internals
from undivided.core.checks import MAX_POSITION
from undivided.core.problem import Problem
from undivided.masks.mask import stored_forms
from undivided.scores import score as scores

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_MOST_SIGNATURES = 1024
_PER_SCORE = ("mask", "bias")
_INTEGERS = frozenset({"q_lengths", "kv_lengths", "kv_starts", "q_offsets", "block_table"})
_PER_QUERY = frozenset({"out", "tree_mask", "indices"})
_DESCALES = tuple(enumerate(("descale_q", "descale_k", "descale_v")))
_NUMBERS = frozenset({float, int})
# Fields of a problem that take another's value if they are not given.
_DEFAULTS_TO = {"cu_seqlens_k": "cu_seqlens_q", "max_seqlen_k": "max_seqlen_q"}


_all_known: list[Any] = []
_Conversion = Callable[[Tensor], Tensor]


class _Shortcut(NamedTuple):
    """How the checks turned such a call into a problem, and who ran it."""

    template: tuple[Any, ...]  # its fields after q, k and v
    # The index of each field that comes from an argument, that argument, and what is done to it.
    sources: tuple[tuple[int, str, _Conversion | None], ...]
    casts: tuple[tuple[int, torch.dtype], ...]  # of q, k and v, under autocast
    choice: Choice | None  # if it is the same for all these lengths, and has a plan


class Shortcuts:
    """For one public call in one layout. `q_axis` and `kv_axis` are the axes that hold the lengths."""

    def __init__(self, q_rank: int, q_axis: int, kv_rank: int, kv_axis: int) -> None:
        self._q_axis, self._kv_axis = q_axis, kv_axis
        self._rest_of_q = operator.itemgetter(*(axis for axis in range(q_rank) if axis != q_axis))
        self._rest_of_kv = operator.itemgetter(*(axis for axis in range(kv_rank) if axis != kv_axis))
        self._known: dict[Hashable, _Shortcut] = {}
        _all_known.append(self._known)

    def find(
        self, q: Tensor, k: Tensor, v: Tensor, shared: Shared, backend: str | None, given: dict[str, Any]
    ) -> tuple[Hashable, Problem | None, Choice | None]:
        """The call's signature, if it can have one, and what is known of that.

        `given` has the call's other arguments, by the names of their fields. It gains the fields that come from
        `shared` or from a Mask.
        """
        modes = None if _is_dynamo_compiling() else torch_internals.eager_modes()
        if modes is None or not type(q) is type(k) is type(v) is Tensor:
            return None, None, None
        (
            causal, window, offset, scale, softcap, slopes, sinks, dropout, descale, return_lse, deterministic,
            score, return_max, indices, index_block,
        ) = shared  # fmt: skip
        try:
            later = None
            if not (score is indices is None and return_max is False and type(index_block) is int and index_block == 1):
                later = _add_later_fields(given, shared)
            if not offset is slopes is sinks is descale is None:
                _add_fields(given, shared, q)
            of_q, of_k, of_v, kv_axis, rest_of_kv = q.shape, k.shape, v.shape, self._kv_axis, self._rest_of_kv
            seq_q, seq_k = of_q[self._q_axis], of_k[kv_axis]
            # Types count, because 1 must not pass for True. One flat tuple is the quickest to make and to compare.
            signature: Any = (
                causal, window, scale, softcap, dropout, return_lse, deterministic,
                type(causal), window and tuple(map(type, window)), type(scale), type(softcap), type(dropout),
                type(return_lse), type(deterministic), later, backend, dispatch.scope.current(), modes,
                q.dtype, q.device, q.requires_grad, len(of_q), self._rest_of_q(of_q), seq_q.bit_length(),
                k.dtype, k.device, k.requires_grad, len(of_k), rest_of_kv(of_k), seq_k.bit_length(),
                v.dtype, v.device, v.requires_grad, len(of_v), rest_of_kv(of_v), seq_k == of_v[kv_axis],
                _described(given, of_q, seq_q, seq_k) if given else None,
            )  # fmt: skip
            known = self._known.get(signature)
            if known is None:
                return signature, None, None
            template, sources, casts, choice = known
            fields = [q, k, v, *template]
            for index, argument, convert in sources:
                fields[index] = given[argument] if convert is None else convert(given[argument])
            for index, dtype in casts:
                fields[index] = fields[index].to(dtype)
        except (TypeError, ValueError, IndexError, RuntimeError):  # the checks will say what is wrong, if anything is
            return None, None, None
        return signature, tuple.__new__(Problem, fields), choice

    def remember(
        self, signature: Hashable, problem: Problem, inputs: tuple[Tensor, ...], given: dict[str, Any], candidates: str
    ) -> None:
        """For a call that has run, if what the checks did to its tensors can be repeated. `inputs` are q, k and v."""
        changed = {index: x for index, x in enumerate((problem.q, problem.k, problem.v)) if x is not inputs[index]}
        if any(x.shape != inputs[index].shape for index, x in changed.items()):
            return
        casts = tuple((index, x.dtype) for index, x in changed.items())
        if not (problem.q.is_cuda or problem.q.is_cpu):  # `eager_modes` knows the autocast of no other device
            return
        given = {name: value for name, value in given.items() if value is not None}
        template = Problem(q=None, k=None, v=None, options=problem.options)._asdict()  # type: ignore[arg-type]
        sources: list[tuple[int, str, _Conversion | None]] = []
        for field in Problem._field_defaults:
            value, argument = getattr(problem, field), field if field in given else _DEFAULTS_TO.get(field, field)
            if value is None:
                continue
            if argument not in given and not isinstance(value, Tensor):
                template[field] = value
            elif argument in given and (value is given[argument] or not isinstance(value, Tensor)):
                sources.append((Problem._fields.index(field), argument, None))
            elif argument in given and (convert := _conversion(field, given[argument], value)):
                sources.append((Problem._fields.index(field), argument, convert))
            else:
                return
        if problem.options.dropout:
            problem = problem._replace(seed=problem.q)  # any tensor, for the spec to be that which ran
        choice = dispatch.lasting_choice(problem, candidates)
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        self._known[signature] = _Shortcut(tuple(template.values())[3:], tuple(sources), casts, choice)


class WriteShortcuts:
    """For `write_cache`, whose length is its number of tokens."""

    def __init__(self) -> None:
        self._known: set[Hashable] = set()
        _all_known.append(self._known)

    def find(self, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Hashable, bool]:
        """The call's signature, if it can have one, and whether that has passed the checks."""
        are_plain = type(k_cache) is type(v_cache) is type(slots) is type(k) is type(v) is Tensor
        if _is_dynamo_compiling() or not are_plain or (modes := torch_internals.eager_modes()) is None:
            return None, False
        try:
            (tokens,), (k_tokens, k_heads, k_dim), (v_tokens, v_heads, v_dim) = slots.shape, k.shape, v.shape
            signature = (
                (tokens == k_tokens == v_tokens, slots.dtype, slots.device, slots.is_contiguous(), modes),
                (k_cache.dtype, k_cache.device, k_cache.requires_grad, k_cache.shape, k_cache.stride()),
                (v_cache.dtype, v_cache.device, v_cache.requires_grad, v_cache.shape, v_cache.stride()),
                (
                    k.dtype,
                    k.device,
                    k.requires_grad,
                    k_heads,
                    k_dim,
                    v.dtype,
                    v.device,
                    v.requires_grad,
                    v_heads,
                    v_dim,
                ),
            )
        except (ValueError, RuntimeError):
            return None, False
        return signature, signature in self._known

    def remember(self, signature: Hashable) -> None:
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        self._known.add(signature)


def forget() -> None:
    """For whoever changes what the checks or the dispatch would say, as tests do."""
    for known in _all_known:
        known.clear()


def _add_fields(given: dict[str, Any], shared: Shared, q: Tensor) -> None:
    """The options that are fields of a problem."""
    offset, descale = shared.q_offset, shared.descale
    if shared.alibi_slopes is not None:
        given["alibi_slopes"] = shared.alibi_slopes
    if shared.sinks is not None:
        given["sinks"] = shared.sinks
    if offset is not None:
        given["q_offsets" if isinstance(offset, Tensor) else "q_offset"] = offset
    if descale is not None:
        if type(descale) is not tuple or len(descale) != 3:
            raise TypeError
        for index, name in _DESCALES:
            if (x := descale[index]) is not None:
                given[name] = scalars.eager_factor(name, x, q) if type(x) in _NUMBERS else x


def _add_later_fields(given: dict[str, Any], shared: Shared) -> tuple[Any, ...]:
    """Likewise for a score function and for indices. Returns what else the checks read of those options."""
    of_score = None
    if shared.score is not None:
        of_score, given["score_tensors"] = scores.signature(shared.score)
    given["indices"] = shared.indices
    return of_score, shared.return_max, type(shared.return_max), shared.index_block, type(shared.index_block)


def _described(given: dict[str, Any], of_q: torch.Size, seq_q: int, seq_k: int) -> tuple[Hashable, ...]:
    """Raises TypeError for a value that only the checks can judge."""
    entries: list[Hashable] = []
    forms = None
    for name, x in given.items():
        if x is None:
            continue
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            shape = x.shape
            if name in _PER_SCORE:
                batch, heads, rows, keys = shape if (rank := len(shape)) == 4 else (*(1,) * (4 - rank), *shape)
                entries += name, x.dtype, x.device, x.requires_grad, rank, batch, heads
                entries += -1 if rows == seq_q else rows, -1 if keys == seq_k else keys
            elif name not in _PER_QUERY:
                entries += name, x.dtype, x.device, x.requires_grad, shape, x.stride()
            elif name == "indices":
                entries += name, x.dtype, x.device, shape[:-3], shape[-3] == seq_q, shape[-2:]
            elif name == "out":
                entries += name, x.dtype, x.device, x.requires_grad, shape[:-1] == of_q[:-1], shape[-1]
            else:
                entries += name, x.dtype, x.device, shape[:-2], shape[-2] == seq_q, shape[-1] == seq_q, shape[-1] == 0
        elif kind is int and 0 <= x <= MAX_POSITION:
            entries.append(name)
        elif name == "score_tensors":
            entries += [(y.dtype, y.device, y.requires_grad, *map(int.bit_length, y.shape)) for y in x]
        elif name == "mask" and (stored := stored_forms(x)):
            extent, forms = stored
            entries += name, extent, seq_q, seq_k, forms.intervals is None, forms.bits is None
            entries += forms.key_block, forms.query_block
        else:
            raise TypeError
    if forms:
        given["mask_intervals"], given["mask_bits"] = forms.intervals, forms.bits
    return tuple(entries)


def _conversion(field: str, given: object, value: Tensor) -> _Conversion | None:
    """The one by which the checks made this field of its argument, if it is known."""
    if not isinstance(given, Tensor):
        return None
    if field in _PER_SCORE:
        return operator.itemgetter((None,) * (4 - given.ndim)) if given.ndim < 4 else None
    if field in _INTEGERS and given.shape == value.shape:
        return int32
    is_same_memory = (value.data_ptr(), value.dtype, value.numel()) == (given.data_ptr(), given.dtype, given.numel())
    is_view = is_same_memory and value.is_contiguous() and given.is_contiguous()
    return operator.methodcaller("view", value.shape) if is_view else None
