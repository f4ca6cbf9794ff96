"""Lays out the memory that the kernel of bias_gradient.cuh fills, patch by patch."""

import math
import struct

import torch
from torch import Tensor

from undivided.backends.hopper import backward_tiles
from undivided.backends.hopper.arguments import rows
from undivided.backends.hopper.calls import Call
from undivided.backends.hopper.configs import round_up


class BiasGradient:
    def __init__(self, call: Call, bias: Tensor) -> None:
        problem, self._bias = call.problem, bias
        batch, seq_q, heads, _ = problem.q.shape
        *own_batch, own_heads, own_q, own_k = bias.shape
        entries = math.prod(own_batch)

        # A small bias that many sequences share has too few patches for the SMs. Several CTAs then sum a part of the
        # sequences each.
        about = entries * own_heads * -(-own_q // 128) * -(-own_k // 128)
        parts = max(n for n in range(1, max(2 * call.sms // about, 1) + 1) if batch // entries % n == 0)
        # What is still to be summed is kept in fp32.
        is_final = bias.dtype == problem.q.dtype and parts == 1 and own_q > 1 and own_k > 1
        self.config = config = backward_tiles.bias_gradient(call.kind, problem.options, 16 if is_final else 32)
        height = seq_q if own_q > 1 else min(seq_q, config.tile_rows)
        width = round_up(own_k, 8) if own_k > 1 else config.block
        shape = entries, parts, own_heads, height, width
        self._values = bias.new_empty(shape, dtype=bias.dtype if is_final else torch.float32)

        # Sequences that share an entry of the bias come next to each other.
        batch_shape = problem.options.batch_shape or (batch,)
        axes = sorted(range(len(batch_shape)), key=lambda axis: own_batch[axis] == 1)
        order = torch.arange(batch, dtype=torch.int32, device=bias.device)
        sequences = order.view(batch_shape).permute(axes).flatten()
        places = order.view([batch_shape[axis] for axis in axes]).permute([axes.index(n) for n in range(len(axes))])
        self._tables = places.flatten() // (batch // (entries * parts)), sequences

        counts = batch, heads, -(-seq_q // config.tile_rows), -(-problem.seq_k() // config.block)
        patches = entries * parts, own_heads, counts[2] if own_q > 1 else 1, counts[3] if own_k > 1 else 1
        members = [count // own for count, own in zip(counts, patches, strict=True)]
        self.patches = math.prod(patches)
        elements = self._values.flatten(0, 1).view(torch.int16).expand(-1, heads, -1, -1)
        tables = (table.data_ptr() for table in self._tables)
        self.packed = rows(elements.transpose(1, 2)) + struct.pack("2P8I", *tables, *patches, *members)

    def result(self) -> Tensor:
        *_, own_heads, own_q, own_k = self._bias.shape
        values = self._values[..., :own_k] if own_k > 1 else self._values
        return values.sum_to_size(len(values), 1, own_heads, own_q, own_k).to(self._bias.dtype).view(self._bias.shape)
