"""Points the forward kernel at a `tree_mask`, and counts its nodes' depths first if the call goes by them."""

import torch
from torch import Tensor

from undivided.backends import triton as backend
from undivided.backends.common.broadcasting import steps
from undivided.backends.common.plans import Machine
from undivided.backends.triton import launch
from undivided.backends.triton.arguments import DepthsArguments, ForwardArguments
from undivided.backends.triton.configs import Config, Tiles
from undivided.backends.triton.variants import Variant
from undivided.core.problem import Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_DEPTHS_TILES = Tiles(16, 64, 4, 1)
_MOST_PROGRAMS = 64  # that count the depths of one sequence


def making_depths(capability: tuple[int, int]) -> Config:
    return Config("make_depths", Variant.bare(backend.target(capability)), _DEPTHS_TILES)


def needs_depths(spec: Spec) -> bool:
    return spec.tree and not spec.features.isdisjoint(("left", "right", "alibi_slopes", "score"))


class TreeWriter:
    def __init__(self, spec: Spec, machine: Machine, arguments: ForwardArguments) -> None:
        self._machine, self._tree, self._batch = machine, arguments.tree, arguments.call.batch
        self._tree.is_causal, self._needs_depths = spec.options.tree_causal, needs_depths(spec)
        self._arguments = structs.new(DepthsArguments)
        self._make_depths: launch.Launch | None = None

    def __call__(self, mask: Tensor, sizes: Sizes) -> Tensor | None:
        """Comes after the batch is filled in. Returns the depths, which must stay alive until the launches."""
        tree = self._tree
        tree.batch_stride, tree.row_stride, tree.column_stride = (0, *steps(mask))[-3:]
        tree.entries, tree.columns = mask.data_ptr(), min(mask.shape[-1], sizes.seq_q)
        return self._depths(sizes) if self._needs_depths else None

    def _depths(self, sizes: Sizes) -> Tensor:
        machine, arguments, tree = self._machine, self._arguments, self._tree
        if self._make_depths is None:
            self._make_depths = launch.bound(making_depths(machine.capability), machine, arguments)
        depths = machine.empty((sizes.batch * sizes.seq_q,), (1,), torch.int32)
        tree.depths = depths.data_ptr()
        arguments.batch, arguments.tree = self._batch, tree
        programs = min(-(-tree.columns // _DEPTHS_TILES.rows), _MOST_PROGRAMS)
        self._make_depths(sizes.sequences * programs, machine.stream)
        return depths
