"""Describes a `tree_mask` to the forward kernel, and counts its depths where a window or ALiBi goes by them."""

from torch import Tensor

from undivided.backends.common.broadcasting import steps
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import launch
from undivided.backends.hopper.arguments import Call, TreeDepthsArguments
from undivided.backends.hopper.configs import Forward, TreeDepths
from undivided.backends.hopper.variants import needs_depths
from undivided.core.problem import Problem
from undivided.core.spec import Spec
from undivided.jit import structs


def kernels(config: Forward) -> list[TreeDepths]:
    return [_counting(config.packed, config.piece > 0)] if config.tree_depths else []


def _counting(packed: bool, paged: bool) -> TreeDepths:
    return TreeDepths(dim=0, dim_v=0, packed=packed, piece=int(paged))


class TreeWriter:
    def __init__(self, spec: Spec, machine: Machine, call: Call) -> None:
        self._machine, self._tree, self._batch = machine, call.tree, call.batch
        self._tree.is_causal = spec.options.tree_causal
        self._config, self._arguments = _counting(spec.packed, spec.paged), structs.new(TreeDepthsArguments)
        self._count = launch.bound(self._config, machine, self._arguments) if needs_depths(spec) else None

    def point_at(self, problem: Problem) -> Tensor | None:
        """Once the call's `Batch` is complete. Returns the depths, which must stay alive until the launch."""
        tree, batch, flags = self._tree, self._batch, problem.tree_mask
        assert flags is not None
        tree.flags, tree.entries = flags.data_ptr(), flags.shape[-1]
        tree.batch_stride, tree.row_stride, tree.entry_stride = (0, *steps(flags))[-3:]
        if self._count is None:
            return None
        depths = self._machine.floats(batch.seq_q * (1 if self._config.packed else batch.sequences))
        tree.depths = depths.data_ptr()
        self._arguments.tree, self._arguments.batch = tree, batch
        if batch.sequences:
            self._count(batch.sequences * self._config.slices, self._machine.stream)
        return depths
