"""From a call on DTensors to that of one rank, and back. Each rank attends over its part of the batch and the heads.

The rules apply to the Problem, above the operators. A strategy for an operator could not take a plain mask beside
DTensors, give a rank its one KV head, or keep the ranks' dropout apart. And the local call keeps the eager path.

Importing DTensor takes a second, so this module is imported only once a call has one.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from undivided.core.problem import TENSORS, Append, Problem, as_promised
from undivided.ops import route
from undivided.ops.passes import Results


class Split(NamedTuple):
    """Which dimensions of the mesh divide the batch, and which the heads. On the others all ranks do the same work."""

    mesh: DeviceMesh
    batch: tuple[int, ...]
    heads: tuple[int, ...]
    shares_kv_heads: bool  # there are fewer KV heads than ranks, so that each has several ranks


class _Axes(NamedTuple):
    """Of a tensor. None where every rank needs all of it."""

    batch: int | None
    heads: int | None
    are_kv_heads: bool = False


# Of the tensors beside q, k and v.
_SIDE_AXES = {
    **dict.fromkeys(("bias", "mask"), _Axes(0, -3)),
    **dict.fromkeys(("mask_intervals", "mask_bits", "alibi_slopes"), _Axes(0, 1)),
    **dict.fromkeys(("descale_q", "descale_k", "descale_v"), _Axes(0, 1, are_kv_heads=True)),
    **dict.fromkeys(("q_lengths", "kv_lengths", "kv_starts", "q_offsets", "block_table", "starts"), _Axes(0, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), _Axes(None, None)),
    "sinks": _Axes(None, 0),
    # Packed sequences are never split by the batch.
    "tree_mask": _Axes(0, None),
    "indices": _Axes(0, -2, are_kv_heads=True),
}


def split_of(problem: Problem, pinned: bool) -> Split:
    """It follows q, and where that is not sharded over the batch or the heads, k.

    A cache that is written to is `pinned`: attention must read the very memory of the write, so q follows it.
    """
    if problem.options.score is not None:
        raise NotImplementedError(
            "score does not work with DTensors, since b and h would count within each rank; pass local tensors"
        )
    mesh = _mesh({"q": problem.q, "k": problem.k, "v": problem.v})
    axes, sizes = problem.options.axes, problem.sizes()
    q, k = _axes_of(problem, "q"), _axes_of(problem, "k")
    roles = []
    for of_q, of_k in zip(_placements(problem.q), _placements(problem.k), strict=True):
        role_q, role_k = _role(of_q, q), _role(of_k, k)
        if pinned:
            roles.append(role_k or ("heads" if role_q == "heads" and not _dims(problem.k, k.heads) else ""))
        else:  # what is sharded otherwise has to move anyway, and then the ranks may as well share the work
            roles.append(role_q or role_k or ("" if of_q.is_replicate() else "heads"))
    batch = tuple([dim for dim, role in enumerate(roles) if role == "batch"])
    heads = tuple([dim for dim, role in enumerate(roles) if role == "heads"])

    if problem.batch_shape is not None and problem.batch_shape[0] % _ranks(mesh, batch):
        batch = ()
    ranks = _ranks(mesh, heads)
    if sizes.heads == sizes.kv_heads or sizes.kv_heads % ranks == 0:
        return Split(mesh, batch, heads, False)
    if pinned and _dims(problem.k, axes.kv.index("h")):
        raise ValueError(
            f"a cache must be replicated, or sharded evenly: {ranks} ranks share {sizes.kv_heads} KV heads"
        )
    if sizes.heads % ranks == 0 and ranks % sizes.kv_heads == 0:
        return Split(mesh, batch, heads, True)
    return Split(mesh, batch, (), False)


def _mesh(tensors: dict[str, Any]) -> DeviceMesh:
    """A plain k may be one rank's heads, which would pass for grouped heads, so it cannot count as replicated."""
    for name, x in tensors.items():
        if not isinstance(x, DTensor):
            raise TypeError(f"{name} must be a DTensor if any other argument is one, got {type(x).__name__}")
    return next(iter(tensors.values())).device_mesh


def _placements(x: Any) -> tuple[Placement, ...]:
    return x.placements


