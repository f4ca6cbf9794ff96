"""The operator `undivided::append`, and the one implementation under it."""

from typing import Any

import torch
from torch import Tensor

from undivided.backends.common import appends
from undivided.backends.hopper import appends as hopper
from undivided.backends.hopper import rotated_appends
from undivided.core import torch_internals, value_checks
from undivided.core.problem import Append, Rotation, as_promised

_FIELDS = len(Append._fields)


def run(job: Append) -> Tensor:
    """Write checked, real tensors. Returns the lengths after it, or under `by_slot` the slots."""
    if job.k.is_cuda and (lengths := hopper.append(job)) is not None:
        return lengths
    if job.k.numel() and job.k_cache.numel() and job.capacity:
        # Outside inference mode PyTorch would write to a cache that was made in it, and then raise.
        with torch.inference_mode() if job.k_cache.is_inference() or job.v_cache.is_inference() else torch.no_grad():
            appends.append(job.canonical())
    return job.starts if job.by_slot else appends.lengths_after(job)


def may_rotate(q: Tensor) -> bool:
    """Whether `run_rotated` has a kernel for this device and dtype. It checks no values, so none must be due."""
    return not value_checks.may_read(q) and rotated_appends.has_kernel(q.device, q.dtype)


def run_rotated(job: Append, q: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor] | None:
    """As `run` with rotated keys, where `may_rotate`. Returns the rotated q and the lengths after it.

    Only a kernel does this. If it cannot take these tensors, the result is None and nothing is written.
    """
    return rotated_appends.append(job, q, rotation)


@torch.library.custom_op(
    "undivided::append",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor v, Tensor starts, Tensor? block_table, "
    "Tensor? descale_k, Tensor? descale_v, bool by_slot, SymInt[]? k_view=None, SymInt[]? v_view=None) -> Tensor",
)
def operator(*args: Any) -> Tensor:
    """With `k_view` or `v_view`, the cache is that view of its tensor: 4 sizes, 4 strides and a relative offset.

    Without `v_cache`, both caches lie in `k_cache`.
    """
    caches = [args[0], args[0] if args[1] is None else args[1]]
    for index, view in enumerate(args[_FIELDS:]):
        if view is not None:
            caches[index] = caches[index].as_strided(view[:4], view[4:8], caches[index].storage_offset() + view[8])
    job = Append(*as_promised(Append._fields, (*caches, *args[2:_FIELDS])))
    value_checks.append(job)
    lengths = run(job)
    return lengths.new_empty(0, dtype=torch.int32) if job.by_slot else lengths


@operator.register_fake
def _(*args: Any) -> Tensor:
    job = Append(*args[:_FIELDS])
    return job.starts.new_empty(0 if job.by_slot else job.starts.shape, dtype=torch.int32)


@operator.register_torch_dispatch(torch_internals.functional_mode())
def _(mode: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives the compiler no view to write to, only the tensor under it.

    torch 2.13 rebuilds such a view from its offset in the storage. That misplaces the write if the tensor under it has
    an offset too, as one layer of a pool does.
    """
    if len(args) == _FIELDS and args[1] is not None:
        (k_base, k_view), (v_base, v_view) = _placed(args[0]), _placed(args[1])
        args = k_base, None if v_base is k_base else v_base, *args[2:], k_view, v_view
    return mode.__torch_dispatch__(function, types, args, kwargs)


def _placed(cache: Tensor) -> tuple[Tensor, list[Any] | None]:
    base = torch_internals.functional_base(cache)
    if base is None or base.dtype is not cache.dtype:
        return cache, None
    return base, [*cache.shape, *cache.stride(), cache.storage_offset() - base.storage_offset()]
