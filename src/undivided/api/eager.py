"""Runs each public call: by a shortcut if there is one, and otherwise through its checks, which leave one.

Only a call of plain tensors has a signature, so only the others are searched for `wrappers`. The output that these
functions return is `out` only if a kernel could write there.
"""

from typing import Any

import torch
from torch import Tensor

from undivided.api.arguments import caches, outputs, problems
from undivided.api.arguments.shared import Shared
from undivided.api.arguments.tensors import flattens
from undivided.api.shortcuts import Shortcuts, WriteShortcuts
from undivided.backends import dispatch
from undivided.core import checks, value_checks
from undivided.core.axes import Axes
from undivided.core.problem import Append, Problem, Rotation
from undivided.masks import Mask
from undivided.ops import appends, route, wrappers
from undivided.ops.passes import Results

_PACKED = Shortcuts(q_rank=3, q_axis=0, kv_rank=3, kv_axis=0)
_PAGED = Shortcuts(q_rank=3, q_axis=0, kv_rank=4, kv_axis=0)
_CACHED = Shortcuts(q_rank=4, q_axis=1, kv_rank=4, kv_axis=1)
_WRITES = WriteShortcuts()
_UNWRAPPED = frozenset({Tensor, torch.nn.Parameter})


class Dense:
    """`attention` in one order of the axes. Adapters have some of their own."""

    def __init__(self, axes: Axes, heads_first: bool = False) -> None:
        self._axes, self._heads_first = axes, heads_first
        self._shortcuts = Shortcuts(q_rank=4, q_axis=axes.q.index("s"), kv_rank=4, kv_axis=axes.kv.index("s"))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        shared: Shared,
        backend: str | None = None,
        q_lengths: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        kv_starts: Tensor | None = None,
        mask: Tensor | Mask | None = None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Results:
        given: dict[str, Any] = {}
        if not q_lengths is kv_lengths is kv_starts is mask is bias is None:
            given = {
                "q_lengths": q_lengths,
                "kv_lengths": kv_lengths,
                "kv_starts": kv_starts,
                "mask": mask,
                "bias": bias,
            }
        if out is not None:
            given["out"] = out
        signature, problem, choice = self._shortcuts.find(q, k, v, shared, backend, given)
        if problem is not None:
            return _run_shortcut(q, k, v, given, problem, choice, backend, out)

        problem = problems.dense(
            q, k, v, shared, self._axes, self._heads_first, q_lengths, kv_lengths, kv_starts, mask, bias
        )
        flat_out = None
        if out is not None:
            outputs.check(out, problem, q)
            flat_out = out.flatten(0, -4) if flattens(out) else None
        run = wrappers.run if signature is None else route.run
        result, lse, largest = run(problem, candidates := dispatch.candidates(backend), flat_out)
        if signature is not None:
            self._shortcuts.remember(signature, problem, (q, k, v), given, candidates)
        if q.ndim > 4:
            result = out if out is not None and result is flat_out else result.unflatten(0, q.shape[:-3])
            lse, largest = [None if x is None else x.unflatten(0, q.shape[:-3]) for x in (lse, largest)]
        return result, lse, largest


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, shared: Shared, backend: str | None, out: Tensor | None, fields: dict[str, Any]
) -> Results:
    """`fields` are the other arguments of `attention_varlen`."""
    shortcuts, given = _PACKED if fields["block_table"] is None else _PAGED, fields.copy()
    if out is not None:
        given["out"] = out
    signature, problem, choice = shortcuts.find(q, k, v, shared, backend, given)
    if problem is not None:
        return _run_shortcut(q, k, v, given, problem, choice, backend, out)
    problem = problems.packed(q, k, v, shared=shared, **fields)
    if out is not None:
        outputs.check(out, problem, q)
    run = wrappers.run if signature is None else route.run
    results = run(problem, candidates := dispatch.candidates(backend), out)
    if signature is not None:
        shortcuts.remember(signature, problem, (q, k, v), given, candidates)
    return results


