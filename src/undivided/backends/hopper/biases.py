"""Brings a call's bias into the form that the kernels read, and lays out its gradient."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.hopper import arguments
from undivided.backends.hopper.broadcasting import collapse, flat_batch, steps
from undivided.backends.hopper.configs import Backward, round_up
from undivided.backends.precision import cast_bias
from undivided.problem import Problem

_WIDEST_BLOCK = 128


class Bias(NamedTuple):
    values: Tensor  # (own batch, Sq, heads, keys) as 16-bit elements, which TMA can read; expanded but for the keys
    bits: int
    has_keys: bool
    batch_table: Tensor | None

    @property
    def shared_by_batch(self) -> bool:
        return self.values.stride(0) == 0 and self.values.stride(2) != 0


def readable(problem: Problem) -> Bias | None:
    """A bias is copied if it has a third dtype or rows that TMA cannot read, but never expanded."""
    if problem.bias is None:
        return None
    batch, seq_q, heads, _ = problem.q.shape
    bias = collapse(problem.bias.detach())
    if bias.dtype != problem.q.dtype:
        bias = cast_bias(bias, torch.float32)
    has_keys = bias.shape[-1] > 1
    if not has_keys:
        bias = bias.expand(*bias.shape[:-1], _WIDEST_BLOCK)
    bias, table = flat_batch(_with_aligned_rows(bias), problem.options.batch_shape)
    elements = bias.view(torch.int16).expand(batch if table is None else -1, heads, seq_q, -1)
    return Bias(elements.transpose(1, 2), 8 * bias.element_size(), has_keys, table)


def _with_aligned_rows(bias: Tensor) -> Tensor:
    per_vector = 16 // bias.element_size()
    *row_strides, key_stride = steps(bias)
    if key_stride == 1 and bias.data_ptr() % 16 == 0 and all(stride % per_vector == 0 for stride in row_strides):
        return bias
    keys = bias.shape[-1]
    return bias.new_empty((*bias.shape[:-1], round_up(keys, per_vector)))[..., :keys].copy_(bias)


def gradient_bits(bias: Tensor, dtype: torch.dtype) -> int:
    """What is still to be summed over queries or keys is kept in fp32."""
    return 16 if bias.dtype == dtype and 1 not in bias.shape[-2:] else 32


class Gradient:
    """The memory that the kernel of bias_gradient.cuh fills, patch by patch."""

    def __init__(self, problem: Problem, bias: Tensor, config: Backward) -> None:
        batch, seq_q, heads, _ = problem.q.shape
        seq_k = problem.k.shape[1]
        self._bias = bias
        *own_batch, own_heads, own_q, own_k = bias.shape
        rows = seq_q if own_q > 1 else min(seq_q, config.tile_rows)
        columns = round_up(seq_k, 8) if own_k > 1 else config.block
        dtype = problem.q.dtype if config.dbias_bits == 16 else torch.float32
        self._values = bias.new_empty((*own_batch, own_heads, rows, columns), dtype=dtype)
        flat, self._table = flat_batch(self._values, problem.options.batch_shape)

        # Sequences that share an entry of the bias come next to each other.
        batch_shape = problem.options.batch_shape or (batch,)
        axes = sorted(range(len(batch_shape)), key=lambda axis: own_batch[axis] == 1)
        sequences = torch.arange(batch, dtype=torch.int32, device=bias.device).view(batch_shape)
        self._sequences = sequences.permute(axes).flatten()

        counts = batch, heads, -(-seq_q // config.tile_rows), -(-seq_k // config.block)
        patches = flat.shape[0], own_heads, counts[2] if own_q > 1 else 1, counts[3] if own_k > 1 else 1
        members = [count // own for count, own in zip(counts, patches, strict=True)]
        self.patches = math.prod(patches)
        elements = flat.view(torch.int16).expand(batch if self._table is None else -1, heads, -1, -1)
        tables = arguments.address(self._table), self._sequences.data_ptr()
        self.packed = arguments.rows(elements.transpose(1, 2)) + struct.pack("2P8I", *tables, *patches, *members)

    def result(self) -> Tensor:
        keys = self._bias.shape[-1]
        values = self._values[..., :keys] if keys > 1 else self._values
        return values.sum_to_size(self._bias.shape).to(self._bias.dtype)
