"""The workspace in which the chunks of split keys leave their results. splits.cuh says how they are cut."""

from torch import Tensor

from undivided.backends.common.plans import Machine
from undivided.backends.common.splits import FIXED_CHUNK_KEYS, MOST_FIXED_CHUNKS, MOST_FIXED_QUERIES
from undivided.backends.hopper.arguments import ChunkRecord, Splits
from undivided.backends.hopper.configs import GROUP_ROWS, Forward, round_up
from undivided.core.problem import Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_JOBS_PER_CTA = 4
_LEAST_CHUNK_KEYS = 128
_RECORD_FLOATS = structs.size(ChunkRecord) // 4
_STATE_FLOATS = 8  # a sector after each row, for its max and its sum
_ANY_NUMBER = 2**30

# Rough figures, from which the kernel estimates what each way of cutting would take.
_SM_FLOPS, _SM_BYTES, _MEMORY_BYTES = 5.5e6, 45e3, 3.8e6  # in a microsecond; the last between an H100's and an H200's
_MERGE_MICROSECONDS = 3.0  # from the end of the last chunk to the end of the kernel, however small they are
_SLOT_PASSES = 4  # writing a slot and merging it take as long as streaming it so many times


class SplitWriter:
    def __init__(self, spec: Spec, machine: Machine, splits: Splits) -> None:
        self._machine, self._splits, self._partials = machine, splits, splits.partials
        self._is_fixed = splits.is_fixed = spec.options.deterministic
        splits.most_chunks, splits.jobs_per_cta = MOST_FIXED_CHUNKS if self._is_fixed else _ANY_NUMBER, _JOBS_PER_CTA
        self._config: Forward | None = None

    def resize(self, sizes: Sizes, config: Forward, keys: int) -> int:
        """For tiles of up to so many keys. Returns the most jobs that splitting can add."""
        splits, pack_gqa, queries = self._splits, config.pack_gqa, min(sizes.seq_q, config.tile_span)
        if config is not self._config:
            self._switch_to(config)
        chunks = -(-keys // (splits.least_blocks * config.block_k))
        tiles = sizes.sequences * sizes.heads // pack_gqa
        if self._is_fixed:
            queries = min(queries, MOST_FIXED_QUERIES)
            slots = (chunks > 1) * tiles * min(chunks, MOST_FIXED_CHUNKS)
        else:
            tiles *= -(-sizes.seq_q // config.tile_span)  # with bad offsets, every packed sequence may have all tokens
            # A chunk is at least as long as it takes for each CTA to get its jobs. A tile is only split if it is
            # longer than that, so rounding up at most doubles them.
            slots = (chunks > 1) * min(tiles * chunks, 2 * _JOBS_PER_CTA * self._machine.sms + 1)
        slot_floats = queries * pack_gqa * (config.dim_v + _STATE_FLOATS)
        splits.most_queries, self._partials.batch_stride = queries, 2 * slot_floats
        self._record_floats = round_up(slots * _RECORD_FLOATS, 32)
        self._floats = self._record_floats + slots * slot_floats
        return slots

    def allocate(self) -> Tensor:
        workspace = self._machine.floats(self._floats)
        self._splits.records = start = workspace.data_ptr()
        self._partials.data = start + 4 * self._record_floats
        return workspace

    def _switch_to(self, config: Forward) -> None:
        splits, partials = self._splits, self._partials
        row = 2 * (config.dim_v + _STATE_FLOATS)  # a float takes the place of two elements
        partials.dim, partials.head_stride, partials.row_stride = 2 * config.dim_v, row, row * config.pack_gqa
        splits.least_blocks = -(-(FIXED_CHUNK_KEYS if self._is_fixed else _LEAST_CHUNK_KEYS) // config.block_k)

        channels = config.dim + config.dim_v
        block_bytes = config.block_k * (config.dim if config.v_in_k else channels) * (1 if config.fp8_cache else 2)
        block_time = max(2 * config.block_q * config.block_k * channels / _SM_FLOPS, block_bytes / _SM_BYTES)
        rows = GROUP_ROWS // 4 if config.block_q == GROUP_ROWS else config.block_q  # a short tile is seldom full
        splits.saturating_ctas = _MEMORY_BYTES * block_time / block_bytes
        splits.merge_time = _MERGE_MICROSECONDS / block_time
        splits.chunk_time = _SLOT_PASSES * rows * 4 * config.dim_v / _SM_BYTES / block_time
        self._config = config
