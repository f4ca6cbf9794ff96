"""Asks each back end why it cannot run a Problem, picks the first that can, and explains the choice."""

import dataclasses
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, cast

import torch

from undivided import jit
from undivided.backends import NAMES, Backend, Plan, empty, hopper, known_name, scope  # noqa: F401  (hopper loads now)
from undivided.core import devices
from undivided.core.problem import TENSORS, Problem
from undivided.core.spec import MASK_BLOCKS, Spec

_BORROWED = ("cudnn", "flash", "efficient")

# A list of candidates is a string of names and commas, because an operator can carry that. Empty means automatic.
_PLAIN_ORDER = "hopper,cudnn,flash,triton,efficient,blockwise"
_MASKED_ORDER = "hopper,triton,cudnn,flash,efficient,blockwise"
_CPU_ORDER = _PLAIN_ORDER.replace("triton,", "")  # Triton's interpreter is for tests
_PROCESS_CANDIDATES = os.environ.get("UNDIVIDED_BACKENDS", "").strip()
_MOST_SPECS = 1024
# How a refusal names a feature, where its field's name will not do.
_WORDS = {
    **dict.fromkeys(("mask_intervals", "mask_bits", *MASK_BLOCKS), "Mask, which it would have to make dense"),
    "batch_shape": "mask or bias with several batch axes",
    "block_table": "paged cache",
    "deterministic": "deterministic=True: it is not deterministic",
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), "packed sequences"),
    **dict.fromkeys(("fp8", "descale_q", "descale_k", "descale_v"), "FP8"),
    "seed": "dropout",
    "tree_causal": "tree_mask",
    **dict.fromkeys(("score", "score_tensors"), "score function"),
    "index_block": "indices",
}


class Choice(NamedTuple):
    name: str
    plan: Plan
    is_planned: bool = False  # it takes a problem's axes as they are


_EMPTY = Choice("", empty)
# For a list of candidates and a spec: the back ends that take it, in order, up to the last that has ever been chosen.
# One that has not has None.
_takers: dict[Hashable, dict[Backend, Choice | None]] = {}
_reported: set[tuple[str, str]] = set()
_report_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`backend` is the choice, or None if every candidate refuses. `reasons` has each candidate's refusals."""

    call: str
    backend: str | None
    reasons: dict[str, tuple[str, ...]]

    def __repr__(self) -> str:
        lines = [f"{self.backend or 'No back end'} runs {self.call}"]
        for name, reasons in self.reasons.items():
            verdict = "chosen" if name == self.backend else "; ".join(reasons) or "could run it, but comes later"
            lines.append(f"  {name}: {verdict}")
        return "\n".join(lines)


def candidates(backend: str | None) -> str:
    """The back ends that a call may take here and now."""
    if backend is not None:
        return known_name("backend", backend)
    return (scope.traced() if torch.compiler.is_dynamo_compiling() else scope.current()) or _PROCESS_CANDIDATES


def choose(problem: Problem, names: str) -> Choice:
    """The first candidate that accepts the problem. An empty problem gets a nameless stand-in."""
    sizes = problem.sizes()
    if 0 in sizes:
        return _EMPTY
    key = names, Spec.key(problem)
    if takers := _takers.get(key):
        for backend, choice in takers.items():
            if not any(backend.size_refusals(problem, sizes)):
                if choice is not None:
                    return choice
                break
    return _choose_anew(problem, names, key)


def lasting_choice(problem: Problem, names: str) -> Choice | None:
    """That of a problem which has run, if it has a plan and would be the same for any lengths of as many bits."""
    sizes = problem.sizes()
    backend, choice = next(iter(_takers.get((names, Spec.key(problem)), {}).items()), (None, None))
    if backend is None or choice is None or not choice.is_planned or 0 in sizes:
        return None
    longest = sizes._replace(seq_q=2 * sizes.seq_q, seq_k=2 * sizes.seq_k)  # ours refuse only sizes that are too large
    return None if any(backend.size_refusals(problem, longest)) else choice


