"""What the FP8 tensor cores need besides Q and K: V transposed, and room for the sums of carry.cuh."""

import struct

import torch
from torch import Tensor

from undivided.backends.hopper.arguments import rows
from undivided.backends.hopper.broadcasting import steps
from undivided.backends.hopper.calls import Call
from undivided.backends.hopper.configs import Forward, Fp8Values
from undivided.backends.hopper.launch import launch


def transposed_values(call: Call, keys: int, packed_call: bytes) -> Tensor:
    """A copy of V, as (batch, blocks * V's dim, kv heads, keys of a block)."""
    v = call.problem.v
    batch, seq_k, heads, dim = v.shape
    blocks = -(-seq_k // keys)
    target = v.new_empty((batch, heads, blocks * dim, keys))
    elements = v.as_strided(v.shape, steps(v)).view(torch.int16)
    fields = rows(elements), struct.pack("P16x", target.data_ptr()), packed_call, bytes(16)
    launch(Fp8Values(dim=0, dim_v=dim, keys=keys), v.get_device(), batch * heads * blocks, *fields)
    return target.transpose(1, 2)


def new_carries(call: Call, config: Forward) -> Tensor:
    return call.problem.v.new_empty((call.sms, config.dim_v // 8 + 1, config.threads, 4), dtype=torch.float32)