def _shards(placement: Placement, axis: int | None) -> bool:
    """A strided shard does not count, although some versions of PyTorch derive it from `Shard`."""
    return type(placement) is Shard and placement.dim == axis


def _dims(x: Tensor, axis: int | None) -> tuple[int, ...]:
    """Those of the mesh over which this axis is sharded."""
    return tuple([dim for dim, placement in enumerate(_placements(x)) if _shards(placement, axis)])


def _role(placement: Placement, axes: _Axes) -> str:
    return "batch" if _shards(placement, axes.batch) else "heads" if _shards(placement, axes.heads) else ""


def _ranks(mesh: DeviceMesh, dims: tuple[int, ...]) -> int:
    return math.prod([mesh.size(dim) for dim in dims])


def _index(mesh: DeviceMesh, dims: tuple[int, ...]) -> int:
    """This rank's among those."""
    index = 0
    for dim in dims:
        index = index * mesh.size(dim) + mesh.get_local_rank(dim)
    return index


def _axes_of(problem: Problem, name: str) -> _Axes:
    if name not in ("q", "k", "v"):
        sizes = problem.sizes()
        batch = (
            sizes.sequences if problem.batch_shape is None or name not in ("bias", "mask") else problem.batch_shape[0]
        )
        return _side_axes(name, getattr(problem, name), batch, sizes.heads, sizes.kv_heads)
    order = problem.options.axes.q if name == "q" else problem.options.axes.kv
    has_batch = order != "thd" and (name == "q" or problem.block_table is None)
    return _Axes(0 if has_batch else None, order.index("h"), name != "q")


def _side_axes(name: str, x: Tensor, batch: int, heads: int, kv_heads: int) -> _Axes:
    """An axis that broadcasts is None."""
    of_batch, of_heads, are_kv_heads = _SIDE_AXES[name]
    has_batch = of_batch is not None and x.shape[of_batch] == batch
    if of_heads is None or x.shape[of_heads] != (kv_heads if are_kv_heads else heads):
        return _Axes(of_batch if has_batch else None, None)
    return _Axes(of_batch if has_batch else None, of_heads % x.ndim, are_kv_heads)


