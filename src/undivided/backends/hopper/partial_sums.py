"""Shares out a KV head's query heads among several tiles, and adds up their parts of dK and dV in one launch."""

import math

from undivided.backends.common.layouts import Layout
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import backward_tiles, launch
from undivided.backends.hopper.arguments import SumPartsArguments
from undivided.backends.hopper.configs import Backward
from undivided.core.problem import Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_VECTOR = 8  # elements in 16 bytes

# Fitted to an H200's times at head size 128. Costs count the queries that a tile could stream in that time.
_TILE_COST, _PART_COST = 128, 64  # to start and end a tile, and to add up its part
_UNEVEN_TAIL = 1.4  # in average tiles: how long SMs idle at the end, where tiles differ in length
_LEAST_GAIN = 1.03  # that is worth the memory and the rounding of more parts
_MOST_BYTES = 256 << 20  # of parts, once the tiles make so many waves:
_ENOUGH_WAVES = 3


def parts_of_group(spec: Spec, sizes: Sizes, key_tiles: int, sms: int) -> int:
    """More parts leave SMs idle for less time at the end, but each has its costs."""
    group, (left, right) = sizes.heads // sizes.kv_heads, (spec.options.left, spec.options.right)
    queries = sizes.seq_q // (sizes.sequences if spec.packed else 1)
    window = queries if left is None or right is None else left + right + Backward.tile_rows
    is_triangle = right is not None and window >= queries
    is_even = not (is_triangle or spec.packed or spec.masked)
    queries = queries // 2 + Backward.tile_rows // 2 if is_triangle else min(queries, window)
    part_bytes = 2 * sizes.batch * sizes.seq_k * sizes.kv_heads * (spec.dim + spec.dim_v)
    best, least = 1, math.inf
    for parts in range(1, group + 1):
        if parts * part_bytes > _MOST_BYTES and key_tiles * best >= _ENOUGH_WAVES * sms:
            break
        if group % parts == 0:
            waves = key_tiles * parts / sms
            waves = math.ceil(waves) if is_even else waves + _UNEVEN_TAIL
            time = waves * (group // parts * queries + _TILE_COST + _PART_COST * (parts > 1))
            if time * _LEAST_GAIN < least:
                best, least = parts, time
    return best


class PartialSums:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._machine, self._config = machine, backward_tiles.sum_parts(spec)
        self._arguments = structs.new(SumPartsArguments)
        self._dk, self._dv = self._arguments.dk, self._arguments.dv
        self._launch = launch.bound(self._config, machine, self._arguments)

    def resize(self, dk: Layout, dv: Layout, parts: int) -> tuple[int, int]:
        """For dense layouts with `parts` heads for each KV head. Returns how many floats would fill each."""
        self._arguments.parts = parts
        for sums, layout in ((self._dk, dk), (self._dv, dv)):
            sums.vectors, sums.run = (
                layout.batch * layout.batch_stride // parts // _VECTOR,
                layout.head_stride // _VECTOR,
            )
        self._blocks = -(-(self._dk.vectors + self._dv.vectors) // self._config.threads)
        return dk.batch * dk.batch_stride // 2, dv.batch * dv.batch_stride // 2

    def __call__(self, dk_parts: int, dv_parts: int, dk: int, dv: int) -> None:
        """Takes addresses."""
        self._dk.parts, self._dv.parts, self._dk.total, self._dv.total = dk_parts, dv_parts, dk, dv
        self._launch(self._blocks, self._machine.stream)
