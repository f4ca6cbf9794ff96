"""The forward and backward passes: what they allocate, and which kernels they launch with which arguments."""

import struct

from torch import Tensor

from undivided import devices
from undivided.backends.hopper import arguments, configs
from undivided.backends.hopper.arguments import address, addressable, tensor_map
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.launch import launch_persistent
from undivided.problem import Gradients, Problem, Result

_L2_BUDGET = 24 << 20  # of 50 MB, in two halves that each keep a copy of what their SMs read


def _grid(problem: Problem, tensor: Tensor, tile_rows: int) -> int:
    """An SM each, unless the tensor has fewer tiles."""
    gpu = devices.describe(tensor.device)
    assert gpu is not None
    batch, seq, heads, _ = tensor.shape
    tiles = batch * -(-seq // tile_rows) + (arguments.sequence_count(problem) if problem.packed else 0)
    return min(heads * tiles, gpu.multiprocessors)


def forward(problem: Problem) -> Result:
    options = problem.options
    q, k, v = addressable(problem.q), addressable(problem.k), addressable(problem.v)
    _, seq_q, _, dim = q.shape
    _, seq_k, _, dim_v = v.shape
    config = configs.forward(q.dtype, dim, dim_v, seq_q, seq_k, problem.packed, options)
    out = problem.new_out()
    lse = problem.new_lse() if options.return_lse or options.needs_grad else None
    stats = lse.new_empty((*lse.shape, 2)) if lse is not None and options.needs_grad else None
    # Where all tiles cost the same, the best section is one head.
    section_rows = 0 if options.right is None else _L2_BUDGET // (2 * (dim + dim_v))
    launch_persistent(
        config,
        q.get_device(),
        _grid(problem, q, config.block_q),
        section_rows,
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
    raise NotImplementedError