def local_problem(problem: Problem, split: Split) -> Problem:
    tensors = [
        None if x is None else _local(name, x, _axes_of(problem, name), split)
        for name, x in zip(TENSORS, problem.tensors(), strict=True)
    ]
    local = Problem.of(problem.options, as_promised(TENSORS, tensors), problem.numbers())
    if (shape := problem.batch_shape) is not None:
        local = local._replace(batch_shape=(shape[0] // _ranks(split.mesh, split.batch), *shape[1:]))
    if problem.options.dropout:  # `traced` rules out the kernels that would draw from their own rank's generator
        local = local._replace(seed=_seed(local, split), options=local.options._replace(traced=True))
    return local


def local_job(job: Append) -> Append:
    """The new tokens go to where the cache lies."""
    mesh = _mesh({"k_cache": job.k_cache, "v_cache": job.v_cache, "k": job.k, "v": job.v})
    has_rows = job.block_table is None and not job.by_slot
    cache = _Axes(0 if has_rows else None, 2)
    placements = _placements(job.k_cache)
    if _placements(job.v_cache) != placements or not all([x.is_replicate() or _role(x, cache) for x in placements]):  # noqa: C419  (for Dynamo)
        allowed = "its batch or its heads" if has_rows else "its heads"
        raise ValueError(
            f"k_cache and v_cache must be placed alike, each replicated or sharded over {allowed}, "
            f"got {placements} and {_placements(job.v_cache)}"
        )
    split, kv_heads = Split(mesh, _dims(job.k_cache, cache.batch), _dims(job.k_cache, 2), False), job.k_cache.shape[2]
    new = _Axes(0, job.k.ndim - 2)
    axes = {"k_cache": cache, "v_cache": cache, "k": new, "v": new}
    fields = [
        _local(name, x, axes[name] if name in axes else _side_axes(name, x, job.k.shape[0], 0, kv_heads), split)
        if isinstance(x, Tensor)
        else x
        for name, x in zip(Append._fields, job, strict=True)
    ]
    return Append(*as_promised(Append._fields, fields))


def _local(name: str, x: Tensor, axes: _Axes, split: Split) -> Tensor:
    """This rank's part. That of a replicated tensor is a view, and a plain tensor counts as replicated."""
    mesh = split.mesh
    if not isinstance(x, DTensor) and x.requires_grad:  # its gradient must be summed over the ranks
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    is_shared = axes.are_kv_heads and split.shares_kv_heads
    if isinstance(x, DTensor):
        if x.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of the other tensors, {mesh}, got {x.device_mesh}")
        wanted: list[Placement] = [Replicate()] * mesh.ndim
        of_gradient = wanted.copy()
        to_cut = []
        for dims, axis in ((split.batch, axes.batch), (split.heads, None if is_shared else axes.heads)):
            is_whole = axis is None or all([x.placements[dim].is_replicate() for dim in dims])  # noqa: C419  (for Dynamo)
            to_cut.append(is_whole)
            for dim in dims:
                wanted[dim] = Replicate() if is_whole or axis is None else Shard(axis)
                of_gradient[dim] = Partial() if is_whole else wanted[dim]
        if tuple(wanted) != x.placements:
            x = x.redistribute(mesh, wanted)
        x = x.to_local(grad_placements=of_gradient)
    else:
        to_cut = [True, True]

    if to_cut[0] and axes.batch is not None:
        x = _cut(x, axes.batch, mesh, split.batch)
    if axes.heads is None or not to_cut[1]:
        return x
    if is_shared:
        return x.narrow(axes.heads, _index(mesh, split.heads) * x.shape[axes.heads] // _ranks(mesh, split.heads), 1)
    return _cut(x, axes.heads, mesh, split.heads)


def _cut(x: Tensor, axis: int, mesh: DeviceMesh, dims: tuple[int, ...]) -> Tensor:
    """As `Shard` does: the last ranks get less, or nothing."""
    for dim in dims:
        size = x.shape[axis]
        step = (size + mesh.size(dim) - 1) // mesh.size(dim)
        start = min(step * mesh.get_local_rank(dim), size)
        x = x.narrow(axis, start, min(step, size - start))
    return x


def _seed(local: Problem, split: Split) -> Tensor:
    """Another for each shard but the same for its replicas, whether or not the ranks' generators agree."""
    mesh, dividing, seed = split.mesh, (*split.batch, *split.heads), route.with_seed(local).seed
    assert seed is not None
    if _ranks(mesh, dividing) < mesh.size():
        placements = [Replicate() if dim in dividing else Partial("max") for dim in range(mesh.ndim)]
        seed = DTensor.from_local(seed, mesh, placements).full_tensor()
    return seed + _index(mesh, dividing)


def results(problem: Problem, split: Split, out: Tensor, lse: Tensor | None, largest: Tensor | None) -> Results:
    sizes, options = problem.sizes(), problem.options
    order = "bhsd" if options.heads_first else options.axes.out
    # The axes of the output from the outermost in memory, which are "bshd" unless `heads_first`.
    in_memory = [0, 2, 1, 3] if order == "bhsd" and not options.heads_first else list(range(out.ndim))
    out = _whole(out, split, order.index("h"), sizes.batch, sizes.heads, in_memory)
    lse, largest = [
        None if x is None else _whole(x, split, 1, sizes.batch, sizes.heads, [0, 1, 2]) for x in (lse, largest)
    ]
    return out, lse, largest


def _whole(x: Tensor, split: Split, head_axis: int, batch: int, heads: int, in_memory: list[int]) -> Tensor:
    mesh, shape = split.mesh, list(x.shape)
    placements = [
        Shard(0) if dim in split.batch else Shard(head_axis) if dim in split.heads else Replicate()
        for dim in range(mesh.ndim)
    ]
    is_even = heads % _ranks(mesh, split.heads) == 0 and batch % _ranks(mesh, split.batch) == 0
    if is_even and torch.compiler.is_compiling():  # Dynamo takes no symbolic shape here
        return DTensor.from_local(x, mesh, placements)
    shape[head_axis] = heads
    if split.batch:
        shape[0] = batch
    strides, step = [0] * x.ndim, 1
    for axis in reversed(in_memory):
        strides[axis], step = step, step * max(shape[axis], 1)
    return DTensor.from_local(x, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