def attend_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    shared: Shared,
    backend: str | None,
    out: Tensor | None,
    fields: dict[str, Any],
) -> Results:
    """`fields` are the other arguments of `attention_with_cache`."""
    k, v = fields["k"], fields["v"]
    given = {**fields, "kv_lengths": fields["cache_lengths"], "k_cache": k_cache, "v_cache": v_cache}
    if out is not None:
        given["out"] = out
    signature, problem, choice = _CACHED.find(q, k_cache, v_cache, shared, backend, given)
    # Values that can be read are checked before the append.
    if problem is not None and choice is not None and not value_checks.may_read(q):
        try:
            if out is not None:
                outputs.check_memory(out, problem, (k, v))
            if k is not None:
                assert problem.kv_lengths is not None
                where = problem.kv_lengths, problem.block_table
                append = Append(k_cache, v_cache, k, v, *where, problem.descale_k, problem.descale_v, False)
                problem = problem._replace(kv_lengths=appends.run(append))
            return route.run_planned(choice, problem, out)
        except (RuntimeError, TypeError):
            _check_layouts(given, q=q)
            raise
    problem, job = caches.cached(q, k_cache, v_cache, shared=shared, **fields)
    if out is not None:
        outputs.check(out, problem, q, (k, v))
    run = wrappers.run_cached if signature is None else route.run_cached
    results = run(problem, job, candidates := dispatch.candidates(backend), out)
    if signature is not None and (job is None or (job.k is k and job.v is v)):
        _CACHED.remember(signature, problem, (q, k_cache, v_cache), given, candidates)
    return results


def attend_rotated(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, shared: Shared, fields: dict[str, Any], rotation: Rotation
) -> Results | None:
    """For adapters: `attend_cached` with q and k rotated, if one launch can do that and append.

    Otherwise it returns None, and has written nothing. So it does for a traced call, and where values are checked.
    """
    k, v = fields["k"], fields["v"]
    if torch.compiler.is_dynamo_compiling() or not _UNWRAPPED.issuperset(map(type, (q, k, v, *rotation[:3]))):
        return None
    if not appends.may_rotate(q):
        return None
    given = {**fields, "kv_lengths": fields["cache_lengths"], "k_cache": k_cache, "v_cache": v_cache}
    signature, problem, choice = _CACHED.find(q, k_cache, v_cache, shared, None, given)
    if signature is None:
        return None
    if problem is None or choice is None:
        problem, job = caches.cached(q, k_cache, v_cache, shared=shared, **fields)
        if job is None or job.k is not k or job.v is not v:
            return None
        dispatch.choose(problem, dispatch.candidates(None))  # it must fail before anything is written
    if problem.q is not q or problem.options.needs_grad:  # autocast's rounding comes after the rotation
        return None
    assert problem.kv_lengths is not None
    where = problem.kv_lengths, problem.block_table
    job = Append(k_cache, v_cache, k, v, *where, problem.descale_k, problem.descale_v, False)
    try:
        caches.check_rotation(rotation, q)
        if (written := appends.run_rotated(job, q, rotation)) is None:
            return None
    except RuntimeError:
        _check_layouts(given, q=q)
        raise
    rotated = problem._replace(q=written[0], kv_lengths=written[1])
    if choice is not None:
        return route.run_planned(choice, rotated, None)
    results = route.run(rotated, candidates := dispatch.candidates(None))
    _CACHED.remember(signature, problem, (q, k_cache, v_cache), given, candidates)
    return results


def write_cache(k_cache: Tensor, v_cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, descale: object) -> None:
    signature, is_known = _WRITES.find(k_cache, v_cache, slots, k, v) if descale is None else (None, False)
    if is_known and not value_checks.may_read(k):
        try:
            appends.run(Append(k_cache, v_cache, k, v, slots, None, None, None, True))
        except (RuntimeError, TypeError):
            _check_layouts({}, k=k, v=v)
            raise
        return
    job = caches.slotted(k_cache, v_cache, slots, k, v, descale)
    wrappers.append(job)
    if signature is not None and job.k is k and job.v is v and job.starts is slots and (k.is_cuda or k.is_cpu):
        _WRITES.remember(signature)


def _run_shortcut(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: dict[str, Any],
    problem: Problem,
    choice: dispatch.Choice | None,
    backend: str | None,
    out: Tensor | None,
) -> Results:
    try:
        if out is not None:
            outputs.check_memory(out, problem)
        if choice:
            return route.run_planned(choice, problem, out)
        return route.run(problem, dispatch.candidates(backend), out)
    except (RuntimeError, TypeError):
        _check_layouts(given, q=q, k=k, v=v)
        raise


def _check_layouts(given: dict[str, Any], **tensors: Tensor) -> None:
    """After a shortcut has failed. Putting the layouts in its signature would slow every call."""
    for name, value in (tensors | given).items():
        if isinstance(value, Tensor):
            checks.plain(name, value)
