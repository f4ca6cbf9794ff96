"""The forward pass."""

import struct

from undivided.backends.hopper import tiling
from undivided.backends.hopper.arguments import address, addressable, rows, tensor_map
from undivided.backends.hopper.calls import Call
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.launch import launch_persistent
from undivided.problem import Problem, Result

_STATISTICS = struct.Struct("2P8x")  # padded to the alignment of the `Call` that follows


def forward(problem: Problem) -> Result:
    options, call = problem.options, Call(problem)
    q, k, v = addressable(problem.q), addressable(problem.k), addressable(problem.v)
    seq_q, seq_k = q.shape[1], k.shape[1]
    if call.kind.packed:
        # If lengths are spread evenly from 0, the work lies in sequences of nearly twice the mean.
        seq_q, seq_k = (2 * seq // max(call.sequences, 2) for seq in (seq_q, seq_k))
    config = tiling.forward(call.kind, options, seq_q, seq_k)
    out = problem.new_out()
    lse = problem.new_lse() if options.return_lse or options.needs_grad else None
    stats = lse.new_empty((*lse.shape, 2)) if lse is not None and options.needs_grad else None
    launch_persistent(
        config,
        q.get_device(),
        min(call.tiles(q, config.block_q), call.sms),
        tensor_map(q, GROUP_ROWS),
        tensor_map(k, config.block_k),
        tensor_map(v, config.block_k),
        tensor_map(out, GROUP_ROWS),
        rows(out),
        _STATISTICS.pack(address(lse), address(stats)),
        call.packed(False, config.block_k, 2 * (config.dim + config.dim_v)),
    )
    return Result(out, lse, stats)
