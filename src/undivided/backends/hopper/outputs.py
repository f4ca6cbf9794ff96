"""The forward pass."""

import struct
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from undivided.backends.hopper import forward_tiles, fp8
from undivided.backends.hopper.arguments import address, addressable, rows, tensor_map
from undivided.backends.hopper.calls import Call
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.launch import current_stream, is_repeatable, persistent, prepare
from undivided.backends.hopper.splits import Splits
from undivided.problem import Problem, Result

if TYPE_CHECKING:
    from undivided.jit.driver import Launch

_MOST_REMEMBERED = 1024


class _Work(NamedTuple):
    launches: list["Launch"]
    workspace_floats: int
    workspace_address: int


# A model's calls come back with the same addresses, step after step, and can then skip all preparation.
_remembered: dict[Hashable, _Work] = {}


def forward(problem: Problem) -> Result:
    q, options = problem.q, problem.options
    lse = problem.new_lse() if options.return_lse or options.needs_grad else None
    stats = lse.new_empty((*lse.shape, 2)) if lse is not None and options.needs_grad else None
    result = Result(problem.new_out(), lse, stats)

    key = _fingerprint(problem, result)
    work = _remembered.get(key)
    if work is None or not _run_again(work, q):
        _prepare_and_run(problem, result, key)
    return result


def _run_again(work: _Work, like: Tensor) -> bool:
    workspace = like.new_empty(work.workspace_floats, dtype=torch.float32) if work.workspace_floats else None
    if address(workspace) != work.workspace_address:
        return False
    for launch in work.launches:
        launch.run()
    return True


def _fingerprint(problem: Problem, result: Result) -> Hashable | None:
    """Everything that the launches depend on, or None if they cannot be repeated."""
    q, k, v, options = problem[:4]
    stream = current_stream(q.get_device())
    if not is_repeatable(stream):
        return None
    key: tuple[Hashable, ...] = (
        (stream, options, q.dtype, k.dtype, q.shape, v.shape, q.stride(), k.stride(), v.stride()),
        (q.data_ptr(), k.data_ptr(), v.data_ptr(), result.out.data_ptr()),
    )
    if result.lse is not None:
        key += result.lse.data_ptr(), address(result.stats)
    for index, tensor in enumerate(problem[4:]):
        if tensor is not None:
            key += index, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return key


def _prepare_and_run(problem: Problem, result: Result, key: Hashable | None) -> None:
    readable = problem._replace(q=addressable(problem.q), k=addressable(problem.k), v=addressable(problem.v))
    call = Call(readable)
    work, _temporaries = _work(call, result)
    for launch in work.launches:
        launch.run()
    # What was made for this call alone is gone by the next.
    given = *problem[:3], problem.alibi_slopes, problem.sinks
    used = *readable[:3], call.slopes, call.sinks
    has_temporaries = call.mask or call.bias or call.kind.fp8_q or [*map(address, given)] != [*map(address, used)]
    if key and not has_temporaries:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = work


def _sizes(call: Call) -> forward_tiles.Sizes:
    problem = call.problem
    q, k = problem.q, problem.k
    page = 0 if problem.block_table is None else k.shape[1]
    seq_q, seq_k = q.shape[1], problem.seq_k()
    if problem.packed:
        # If lengths are spread evenly from 0, the work lies in sequences of nearly twice the mean.
        seq_q = 2 * seq_q // max(call.sequences, 2)
        seq_k = seq_k if page else 2 * seq_k // max(call.sequences, 2)
    return forward_tiles.Sizes(seq_q, seq_k, call.sequences, q.shape[2] // k.shape[2], page)


def _work(call: Call, result: Result) -> tuple[_Work, object]:
    """The launches, and the tensors that must live until those have run."""
    (q, k, v, options), (out, lse, stats, _) = call.problem[:4], result
    config, device = forward_tiles.choose(call.kind, options, _sizes(call)), q.get_device()
    jobs = call.tiles(q, config.tile_span) // config.pack
    row_bytes = 2 * (config.dim + config.dim_v)
    if config.split:
        splits = Splits(call, config)
        workspace = q.new_empty(splits.floats, dtype=torch.float32)
        packed_call = call.packed(False, config.block_k, row_bytes, splits.packed(workspace))
        jobs += splits.most_jobs
    else:
        workspace, packed_call = None, call.packed(False, config.block_k, row_bytes)
    carries, v_rows = None, config.piece or config.block_k
    if config.fp8_mma:
        v, v_rows = fp8.transposed_values(call, config.block_k, packed_call), config.dim_v
        carries = fp8.new_carries(call, config)
    elif call.kind.fp8_q:
        q = q.to(out.dtype, memory_format=torch.contiguous_format)
    maps = (
        tensor_map(q, GROUP_ROWS // config.pack, config.pack),
        tensor_map(k, config.piece or config.block_k, from_memory=config.reads_once),
        tensor_map(v, v_rows, from_memory=config.reads_once),
        tensor_map(out, GROUP_ROWS),
    )
    pointers = struct.pack("3P", address(lse), address(stats), address(carries))
    launches = [persistent(config, device, min(jobs, call.sms), *maps, rows(out), pointers, packed_call)]
    if workspace is None:
        return _Work(launches, 0, 0), (q, v, carries)
    fields = rows(out), struct.pack("P16x", address(lse)), packed_call, bytes(16)
    if splits.most_jobs:
        launches.append(prepare(forward_tiles.merge_splits(config), device, call.sequences * q.shape[2], *fields))
    return _Work(launches, workspace.numel(), workspace.data_ptr()), (q, workspace)
