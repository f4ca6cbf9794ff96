"""The Score value, and the functions that make one."""

import contextlib
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from undivided.core import checks, torch_internals
from undivided.core.checks import MAX_POSITION
from undivided.scores import tracing

# Dynamo guards on a function's key. It would take two closures of one function for the same,
# and might make an integer dynamic.
_numbers = itertools.count()
_functions: "weakref.WeakValueDictionary[str, _Function]" = weakref.WeakValueDictionary()


class Score:
    """A traced function of each score, with its tensors. `function` and `relative` make one."""

    def __init__(self, program: str, tensors: tuple[Tensor, ...]) -> None:
        self._program, self._tensors = program, tensors

    def __repr__(self) -> str:
        return f"Score of tensors with the shapes {[tuple(x.shape) for x in self._tensors]}"


def function(fn: Callable[..., Any]) -> Callable[..., Score]:
    """Turns `fn(score, b, h, p, j, *tensors)` into a function of those tensors alone, which returns a `Score`.

    `fn` gets one score, with its sequence b, query head h, query position p and key j. It may use PyTorch's pointwise
    operations, index its tensors with integers and read their sizes. It is traced once for each set of their dtypes and
    ranks, so the numbers that it closes over are constants. Its tensors get gradients.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (score, b, h, p, j, *tensors), got {type(fn).__name__}")
    return _Function(fn)


class _Function:
    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.key = fn, str(next(_numbers))
        self.programs: dict[tuple[tuple[torch.dtype, int], ...], str] = {}
        _functions[self.key] = self

    def __reduce__(self) -> tuple[Any, ...] | str:
        """By name if it has taken that of `fn`, as a decorator's result does. No copy may have this one's key."""
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name := self.fn.__qualname__)(sys.modules[self.fn.__module__]) is self:
                return name
        return function, (self.fn,)

    def __call__(self, *tensors: Tensor) -> Score:
        for index, x in enumerate(tensors):
            checks.tensor(f"tensor {index} of a score function", x, tracing.DTYPES)
        return Score(_program(self.key, tuple([(x.dtype, x.ndim) for x in tensors])), tensors)


@torch_internals.assume_constant_result
def _program(key: str, kinds: tuple[tuple[torch.dtype, int], ...]) -> str:
    owner = _functions[key]
    if (program := owner.programs.get(kinds)) is None:
        program = owner.programs[kinds] = tracing.of_function(owner.fn, kinds)
    return program


@function
def _relative(score: Tensor, b: Tensor, h: Tensor, p: Tensor, j: Tensor, table: Tensor, zero: Tensor) -> Tensor:
    # The inner clamp changes no value. It lets a kernel count in 32 bits.
    return score + table[h, (j - p + zero.clamp(-MAX_POSITION, MAX_POSITION)).clamp(min=0)]


def relative(table: Tensor, zero: int) -> Score:
    """Adds `table[h, clamp(j - p + zero, 0, n - 1)]`: a learned relative bias, in linear memory.

    Args:
        table: (heads, n) floats, or (1, n) for all heads alike. It gets a gradient.
        zero: The column for a key at the query's own position.
    """
    if checks.tensor("table", table, checks.FLOATS).ndim != 2:
        raise ValueError(f"table must have shape (heads, n), got {tuple(table.shape)}")
    if abs(zero := checks.integer("zero", zero)) > MAX_POSITION:
        raise ValueError(f"zero must be between {-MAX_POSITION} and {MAX_POSITION}, got {zero}")
    # As a tensor, so that a new value is no new function.
    column = torch.full((), zero, dtype=torch.int64, device=table.device)
    return _Relative(_relative(table, column)._program, (table, column))


class _Relative(Score):
    """Its table has a row for each head, which a call checks: clamping would hide a mistake."""


def signature(score: object) -> tuple[Hashable, tuple[Tensor, ...] | None]:
    """What `fields` reads besides its tensors' types, and those. Raises TypeError unless they are plain tensors."""
    if not isinstance(score, Score) or any(type(x) not in (Tensor, torch.nn.Parameter) for x in score._tensors):
        raise TypeError
    return (score._program, isinstance(score, _Relative) and len(score._tensors[0])), score._tensors or None


def fields(score: object, heads: int, device: torch.device) -> tuple[str, tuple[Tensor, ...]]:
    """The program and the tensors, for a call."""
    if not isinstance(score, Score):
        hint = "; call it with its tensors, if any" if isinstance(score, _Function) else ""
        hint = hint or ("; decorate it with scores.function, and call that" if callable(score) else "")
        got = "function" if hint else type(score).__name__
        raise TypeError(f"score must be a Score from undivided.scores, got {got}{hint}")
    for index, x in enumerate(score._tensors):
        checks.tensor(f"tensor {index} of score", x, tracing.DTYPES, device)
    if isinstance(score, _Relative) and (rows := score._tensors[0].shape[0]) != heads and rows != 1:
        raise ValueError(f"the table of scores.relative must have a row for each of the {heads} heads, got {rows}")
    return score._program, score._tensors
