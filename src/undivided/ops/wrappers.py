"""As `route`, for a call whose tensors may wrap others, and so have no memory that a kernel could read.

DTensors give way to their local parts. Any other wrapper, such as the result of a collective that is still under way,
gets the operator, which it unwraps or refuses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from undivided.core import torch_internals
from undivided.core.problem import Append, Problem
from undivided.ops import route
from undivided.ops.passes import Results

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), bool})


def run(problem: Problem, candidates: str, out: Tensor | None = None) -> Results:
    """`out` never comes with DTensors."""
    values, out = problem.tensors(), _if_writable(out)
    if _are_plain(values):
        return route.run(problem, candidates, out)
    if has_dtensor(values):
        from undivided.ops import sharding

        split = sharding.split_of(problem, pinned=False)
        return sharding.results(problem, split, *run(sharding.local_problem(problem, split), candidates))
    if has_wrapper(values):
        problem = problem._replace(options=problem.options._replace(traced=True))
    return route.run(problem, candidates, out)


def run_cached(problem: Problem, job: Append | None, candidates: str, out: Tensor | None = None) -> Results:
    values, out = (*problem.tensors(), *(() if job is None else job)), _if_writable(out)
    if _are_plain(values):
        return route.run_cached(problem, job, candidates, out)
    if has_dtensor(values):
        from undivided.ops import sharding

        local_job, split = None if job is None else sharding.local_job(job), sharding.split_of(problem, job is not None)
        local_results = run_cached(sharding.local_problem(problem, split), local_job, candidates)
        return sharding.results(problem, split, *local_results)
    if has_wrapper(values):
        return run(problem if job is None else problem._replace(kv_lengths=append(job)), candidates)
    return route.run_cached(problem, job, candidates, out)


def append(job: Append) -> Tensor:
    if _are_plain(job):
        return route.append(job)
    if has_dtensor(job):
        from undivided.ops import sharding

        return append(sharding.local_job(job))
    return torch.ops.undivided.append.default(*job.canonical()) if has_wrapper(job) else route.append(job)


def is_dtensor(value: object) -> bool:
    """Importing that class takes a second. And under torch 2.9's Dynamo, `hasattr` finds none of its methods."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "placements")


def _if_writable(out: Tensor | None) -> Tensor | None:
    """A wrapper is left to `route.deliver`."""
    return None if out is None or has_wrapper((out,)) else out


def _are_plain(values: Sequence[Any]) -> bool:
    """A quick test, which Dynamo cannot trace."""
    return not torch.compiler.is_dynamo_compiling() and _PLAIN.issuperset(map(type, values))


def has_dtensor(values: Sequence[Any]) -> bool:
    return any([is_dtensor(value) for value in values])  # noqa: C419  (for Dynamo)


def has_wrapper(values: Sequence[Any]) -> bool:
    """A tracer takes the operator anyway."""
    return not torch_internals.is_tracing() and any(map(torch_internals.is_wrapper, values))
