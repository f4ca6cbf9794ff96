"""Cuts the lists of a few queries into chunks, each with a program of its own, and merges their results."""

from torch import Tensor

from undivided.backends.common.batches import Batch
from undivided.backends.common.plans import Machine
from undivided.backends.triton import arguments, launch, tiles
from undivided.backends.triton.topk.arguments import ForwardArguments
from undivided.backends.triton.variants import Variant
from undivided.core.problem import Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_LEAST_CHUNK_KEYS = 128
_PROGRAMS_PER_SM = 2


class Splitter:
    """Either all of a call's queries are split or none, padding included.

    So the dense kernels' `merge` is shown a batch without offsets or lengths, and the workspace has no idle slot.
    """

    def __init__(self, spec: Spec, machine: Machine, variant: Variant, forward: ForwardArguments) -> None:
        self._machine, self._forward, self._splits = machine, forward, forward.splits
        self._width, self._config = variant.chunk_width, tiles.merge(variant)
        self._is_allowed = not spec.options.deterministic  # or a query's bits would depend on the rest of its batch
        self._arguments, self._batch = structs.new(arguments.ForwardArguments), structs.new(Batch)
        self._merge: launch.Launch | None = None

    def resize(self, sizes: Sizes, tile_count: int, places: int) -> int:
        """For lists of `places` keys. Returns the number of chunks."""
        splits, batch = self._splits, self._batch
        wanted = _PROGRAMS_PER_SM * self._machine.sms // tile_count if self._is_allowed else 1
        chunks = max(min(wanted, places // _LEAST_CHUNK_KEYS, tiles.MOST_CHUNKS), 1)
        splits.chunks, splits.queries, splits.outs, splits.stats = chunks, sizes.seq_q, 0, 0
        batch.sequences, batch.seq_q, batch.heads = sizes.batch, sizes.seq_q, sizes.heads
        batch.group = sizes.heads // sizes.kv_heads
        self._rows = sizes.batch * sizes.seq_q * sizes.heads
        self._slots = self._rows * chunks
        return chunks

    def allocate(self) -> Tensor:
        workspace = self._machine.floats(self._slots * (self._width + 2))
        self._splits.outs = start = workspace.data_ptr()
        self._splits.stats = start + 4 * self._slots * self._width
        return workspace

    def merge(self) -> None:
        own, forward = self._arguments, self._forward
        if self._merge is None:
            self._merge = launch.bound(self._config, self._machine, own)
        own.call, own.lse, own.splits = forward.call, forward.lse, self._splits
        own.call.batch = self._batch
        self._merge(self._rows, self._machine.stream)