def _choose_anew(problem: Problem, names: str, key: Hashable) -> Choice:
    explanation, spec = explain(problem, names, stop_at_choice=True), Spec.of(problem)
    if (name := explanation.backend) is None:
        raise ValueError(f"{explanation}\nAllow another back end: blockwise runs every call.")
    _report(problem, explanation, automatic=not names)
    chosen: Any = load(name)
    choice = Choice(name, chosen.plan(spec), True) if hasattr(chosen, "plan") else Choice(name, chosen)
    takers = dict.fromkeys(x for x in map(load, explanation.reasons) if not any(_refusals(x, spec)))
    if len(_takers) >= _MOST_SPECS:
        _takers.clear()
    _takers[key] = takers | _takers.get(key, {}) | {chosen: choice}
    return choice


def explain(problem: Problem, names: str, *, stop_at_choice: bool = False) -> Explanation:
    chosen, reasons, spec, sizes = None, {}, Spec.of(problem), problem.sizes()
    for entry in (names or _automatic(problem)).split(","):
        name = known_name("each name in UNDIVIDED_BACKENDS", entry.strip())
        backend = load(name)
        reasons[name] = tuple(dict.fromkeys((*_refusals(backend, spec), *backend.size_refusals(problem, sizes))))
        if chosen is None and not reasons[name]:
            chosen = name
            if stop_at_choice:
                break
    return Explanation(_kind(problem.canonical()), chosen, reasons)


def _refusals(backend: Backend, spec: Spec) -> Iterator[str]:
    yield from backend.refusals(spec)
    for feature in sorted(spec.features - backend.FEATURES):
        yield f"takes no {_WORDS.get(feature, feature)}"


def _automatic(problem: Problem) -> str:
    """The vendor's kernels are tuned for each card, but for plain calls: they skip no block of a mask."""
    if problem.q.is_cpu:
        return _CPU_ORDER
    per_score = problem.bias, problem.mask, problem.mask_intervals, problem.mask_bits
    return _PLAIN_ORDER if all(tensor is None for tensor in per_score) else _MASKED_ORDER


def load(name: str) -> Backend:
    package = "undivided.backends.borrowed" if name in _BORROWED else "undivided.backends"
    return cast(Backend, importlib.import_module(f"{package}.{name}"))


def _kind(problem: Problem) -> str:
    """A call in words, without the sizes and values that change from step to step."""
    q, k, v, options = problem.q, problem.k, problem.v, problem.options
    features = {
        "FP8 K and V": k.dtype != q.dtype,
        f"V head size {v.shape[3]}": v.shape[3] != q.shape[3],
        f"{k.shape[2]} KV heads": k.shape[2] != q.shape[2],
        "causal": options.right == 0 or options.tree_causal,
        "window": options.left is not None or bool(options.right),
        "q_offset": problem.q_offset is not None,
        **{name: getattr(problem, name) is not None for name in TENSORS[3:] if name != "seed"},
        **{name: getattr(options, name) for name in ("softcap", "dropout", "deterministic", "return_lse")},
        "a score function": options.score is not None,
        "return_max": options.return_max,
        "gradients": options.needs_grad,
    }
    words = [f"{q.shape[2]} heads of size {q.shape[3]}", *(name for name, used in features.items() if used)]
    gpu = devices.describe(q.device)
    place = q.device if gpu is None or gpu.present else gpu.architecture
    return f"{str(q.dtype).removeprefix('torch.')} attention on {place} with {', '.join(words)}"


def _report(problem: Problem, explanation: Explanation, automatic: bool) -> None:
    gpu = devices.describe(problem.q.device)
    if automatic and gpu and gpu.is_hopper and explanation.reasons.get("hopper") == ((obstacle := jit.obstacle()),):
        warnings.warn(
            f"Undivided runs without its fastest kernels on this {gpu.name}, because {obstacle}", stacklevel=1
        )
    slow = automatic and explanation.backend == "blockwise" and not problem.q.is_cpu
    log = os.environ.get("UNDIVIDED_LOG") == "1"
    if not slow and not log:
        return
    with _report_lock:
        if (kind := (explanation.call, str(explanation.backend))) in _reported:
            return
        _reported.add(kind)
    if log:
        print(f"undivided: {explanation}", file=sys.stderr)
    if slow:
        warnings.warn(
            f'No fused kernel takes this call (backend="blockwise" silences this). {explanation}', stacklevel=1
        )
