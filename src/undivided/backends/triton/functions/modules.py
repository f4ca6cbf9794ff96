"""Turns the source of a score function into functions that Triton can compile or interpret."""

import functools
import hashlib
import inspect
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from undivided.backends.common.expressions import lowering
from undivided.backends.triton.functions import library, source
from undivided.backends.triton.kernels import numbers, primitives, sums
from undivided.core.spec import ScoreFunction

_HELPERS = numbers, primitives, sums


class Module(NamedTuple):
    digest: str  # of all its code, which Triton's cache key does not cover, since no kernel names it
    functions: dict[str, Any]


@functools.lru_cache(1024)
def of(function: ScoreFunction, with_derivatives: bool, is_precise: bool) -> Module:
    text = source.of(lowering.lower(function, with_derivatives), is_precise)
    digest = hashlib.sha256("".join([text, *map(inspect.getsource, _HELPERS)]).encode()).hexdigest()[:32]
    name = f"score_{digest}"
    # Triton reads a function's source through `inspect`. An entry without a time is never compared with a file.
    linecache.cache[f"<{name}>"] = len(text), None, text.splitlines(keepends=True), f"<{name}>"
    scope = {key: x for module in _HELPERS for key, x in vars(module).items() if isinstance(x, triton.KernelInterface)}
    scope |= {"__name__": name, "triton": triton, "tl": tl, "library": library.functions()}
    exec(compile(text, f"<{name}>", "exec"), scope)
    return Module(digest, {key: scope[key] for key in ("result", "pull_back", "learn") if key in scope})
