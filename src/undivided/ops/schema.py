"""How a Problem travels through an operator.

Users store programs that hold the released operators, so their arguments are listed here and never change. A call
that uses any later field of `Problem` or `Options` goes to an extended operator instead. That takes two more
arguments: a list of the later tensors, and a description with their names and the later values.
"""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from undivided.core.problem import NUMBERS, TENSORS, Gradients, Options, Problem, score_names, tensor_names

VERSION = 1  # of the description

_TENSORS = (
    "q", "k", "v", "bias", "mask", "mask_intervals", "mask_bits", "sinks", "alibi_slopes", "q_lengths", "kv_lengths",
    "kv_starts", "q_offsets", "cu_seqlens_q", "cu_seqlens_k", "seed", "block_table", "descale_q", "descale_k",
    "descale_v",
)  # fmt: skip
_VALUES = {
    "scale": "float",
    "left": "SymInt?",
    "right": "SymInt?",
    "q_offset": "SymInt?",
    "softcap": "float?",
    "dropout": "float",
    "deterministic": "bool",
    "return_lse": "bool",
    "needs_grad": "bool",
    "traced": "bool",
    "heads_first": "bool",
    "max_seqlen_q": "SymInt?",
    "max_seqlen_k": "SymInt?",
    "batch_shape": "SymInt[]",
    "candidates": "str",
    "bias_grad": "bool",
    "sinks_grad": "bool",
}
_DEFAULTS: dict[str, Any] = Problem._field_defaults | Options._field_defaults | {"score_grads": ()}
_LATER_TENSORS = tuple(name for name in TENSORS if name not in _TENSORS)
_LATER_VALUES = tuple(
    name for name in (*Options._fields, *NUMBERS, "score_grads") if name not in _VALUES and name != "axes"
)


def text(results: Sequence[str], returns: str, *, extended: bool) -> str:
    """An operator's schema. `results` are the tensors that it takes after the problem's."""
    inputs = [f"Tensor{'?' * (name in _DEFAULTS)} {name}" for name in _TENSORS]
    values = [f"{kind} {name}" for name, kind in _VALUES.items()]
    later = ["Tensor[] later_tensors", "str description"] if extended else []
    return f"({', '.join([*inputs, *results, *values, *later])}) -> {returns}"


def is_extended(args: Sequence[Any]) -> bool:
    return isinstance(args[-1], str)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The operators' arguments that are not tensors. Given the same, both passes choose the same back end."""

    options: Options
    numbers: tuple[Any, ...]
    candidates: str
    # Inside an operator, tensors no longer say whether they require a gradient.
    bias_grad: bool
    sinks_grad: bool
    score_grads: tuple[bool, ...] = ()  # one for each of the score's tensors

    @staticmethod
    def of(problem: Problem, candidates: str, needs_grad: bool) -> "Settings":
        """For a canonical problem."""
        bias_grad = needs_grad and problem.bias is not None and problem.bias.requires_grad
        sinks_grad = needs_grad and problem.sinks is not None and problem.sinks.requires_grad
        score_grads = tuple([needs_grad and x.requires_grad for x in problem.score_tensors or ()])
        options = problem.options._replace(needs_grad=needs_grad, traced=True)
        return Settings(options, problem.numbers(), candidates, bias_grad, sinks_grad, score_grads)

    def names(self) -> tuple[str, ...]:
        """Of `Problem.tensors`."""
        return tensor_names(len(self.score_grads))

    def wanted(self) -> dict[str, bool]:
        """For each of `Gradients.flat`."""
        flags = True, True, True, self.bias_grad, self.sinks_grad, *self.score_grads
        return dict(zip(Gradients.names(len(self.score_grads)), flags, strict=True))

    def problem(self, tensors: Sequence[Any]) -> Problem:
        """From its tensors, which any results may follow."""
        return Problem.of(self.options, tensors[: len(TENSORS) + len(self.score_grads)], self.numbers)

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """From `Problem.tensors`, followed by any results."""
        own = self.names()
        given = dict(
            zip(
                (*own, *Options._fields, *NUMBERS),
                (*tensors[: len(own)], *self.options, *self.numbers),
                strict=True,
            )
        )
        given.update(candidates=self.candidates, bias_grad=self.bias_grad, sinks_grad=self.sinks_grad)
        given["score_grads"] = self.score_grads
        names = [name for name in (*_LATER_TENSORS, *own[len(TENSORS) :]) if given[name] is not None]
        later = [given[name] for name in names]
        values = [f"{name!r}: {given[name]!r}" for name in _LATER_VALUES if given[name] != _DEFAULTS[name]]
        given["batch_shape"] = given["batch_shape"] or ()
        released = (
            *[given.get(name) for name in _TENSORS],
            *tensors[len(own) :],
            *[given.get(name) for name in _VALUES],
        )
        if not names and not values:
            return released
        return *released, later, f"({VERSION}, {' '.join(names)!r}, {{{', '.join(values)}}})"


def parse(args: Sequence[Any]) -> tuple[list[Any], Settings]:
    """The inverse of `Settings.arguments`."""
    end = len(args) - 2 * is_extended(args)
    given = _DEFAULTS | dict(zip(_VALUES, args[end - len(_VALUES) : end], strict=True)) | _described(args)[1]
    given["batch_shape"] = tuple(given["batch_shape"]) or None
    options, numbers = Options._make(given[name] for name in Options._fields), tuple(given[name] for name in NUMBERS)
    settings = Settings(
        options, numbers, given["candidates"], given["bias_grad"], given["sinks_grad"], given["score_grads"]
    )
    return of_tensors(args, args), settings


def of_tensors(entries: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """From an entry for each argument, those for `Problem.tensors` and for the results."""
    given, end = dict(zip(_TENSORS, entries, strict=False)), len(args) - len(_VALUES)
    if is_extended(args):
        given.update(zip(_described(args)[0], entries[-2] or (), strict=False))
        end -= 2
    return [*map(given.get, _names(args)), *entries[len(_TENSORS) : end]]


def of_arguments(entries: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """The other way round for the forward operators, with None for every argument that is no tensor."""
    given = dict(zip(_names(args), entries, strict=True))
    if not is_extended(args):
        return *(given.get(name) for name in _TENSORS), *(None for _ in _VALUES)
    # Once an operator takes a list of tensors, PyTorch takes every empty list for one.
    values: Any = ([] if value == [] else None for value in args[len(_TENSORS) : -2])
    return *(given.get(name) for name in _TENSORS), *values, [given[name] for name in _described(args)[0]], None


def outline(args: Sequence[Any]) -> list[Any]:
    """All that `of_tensors` and `of_arguments` need of the arguments. It holds no tensor."""
    return [x if isinstance(x, str) else [] if isinstance(x, (list, tuple)) and not x else None for x in args]


def _names(args: Sequence[Any]) -> tuple[str, ...]:
    return tensor_names(len(_described(args)[1].get("score_grads", ())))


_literal = functools.lru_cache(1024)(ast.literal_eval)


def _described(args: Sequence[Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of the later tensors, and the later values."""
    if not is_extended(args):
        return [], {}
    version, names, values = _literal(args[-1])
    known = *_LATER_TENSORS, *_LATER_VALUES, *score_names(len(values.get("score_grads", ())))
    unknown = [name for name in (*names.split(), *values) if name not in known]
    if version > VERSION or unknown:
        needs = ", ".join(unknown) or f"version {version} of the operator's description"
        raise NotImplementedError(f"this program was traced by a later Undivided, and needs {needs}; upgrade it")
    return names.split(), values
