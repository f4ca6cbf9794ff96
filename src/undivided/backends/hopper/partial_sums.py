"""Adds up the parts of dK and dV, where several tiles had the same keys, in one launch."""

from undivided.backends.common.layouts import Layout
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import backward_tiles, launch
from undivided.backends.hopper.arguments import SumPartsArguments
from undivided.core.spec import Spec
from undivided.jit import structs

_VECTOR = 8  # elements in 16 bytes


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
