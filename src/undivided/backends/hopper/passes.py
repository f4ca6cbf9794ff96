"""The forward and backward passes: what they allocate, and which kernels they launch with which arguments."""

import struct

from torch import Tensor

from undivided import devices
from undivided.backends.hopper import arguments, configs
from undivided.backends.hopper.arguments import address, addressable, tensor_map
from undivided.backends.hopper.configs import GROUP_ROWS, round_up
from undivided.backends.hopper.launch import launch, launch_persistent
from undivided.problem import Gradients, Problem, Result

_L2_BUDGET = 24 << 20  # of 50 MB, in two halves that each keep a copy of what their SMs read
_WAVES = 3  # of tiles over the SMs, for the load to even out


def _multiprocessors(problem: Problem) -> int:
    gpu = devices.describe(problem.q.device)
    assert gpu is not None
    return gpu.multiprocessors


def _tiles(problem: Problem, tensor: Tensor, tile_rows: int) -> int:
    """For packed sequences, about the most that there can be."""
    batch, seq, heads, _ = tensor.shape
    return heads * (batch * -(-seq // tile_rows) + (arguments.sequence_count(problem) if problem.packed else 0))


def _grid(problem: Problem, tensor: Tensor, tile_rows: int) -> int:
    return min(_tiles(problem, tensor, tile_rows), _multiprocessors(problem))


def _last_section_rows(problem: Problem, row_bytes: int) -> int:
    """Where all tiles of a head cost the same, the best section is one head."""
    return 0 if problem.options.right is None else _L2_BUDGET // row_bytes


def forward(problem: Problem) -> Result:
    options = problem.options
    q, k, v = addressable(problem.q), addressable(problem.k), addressable(problem.v)
    _, seq_q, _, dim = q.shape
    _, seq_k, _, dim_v = v.shape
    if problem.packed:
        # If lengths are spread evenly from 0, the work lies in sequences of nearly twice the mean.
        count = max(arguments.sequence_count(problem), 2)
        seq_q, seq_k = 2 * seq_q // count, 2 * seq_k // count
    config = configs.forward(q.dtype, dim, dim_v, seq_q, seq_k, problem.packed, options)
    out = problem.new_out()
    lse = problem.new_lse() if options.return_lse or options.needs_grad else None
    stats = lse.new_empty((*lse.shape, 2)) if lse is not None and options.needs_grad else None
    launch_persistent(
        config,
        q.get_device(),
        _grid(problem, q, config.block_q),
        _last_section_rows(problem, 2 * (dim + dim_v)),
        tensor_map(q, GROUP_ROWS),
        tensor_map(k, config.block_k),
        tensor_map(v, config.block_k),
        tensor_map(out, GROUP_ROWS),
        arguments.rows(out),
        struct.pack("2P", address(lse), address(stats)),
        arguments.batch(problem),
        arguments.scale(options.scale),
    )
    return Result(out, lse, stats)


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    q, k, v, out, d_out = map(addressable, (problem.q, problem.k, problem.v, result.out, d_out))
    batch, seq_q, heads, dim = q.shape
    passes = configs.backward(q.dtype, dim, v.shape[3], problem.packed, problem.options)
    parts = _parts_of_group(problem)
    dq, dk, dv = _new_gradient(q, 1), _new_gradient(k, parts), _new_gradient(v, parts)
    delta = problem.new_lse()
    dq_sum = delta.new_empty((batch, heads, seq_q, round_up(dim, 64))) if passes[0].fused else None
    d_lse = None if d_lse is None else d_lse.contiguous()
    assert result.stats is not None
    stats = result.stats.contiguous()

    def launch_query_rows(finish: bool) -> None:
        config = configs.query_rows(q.dtype, dim, v.shape[3], finish)
        rest = struct.pack(
            "3P2If", address(d_lse), address(delta), address(dq_sum), seq_q, heads, problem.options.scale
        )
        blocks = batch * heads * -(-seq_q // config.rows)
        launch(config, q.get_device(), blocks, *map(arguments.rows, (out, d_out, dq)), rest)

    launch_query_rows(finish=False)
    for config in passes:
        kept, streamed, dx = ((k, v), (q, d_out), dk) if config.by_keys else ((q, d_out), (k, v), dq)
        heads_per_tile = heads // dx.shape[2]
        row_bytes = heads_per_tile * (2 * (dim + v.shape[3]) + 4 * dim * config.fused)
        launch_persistent(
            config,
            q.get_device(),
            _grid(problem, dx, config.tile_rows),
            _last_section_rows(problem, row_bytes),
            *(tensor_map(x, GROUP_ROWS) for x in kept),
            *(tensor_map(y, config.block) for y in streamed),
            arguments.rows(dx),
            arguments.rows(dv),
            struct.pack("3Pq", address(stats), address(delta), address(dq_sum), heads_per_tile),
            arguments.batch(problem),
            arguments.scale(problem.options.scale),
        )
    if dq_sum is not None:
        launch_query_rows(finish=True)
    if parts > 1:
        dk, dv = (x.unflatten(2, (-1, parts)).sum(3) for x in (dk, dv))
    return Gradients(dq, dk, dv)


def _parts_of_group(problem: Problem) -> int:
    """Among how many CTAs the query heads of a KV head are shared out, where key tiles alone would leave SMs idle."""
    group = problem.q.shape[2] // problem.k.shape[2]
    wanted = _WAVES * _multiprocessors(problem) / _tiles(problem, problem.k, configs.Backward.tile_rows)
    return next((parts for parts in range(1, group) if group % parts == 0 and parts >= wanted), group)


def _new_gradient(tensor: Tensor, parts: int) -> Tensor:
    """With `parts` heads for each of the tensor's, and in its layout, which spares autograd a copy."""
    batch, seq, heads, dim = tensor.shape
    if tensor.stride(2) > tensor.stride(1):
        return tensor.new_empty((batch, heads * parts, seq, dim)).transpose(1, 2)
    return tensor.new_empty((batch, seq, heads * parts, dim))
